"""What the parse stage records."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.core.signature.shapes import Profile


class LoweredNode(Struct, frozen=True, omit_defaults=True):
    node: str
    op: str
    kind: str
    becomes: str  # completes "it was replaced by ..."
    fault: str | None = None  # the known fault of TensorRT's that this avoids


class ParseFacts(Struct, frozen=True, omit_defaults=True):
    model: str
    untrained: bool
    source: str
    sha256: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    opset: int
    ir_version: int
    nodes: int
    parameters: int
    precision: str
    profiles: tuple[Profile, ...]
    weights_sha256: dict[str, str] | None = None  # of each external weights file, by its name
    lowered: tuple[LoweredNode, ...] = ()
    remainder: str | None = None  # the file with the rest of a model that was cut
    framing: PrePostProcessing | None = None  # what the engine does around the model
