"""Joins layer times, the inspector's layer information and the graph's costs, and says what bounds each layer."""

from __future__ import annotations

import math
import re
from typing import Any

from pipeline.advice.evidence import Evidence, Layer
from pipeline.advice.peaks import Peaks, peaks

# `xmma` alone proves nothing: its ffma, simt and pooling variants use no tensor cores.
_TENSOR_CORE_TACTIC = re.compile(r"tensor\d+x\d+x\d+|h1688|h16816|h884|i8816|hmma|imma|_tf32|warpgroupsize|tensorop")
_TYPES = (
    ("bf16|bfloat", "bf16", 2),
    ("fp16|half", "fp16", 2),
    ("int8", "int8", 1),
    ("fp8", "fp8", 1),
    ("fp32|float", "fp32", 4),
)
_LAYOUT_OPS = {"Cast", "Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten"}
# Myelin names a kernel after the operations in it, four letters each.
_LAYOUT_KERNEL = re.compile(r"__myl_(?:Move|Tran|Resh|Cast)+_")
_OTHER_PROFILE = re.compile(r" \[profile \d+\]")
# No kernel takes less, however little it does.
LAUNCH_MS = 0.003


def join(evidence: Evidence) -> None:
    described = {str(item.get("Name")): item for item in evidence.layer_info}
    times = _without_overhead(evidence.layer_ms, evidence.times_ms.get("compute"))
    names = list(times) or [name for name in described if not _OTHER_PROFILE.search(name)]
    layers = [
        _layer(name, times.get(name), described.get(name) or described.get(_OTHER_PROFILE.sub("", name), {}))
        for name in names
    ]
    costs = {node["name"]: node for node in evidence.nodes}
    unclaimed = set(costs)
    for layer in sorted(layers, key=lambda item: -(item.ms or 0)):  # a node split over layers counts in the slowest
        _add_costs(layer, [costs[name] for name in layer.nodes if name in costs], unclaimed)
    if rates := peaks(evidence.gpu):
        for layer in layers:
            _classify(layer, rates, evidence.precision, evidence.layer_ms.get(layer.name))
    evidence.layers = layers


def _without_overhead(times: dict[str, float], compute_ms: float | None) -> dict[str, float]:
    """The profiler adds about the same to every layer. Take off as much as makes the sum the measured time."""
    if not compute_ms or sum(times.values()) <= compute_ms:
        return times

    # The overhead is not quite even, so each layer keeps at least half of its proportional share.
    least = compute_ms / sum(times.values()) / 2

    def less(overhead: float) -> dict[str, float]:
        return {name: max(ms - overhead, ms * least) for name, ms in times.items()}

    low, high = 0.0, max(times.values())
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(less(middle).values()) > compute_ms else (low, middle)
    return less(high)


def _type(tensor: dict[str, Any]) -> tuple[str | None, int]:
    words = str(tensor.get("Format/Datatype") or tensor.get("Datatype") or tensor.get("Type") or "").lower()
    return next(((name, size) for pattern, name, size in _TYPES if re.search(pattern, words)), (None, 4))


