"""Writes a run of nodes as expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, all_values

Sizes = Sequence[int | ir.SymbolicDim | None]
_COMPARISONS = ("Greater", "Less", "Equal")


class NodeWriter:
    """Adds nodes at one place in a model, with a common prefix to their names."""

    def __init__(self, model: ir.Model, prefix: str, place: ir.Node | ir.Graph) -> None:
        self.model, self.editor, self._prefix, self._place = model, Editor(model), prefix, place

    def __call__(self, op: str, *inputs: ir.Value | float | np.ndarray | None, **attributes: Any) -> ir.Value:
        """Adds a node. A number becomes a constant of the type that the operator computes in."""
        typed = [value for value in (inputs[1:] if op == "Where" else inputs) if isinstance(value, ir.Value)]
        dtype = typed[0].dtype if typed else DT.FLOAT
        assert dtype is not None
        values = [value if isinstance(value, ir.Value | None) else self.constant(value, dtype) for value in inputs]
        attributes.setdefault("dtype", DT.BOOL if op in _COMPARISONS else dtype)
        return self.editor.add(op, values, self._place, name=f"{self._prefix}/{op}", **attributes)

    def constant(self, data: float | Sequence[float] | np.ndarray, dtype: ir.DataType = DT.FLOAT) -> ir.Value:
        return self.editor.constant(np.asarray(data, dtype.numpy()), f"{self._prefix}/constant")

    def integers(self, *values: int) -> ir.Value:
        return self.constant(values, DT.INT64)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, dtype=dtype, to=int(dtype))

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        return self("Slice", value, self.integers(start), self.integers(end), self.integers(axis))

    def reshape(self, value: ir.Value, *sizes: int) -> ir.Value:
        """Reshapes to these sizes behind the batch axis."""
        return self("Reshape", value, self.integers(0, *sizes))

    def largest(self, value: ir.Value, axis: int) -> ir.Value:
        """Returns the maximum along an axis, which stays with size 1."""
        return self._reduce("ReduceMax", value, axis)

    def total(self, value: ir.Value, axis: int) -> ir.Value:
        """Returns the sum along an axis, which stays with size 1."""
        return self._reduce("ReduceSum", value, axis)

    def mean(self, value: ir.Value, axis: int) -> ir.Value:
        """Returns the mean along an axis, which stays with size 1."""
        return self._reduce("ReduceMean", value, axis)

    def _reduce(self, op: str, value: ir.Value, axis: int) -> ir.Value:
        inputs, attributes = self.editor.axes(op, [axis], f"{self._prefix}/constant")
        return self(op, value, *inputs, **attributes, keepdims=1)

    def pad(self, rows: ir.Value, more: int, filling: float) -> ir.Value:
        """Lengthens each row of [batch, length] by `more`, if that is positive."""
        return self("Pad", rows, self.integers(0, 0, 0, more), filling) if more > 0 else rows

    def top(self, value: ir.Value, count: int, axis: int = 1) -> tuple[ir.Value, ir.Value]:
        """Returns the largest values along an axis, in order, and their indices."""
        values = self("TopK", value, self.integers(count), axis=axis)
        node = values.producer()
        assert node is not None
        node.resize_outputs(2)
        indices = node.outputs[1]
        indices.name, indices.dtype = self.editor.name(f"{node.name}_indices"), DT.INT64
        return values, indices

    def output(self, name: str) -> ir.Value:
        return next(value for value in self.model.graph.outputs if value.name == name)

    def give(self, source: ir.Value, outputs: Mapping[str, tuple[ir.Value, Sizes]]) -> None:
        """Make these the only outputs. Each has the batch axis of `source`, and then its own sizes."""
        graph = self.model.graph
        batch = source.shape[0] if source.shape else None
        graph.outputs.clear()
        for value in list(all_values(graph)):
            if value.name in outputs:
                value.name = self.editor.name(f"{value.name}_inner")
        for name, (value, sizes) in outputs.items():
            value.name, value.shape = name, ir.Shape([batch, *sizes])
            graph.outputs.append(value)
