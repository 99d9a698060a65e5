"""Defines what is asked of the PyTorch child process, and what it answers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.core.record.parse import CheckpointComparison
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Point, Profile
from pipeline.sources.checkpoints.checkpoint import Checkpoint

REVISION = 2  # raise it when a checkpoint would be converted differently
BATCH, HEIGHT, WIDTH = "batch", "height", "width"
# The parts of a checkpoint that generates, the prefixes of their cache tensors, and their other axes.
ENCODER, DECODER = "encoder", "decoder"
PAST, PRESENT = "past_key_values", "present"
SEQUENCE, PAST_SEQUENCE, TOTAL_SEQUENCE = "sequence", "past_sequence", "total_sequence"
ENCODER_SEQUENCE = "encoder_sequence"


@dataclass(frozen=True)
class ExportSpec:
    """Holds everything that decides which ONNX graph a checkpoint becomes."""

    checkpoint: Checkpoint
    versions: dict[str, str]
    profiles: tuple[Profile, ...]  # the shapes that the user gave for inputs by name
    dynamic_batch: bool  # for a `model.module`, whose sizes are otherwise those of its examples
    token_vectors: bool  # leave out the model's own head or pooling, since the user asked for another
    one_pass: bool = False  # a language model is to score whole texts, and not to generate
    names_image_size: bool = False  # the user's shapes give the dimension `height` or `width`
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
    parts: dict[str, ExportedGraph] = field(default_factory=dict)  # of a model that generates, which has no `inputs`
    limits: dict[str, int] = field(default_factory=dict)  # the most that a setting may be, by dotted key

    def points_to_compare(self, profiles: Sequence[Profile]) -> tuple[Point, ...]:
        """Returns each profile's min, opt and max, and its smallest shapes with each size that is in doubt."""
        points = shapes.all_corners(profiles)
        doubts = [(dimension, size) for dimension, sizes in self.doubtful_sizes.items() for size in sizes]
        for profile, (dimension, size) in itertools.product(profiles, doubts):
            point = {
                tensor.name: tuple(
                    size if name == dimension else least
                    for name, least in zip(tensor.shape, profile[tensor.name].min, strict=True)
                )
                for tensor in self.inputs
            }
            if shapes.holds(profile, point) and point not in points:
                points.append(point)
        return tuple(points)


@dataclass(frozen=True)
class ComparedGraph:
    """Holds a comparison of an ONNX graph with its checkpoint, which it passed."""

    comparisons: tuple[CheckpointComparison, ...]
    limit: float