def _layer(name: str, ms: float | None, info: dict[str, Any]) -> Layer:
    inputs, outputs, weights = info.get("Inputs") or [], info.get("Outputs") or [], info.get("Weights") or {}
    tactic, kind = str(info.get("TacticName", "")), str(info.get("ParameterType") or info.get("LayerType") or "")
    layer = Layer(name, ms, kind)
    layer.nodes = list(
        dict.fromkeys(re.findall(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX|$)", str(info.get("Metadata", ""))))
    )
    layer.precision = next((found for item in (weights, *inputs, *outputs) if (found := _type(item)[0])), None)
    layer.reformat = (
        kind == "Reformat"
        or name.startswith("Reformatting")
        or " input reformatter" in name
        or " output reformatter" in name
    )
    if tactic and "CASK_STUB" not in tactic:
        layer.tensor_cores = bool(_TENSOR_CORE_TACTIC.search(tactic))
    shapes = [item.get("Dimensions") or [] for item in (*inputs, *outputs)]
    if inputs and outputs and all(size >= 0 for shape in shapes for size in shape):
        tensors = sum(
            math.prod(shape) * _type(item)[1] for shape, item in zip(shapes, (*inputs, *outputs), strict=True)
        )
        layer.traffic_bytes = tensors + weights.get("Count", 0) * _type(weights)[1]
        if kind in ("Convolution", "Deconvolution") and min(len(shapes[0]), len(shapes[-1])) > 2:
            grid = shapes[-1] if kind == "Convolution" else shapes[0]
            layer.flops = 2 * weights.get("Count", 0) * grid[0] * math.prod(grid[2:])
            layer.channels = (shapes[0][1], shapes[-1][1]) if info.get("Groups", 1) == 1 else None
    return layer


def _add_costs(layer: Layer, nodes: list[dict[str, Any]], unclaimed: set[str]) -> None:
    mine = [node for node in nodes if node["name"] in unclaimed]
    unclaimed.difference_update(node["name"] for node in mine)
    layer.ops = [node["op"] for node in nodes]
    moves_only = bool(_LAYOUT_KERNEL.search(layer.name)) or (bool(nodes) and set(layer.ops) <= _LAYOUT_OPS)
    layer.reformat |= moves_only and not {"DepthToSpace", "Resize", "Concat", "Slice"} & set(layer.ops)
    if not mine:
        return
    heaviest = max(mine, key=lambda node: node["flops"])
    if heaviest["flops"]:  # the network is strongly typed, so the graph's type is the one that runs
        layer.flops, layer.precision = sum(node["flops"] for node in mine), heaviest["precision"]
        layer.channels = tuple(heaviest["channels"]) if heaviest["channels"] else None
    reads = {name: size for node in mine for name, size in node["reads"].items()}
    writes = {name: size for node in mine for name, size in node["writes"].items()}
    outside = sum(size for name, size in (reads | writes).items() if name not in reads or name not in writes)
    layer.traffic_bytes = outside + sum(node["weight_bytes"] for node in mine)
    layer.precision = layer.precision or heaviest["precision"]


def _classify(layer: Layer, rates: Peaks, asked: str | None, profiled_ms: float | None) -> None:
    precision = "tf32" if layer.precision in ("fp32", None) and asked != "fp32" else layer.precision or "fp32"
    compute_ms = 1000 * layer.flops / rates.flops.get(precision, rates.flops["fp32"])
    memory_ms = 1000 * layer.traffic_bytes / rates.bytes_per_s
    if layer.flops or layer.traffic_bytes:
        layer.roof_ms = max(compute_ms, memory_ms)
    if layer.ms is None:
        return
    if (layer.roof_ms or 0) < LAUNCH_MS and layer.ms < 10 * LAUNCH_MS:
        layer.bound = "launch"
    elif layer.roof_ms:
        layer.bound = "compute" if compute_ms > memory_ms else "memory"
    # By the time as profiled, which can only be too long.
    if layer.tensor_cores is None and profiled_ms and 1000 * layer.flops / profiled_ms > rates.plain_flops:
        layer.tensor_cores = layer.inferred = True


def overview(evidence: Evidence) -> dict[str, Any] | None:
    """Shares of the layers' time. Inferred tensor-core use is a lower bound, as a slow layer may use them too."""
    layers, total = evidence.layers, sum(layer.ms or 0 for layer in evidence.layers)
    if not total:
        return None
    known = evidence.share([layer for layer in layers if layer.tensor_cores is not None]) > 0.5 or any(
        layer.inferred for layer in layers
    )
    roofed = [layer for layer in layers if layer.roof_ms is not None]
    roofed_ms = sum(layer.ms or 0 for layer in roofed)
    return {
        "layers": len(layers),
        "tensor_core_share": evidence.share([layer for layer in layers if layer.tensor_cores]) if known else None,
        "tensor_cores_inferred": any(layer.inferred for layer in layers),
        "reformat_share": evidence.share([layer for layer in layers if layer.reformat]),
        "bound_by": {
            kind: evidence.share([x for x in layers if x.bound == kind]) for kind in ("compute", "memory", "launch")
        },
        "roofline_share": sum(min(layer.roof_ms or 0, layer.ms or 0) for layer in roofed) / roofed_ms
        if roofed_ms
        else None,
    }
