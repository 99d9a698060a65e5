"""Defines a lowering rule, and the context in which it reads the node to replace and writes the new nodes.

New nodes go straight into the graph, before the old one. If the rule then declines, nothing reads them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.core.units import GIB, format_size
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import DT, KEEP_FP32, MOVEMENT_OPS, Editor, all_nodes, attribute, operand

LARGEST_TENSOR_BYTES = 2 * GIB
Operand = ir.Value | np.ndarray | np.generic | float | Sequence[float] | None
Results = ir.Value | Sequence[ir.Value | None] | None  # None where a rule does not apply
ANY = "*"


@dataclass(frozen=True)
class LoweringRule:
    """Holds the functions that write one family of replacements, and its name in reports."""

    name: str
    becomes: str  # completes "it was replaced by ..."
    # By operator, with its domain in front; ANY for a function that looks at every node.
    replacements: Mapping[str, Callable[[LoweringContext], Results]]
    # Whether a node must go although the back end has not named it, given the names that it has.
    claims: Callable[[ir.Node, Collection[str]], bool] | None = None


def operator_of(node: ir.Node) -> str:
    """Return a node's operator, with its domain in front unless it is a standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


class DeclinedError(Exception):
    """Says that a rule is meant for a node but cannot replace it. The message tells the user why."""


