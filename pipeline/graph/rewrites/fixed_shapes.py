"""Finds what is the same at every corner of the profiles, and so for every input that an engine takes."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.static_shapes import StaticTensors
from pipeline.graph.edit import attribute, operand

Sizes = tuple[int | None, ...]


def shape(value: ir.Value | None, corners: Sequence[StaticTensors]) -> Sizes | None:
    """Returns a tensor's shape with None for each dimension that varies, or None if even its rank is unknown."""
    shapes = [facts[value].shape for facts in corners if value in facts]
    if len(shapes) < len(corners) or len(set(map(len, shapes))) != 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def data(value: ir.Value | None, corners: Sequence[StaticTensors]) -> np.ndarray | None:
    """Returns the value of a small tensor, even one computed from shapes."""
    arrays = [facts[value].value if value in facts else None for facts in corners]
    first = arrays[0]
    return (
        first
        if first is not None and all(array is not None and np.array_equal(array, first) for array in arrays)
        else None
    )


def one_axis_slice(node: ir.Node, corners: Sequence[StaticTensors]) -> tuple[int, slice] | None:
    """Returns the axis, which may be negative, and the range of a Slice that goes forwards along one axis."""
    if node.op_type != "Slice" or node.domain:
        return None
    operands = [*node.inputs[1:], None, None][:4]
    known = [
        np.array([default]) if value is None else data(value, corners)
        for value, default in zip(operands, (0, 0, 0, 1), strict=True)
    ]
    numbers = [int(array[0]) for array in known if array is not None and array.shape == (1,)]
    if len(numbers) < 4 or numbers[3] < 1:
        return None
    start, end, axis, step = numbers
    return axis, slice(start, end, step)


def typical_size(value: ir.Value, corners: Sequence[StaticTensors]) -> int:
    """Returns the number of elements at the middle corner, which for one profile is its opt."""
    return statistics.median_high(facts[value].size for facts in corners)


def reduced_axes(node: ir.Node, rank: int, corners: Sequence[StaticTensors]) -> set[int]:
    """Returns the axes of a reduction, or all axes where they are not known."""
    axes = data(node.inputs[1], corners) if operand(node, 1) else np.array(attribute(node, "axes", []))
    return set(range(rank)) if axes is None or not axes.size else {int(axis) % rank for axis in axes.ravel()}
