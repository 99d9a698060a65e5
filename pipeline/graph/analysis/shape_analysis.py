"""Works out the sizes of a graph's tensors, and the values of small ones, over the whole of the profiles.

Sizes are followed at each corner. One that is the same at all of them counts as fixed, since sizes grow with the
inputs. A value must also be computed in a way that keeps that order: `n == 3` is false at 1 and at 8, yet not fixed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.static_shapes import StaticTensor
from pipeline.graph.edit import MOVEMENT_OPS, SHAPE_OPS, constant, subgraphs

_KEEPS_ORDER = MOVEMENT_OPS | {"Add", "Sub", "Mul", "Div", "Cast", "Floor", "Ceil", "Sqrt", "Max", "Min", "ReduceProd"}
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})


class ShapeAnalysis:
    def __init__(self, model: ir.Model, points: Sequence[Point], shape_tensors: frozenset[str]) -> None:
        self._opsets = model.opset_imports
        self._corners = [_inputs_at(model, point, shape_tensors) for point in points or [{}]]
        self._erratic: set[ir.Value] = set()

    def facts(self, value: ir.Value) -> list[StaticTensor]:
        """List what is known of a value at each corner of the profiles; empty unless it is known at all of them."""
        if (tensor := value.const_value) is not None and value not in self._corners[0]:
            data = tensor.numpy() if tensor.size <= static_shapes.SMALL_ELEMENTS else None
            for corner in self._corners:
                corner[value] = StaticTensor(tensor.dtype, tuple(tensor.shape.numpy()), data)
        by_corner = [corner[value] for corner in self._corners if value in corner]
        return by_corner if len(by_corner) == len(self._corners) else []

    def shape(self, value: ir.Value) -> tuple[int | None, ...] | None:
        """Return a value's shape, with None for a size that varies; None alone if even its rank is not known."""
        shapes = [fact.shape for fact in self.facts(value)]
        if len({len(shape) for shape in shapes}) != 1:
            return None
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))

    def fixed(self, value: ir.Value) -> np.ndarray | None:
        if value.const_value is not None:
            return constant(value)
        by_corner = [fact.value for fact in self.facts(value)]
        if not by_corner or value in self._erratic or (first := by_corner[0]) is None:
            return None
        same = all(data is not None and np.array_equal(data, first) for data in by_corner[1:])
        return first.astype(self.facts(value)[0].dtype.numpy()) if same else None

    def learn(self, node: ir.Node) -> None:
        """Work out a node's outputs. Its inputs and its subgraphs come first."""
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type == "If":
            self._learn_branches(node)
        elif not subgraphs(node) and all(self.facts(value) for value in inputs):
            for corner in self._corners:
                with contextlib.suppress(static_shapes.ReshapeError):  # as in a branch that these shapes never take
                    corner.update(static_shapes.step(node, corner, self._opsets))
            if not self._keeps_order(node, inputs):
                self._erratic.update(node.outputs)
        for value in node.outputs:
            if value.type is None and (facts := self.facts(value)):
                value.type = ir.TensorType(facts[0].dtype)
        if any(value.type is None for value in node.outputs) and all(value.type for value in inputs):
            _infer_types(node, self._opsets)

    def share(self, source: ir.Value, target: ir.Value) -> None:
        """Let what holds for one value hold for an equal one."""
        target.type = target.type or source.type
        for corner, fact in zip(self._corners, self.facts(source), strict=False):
            corner[target] = fact
        if source in self._erratic:
            self._erratic.add(target)

    def _learn_branches(self, node: ir.Node) -> None:
        branches = [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
        assert node.inputs[0] is not None
        condition = self.fixed(node.inputs[0])
        for value, *results in zip(node.outputs, *(branch.outputs for branch in branches), strict=True):
            value.type = value.type or results[0].type
            if condition is not None:
                self.share(results[bool(condition.item())], value)
                continue
            for corner, one, other in zip(self._corners, *map(self.facts, results), strict=False):
                if one.shape == other.shape:
                    corner[value] = StaticTensor(one.dtype, one.shape)

    def _keeps_order(self, node: ir.Node, inputs: list[ir.Value]) -> bool:
        if node.op_type in SHAPE_OPS or all(self.facts(value)[0].value is None for value in inputs):
            return True
        if self._erratic.intersection(inputs):
            return False
        if node.op_type in _KEEPS_ORDER or all(self.fixed(value) is not None for value in inputs):
            return True
        if node.op_type not in _COMPARISONS:
            return False
        pairs = [(one.value, other.value) for one, other in zip(*map(self.facts, inputs), strict=True)]
        sides = [np.sign(np.subtract(a, b, dtype=float)) for a, b in pairs if a is not None and b is not None]
        return all(np.array_equal(side, sides[0]) for side in sides)


def _inputs_at(model: ir.Model, point: Point, shape_tensors: frozenset[str]) -> static_shapes.StaticTensors:
    facts = {}
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            continue
        if value.name in shape_tensors and value.name in point:
            data = np.array(point[value.name], value.type.dtype.numpy()).reshape([-1] * len(value.shape))
            facts[value] = StaticTensor(value.type.dtype, data.shape, data)
        elif value.name in point:
            facts[value] = StaticTensor(value.type.dtype, tuple(point[value.name]))
        elif value.shape.is_static():
            facts[value] = StaticTensor(value.type.dtype, value.shape.numpy())
    return facts


def _infer_types(node: ir.Node, opsets: dict[str, int]) -> None:
    """Infer a node's element types. They need no sizes, so they are known behind a data-dependent size too."""
    types = {str(value.name): onnx.TypeProto() for value in node.inputs if value is not None}
    for value in node.inputs:
        if value is not None and value.type is not None:
            ir.serde.serialize_type_into(types[str(value.name)], value.type)
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    for value in node.outputs:
        if value.type is None and value.name in inferred:
            value.type = ir.serde.deserialize_type_proto_for_type(inferred[value.name])