class OldOpsetError(Exception):
    """Says that a replacement needs an operator from a later opset than the model's."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


class Operators:
    """Writes nodes, as in `op.ReduceSum(x, axes=[1])`. A keyword is an attribute or an input, by the opset."""

    def __init__(self, ctx: LoweringContext) -> None:
        self._ctx = ctx

    def __getattr__(self, op: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **keywords: self._ctx.write(op, inputs, keywords)[0]


class LoweringContext:
    """Gives a rule the node to replace, the shapes around it, and a way to write the new nodes.

    A method that needs a type, a size or a value raises DeclinedError where that is not fixed.
    """

    def __init__(
        self, node: ir.Node, editor: Editor, analysis: ShapeAnalysis, visit: Callable[[ir.Node], list[ir.Value]]
    ) -> None:
        self.node, self.analysis, self.op = node, analysis, Operators(self)
        self.opsets = editor.model.opset_imports
        self._editor, self._visit = editor, visit
        self._marks: dict[str, str] = {key: text for key, text in node.metadata_props.items() if key == KEEP_FP32}

    def input(self, index: int) -> ir.Value:
        if (value := operand(self.node, index)) is None:
            raise DeclinedError(f"its input {index} is missing")
        return value

    def optional(self, index: int) -> ir.Value | None:
        return operand(self.node, index)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def is_read(self, output: int) -> bool:
        return any(value.uses() or value.is_graph_output() for value in self.node.outputs[output : output + 1])

    def dtype(self, value: ir.Value) -> ir.DataType:
        if value.dtype is None:
            raise DeclinedError(f"the type of '{value.name}' is not known")
        return value.dtype

    def shape(self, value: ir.Value) -> tuple[int | None, ...]:
        if (shape := self.analysis.shape(value)) is None:
            raise DeclinedError(f"the shape of '{value.name}' is not known when the engine is built")
        return shape

    def rank(self, value: ir.Value) -> int:
        return len(self.shape(value))

    def size(self, value: ir.Value, axis: int) -> int:
        if (size := self.shape(value)[axis]) is None:
            sizes = [tensor.shape[axis] for tensor in self.analysis.at_corners(value)]
            raise DeclinedError(
                f"its replacement needs one size for axis {axis} of '{value.name}', "
                f"which goes from {min(sizes)} to {max(sizes)} in the profiles"
            )
        return size

    def sizes(self, value: ir.Value, start: int = 0) -> list[int]:
        return [self.size(value, axis) for axis in range(self.rank(value))[start:]]

    def fixed(self, value: ir.Value) -> np.ndarray:
        """Return the data of a constant, which may be weights of any size that the graph only rearranges or casts."""
        if (data := self._rearranged_constant(value)) is None:
            raise DeclinedError(f"its replacement needs '{value.name}' to be a constant")
        return data

    def _rearranged_constant(self, value: ir.Value) -> np.ndarray | None:
        node, data = value.producer(), self.analysis.fixed(value)
        if data is not None or node is None or node.op_type not in MOVEMENT_OPS | {"Cast"}:
            return data
        arrays = {}
        for source in filter(None, node.inputs):
            if (array := self._rearranged_constant(source)) is None:
                return None
            arrays[str(source.name)] = array
        return dict(zip(node.outputs, static_shapes.evaluate(node, arrays, self.opsets), strict=False)).get(value)

    def afford(self, size_bytes: int) -> None:
        """Decline if a tensor of this size is over the limit, and far larger than any that the node already has."""
        around = [value for value in (*self.node.inputs, *self.node.outputs) if value is not None]
        if size_bytes > LARGEST_TENSOR_BYTES and all(
            size_bytes > 8 * tensor.size_bytes for value in around for tensor in self.analysis.at_corners(value)
        ):
            raise DeclinedError(
                f"its replacement would need a tensor of {format_size(size_bytes)}, "
                f"and the limit is {format_size(LARGEST_TENSOR_BYTES)}"
            )

    def in_fp32(self, reason: str) -> contextlib.AbstractContextManager[None]:
        """Keep the nodes that are written in this block in fp32 when the rest of the model is narrowed."""
        return self.marked(KEEP_FP32, reason)

    @contextlib.contextmanager
    def marked(self, key: str, text: str) -> Iterator[None]:
        """Add this entry to the metadata of the nodes that are written in this block."""
        before, self._marks = self._marks, self._marks | {key: text}
        try:
            yield
        finally:
            self._marks = before

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """Add a constant. Python's numbers become float32 or int64 unless `dtype` is given."""
        array = np.asarray(data, dtype.numpy() if dtype else None)
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            array = array.astype({"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype))
        return self._editor.constant(array, f"{self.node.name}/constant")

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.op.Cast(value, to=int(dtype))

    def dims(self, value: ir.Value, start: int = 0, end: int | None = None) -> ir.Value:
        """Return part of a shape as a tensor, for sizes that may vary."""
        return self.op.Slice(self.op.Shape(value), [start], [np.iinfo(np.int32).max if end is None else end])

    def count(self, value: ir.Value, axis: int) -> ir.Value:
        """Return 0, 1, 2, ... along an axis whose size may vary."""
        return self.op.Range(0, self.op.Gather(self.op.Shape(value), axis), 1)

    def reshape(self, value: ir.Value, *parts: ir.Value | Sequence[int]) -> ir.Value:
        """Reshape to a shape that is joined from lists and from `dims`."""
        pieces = [part if isinstance(part, ir.Value) else self.constant(part, DT.INT64) for part in parts]
        return self.op.Reshape(value, pieces[0] if len(pieces) == 1 else self.op.Concat(*pieces, axis=0))

    def slice(self, value: ir.Value, axis: int, start: int, end: int | None = None, step: int = 1) -> ir.Value:
        return self.op.Slice(value, [start], [np.iinfo(np.int32).max if end is None else end], [axis], [step])

    def again(self, inputs: Sequence[Operand], outputs: int | None = None, **changes: Any) -> list[ir.Value]:
        """Write the node's own operator, on other inputs or with other attributes."""
        attributes = dict(self.node.attributes) | changes
        return self.write(self.node.op_type, inputs, attributes, outputs or len(self.node.outputs), self.node.domain)

    def write(
        self, op: str, inputs: Sequence[Operand], keywords: Mapping[str, Any], outputs: int = 1, domain: str = ""
    ) -> list[ir.Value]:
        """Add a node, or only its results where those are constant. Numbers take the type of their neighbours."""
        formal = _formal_inputs(op, domain, self.opsets.get(domain, 1))
        operands = list(inputs)
        attributes = {key: argument for key, argument in keywords.items() if argument is not None}
        for index, (name, _) in enumerate(formal):
            if name in attributes:
                argument = attributes.pop(name)
                operands += [None] * (index + 1 - len(operands))
                operands[index] = argument.value if isinstance(argument, ir.Attr) else argument
        while operands and operands[-1] is None:
            operands.pop()
        groups = [formal[min(index, len(formal) - 1)][1] if formal else "" for index in range(len(operands))]
        typed = {
            group: argument for group, argument in zip(groups, operands, strict=True) if isinstance(argument, ir.Value)
        }
        values = [
            argument
            if argument is None or isinstance(argument, ir.Value)
            else self.constant(argument, self.dtype(typed[group]) if group in typed else None)
            for group, argument in zip(groups, operands, strict=True)
        ]
        name = self._editor.name(f"{self.node.name}/{op}")
        results = [ir.Value(name=self._editor.name(f"{name}_out")) for _ in range(outputs)]
        node = ir.node(op, values, attributes, domain=domain, outputs=results, name=name)
        node.metadata_props.update(self._marks)
        self.node.prepend(node)
        results = self._visit(node)
        for tensor in (tensor for value in results for tensor in self.analysis.at_corners(value)):
            self.afford(tensor.size_bytes)
        return self._folded(node) or results

    def _folded(self, node: ir.Node) -> list[ir.Value]:
        """Return constants for all of a new node's outputs, or none if they cannot be computed now."""
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") or not all(
            map(self.analysis.at_corners, node.outputs)
        ):
            return []
        constants = [self.analysis.fixed(value) for value in node.outputs]
        inputs = [value for value in node.inputs if value is not None]
        if (
            any(data is None for data in constants)
            and inputs
            and all(value.const_value is not None for value in inputs)
        ):
            arrays = {str(value.name): self.fixed(value) for value in inputs}
            if self.analysis.at_corners(node.outputs[0])[0].size <= sum(array.size for array in arrays.values()):
                constants = list(static_shapes.evaluate(node, arrays, self.opsets))
        if any(data is None for data in constants):
            return []
        return [self.constant(data, value.dtype) for value, data in zip(node.outputs, constants, strict=False)]

    def adopt(self, graph: ir.Graph) -> list[ir.Value]:
        """Move a branch's nodes here, under their own names. Returns its outputs."""
        ends = [ir.node("Identity", [value]) for value in graph.outputs]  # these follow a node that is replaced
        graph.outputs.clear()
        graph.remove(nodes := list(graph))
        self.node.prepend(nodes)
        for node in nodes:
            self._visit(node)
        results = [value for end in ends for value in end.inputs if value is not None]
        for end in ends:
            end.resize_inputs(0)
        return results

    def inline(self, graph: ir.Graph, arguments: Sequence[ir.Value | None] = ()) -> list[ir.Value]:
        """Write a subgraph's nodes here, with these values for its inputs. Returns its outputs."""
        values: dict[ir.Value | None, Any] = dict(zip(graph.inputs, arguments, strict=False))
        values |= {value: self.constant(self.fixed(value)) for value in graph.initializers.values()}
        for node in graph:
            if node.op_type == "Constant":
                results = [self._lifted(node)]
            else:
                attributes = {
                    name: self._rebound(attr.value, values) if attr.type == ir.AttributeType.GRAPH else attr
                    for name, attr in node.attributes.items()
                }
                inputs = [values.get(value, value) for value in node.inputs]
                count = max(index + 1 for index, value in enumerate(node.outputs) if value.name)
                results = self.write(node.op_type, inputs, attributes, count, node.domain)
            values.update(zip(node.outputs, results, strict=False))
        return [values.get(value, value) for value in graph.outputs]

    def _rebound(self, graph: ir.Graph, values: Mapping[ir.Value | None, ir.Value | None]) -> ir.Graph:
        """Make a copy that reads `values` from outside, under new names."""
        copy = graph.clone(allow_outer_scope_values=True)
        for node in list(all_nodes(copy)):
            node.name = self._editor.name(f"{self.node.name}/{node.op_type}")
            node.metadata_props.update(self._marks)
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, values.get(value, value))
            for value in node.outputs:
                value.name = value.name and self._editor.name(f"{node.name}_out")
            if node.op_type == "Constant":
                self._editor.replace(node.outputs[0], self._lifted(node))
        for value in copy.inputs:
            value.name = self._editor.name(f"{self.node.name}/{value.name}")
        return copy

    def _lifted(self, node: ir.Node) -> ir.Value:
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        assert tensor is not None
        return self.constant(tensor.numpy())


@functools.cache
def _formal_inputs(op: str, domain: str, opset: int) -> list[tuple[str, str]]:
    """List the name and the type variable of each input."""
    if not onnx.defs.has(op, domain):
        return []
    if not onnx.defs.has(op, opset, domain):
        newest = onnx.defs.onnx_opset_version()
        raise OldOpsetError(next(version for version in range(opset, newest + 1) if onnx.defs.has(op, version, domain)))
    return [(formal.name, formal.type_str) for formal in onnx.defs.get_schema(op, opset, domain).inputs]
