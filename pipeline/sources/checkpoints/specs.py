"""Defines what is asked of the PyTorch child process, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.core.record.parse import CheckpointComparison
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile
from pipeline.sources.checkpoints.checkpoint import Checkpoint

REVISION = 1  # raise it when a checkpoint would be converted differently


@dataclass(frozen=True)
class ExportSpec:
    """Holds everything that decides which ONNX graph a checkpoint becomes."""

    checkpoint: Checkpoint
    versions: dict[str, str]
    profiles: tuple[Profile, ...]  # the shapes that the user gave for inputs by name
    dynamic_batch: bool  # for a `model.module`, whose sizes are otherwise those of its examples
    token_vectors: bool  # leave out the model's own head or pooling, since the user asked for another
    revision: int = REVISION


@dataclass(frozen=True)
class ExportedGraph:
    """Describes a stored ONNX graph, and what its checkpoint knows."""

    model: str
    inputs: tuple[TensorInfo, ...]
    settings: dict[str, Any]  # by dotted key
    notes: tuple[str, ...] = ()
    dependencies: dict[str, str] = field(default_factory=dict)
    doubtful_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by dimension; see `guards`


@dataclass(frozen=True)
class ComparedGraph:
    """Holds a comparison of an ONNX graph with its checkpoint, which it passed."""

    comparisons: tuple[CheckpointComparison, ...]
    limit: float
