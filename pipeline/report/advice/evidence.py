"""Holds what is known about one engine, which is what the advice rules read.

Anything may be missing, and a rule says nothing without what it needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from pipeline.core.record.benchmark import Clocks, CurvePoint
from pipeline.core.record.kernels import Kernel, KernelProfile
from pipeline.core.signature.info import TensorInfo
from pipeline.trt.trtexec.observed import TrtexecResults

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
    roof_ms: float = 0.0  # the least time that the GPU's peak rates allow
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
    def flops_per_s(self) -> float:
        return 1000 * self.flops / self.elapsed_ms

    @property
    def flops_per_byte(self) -> float:
        return self.flops / self.traffic_bytes


@dataclass
class Evidence(TrtexecResults):
    """Adds to what trtexec's files tell the facts that only a pipeline run, or several logs together, can give."""

    label: str = ""
    batch_curve: Sequence[CurvePoint] = ()
    ranged_profiles: Sequence[int] = ()  # those that take more than one shape
    clocks: Clocks = field(default_factory=Clocks)
    inputs: Sequence[TensorInfo] = ()  # the engine's
    outputs: Sequence[TensorInfo] = ()
    native: bool = False  # its precision is the model's own, and was not asked for
    kept_fp32: Mapping[str, str] = field(default_factory=dict)  # the reason, by node
    framed: bool = False  # it resizes frames or decodes its outputs itself
    rewrites: Sequence[str] = ()
    tuned: bool = False
    nodes: Sequence[GraphNode] = ()
    trace: KernelProfile | None = None
    layers: Sequence[EngineLayer] = ()  # times, layer information and nodes, joined by `layers.join`
    doubt: str | None = None  # why the layers' times do not add up

    @property
    def compute_ms(self) -> float:
        """Returns the engine's compute time, or the sum of its layers' times if it was not timed as a whole."""
        return self.times_ms.get("compute") or total_ms(self.layers)

    def is_from_model(self, nodes: Iterable[str]) -> bool:
        """Tells whether these nodes are the model's own.

        The pipeline's pre- and postprocessing nodes are not, and their types and layouts are deliberate.
        """
        return not (self.framed and any(name.startswith(("preprocess/", "postprocess/")) for name in nodes))

    def share(self, layers: Iterable[EngineLayer]) -> float:
        """Returns the share of all layers' time that these layers take."""
        return total_ms(layers) / (total_ms(self.layers) or 1)


def total_ms(layers: Iterable[EngineLayer]) -> float:
    """Sums the times of the layers."""
    return sum(layer.ms for layer in layers)


def slowest_first(layers: Iterable[EngineLayer]) -> list[EngineLayer]:
    """Sorts the layers by time, the slowest first."""
    return sorted(layers, key=lambda layer: -layer.ms)
