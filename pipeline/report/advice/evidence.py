"""Holds what is known about one engine, which is what the advice rules read.

Anything may be missing, and a rule says nothing without what it needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.core.record.benchmark import Clocks, CurvePoint
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.signature.info import TensorInfo
from pipeline.trt.roofline.engine_layers import EngineLayer, GraphNode, total_ms
from pipeline.trt.trtexec.observed import TrtexecResults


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
