"""Adds the operators that turn a uint8 NHWC frame into the model's input."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.core.signature.processing import PADDING_GREY, Frame
from pipeline.graph.edit import DT, Editor
from pipeline.graph.vision.images import ImageInput
from pipeline.graph.vision.writer import NodeWriter


def take_frames(model: ir.Model, frame: Frame, image: ImageInput) -> None:
    """Replaces a float image input with one that takes frames."""
    graph = model.graph
    op = NodeWriter(model, "preprocess", graph[0] if len(graph) else graph)
    index, old = next((index, value) for index, value in enumerate(graph.inputs) if value.name == frame.input)
    assert old.shape is not None and old.dtype is not None
    old.name = op.editor.name(f"{frame.input}_float")
    frames = graph.inputs[index] = ir.val(frame.input, DT.UINT8, ir.Shape([old.shape[0], *frame.shape]))
    value = op("Transpose", op.cast(frames, DT.FLOAT), perm=[0, 3, 1, 2])
    value = _padded(op, _resized(op, value, frame, image.channels, old.shape[0]), frame)
    if frame.swaps_channels:
        value = op("Gather", value, op.integers(*[2, 1, 0, 3][: image.channels]), axis=1)
    value = op("Mul", value, image.gain.reshape(1, -1, 1, 1))
    if image.offset.any():
        value = op("Add", value, image.offset.reshape(1, -1, 1, 1))
    if not image.channels_first:
        value = op("Transpose", value, perm=[0, 2, 3, 1])
    op.editor.replace(old, op.cast(value, old.dtype))


def _resized(op: NodeWriter, value: ir.Value, frame: Frame, channels: int, batch: int | ir.SymbolicDim) -> ir.Value:
    taken, filled = frame.taken, frame.filled
    for axis, start, length in ((2, taken.top, taken.height), (3, taken.left, taken.width)):
        if length < frame.size[axis - 2]:
            value = op.slice(value, axis, start, start + length)
    if (taken.height, taken.width) == (filled.height, filled.width):
        return value
    if isinstance(batch, int):
        sizes = op.integers(batch, channels, filled.height, filled.width)
    else:
        first = op.slice(op("Shape", value, dtype=DT.INT64), 0, 0, 1)
        sizes = op("Concat", first, op.integers(channels, filled.height, filled.width), axis=0)
    unused = None if op.model.opset_imports[""] >= 13 else np.zeros(0)  # before that, roi and scales are required
    return op("Resize", value, unused, unused, sizes, mode="linear", coordinate_transformation_mode="half_pixel")


def _padded(op: NodeWriter, value: ir.Value, frame: Frame) -> ir.Value:
    filled, (height, width) = frame.filled, frame.input_size
    below, right = height - filled.top - filled.height, width - filled.left - filled.width
    pads = (0, 0, filled.top, filled.left, 0, 0, below, right)
    return op("Pad", value, op.integers(*pads), PADDING_GREY) if any(pads) else value


def take_pixels(model: ir.Model, name: str, image: ImageInput) -> None:
    """Make the input uint8 NHWC, and normalize it in the graph: a quarter of the bytes to copy."""
    editor, graph = Editor(model), model.graph
    index, old = next((index, value) for index, value in enumerate(graph.inputs) if value.name == name)
    assert old.shape is not None and old.dtype is not None
    order = (0, 2, 3, 1) if image.channels_first else (0, 1, 2, 3)
    old.name = editor.name(f"{name}_float")
    pixels = graph.inputs[index] = ir.val(name, DT.UINT8, ir.Shape([old.shape[axis] for axis in order]))
    value = editor.cast(pixels, old.dtype)
    for op, numbers in (("Mul", image.gain), ("Add", image.offset)):
        value = editor.add(op, [value, editor.constant(numbers.astype(old.dtype.numpy()), f"{name}_{op}")], value)
    if image.channels_first:
        value = editor.add("Transpose", [value], value, perm=[0, 3, 1, 2])
    editor.replace(old, value)
