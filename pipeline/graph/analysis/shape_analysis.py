"""Tells which sizes of a graph's tensors, and which values of small ones, are fixed over the whole of the profiles.

Sizes are followed at each corner. One that is the same at all of them counts as fixed, since sizes grow with the
inputs. A value must also be a monotonic function of the sizes: `n == 3` is false at 1 and at 8, yet not fixed.
"""

from __future__ import annotations

import contextlib
import copy
import statistics
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.static_shapes import StaticTensor
from pipeline.graph.analysis.type_inference import infer_missing_types
from pipeline.graph.edit import MOVEMENT_OPS, SHAPE_OPS, all_values, attribute, constant, is_op, operand, subgraphs

Sizes = tuple[int | None, ...]  # None for a size that varies
_MONOTONIC = MOVEMENT_OPS | {"Add", "Sub", "Mul", "Div", "Cast", "Floor", "Ceil", "Sqrt", "Max", "Min", "ReduceProd"}
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


class ShapeAnalysis:
    """Holds the shapes and small values of a model's tensors at each corner of the profiles.

    A new one knows only the inputs and constants, and a pass that edits the graph calls `learn` on each node.
    """

    def __init__(self, model: ir.Model, points: Sequence[Point], shape_tensors: frozenset[str]) -> None:
        self._opsets = model.opset_imports
        self.corners = [static_shapes.inputs_at(model, point, shape_tensors) for point in points or [{}]]
        self._not_monotonic: set[ir.Value] = set()

    @classmethod
    def of_main_graph(cls, model: ir.Model, points: Sequence[Point], shape_tensors: frozenset[str]) -> ShapeAnalysis:
        """Analyses every node that depends on no subgraph, and leaves the model as it is."""
        analysis = cls(model, points, shape_tensors)
        analysis.corners = [static_shapes.propagate(model, point, shape_tensors) for point in points or [{}]]
        for node in model.graph:
            if analysis._can_follow(node) and not analysis._is_monotonic(node):
                analysis._not_monotonic.update(node.outputs)
        return analysis

    def for_clone(self, clone: ir.Model) -> ShapeAnalysis:
        """Returns this analysis for a clone of its model, which is far quicker than analysing the clone."""
        values, analysis = {value.name: value for value in all_values(clone.graph)}, copy.copy(self)
        analysis.corners = [{values[old.name]: tensor for old, tensor in corner.items()} for corner in self.corners]
        analysis._not_monotonic = {values[old.name] for old in self._not_monotonic}
        return analysis

    def at_corners(self, value: ir.Value | None) -> list[StaticTensor]:
        """Lists what is known of a value at each corner of the profiles; empty unless it is known at all of them."""
        if value is not None and value.const_value is not None and value not in self.corners[0]:
            for corner in self.corners:
                corner[value] = StaticTensor.of_constant(value.const_value)
        tensors = [corner[value] for corner in self.corners if value in corner]
        return tensors if len(tensors) == len(self.corners) else []

    def shape(self, value: ir.Value | None) -> Sizes | None:
        """Returns a value's shape, with None for a size that varies; None alone if even its rank is not known."""
        shapes = [tensor.shape for tensor in self.at_corners(value)]
        if len({len(shape) for shape in shapes}) != 1:
            return None
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))

    def fixed(self, value: ir.Value | None) -> np.ndarray | None:
        """Returns the data of a constant, or of a small tensor that is the same for all inputs; otherwise None."""
        if value is None or value.const_value is not None:
            return constant(value)
        tensors = self.at_corners(value)
        if not tensors or value in self._not_monotonic or (first := tensors[0].value) is None:
            return None
        same = all(tensor.value is not None and np.array_equal(tensor.value, first) for tensor in tensors[1:])
        return first.astype(tensors[0].dtype.numpy()) if same else None

    def typical_size(self, value: ir.Value) -> int:
        """Returns the number of elements at the middle corner, which for one profile is its opt."""
        return statistics.median_high(tensor.size for tensor in self.at_corners(value))

    def one_axis_slice(self, node: ir.Node) -> tuple[int, slice] | None:
        """Returns the axis, which may be negative, and the range of a Slice that goes forwards along one axis."""
        if not is_op(node, "Slice"):
            return None
        arrays = [
            self.fixed(value) if (value := operand(node, index)) else np.array([default])
            for index, default in enumerate((0, 0, 0, 1), start=1)
        ]
        numbers = [int(array[0]) for array in arrays if array is not None and array.shape == (1,)]
        if len(numbers) < 4 or numbers[3] < 1:
            return None
        start, end, axis, step = numbers
        return axis, slice(start, end, step)

    def reduced_axes(self, node: ir.Node, rank: int) -> set[int]:
        """Returns the axes of a reduction, or all axes where they are not known."""
        axes = self.fixed(node.inputs[1]) if operand(node, 1) else np.array(attribute(node, "axes", []))
        return set(range(rank)) if axes is None or not axes.size else {int(axis) % rank for axis in axes.ravel()}

    def learn(self, node: ir.Node) -> None:
        """Works out a node's outputs, and gives them types where they have none. Its subgraphs come first."""
        if node.op_type == "If":
            self._learn_branches(node)
        elif self._can_follow(node):
            for corner in self.corners:
                with contextlib.suppress(static_shapes.ReshapeError):  # as in a branch that these shapes never take
                    corner.update(static_shapes.step(node, corner, self._opsets))
            if not self._is_monotonic(node):
                self._not_monotonic.update(node.outputs)
        for value in node.outputs:
            if value.type is None and (tensors := self.at_corners(value)):
                value.type = ir.TensorType(tensors[0].dtype)
        infer_missing_types(node, self._opsets)

    def share(self, source: ir.Value, target: ir.Value) -> None:
        """Lets what holds for one value hold for an equal one."""
        target.type = target.type or source.type
        for corner, tensor in zip(self.corners, self.at_corners(source), strict=False):
            corner[target] = tensor
        if source in self._not_monotonic:
            self._not_monotonic.add(target)

    def forget(self, values: Collection[ir.Value]) -> None:
        """Drops what is known of values whose shapes an edit has changed."""
        for corner in self.corners:
            for value in values:
                corner.pop(value, None)

    def _can_follow(self, node: ir.Node) -> bool:
        return not subgraphs(node) and all(map(self.at_corners, filter(None, node.inputs)))

    def _learn_branches(self, node: ir.Node) -> None:
        branches = [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
        condition = self.fixed(node.inputs[0])
        for value, *results in zip(node.outputs, *(branch.outputs for branch in branches), strict=True):
            value.type = value.type or results[0].type
            if condition is not None:
                self.share(results[bool(condition.item())], value)
                continue
            for corner, one, other in zip(self.corners, *map(self.at_corners, results), strict=False):
                if one.shape == other.shape:
                    corner[value] = StaticTensor(one.dtype, one.shape)

    def _is_monotonic(self, node: ir.Node) -> bool:
        """Tells whether results that agree at all corners also agree between them."""
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type in SHAPE_OPS or all(self.at_corners(value)[0].value is None for value in inputs):
            return True
        if self._not_monotonic.intersection(inputs):
            return False
        if node.op_type in _MONOTONIC or all(self.fixed(value) is not None for value in inputs):
            return True
        if node.op_type not in _COMPARISONS:
            return False
        pairs = [(one.value, other.value) for one, other in zip(*map(self.at_corners, inputs), strict=True)]
        sides = [np.sign(np.subtract(a, b, dtype=float)) for a, b in pairs if a is not None and b is not None]
        return all(np.array_equal(side, sides[0]) for side in sides)
