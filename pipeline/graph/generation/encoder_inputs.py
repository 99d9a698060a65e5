"""Declares the shapes of an encoder's inputs, and makes an input to trace and check the rewrite with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.record.generation import BATCH_AXIS, ENCODER_AXIS, INPUT_IDS
from pipeline.core.units import format_shape
from pipeline.graph.edit import is_float
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.files import load
from pipeline.graph.generation.source_interface import ATTENTION_MASK

_SAMPLE_TOKENS, _SAMPLE_PADDING = 5, 3
_SHORTEST_PADDED = 32
_PADDED_GROWTH = 4  # each length has kernels of its own to compile, and the encoder runs only once


def takes_text(encoder: ir.Model) -> bool:
    """Tells whether the encoder takes tokens, of any number, and not audio or images of one size."""
    return any(value.name == INPUT_IDS for value in encoder.graph.inputs)


def padded_lengths(longest: int) -> tuple[int, ...]:
    """Returns the few lengths that a text encoder's input is padded to."""
    lengths = [longest]
    while (shorter := lengths[0] // _PADDED_GROWTH) >= _SHORTEST_PADDED:
        lengths.insert(0, shorter)
    return tuple(lengths)


def declare_shapes(encoder: ir.Model, sample_shapes: Mapping[str, Sequence[int]]) -> None:
    """Gives each input the axes that the profiles go by. `sample_shapes` fills in sizes that the file leaves open."""
    names = {str(value.name) for value in encoder.graph.inputs}
    if takes_text(encoder) and names != {INPUT_IDS, ATTENTION_MASK}:
        raise InputError(
            f"the encoder takes {', '.join(sorted(names))}.",
            f"export it with {INPUT_IDS} and {ATTENTION_MASK}: its input is padded to a few fixed lengths.",
        )
    for value in encoder.graph.inputs:
        declared = load.dimensions(value)
        sizes = (ENCODER_AXIS,) if takes_text(encoder) else sample_shapes.get(str(value.name), declared)[1:]
        if not takes_text(encoder) and any(isinstance(size, str) for size in sizes):
            raise InputError(
                f"the encoder's input '{value.name}' is {format_shape(declared)}, and generation needs one size.",
                "set model.processor to the model's feature extractor, or export the encoder at a fixed size.",
            )
        value.shape = ir.Shape([BATCH_AXIS, *sizes])


def sample(encoder: ir.Model, *, padded: bool) -> Arrays:
    """Returns one input for an encoder whose shapes are declared. With `padded`, a text has padding after it."""
    if takes_text(encoder):
        places = np.arange(_SAMPLE_TOKENS + (_SAMPLE_PADDING if padded else 0))[None]
        return {INPUT_IDS: places + 3, ATTENTION_MASK: places < _SAMPLE_TOKENS}
    rng = np.random.default_rng(0)
    shapes = {value: (1, *map(int, load.dimensions(value)[1:])) for value in encoder.graph.inputs}
    return {
        str(value.name): rng.random(shape, np.float32) if is_float(value) else np.ones(shape, np.int64)
        for value, shape in shapes.items()
    }
