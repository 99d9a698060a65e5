"""Writes the short safe forms that avoid a known fault in a node that TensorRT takes."""

from __future__ import annotations

from pipeline.graph.edit import DT, made_by
from pipeline.graph.faults.early_reads import JOINING_OPS
from pipeline.graph.faults.patterns import HAS_SEVERAL_ROWS, bounded_relu
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results


def _explicit_upper(ctx: LoweringContext) -> Results:
    """Write out a Trilu's default for `upper`, which TensorRT's parser takes the other way round."""
    return ctx.again(ctx.node.inputs, upper=1)


def _heads_before_grid(ctx: LoweringContext) -> Results:
    """Move an attention's heads behind its tokens before the tokens are laid out as a grid, and not after."""
    op, grid = ctx.op, ctx.input(0)  # [batch, heads, rows, columns, width]
    reshape = made_by(grid, "Reshape")
    if reshape is None or (attended := reshape.inputs[0]) is None:
        return None
    tokens = ctx.reshape(attended, ctx.dims(grid, 0, 2), [-1], ctx.dims(grid, 4))
    return ctx.reshape(op.Transpose(tokens, perm=[0, 2, 1, 3]), op.Gather(op.Shape(grid), ctx.attribute("perm")))


def _behind_activation(ctx: LoweringContext) -> Results:
    """Put an activation that changes no value before a convolution, so that it is not merged with the last one."""
    return ctx.again([ctx.op.LeakyRelu(ctx.input(0), alpha=1.0), *ctx.node.inputs[1:]])


def _with_another_axis(ctx: LoweringContext) -> Results:
    """Give an elementwise node's operands one more axis, so that it runs in a kernel of its own."""
    # TensorRT itself gives the tensors of a 1D convolution a fourth axis, so they need a fifth.
    axes = [-1] if len(ctx.analysis.shape(ctx.node.outputs[0]) or ()) > 3 else [-2, -1]
    (result,) = ctx.again([ctx.op.Unsqueeze(value, axes=axes) for value in ctx.node.inputs])
    return ctx.op.Squeeze(result, axes=axes)


def _upper_bound_first(ctx: LoweringContext) -> Results:
    """Write min(max(x, 0), high) as max(min(x, high), 0), which TensorRT does not mistake for a plain Relu."""
    if (parts := bounded_relu(ctx.node)) is None:
        return None
    source, high = parts
    return ctx.op.Max(ctx.op.Min(source, high), 0)


def _as_sum(ctx: LoweringContext) -> Results:
    """Write the product of a row vector and a matrix as a Mul and a sum."""
    op, left, right = ctx.op, ctx.input(0), ctx.input(1)
    if ctx.rank(left) > 1 and ctx.shape(left)[-2] != 1:  # the pattern has no sizes to tell a matrix from a vector
        with ctx.marked(HAS_SEVERAL_ROWS, "true"):
            return ctx.again([left, right])
    column = op.Unsqueeze(left, axes=[-1])
    rows = op.Unsqueeze(right, axes=[-3]) if ctx.rank(left) > 1 else right
    with ctx.in_fp32("sums the terms of a product"):
        total = op.ReduceSum(op.Mul(ctx.cast(column, DT.FLOAT), ctx.cast(rows, DT.FLOAT)), axes=[-2], keepdims=0)
        return ctx.cast(total, ctx.dtype(left))


EXPLICIT_UPPER = LoweringRule("explicit_upper", "the same node with upper=1 written out", {"Trilu": _explicit_upper})
HEADS_BEFORE_GRID = LoweringRule(
    "heads_before_grid", "a Transpose of the tokens before they form a grid", {"Transpose": _heads_before_grid}
)
KEPT_APART = LoweringRule(
    "kept_apart", "the same convolution behind a LeakyRelu of slope 1", {"Conv": _behind_activation}
)
UNFUSED = LoweringRule(
    "unfused", "the same node in a kernel of its own", dict.fromkeys(JOINING_OPS, _with_another_axis)
)
UPPER_BOUND_FIRST = LoweringRule(
    "upper_bound_first", "a Min and then a Max", {"Clip": _upper_bound_first, "Min": _upper_bound_first}
)
VECTOR_PRODUCTS = LoweringRule("vector_products", "a Mul and a sum, if it multiplies a vector", {"MatMul": _as_sum})
