"""Describes a model in plain types, so that reading it back needs no ONNX import."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

Shape = tuple[int, ...]
UNNAMED = "?"


@dataclass(frozen=True)
class TensorInfo:
    """Describes one input or output of a model."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a dynamic dimension is its name, or UNNAMED
    is_shape_tensor: bool = False
    domain: str = "any"  # which values are valid: any, positive, factor, mask, lengths or index
    limit: int = 0  # for an index, the size of the smallest axis that it picks from
    unread: bool = False  # an input that no output depends on
    picks_branch: bool = False  # an input of one number that decides an If

    @property
    def dynamic(self) -> bool:
        return any(isinstance(size, str) for size in self.shape)

    @property
    def item_bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(1, int(bits[0]) // 8) if bits else 1


@dataclass(frozen=True)
class Branch:
    """Holds values for the inputs that pick a branch, and the shapes at which the model then runs."""

    values: dict[str, float]
    points: tuple[dict[str, Shape], ...]

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={number:g}" for name, number in self.values.items())


@dataclass(frozen=True)
class Interface:
    """Says how the engine's inputs and outputs are to differ from the file's."""

    outputs: tuple[str, ...] = ()  # all if empty
    constants: dict[str, object] = field(default_factory=dict)
    free_batch: bool = False
    free_zeros: bool = False  # the sizes that the file declares as 0 stand for unknown ones
    inputs: dict[str, int | None] = field(default_factory=dict)  # inner tensors to start from, with a profile's rank
    in_parts: bool = False  # steps on onnxruntime may take and give what no engine can, such as strings


@dataclass(frozen=True)
class ModelInfo:
    """Summarizes a model's interface, size and precision."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    opset: int
    ir_version: int
    nodes: int
    parameters: int
    precision: str  # the narrowest type that the graph computes in
    external_files: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    renamed: dict[str, str] = field(default_factory=dict)  # outputs that had the name of an input
    dropped: tuple[str, ...] = ()  # inputs that no kept output needs, and that are not numeric or are above a cut
    has_if: bool = False  # at any depth, once `model.constants` has folded what it can
    draws_noise: bool = False  # a node that the outputs need draws random numbers
