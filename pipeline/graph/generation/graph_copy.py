"""Copies the nodes of a traced decoder into another graph, without the exporter's computations of shapes."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import attribute, is_op, subgraphs
from pipeline.graph.generation.tracing import CannotConvertError, DecoderTrace, Dependence, Dimension
from pipeline.graph.vision.writer import NodeWriter


def shape_operand(node: ir.Node) -> ir.Value | None:
    """Returns the input that gives a node's result its shape. A copy makes that anew."""
    return node.inputs[1] if is_op(node, "Reshape", "Expand") else None


class GraphCopy:
    """Appends copies of traced nodes to a model, under their own names, and maps each traced value to its copy."""

    def __init__(self, model: ir.Model, trace: DecoderTrace, sizes: dict[str, tuple[ir.Value, int]]) -> None:
        """`sizes` gives, for the name of each size in `CallSizes`, a tensor of the model and its axis of that size."""
        self.model, self._trace, self._sizes = model, trace, sizes
        self.write = NodeWriter(model, "fixed_cache", model.graph)
        self.copies: dict[ir.Value, ir.Value] = {}

    def value(self, traced: ir.Value) -> ir.Value:
        """Returns the copy of a value. Weights, and what is computed from them alone, are copied on first use."""
        if traced not in self.copies:
            if traced.const_value is not None:
                self.copies[traced] = self.write.editor.constant(traced.const_value, str(traced.name))
            elif (node := traced.producer()) and self._trace.dependence(traced) == Dependence.WEIGHTS:
                self.node(node, {})
        return self.copies[traced]

    def node(self, node: ir.Node, replaced: dict[ir.Value, ir.Value]) -> None:
        """Copies a node. `replaced` holds values to read instead of the copies of some of its inputs."""
        if subgraphs(node):
            raise CannotConvertError(node, "is control flow among the layers")
        shaping = shape_operand(node) if self._trace.activations(node) else None
        inputs = [
            None if value is None or value is shaping else replaced.get(value) or self.value(value)
            for value in node.inputs
        ]
        if inputs[0] and self._changes_nothing(node, inputs[0]):
            self.copies[node.outputs[0]] = inputs[0]
            return
        if shaping:
            before, after = self._trace.shape(self._trace.activations(node)[0]), self._trace.shape(node.outputs[0])
            inputs[1] = self._reshape_target(before, after) if is_op(node, "Reshape") else self._growth(before, after)
        name = self.write.editor.name
        outputs = [ir.Value(name=value.name and name(value.name), type=value.type) for value in node.outputs]
        attributes = {} if shaping else dict(node.attributes)
        self.model.graph.append(
            ir.node(node.op_type, inputs, attributes, domain=node.domain, outputs=outputs, name=name(str(node.name)))
        )
        self.model.opset_imports.setdefault(node.domain, self._trace.model.opset_imports.get(node.domain, 1))
        self.copies.update(zip(node.outputs, outputs, strict=True))

    def _changes_nothing(self, node: ir.Node, data: ir.Value) -> bool:
        if shape_operand(node) and (sources := self._trace.activations(node)):
            return self._trace.shape(sources[0]) == self._trace.shape(node.outputs[0])
        return is_op(node, "Identity") or (is_op(node, "Cast") and data.dtype == attribute(node, "to"))

    def reshape(self, value: ir.Value, before: tuple[Dimension, ...], after: tuple[Dimension, ...]) -> ir.Value:
        """Reshapes a value of the new graph from one traced shape to another."""
        return value if before == after else self.write("Reshape", value, self._reshape_target(before, after))

    def _reshape_target(self, before: tuple[Dimension, ...], after: tuple[Dimension, ...]) -> ir.Value:
        """Returns a Reshape's second input. It is a constant wherever 0 and -1 can stand for the dynamic sizes."""
        target = [
            Dimension(0) if size.sizes and before[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(after)
        ]
        if dynamic := [axis for axis, size in enumerate(target) if size.sizes]:
            target[dynamic[-1]] = Dimension(-1)
        return self._vector(target)

    def _growth(self, before: tuple[Dimension, ...], after: tuple[Dimension, ...]) -> ir.Value:
        """Returns an Expand's second input."""
        padded = (Dimension(1),) * (len(after) - len(before)) + before
        return self._vector([Dimension(1) if old == new else new for old, new in zip(padded, after, strict=True)])

    def _vector(self, dimensions: list[Dimension]) -> ir.Value:
        if not any(dimension.sizes for dimension in dimensions):
            return self.write.integers(*(dimension.factor for dimension in dimensions))
        parts = []
        for dimension in dimensions:
            part = self.write.integers(dimension.factor)
            for tensor, axis in (self._sizes[name] for name in dimension.sizes):
                size = self.write("Shape", tensor, start=axis, end=axis + 1, dtype=ir.DataType.INT64)
                part = self.write("Mul", part, size)
            parts.append(part)
        return self.write("Concat", *parts, axis=0)
