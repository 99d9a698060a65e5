"""Joins times, the inspector's layer information and the graph's costs, and says what bounds each layer.

Times are the kernels' own where CUPTI traced them, and otherwise those of TensorRT's profiler.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from pipeline.core.record.kernels import Kernel, KernelProfile
from pipeline.trt.roofline import kernel_names
from pipeline.trt.roofline.peaks import PeakRates, has_slower_tensor_cores, peaks
from pipeline.trt.trtexec.observed import LayerInfo, TrtexecResults

PROFILER_MS = 0.005  # what TensorRT's profiler adds to a layer
LAUNCH_MS = 0.003  # no kernel takes less, however little it does
_OVER_PEAK = 1.05  # clocks boost beyond their rating
_LAYOUT_OPS = {"Cast", "Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten"}
_OTHER_PROFILE = re.compile(r" \[profile \d+\]")
_NO_KERNEL = {"signal", "wait", "shape_call", "NoOp", "Constant"}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")


class GraphNode(Struct, frozen=True):
    """Holds the cost of one ONNX node, as a row of costs.json.

    The code that writes it loads ONNX, which a report must not.
    """

    name: str
    op: str
    precision: str
    flops: int
    weight_bytes: int
    reads: dict[str, int]  # bytes by tensor
    writes: dict[str, int]
    channels: tuple[int, int] | None = None
    alignment: int = 1
    feeds_output: bool = False


@dataclass
class EngineLayer:
    """Holds the time, the cost and the kernels of one layer of an engine."""

    name: str
    ms: float = 0.0  # its share of the engine's time
    kind: str = ""
    precision: str | None = None
    nodes: Sequence[str] = ()
    ops: Sequence[str] = ()
    flops: int = 0
    traffic_bytes: int = 0
    channels: tuple[int, int] | None = None
    tensor_cores: bool | None = None
    inferred: bool = False  # tensor_cores comes from the rate achieved, not from the tactic's name
    reformat: bool = False
    limit_ms: float = 0.0  # the least time that the GPU's peak rates allow
    roof_ms: float = 0.0  # the same, but 0 if the layer is faster than that
    above_limit: bool = False  # it is faster than those rates allow for its nodes
    of_compute: float | None = None  # the share of the peak arithmetic that it reaches
    of_bandwidth: float | None = None
    bound: str | None = None  # compute, memory or launch
    kernels: Sequence[Kernel] = ()  # the main one first
    elapsed_ms: float = 0.0  # from start to end, which is longer than `ms` if others ran beside it
    fallback: str | None = None  # the older architecture that its kernel is for
    depthwise: bool = False

    @property
    def blocks(self) -> int:
        """Returns the number of thread blocks in the layer's main kernel, or 0 if it was not traced."""
        return self.kernels[0].blocks if self.kernels else 0

    @property
    def of_limit(self) -> float:
        """Returns the share of peak arithmetic or of peak bandwidth that the layer reaches, whichever is higher."""
        return max(self.of_compute or 0, self.of_bandwidth or 0)

    @property
    def label(self) -> str:
        """Names the layer by its ONNX nodes, or by its own name if they are not known."""
        return " + ".join(self.nodes) or self.name

    @property
    def main_node(self) -> str:
        """Returns the name of the layer's convolution or matrix product, or else its label."""
        products = (name for name, op in zip(self.nodes, self.ops, strict=False) if op in _PRODUCTS)
        return next(products, self.label) if len(self.nodes) == len(self.ops) else self.label

    @property
    def main_op(self) -> str | None:
        """Returns the operator of the layer's convolution or matrix product, if it has one."""
        return next((op for op in self.ops if op in _PRODUCTS), None)

    @property
    def flops_per_s(self) -> float:
        return 1000 * self.flops / self.elapsed_ms

    @property
    def flops_per_byte(self) -> float:
        return self.flops / self.traffic_bytes


