"""Carries in wider types the integers that TensorRT has only at a model's borders, or not at all.

A replacement still ends in a Cast to the narrow type. Whatever reads that Cast is replaced in its turn, and takes the
wide value from before it, so the Cast stays only where it makes an output of the model.
"""

from __future__ import annotations

from collections.abc import Collection

import ml_dtypes
import onnx_ir as ir

from pipeline.graph.edit import DT, MOVEMENT_OPS, SHAPE_OPS, made_by, subgraphs
from pipeline.graph.lowering.rule import ANY, DeclinedError, LoweringContext, LoweringRule, Results

WIDER = {
    **dict.fromkeys((DT.INT4, DT.UINT4, DT.INT8, DT.UINT8, DT.INT16, DT.UINT16), DT.INT32),
    **dict.fromkeys((DT.UINT32, DT.UINT64), DT.INT64),
}
_LOSSLESS = "lossless_cast"
_ABSENT = (DT.INT16, DT.UINT16, DT.UINT32, DT.UINT64)
_BYTES = (DT.INT8, DT.UINT8)  # TensorRT casts these to and from floats only
_OVERFLOWS = frozenset({"Add", "Sub", "Mul", "Neg", "Abs", "Div", "Pow", "Sum", "ReduceSum", "ReduceProd", "CumSum"})
# int64 holds uint64's upper half as negative numbers, which these do not mind.
_IGNORES_SIGN = MOVEMENT_OPS | SHAPE_OPS | {"Add", "Sub", "Mul", "Equal"}


def limits(dtype: ir.DataType) -> tuple[int, int]:
    """Return the least and the greatest value of an integer type."""
    info = ml_dtypes.iinfo(dtype.numpy())
    return int(info.min), int(info.max)


def _carrier(value: ir.Value | None) -> ir.Value | None:
    node = made_by(value, "Cast")
    if node is None or _LOSSLESS not in node.metadata_props:
        return None
    return _carrier(node.inputs[0]) or node.inputs[0]


def reads_carried(node: ir.Node) -> bool:
    """Tell whether a node reads an integer tensor that is already carried in a wider type."""
    return _LOSSLESS not in node.metadata_props and any(_carrier(value) for value in node.inputs)


def _claims(node: ir.Node, refused: Collection[str]) -> bool:
    """Claim the nodes of a type that TensorRT lacks, since its parser refuses that without naming a node."""
    created = [*node.outputs, *(value for value in node.inputs if value is not None and value.is_initializer())]
    is_absent = _LOSSLESS not in node.metadata_props and any(value.dtype in _ABSENT for value in created)
    return is_absent or reads_carried(node)


def widened(ctx: LoweringContext, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Return the same numbers in a type that can be computed with."""
    if value.const_value is not None:
        return ctx.constant(ctx.fixed(value).astype(dtype.numpy()))
    source = _carrier(value) or value
    return ctx.cast(ctx.cast(source, DT.FLOAT) if source.dtype in _BYTES else source, dtype)


def narrowed(ctx: LoweringContext, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Cast whole numbers to a narrow type that can hold them."""
    if dtype not in WIDER:
        return ctx.cast(value, dtype)
    with ctx.marked(_LOSSLESS, "true"):
        return ctx.cast(ctx.cast(value, DT.FLOAT) if dtype in _BYTES else value, dtype)


def wrapped(ctx: LoweringContext, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Cast integers to a narrow type, wrapping round those that overflow it."""
    if dtype.bitwidth < ctx.dtype(value).bitwidth:
        low, high = limits(dtype)
        value = ctx.op.Add(ctx.op.Mod(ctx.op.Sub(value, low), high - low + 1), low)
    return narrowed(ctx, value, dtype)


def _cast(ctx: LoweringContext) -> Results:
    source, target = ctx.input(0), ctx.dtype(ctx.node.outputs[0])
    if _LOSSLESS in ctx.node.metadata_props:
        return None
    if target in WIDER:
        return wrapped(ctx, widened(ctx, source, DT.INT32 if source.dtype in _BYTES else DT.INT64), target)
    if source.dtype == DT.UINT64 and target.is_floating_point() and _carrier(source):
        signed = widened(ctx, source, DT.FLOAT)
        with ctx.in_fp32("holds a uint64"):
            return ctx.cast(ctx.op.Where(ctx.op.Less(signed, 0), ctx.op.Add(signed, 2.0**64), signed), target)
    if _carrier(source) or (source.dtype in _BYTES and target != DT.FLOAT):
        return widened(ctx, source, target)
    return None


def _widen(ctx: LoweringContext) -> Results:
    node = ctx.node
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
    if node.domain or subgraphs(node) or not types & set(WIDER) or "Quantize" in node.op_type:
        return None
    if DT.UINT64 in types and node.op_type not in _IGNORES_SIGN:
        raise DeclinedError("it computes in uint64, which no type of TensorRT's can hold")
    wider = dict.fromkeys(WIDER, DT.FLOAT) if node.op_type in ("MaxPool", "Resize") else WIDER
    if node.op_type == "Resize" and ctx.attribute("mode", "nearest") != "nearest":
        raise DeclinedError("ONNX does not say how interpolated integers are rounded")
    inputs = [
        widened(ctx, value, wider[value.dtype]) if value and value.dtype in wider else value for value in node.inputs
    ]
    results = ctx.again(inputs)
    if any(value.type is None or value.dtype in WIDER for value in results):  # the operator is tied to its type
        return None
    fit = wrapped if node.op_type in _OVERFLOWS else narrowed
    return [
        fit(ctx, new, old.dtype) if old.dtype in WIDER else new for old, new in zip(node.outputs, results, strict=True)
    ]


RULE = LoweringRule("integers", "the same arithmetic in a wider integer type", {"Cast": _cast, ANY: _widen}, _claims)
