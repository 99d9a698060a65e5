"""Joins times, the inspector's layer information and the graph's costs, and says what bounds each layer.

Times are the kernels' own where CUPTI traced them, and otherwise those of TensorRT's profiler.
"""

from __future__ import annotations

import re
from collections import defaultdict

from pipeline.core.record.advice import ProfileOverview
from pipeline.core.record.kernels import Kernel, KernelProfile
from pipeline.core.units import format_ms
from pipeline.report.advice import kernel_names
from pipeline.report.advice.evidence import EngineLayer, Evidence, GraphNode, total_ms
from pipeline.report.advice.peaks import PeakRates, has_slower_tensor_cores, peaks
from pipeline.trt.trtexec.observed import LayerInfo

_LAYOUT_OPS = {"Cast", "Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten"}
_OTHER_PROFILE = re.compile(r" \[profile \d+\]")
_NO_KERNEL = {"signal", "wait", "shape_call", "NoOp", "Constant"}
_MOST_APART = 1.25  # the sum of the layers' times and the engine's own, as a ratio
_PROFILER_MS = 0.005  # what TensorRT's profiler adds to a layer
_EVENTS_MS = 0.01  # what the benchmark measures round the kernels: the launch, and its two events
_OVER_PEAK = 1.05  # clocks boost beyond their rating
_LAUNCH_MS = 0.003  # no kernel takes less, however little it does


def join(evidence: Evidence) -> None:
    """Fills in `evidence.layers`, and `evidence.doubt` if their times do not add up."""
    evidence.layers = _traced(evidence, evidence.trace) if evidence.trace else _profiled(evidence)
    costs, rates = {node.name: node for node in evidence.nodes}, peaks(evidence.gpu)
    unclaimed = set(costs)
    # A node in several layers counts once: in the slowest that is not just a generated kernel, such as one that pads.
    for layer in sorted(evidence.layers, key=lambda layer: (layer.kind == "kgen", -layer.ms)):
        _add_costs(layer, [costs[name] for name in layer.nodes if name in costs], unclaimed)
        if rates:
            _classify(layer, rates, evidence.precision)
    evidence.doubt = _trace_problem(evidence, evidence.trace) if evidence.trace else _profile_problem(evidence)


def _traced(evidence: Evidence, trace: KernelProfile) -> list[EngineLayer]:
    groups: dict[str | int, list[Kernel]] = defaultdict(list)
    for index, kernel in enumerate(trace.kernels):
        groups[kernel.layer or index].append(kernel)
    layers = []
    for kernels in groups.values():
        kernels.sort(key=lambda kernel: (not kernel.blocks, -kernel.ms))
        main = kernels[0]
        layer = _layer(evidence, main.layer or main.name, sum(kernel.share_ms for kernel in kernels), main.name)
        layer.kernels, layer.elapsed_ms = kernels, sum(kernel.ms for kernel in kernels)
        layers.append(layer)
    return layers


def _profiled(evidence: Evidence) -> list[EngineLayer]:
    # Where layers were timed, those that took no time launched nothing.
    times = {name: ms for name, ms in evidence.layer_ms.items() if ms > 0}
    times = times or {name: 0 for name in evidence.layer_info if not _OTHER_PROFILE.search(name)}
    return [layer for name, ms in times.items() if (layer := _layer(evidence, name, ms)).kind not in _NO_KERNEL]


def _layer(evidence: Evidence, name: str, ms: float, kernel: str = "") -> EngineLayer:
    info = evidence.layer_info.get(name) or evidence.layer_info.get(_OTHER_PROFILE.sub("", name), LayerInfo())
    layer = EngineLayer(
        name,
        ms,
        kind=info.kind,
        precision=info.precision,
        nodes=info.nodes,
        flops=info.flops,
        traffic_bytes=info.traffic_bytes,
        channels=info.channels,
    )
    layer.elapsed_ms, kernel = ms, kernel or info.tactic
    layer.reformat = info.kind == "Reformat" or bool(re.search("^Reformatting| (in|out)put reformatter", name))
    layer.tensor_cores = kernel_names.uses_tensor_cores(kernel, strict_fp32=evidence.precision == "fp32")
    layer.depthwise = kernel_names.is_depthwise(kernel)
    written_for = kernel_names.architecture(kernel)
    # Pooling and depthwise kernels are old ones on every GPU; only products have better ones to miss.
    if layer.tensor_cores and written_for and has_slower_tensor_cores(written_for, evidence.gpu):
        layer.fallback = "sm" + written_for.replace(".", "")
    return layer


def _trace_problem(evidence: Evidence, trace: KernelProfile) -> str | None:
    busy_ms, compute_ms = total_ms(evidence.layers), evidence.compute_ms
    too_long = busy_ms > _MOST_APART * compute_ms
    # Outside a CUDA graph, the GPU may well wait between kernels.
    if too_long or (trace.cuda_graph and _MOST_APART * trace.span_ms + _EVENTS_MS < compute_ms):
        return f"The kernels sum to {format_ms(busy_ms)}, but the engine takes {format_ms(compute_ms)}."
    return None


