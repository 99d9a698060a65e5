"""Frees a batch size that a file fixes: in its inputs and outputs, and in the constants that repeat it inside."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.static_shapes import StaticTensor, StaticTensors
from pipeline.graph.edit import DT, SHAPE_OPS, Editor, attribute, constant, operand, prune, subgraphs

BATCH = "batch"
_PROBE = 7  # a second batch is this many times the saved one; the axes that grow with it hold the batch


def saved_batch(inputs: Sequence[TensorInfo]) -> tuple[dict[str, int], int]:
    """Returns the batch axis of each input that has one, and the batch that the file was saved for."""
    if axes := shapes.batch_axes(inputs):
        return axes, 1
    first = next((tensor.shape[0] for tensor in inputs if len(tensor.shape) > 1), None)
    if not isinstance(first, int):
        raise InputError("model.free_batch: no input has a batch dimension.", "leave it out.")
    return {tensor.name: 0 for tensor in inputs if len(tensor.shape) > 1 and tensor.shape[0] == first}, first


def free(model: ir.Model, inputs: Sequence[TensorInfo]) -> None:
    """Makes the batch dynamic, in place. It goes by shapes alone, so its result must be tested."""
    axes, size = saved_batch(inputs)
    edit = _Edit(model, inputs, axes, size)
    for node in list(model.graph):
        edit.visit(node)
    for value in model.graph.inputs:
        if value.name in axes and isinstance(value.shape and value.shape[axes[value.name]], int):
            value.shape = _with_batch(value, axes[value.name])
    for value in model.graph.outputs:
        if value.shape is not None and (axis := edit.batch_axis(value)) is not None:
            value.shape = _with_batch(value, axis)
    prune(model)


def _with_batch(value: ir.Value, axis: int) -> ir.Shape:
    assert value.shape is not None
    return ir.Shape([BATCH if index == axis else size for index, size in enumerate(value.shape)])


class _Edit:
    """Follows shapes at two batch sizes side by side, and mends each node at which the larger one would be lost."""

    def __init__(self, model: ir.Model, inputs: Sequence[TensorInfo], axes: dict[str, int], size: int) -> None:
        self._model, self._editor, self._size = model, Editor(model), size
        self._batched = {value for value in model.graph.inputs if value.name in axes}
        self._carrier = next(value for value in model.graph.inputs if value.name in axes)
        self._carrier_axis = axes[str(self._carrier.name)]

        def point(batch: int) -> shapes.Point:
            sized = {
                tensor.name: shapes.with_size(tensor.shape, axes[tensor.name], batch)
                if tensor.name in axes
                else tensor.shape
                for tensor in inputs
            }
            return {name: shape for name, shape in sized.items() if all(isinstance(n, int) for n in shape)}  # type: ignore[misc]

        self._saved = static_shapes.propagate(model, point(size))
        self._grown: StaticTensors = {value: fact for value, fact in self._saved.items() if value.is_initializer()}
        large = point(size * _PROBE)
        self._grown |= {
            value: StaticTensor(value.dtype, large[value.name])
            for value in model.graph.inputs
            if value.dtype and value.name in large
        }

    def batch_axis(self, value: ir.Value | None) -> int | None:
        """Returns the axis of a value that holds the batch.

        Where sizes are not known, as behind another dynamic dimension, it is taken to be the first.
        """
        if value is None:
            return None
        if value not in self._saved or value not in self._grown:
            return 0 if value in self._batched else None
        pairs = zip(self._saved[value].shape, self._grown[value].shape, strict=False)
        return next((axis for axis, (small, large) in enumerate(pairs) if small != large), None)

    def visit(self, node: ir.Node) -> None:
        inner = (value for graph in subgraphs(node) for member in graph.all_nodes() for value in member.inputs)
        if node.op_type not in SHAPE_OPS and not self._batched.isdisjoint((*node.inputs, *inner)):
            self._batched.update(node.outputs)
            mend = {"Reshape": self._reshape, "Resize": self._resize, "Concat": self._concat}.get(node.op_type)
            if mend and not node.domain:
                mend(node)
        self._follow(node)

    def _follow(self, node: ir.Node) -> None:
        for value in node.inputs:
            if value is not None and value not in self._grown and value.const_value is not None:
                self._grown[value] = StaticTensor(
                    value.const_value.dtype, tuple(value.const_value.shape.numpy()), constant(value)
                )
        if not subgraphs(node) and all(value is None or value in self._grown for value in node.inputs):
            with contextlib.suppress(static_shapes.ReshapeError):  # the check of the profiles' shapes reports it
                self._grown.update(static_shapes.step(node, self._grown, self._model.opset_imports))

    def _add(self, op: str, inputs: list[ir.Value], before: ir.Node, **attributes: object) -> ir.Value:
        dtype = DT.INT64 if op == "Shape" else None
        value = self._editor.add(op, inputs, before, name=f"{before.name}/batch/{op}", dtype=dtype, **attributes)
        self._follow(value.producer() or before)
        return value

    def _sizes_with_batch(self, rest: Sequence[int], node: ir.Node) -> ir.Value:
        axis = self._editor.integers([self._carrier_axis], f"{node.name}/batch_axis")
        batch = self._add("Gather", [self._add("Shape", [self._carrier], node), axis], node)
        return self._add("Concat", [batch, self._editor.integers(rest, f"{node.name}/sizes")], node, axis=0)

    def _fixed(self, value: ir.Value | None) -> list[int] | None:
        """Returns the numbers in a tensor of sizes, if they do not follow the batch."""
        arrays = [facts[value].value if value in facts else None for facts in (self._saved, self._grown)]
        small, large = (None if array is None else array.tolist() for array in arrays)
        return small if small == large else None

    def _reshape(self, node: ir.Node) -> None:
        data, result = node.inputs[0], self._saved.get(node.outputs[0])
        if not (target := self._fixed(operand(node, 1))) or (axis := self.batch_axis(data)) is None:
            return
        if result is None or data not in self._saved:
            freed = [0, *target[1:]] if target[0] == self._size else target
        else:  # the batch goes to the first axis that has as many elements before it
            before = math.prod(self._saved[data].shape[:axis])
            place = next((i for i in range(len(result.shape)) if math.prod(result.shape[:i]) == before), 0)
            freed = list(shapes.with_size(result.shape, place, -1))
        if freed != target:
            node.replace_input_with(1, self._editor.integers(freed, f"{node.name}/shape"))

    def _resize(self, node: ir.Node) -> None:
        sizes = self._fixed(operand(node, 3))
        if sizes and sizes[0] == self._size and self.batch_axis(node.inputs[0]) == 0 and not attribute(node, "axes"):
            node.replace_input_with(3, self._sizes_with_batch(sizes[1:], node))

    def _concat(self, node: ir.Node) -> None:
        """Repeats a constant that is joined to each sample, such as a class token."""
        for index, value in enumerate(node.inputs):
            fact = self._saved.get(value) if value and value not in self._batched else None
            alone = fact and len(fact.shape) > 1 and fact.shape[0] == 1 and self.batch_axis(value) is None
            if value and fact and alone and attribute(node, "axis") % len(fact.shape) and self._size == 1:
                sizes = self._sizes_with_batch(fact.shape[1:], node)
                node.replace_input_with(index, self._add("Expand", [value, sizes], node))
