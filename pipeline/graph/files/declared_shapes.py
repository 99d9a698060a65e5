"""Drops declared shapes that onnxruntime must not trust: stale ones, and sizes of 0."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from pipeline.graph.edit import all_nodes, skeleton

_OPEN = "input size "


def drop_if_stale(model: ir.Model) -> bool:
    """Forget the shapes of inner tensors and outputs if one gives a number that the inputs contradict, or if an input
    has a size of 0, which the profile may replace. Returns whether it did."""
    values = [value for node in all_nodes(model.graph) for value in node.outputs if value.shape is not None]
    shapes = [value.shape for value in values]
    for value in values:
        value.shape = None
    if free_zeros(model.graph.inputs):
        return True
    inferred = _inferred(model) if values else {}
    is_stale = any(
        isinstance(declared, int) and (size.dim_param.startswith(_OPEN) or size.dim_value not in (0, declared))
        for value, shape in zip(values, shapes, strict=True)
        for declared, size in zip(shape or (), inferred.get(str(value.name), ()), strict=False)
    )
    for value, shape in zip(values, shapes, strict=True):
        value.shape = None if is_stale else shape
    return is_stale


def free_zeros(values: Iterable[ir.Value]) -> bool:
    """Makes each size of 0 in these inputs or outputs dynamic. Returns whether there was one."""
    empty = [value for value in values if not value.is_initializer() and 0 in (value.shape or ())]
    for value in empty:
        value.shape = ir.Shape([None if size == 0 else size for size in value.shape or ()])
    return bool(empty)


def _inferred(model: ir.Model) -> dict[str, list[onnx.TensorShapeProto.Dimension]]:
    proto = skeleton(model)
    sizes = [size for value in proto.graph.input for size in value.type.tensor_type.shape.dim]
    for index, size in enumerate(sizes):
        if size.dim_value <= 0:
            size.dim_param = f"{_OPEN}{size.dim_param or index}"
    try:
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {value.name: list(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.output)}