def _profile_problem(evidence: Evidence) -> str | None:
    profiled_ms, compute_ms = total_ms(evidence.layers), evidence.times_ms.get("compute")
    if not profiled_ms:
        return None
    if compute_ms and not 1 / _MOST_APART <= profiled_ms / compute_ms <= _MOST_APART:
        return f"The layers sum to {format_ms(profiled_ms)}, but the engine takes {format_ms(compute_ms)}."
    if not compute_ms and profiled_ms > _MOST_APART * (profiled_ms - _PROFILER_MS * len(evidence.layers)):
        mean = format_ms(profiled_ms / len(evidence.layers))
        return f"The layers take {mean} on average, and the profiler adds about {format_ms(_PROFILER_MS)} to each."
    return None


def _add_costs(layer: EngineLayer, nodes: list[GraphNode], unclaimed: set[str]) -> None:
    counted = [node for node in nodes if node.name in unclaimed]
    unclaimed.difference_update(node.name for node in counted)
    layer.ops = [node.op for node in nodes]
    moves_only = kernel_names.only_moves_data(layer.name) or (bool(nodes) and set(layer.ops) <= _LAYOUT_OPS)
    layer.reformat |= moves_only and not {"DepthToSpace", "Resize", "Concat", "Slice"} & set(layer.ops)
    if not counted:
        return
    heaviest = max(counted, key=lambda node: node.flops)
    if heaviest.flops:  # the network is strongly typed, so the graph's type is the one that runs
        layer.flops, layer.precision = sum(node.flops for node in counted), heaviest.precision
        layer.channels = heaviest.channels
    layer.precision = layer.precision or heaviest.precision
    # Without arithmetic there are no weights to speak of, and the inspector's tensors are the ones that really move.
    if heaviest.flops or not layer.traffic_bytes:
        reads = {name: size for node in counted for name, size in node.reads.items()}
        writes = {name: size for node in counted for name, size in node.writes.items()}
        outside = sum(size for name, size in (reads | writes).items() if name not in reads or name not in writes)
        layer.traffic_bytes = outside + sum(node.weight_bytes for node in counted)


def _classify(layer: EngineLayer, rates: PeakRates, engine_precision: str | None) -> None:
    """Compares a layer with the GPU's peak rates, and sets whether compute, memory or the launch bounds it."""
    precision = (
        "tf32" if layer.precision in ("fp32", None) and engine_precision != "fp32" else layer.precision or "fp32"
    )
    compute_ms = 1000 * layer.flops / rates.flops.get(precision, rates.flops["fp32"])
    memory_ms = 1000 * layer.traffic_bytes / rates.bytes_per_s
    layer.roof_ms = max(compute_ms, memory_ms)
    if not layer.elapsed_ms:
        return
    if layer.roof_ms > _OVER_PEAK * layer.elapsed_ms:
        # Its data stayed in the GPU's cache, or it does less than its nodes would: either way these are not its limits.
        layer.roof_ms, layer.above_limit = 0, True
    elif layer.roof_ms < _LAUNCH_MS and layer.elapsed_ms < 3 * _LAUNCH_MS + (0 if layer.kernels else _PROFILER_MS):
        layer.bound = "launch"
    elif layer.roof_ms:
        layer.bound = "compute" if compute_ms > memory_ms else "memory"
    if layer.roof_ms:
        layer.of_compute, layer.of_bandwidth = (min(1, ms / layer.elapsed_ms) for ms in (compute_ms, memory_ms))
    if layer.tensor_cores is None and layer.flops_per_s > rates.plain_flops:
        layer.tensor_cores = layer.inferred = True


def overview(evidence: Evidence) -> ProfileOverview | None:
    """Sums up where the layers' time goes, or returns None if their times are missing or unreliable.

    Inferred tensor-core use is a lower bound, as a slow layer may use them too.
    """
    layers, share = evidence.layers, evidence.share
    if not total_ms(layers) or evidence.doubt:
        return None
    inferred = any(layer.inferred for layer in layers)
    known = inferred or share(layer for layer in layers if layer.tensor_cores is not None) > 0.5
    roofed_ms = total_ms(layer for layer in layers if layer.roof_ms)
    return ProfileOverview(
        layers=len(layers),
        tensor_core_share=share(layer for layer in layers if layer.tensor_cores) if known else None,
        tensor_cores_inferred=inferred,
        reformat_share=share(layer for layer in layers if layer.reformat),
        bound_by={
            kind: share(layer for layer in layers if layer.bound == kind) for kind in ("compute", "memory", "launch")
        },
        roofline_share=sum(min(layer.roof_ms, layer.ms) for layer in layers) / roofed_ms if roofed_ms else None,
        kernels=len(evidence.trace.kernels) if evidence.trace else None,
        fallback_share=share(layer for layer in layers if layer.fallback),
    )
