"""Finds the shapes that a graph's outputs really have, which may differ from those that its file declares.

A declaration is only a claim by the exporter. It also goes out of date when `model.constants` chooses a branch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.signature import shapes
from pipeline.core.signature.info import UNNAMED, TensorInfo
from pipeline.core.signature.shapes import Profile
from pipeline.graph.analysis import static_shapes

Sizes = tuple[int, ...]  # of one axis, at each corner of the profiles


def actual_output_shapes(
    model: ir.Model, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], profiles: Sequence[Profile]
) -> tuple[TensorInfo, ...]:
    """Returns the outputs with the shapes that follow from the inputs at each profile's min, opt and max.

    An output keeps its declared shape where its size depends on the data or on a subgraph.
    """
    if not any(tensor.dynamic or tensor.is_shape_tensor for tensor in (*inputs, *outputs)):
        return tuple(outputs)  # loading the model has checked fixed sizes already
    corners = [shapes.corner(profile, which) for profile in profiles for which in shapes.CORNERS]
    points = [point for index, point in enumerate(corners) if point not in corners[:index]]
    shape_tensors = frozenset(tensor.name for tensor in inputs if tensor.is_shape_tensor)
    try:
        at_points = [static_shapes.propagate(model, point, shape_tensors) for point in points]
    except static_shapes.ReshapeError:  # the build reports a profile that the graph cannot meet
        return tuple(outputs)
    named_sizes = {
        name: tuple(point[tensor.name][axis] for point in points)
        for tensor in inputs
        if not (tensor.is_shape_tensor or tensor.unread)
        for axis, name in enumerate(tensor.shape)
        if isinstance(name, str) and name != UNNAMED
    }

    def correct(tensor: TensorInfo, value: ir.Value) -> TensorInfo:
        actual = [tensors[value].shape for tensors in at_points if value in tensors]
        if len(actual) < len(points) or len(set(map(len, actual))) > 1:
            return tensor
        declared = tensor.shape if len(tensor.shape) == len(actual[0]) else (UNNAMED,) * len(actual[0])
        axes = zip(declared, zip(*actual, strict=True), strict=True)
        return dataclasses.replace(tensor, shape=tuple(_dimension(size, sizes, named_sizes) for size, sizes in axes))

    return tuple(map(correct, outputs, model.graph.outputs))


def _dimension(declared: int | str, sizes: Sizes, named_sizes: dict[str, Sizes]) -> int | str:
    """Chooses a number or a name for one axis. An input's name for a dimension is used only where the sizes agree."""
    if isinstance(declared, str) and named_sizes.get(declared) == sizes:
        return declared
    if len(set(sizes)) == 1:
        return sizes[0]
    if isinstance(declared, str) and declared != UNNAMED and declared not in named_sizes:
        return declared  # such as "past + 1"
    return next((name for name, others in named_sizes.items() if others == sizes), UNNAMED)
