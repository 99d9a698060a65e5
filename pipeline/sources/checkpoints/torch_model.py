"""Defines what every source of checkpoints gives: each `from_<library>.load(spec)` returns a `TorchModel`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.signature.shapes import Point, ShapeRange
from pipeline.sources.checkpoints.specs import BATCH

Tensors = dict[str, torch.Tensor]
_LARGE_IMAGE_PIXELS = 512 * 512


@dataclass(frozen=True)
class TorchModel:
    """Holds a loaded model in eval mode, and what its checkpoint says about using it."""

    module: torch.nn.Module  # owns the weights
    call: Callable[[Tensors], Any]  # runs the module on inputs by name
    shapes: Point  # of the inputs, to trace with
    make_inputs: Callable[[Point], Tensors]  # gives valid values at any shapes
    dynamic_axes: dict[str, dict[int, str]] = field(default_factory=dict)  # each with its name, by input
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    save_processor: Callable[[Path], None] | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # for the ONNX file
    program: torch.export.ExportedProgram | None = None  # where it is traced already
    dependencies: dict[str, str] = field(default_factory=dict)
    masks_only_padding: bool = False  # so that no row of an attention is masked whole
    image_sizes: ShapeRange | None = None  # the heights and widths to take, if its graph is right at all of them
    notes: tuple[str, ...] = ()

    def run(self, inputs: Tensors) -> Tensors:
        """Runs the model, and returns its outputs by name."""
        returned = self.call(inputs)
        outputs = _named(returned, "" if _has_names(returned) else "output")
        if not outputs:
            raise InputError("the model returns no tensor.", "return a tensor, or a tuple or a dict of tensors.")
        return {f"{name}_out" if name in inputs else name: tensor for name, tensor in outputs.items()}


def _has_names(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "_asdict")


def _named(value: Any, name: str) -> Tensors:
    """Flattens nested outputs. Each tensor is named by the keys and positions that lead to it."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    parts: Any = ()
    if _has_names(value):
        parts = (value if isinstance(value, Mapping) else value._asdict()).items()
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    return {
        inner: tensor
        for key, part in parts
        for inner, tensor in _named(part, f"{name}_{key}" if name else str(key)).items()
    }


def like_examples(examples: Tensors) -> Callable[[Point], Tensors]:
    """Returns a maker of inputs of any shape. Floats are drawn from the examples' range, and other values repeat."""

    def make(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
        is_varied = example.numel() > 0 and bool(example.min() != example.max())
        if example.is_floating_point() and example.ndim and (tuple(shape) != example.shape or not is_varied):
            low = float(example.min()) if example.numel() else 0.0
            span = float(example.max()) - low if is_varied else 1.0
            return (low + span * torch.rand(tuple(shape), generator=generator)).to(example.dtype)
        for axis, size in enumerate(shape):
            example = example.index_select(axis, torch.arange(size) % max(example.shape[axis], 1))
        return example.clone()

    def make_all(point: Point) -> Tensors:
        generator = torch.Generator().manual_seed(0)
        return {name: make(example, point[name], generator) for name, example in examples.items()}

    return make_all


def default_profile(names: Sequence[str], *axes: int | Sequence[int]) -> list[dict[str, Any]]:
    """Returns `model.profiles` for inputs of one shape. Each axis is a size, or its min, opt and max."""
    columns = [(axis,) * 3 if isinstance(axis, int) else axis for axis in axes]
    corners = dict(zip(("min", "opt", "max"), zip(*columns, strict=True), strict=True))
    return [{name: {which: list(shape) for which, shape in corners.items()} for name in names}]


def image_model(
    module: torch.nn.Module,
    call: Callable[[Tensors], Any],
    size: Sequence[int],
    preprocess: Mapping[str, Any],
    name: str = "pixel_values",
) -> TorchModel:
    """Describes a model whose one input is a batch of images, of this size in channels, height and width."""
    batch = (1, 1, 2) if size[1] * size[2] > _LARGE_IMAGE_PIXELS else (1, 1, 8)
    settings = {f"model.preprocess.{key}": value for key, value in preprocess.items()}
    return TorchModel(
        module,
        call,
        shapes={name: (2, *size)},
        make_inputs=like_examples({name: torch.zeros(1, *size)}),
        dynamic_axes={name: {0: BATCH}},
        settings=settings | {"model.profiles": default_profile([name], batch, *size)},
    )


def class_names_saver(architecture: str, names: Sequence[str]) -> Callable[[Path], None]:
    """Returns a `save_processor` that writes class names in the form that transformers gives them."""
    config = {"architectures": [architecture], "id2label": {str(index): name for index, name in enumerate(names)}}
    return lambda folder: files.write_json(folder / "config.json", config)
