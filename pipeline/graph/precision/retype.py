"""Changes the float type that nodes compute in, and casts only where neighbours disagree."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.graph.edit import (
    FLOATS,
    SHAPE_OPS,
    Editor,
    all_graphs,
    all_nodes,
    attribute,
    floats,
    is_float,
    prune,
    set_attribute,
    subgraphs,
)

Choice = Callable[[ir.Node], ir.DataType | None]
_TAKES_ANY_TYPE = SHAPE_OPS | {"Cast"}
_HAS_DTYPE = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "EyeLike", "Bernoulli")


def own_type(node: ir.Node) -> ir.DataType | None:
    """Returns the float type that a node computes in; None if it has none, or takes any."""
    values = floats(node.outputs) or ([] if node.op_type in _TAKES_ANY_TYPE else floats(node.inputs))
    return values[0].dtype if values else None


@functools.cache
def _allowed(op: str, domain: str, opset: int, side: str, index: int, dtype: ir.DataType) -> bool:
    if op == "Resize" and side == "inputs" and index > 0:  # coordinates, whatever the schema allows
        return dtype == ir.DataType.FLOAT
    try:
        formal = getattr(onnx.defs.get_schema(op, opset, domain), side)
    except onnx.defs.SchemaError:
        return False
    return bool(formal) and f"tensor({dtype.name.lower()})" in formal[min(index, len(formal) - 1)].types


def _accepts(model: ir.Model, node: ir.Node, side: str, index: int, dtype: ir.DataType) -> bool:
    return _allowed(node.op_type, node.domain, model.opset_imports.get(node.domain, 1), side, index, dtype)


def supports(model: ir.Model, node: ir.Node, dtype: ir.DataType) -> bool:
    """Says whether ONNX lets the node compute in this type. Unknown types and sequences rule that out."""
    if any(
        value and value.name and not isinstance(value.type, ir.TensorType) for value in (*node.inputs, *node.outputs)
    ):
        return False
    side = "outputs" if floats(node.outputs) else "inputs"
    index = next((index for index, value in enumerate(getattr(node, side)) if is_float(value)), None)
    return index is not None and _accepts(model, node, side, index, dtype)


def retype(model: ir.Model, choose: Choice, *, io: ir.DataType | None = None, keep_casts: bool = False) -> None:
    """Gives each node the type that `choose` returns, unless that is None. Inputs and outputs become `io`, if set."""
    editor = Editor(model)
    nodes = list(all_nodes(model.graph))
    targets = {node: dtype for node in nodes if (dtype := choose(node)) and supports(model, node, dtype)}
    borders = {graph: targets[node] for node in targets for graph in subgraphs(node)} | {model.graph: io}
    input_types = [
        (
            node,
            index,
            targets[node] if node in targets and _accepts(model, node, "inputs", index, targets[node]) else value.dtype,
        )
        for node in nodes
        if node.op_type not in _TAKES_ANY_TYPE
        for index, value in enumerate(node.inputs)
        if value is not None and is_float(value)
    ]
    output_types = [
        (value, borders.get(graph) or value.dtype)
        for graph in all_graphs(model.graph)
        for value in dict.fromkeys(floats(graph.outputs))
    ]
    for graph, border in borders.items():
        for value in floats(graph.inputs):
            value.type = ir.TensorType(border) if border else value.type
    for node, dtype in targets.items():
        _set_type(model, node, dtype)

    @functools.cache
    def as_type(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value.const_value is not None:
            return editor.constant(_converted(value.const_value, dtype), f"{value.name}_{dtype.short_name()}")
        return editor.cast(value, dtype)

    for node, index, new_type in input_types:
        node.replace_input_with(index, as_type(node.inputs[index], new_type))
    for value, new_type in output_types:
        if value.dtype != new_type:
            editor.take_output(value, as_type(value, new_type))
    if not keep_casts:
        _drop_idle_casts(editor, nodes)
    prune(model)


def _set_type(model: ir.Model, node: ir.Node, dtype: ir.DataType) -> None:
    for index, value in enumerate(node.outputs):
        if is_float(value) and _accepts(model, node, "outputs", index, dtype):
            value.type = ir.TensorType(dtype)
    if not floats(node.outputs):
        return
    if node.op_type == "Cast":
        set_attribute(node, "to", int(dtype))
    elif node.op_type == "ConstantOfShape":
        fill = attribute(node, "value")
        set_attribute(node, "value", ir.tensor((fill.numpy() if fill else np.zeros(1)).astype(dtype.numpy())))
    elif node.op_type in _HAS_DTYPE:
        set_attribute(node, "dtype", int(dtype))
    elif node.op_type == "DequantizeLinear" and attribute(node, "output_dtype"):
        set_attribute(node, "output_dtype", int(dtype))


def _converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Converts a tensor only as it is written, so that a second copy of all the weights never exists."""

    def convert() -> ir.TensorProtocol:
        with np.errstate(over="ignore"):
            return ir.tensor(np.asarray(tensor.numpy().astype(dtype.numpy())), dtype)

    return ir.LazyTensor(convert, dtype, ir.Shape(tensor.shape.numpy()))


def _drop_idle_casts(editor: Editor, nodes: list[ir.Node]) -> None:
    for node in nodes:
        source, result = (node.inputs[0], node.outputs[0]) if node.op_type == "Cast" else (None, None)
        if source and result and source.dtype in FLOATS and source.dtype == result.dtype:
            editor.replace(result, source)