def total_ms(layers: Iterable[EngineLayer]) -> float:
    """Sums the times of the layers."""
    return sum(layer.ms for layer in layers)


def slowest_first(layers: Iterable[EngineLayer]) -> list[EngineLayer]:
    """Sorts the layers by time, the slowest first."""
    return sorted(layers, key=lambda layer: -layer.ms)


def join_layers(observed: TrtexecResults, nodes: Iterable[GraphNode], trace: KernelProfile | None) -> list[EngineLayer]:
    """Returns the engine's layers in running order, each with its time, its cost and its limit."""
    layers = _traced(observed, trace) if trace else _profiled(observed)
    costs, rates = {node.name: node for node in nodes}, peaks(observed.gpu)
    unclaimed = set(costs)
    # A node in several layers counts once: in the slowest that is not just a generated kernel, such as one that pads.
    for layer in sorted(layers, key=lambda layer: (layer.kind == "kgen", -layer.ms)):
        _add_costs(layer, [costs[name] for name in layer.nodes if name in costs], unclaimed)
        if rates:
            _classify(layer, rates, observed.precision)
    return layers


def _traced(observed: TrtexecResults, trace: KernelProfile) -> list[EngineLayer]:
    groups: dict[str | int, list[Kernel]] = defaultdict(list)
    for index, kernel in enumerate(trace.kernels):
        groups[kernel.layer or index].append(kernel)
    layers = []
    for kernels in groups.values():
        kernels.sort(key=lambda kernel: (not kernel.blocks, -kernel.ms))
        main = kernels[0]
        layer = _layer(observed, main.layer or main.name, sum(kernel.share_ms for kernel in kernels), main.name)
        layer.kernels, layer.elapsed_ms = kernels, sum(kernel.ms for kernel in kernels)
        layers.append(layer)
    return layers


def _profiled(observed: TrtexecResults) -> list[EngineLayer]:
    # Where layers were timed, those that took no time launched nothing.
    times = {name: ms for name, ms in observed.layer_ms.items() if ms > 0}
    times = times or {name: 0 for name in observed.layer_info if not _OTHER_PROFILE.search(name)}
    return [layer for name, ms in times.items() if (layer := _layer(observed, name, ms)).kind not in _NO_KERNEL]


def _layer(observed: TrtexecResults, name: str, ms: float, kernel: str = "") -> EngineLayer:
    info = observed.layer_info.get(name) or observed.layer_info.get(_OTHER_PROFILE.sub("", name), LayerInfo())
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
    layer.tensor_cores = kernel_names.uses_tensor_cores(kernel, strict_fp32=observed.precision == "fp32")
    layer.depthwise = kernel_names.is_depthwise(kernel)
    written_for = kernel_names.architecture(kernel)
    # Pooling and depthwise kernels are old ones on every GPU; only products have better ones to miss.
    if layer.tensor_cores and written_for and has_slower_tensor_cores(written_for, observed.gpu):
        layer.fallback = "sm" + written_for.replace(".", "")
    return layer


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
    layer.roof_ms = layer.limit_ms = max(compute_ms, memory_ms)
    if not layer.elapsed_ms:
        return
    if layer.roof_ms > _OVER_PEAK * layer.elapsed_ms:
        # Its data stayed in the GPU's cache, or it does less than its nodes would: either way these are not its limits.
        layer.roof_ms, layer.above_limit = 0, True
    elif layer.roof_ms < LAUNCH_MS and layer.elapsed_ms < 3 * LAUNCH_MS + (0 if layer.kernels else PROFILER_MS):
        layer.bound = "launch"
    elif layer.roof_ms:
        layer.bound = "compute" if compute_ms > memory_ms else "memory"
    if layer.roof_ms:
        layer.of_compute, layer.of_bandwidth = (min(1, ms / layer.elapsed_ms) for ms in (compute_ms, memory_ms))
    if layer.tensor_cores is None and layer.flops_per_s > rates.plain_flops:
        layer.tensor_cores = layer.inferred = True
