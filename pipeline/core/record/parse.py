"""What the parse stage records."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.core.signature.shapes import Profile
from pipeline.core.signature.token_padding import TokenPadding


class LoweredNode(Struct, frozen=True, omit_defaults=True):
    node: str
    op: str
    kind: str
    becomes: str  # completes "it was replaced by ..."
    fault: str | None = None  # the known fault of TensorRT's that this avoids


class ProcessorFacts(Struct, frozen=True):
    """Names the tokenizer or feature extractor that turns text and audio into the model's inputs."""

    folder: str
    digest: str


class CheckpointComparison(Struct, frozen=True):
    """Holds how far the ONNX graph is from its checkpoint at one set of input shapes."""

    shapes: dict[str, tuple[int, ...]]
    max_error: float  # of the worst output, relative to its scale


class CheckpointFacts(Struct, frozen=True, omit_defaults=True):
    """Describes the checkpoint that was converted to ONNX, and how the graph compared with it."""

    name: str  # as the user gave it
    digest: str  # of its weights, configuration and code
    library: str
    versions: dict[str, str]  # of the packages that loaded and exported it
    comparisons: tuple[CheckpointComparison, ...]
    limit: float
    settings: dict[str, Any]  # those that the checkpoint filled in, by dotted key
    reused: bool = False
    commit: str | None = None  # of a hub's repository
    dependencies: dict[str, str] = {}  # the sha256 of each further file that `model.module` read, from its folder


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
    processor: ProcessorFacts | None = None
    converted: str | None = None  # the ONNX graph that a checkpoint became
    checkpoint: CheckpointFacts | None = None
    padding: TokenPadding | None = None  # set if padding the inputs was seen to change no result
