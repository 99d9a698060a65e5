"""Shows on a CPU what low precision does to a graph.

onnxruntime's CPU provider computes fp16 graphs in fp32 and so hides overflow. The simulation computes in fp32 and
rounds each low-precision tensor through a pair of Casts. `products` adds what kernels lose while they sum.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, MOVEMENT_OPS, Editor, all_nodes, attribute, constant, floats, operand, prune
from pipeline.graph.precision import products, rounding, step_products
from pipeline.graph.precision.retype import own_type, retype

_LOW = (DT.FLOAT16, DT.BFLOAT16)
_TF32 = "built_with_tf32"  # a key of a model's metadata


def declare_tf32(model: ir.Model) -> None:
    """Records that a graph will be built with TF32 on, if it has no narrow type that would show this."""
    if not any(own_type(node) in _LOW for node in all_nodes(model.graph)):
        model.metadata_props[_TF32] = "true"


def simulation(model: ir.Model, *, kernels: bool = True) -> ir.Model:
    """Returns an fp32 copy, inputs and outputs included, that rounds wherever the model stores a narrower float.

    With `kernels`, its products also err as they do on a GPU.
    """
    step_products.remove(copy := model.clone())
    nodes = list(all_nodes(copy.graph)) if kernels else []
    narrow_sums = [node for node in nodes if products.sums_in_fp16(node)]
    tf32 = [node for node in nodes if products.runs_in_tf32(node)]
    _round_weights_once(copy)
    computed = [value for node in all_nodes(copy.graph) if node.op_type not in MOVEMENT_OPS for value in node.outputs]
    rounded = {value: value.dtype for value in floats([*copy.graph.inputs, *computed]) if value.dtype in _LOW}
    is_narrow = rounded or any(own_type(node) in _LOW for node in all_nodes(copy.graph))
    if not is_narrow and not (tf32 and _TF32 in copy.metadata_props):
        return copy
    retype(copy, lambda node: DT.FLOAT, io=DT.FLOAT, keep_casts=True)
    editor = Editor(copy)
    for value, dtype in rounded.items():
        if dtype and value.dtype == DT.FLOAT and (value.uses() or value.is_graph_output()):
            narrow = editor.cast(value, dtype)
            editor.replace(value, editor.cast(narrow, DT.FLOAT), keep=narrow.producer())
    for node in tf32:  # an engine with any narrower type is built with TF32 on
        if node.graph is not None:
            products.round_operands_to_tf32(editor, node)
    for node in narrow_sums:
        if node.graph is not None:
            products.add_summation_error(editor, node)
    return copy


def _round_weights_once(model: ir.Model) -> None:
    """Puts the result in place of each symmetric Q/DQ pair on weights, which would else run in every inference."""
    pairs = [(first, node) for node in model.graph if (first := _quantizer_of_weights(node))]
    if not pairs:
        return
    editor = Editor(model)
    for first, second in pairs:
        weights, scale, stored = first.inputs[0], constant(first.inputs[1]), first.outputs[0].dtype
        assert weights and weights.const_value is not None and scale is not None and stored
        tensor = weights.const_value
        compute = functools.partial(_through_pair, tensor, scale, attribute(first, "axis", 1), stored)
        lazy = ir.LazyTensor(compute, tensor.dtype, ir.Shape(tensor.shape.numpy()))
        editor.replace(second.outputs[0], editor.constant(lazy, f"{weights.name}_rounded"))
    prune(model)


def _quantizer_of_weights(node: ir.Node) -> ir.Node | None:
    first = node.inputs[0].producer() if node.op_type == "DequantizeLinear" and node.inputs[0] else None
    if first is None or first.op_type != "QuantizeLinear" or first.inputs[1:] != node.inputs[1:]:
        return None
    zero, plain = constant(operand(first, 2)), {*first.attributes, *node.attributes} <= {"axis"}
    suits = (
        plain
        and attribute(first, "axis") == attribute(node, "axis")
        and all(value and value.const_value is not None for value in first.inputs)
        and first.outputs[0].dtype in (DT.INT8, DT.FLOAT8E4M3FN)
    )
    return first if suits and zero is not None and not zero.astype(np.float32).any() else None


def _through_pair(tensor: ir.TensorProtocol, scale: np.ndarray, axis: int, stored: ir.DataType) -> ir.TensorProtocol:
    array, scale = tensor.numpy(), scale.astype(np.float32)
    scale = rounding.along(scale, axis, array.ndim) if scale.size > 1 else scale.reshape(())
    return ir.tensor(np.asarray(rounding.through(array, scale, stored)).astype(array.dtype), tensor.dtype)
