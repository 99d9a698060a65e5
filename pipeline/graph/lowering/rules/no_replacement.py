"""Says why no equal graph of fixed sizes exists for some nodes."""

from __future__ import annotations

from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

LARGEST_K = 3840
DEPENDS_ON_DATA = "the size of its output depends on the data"


def _depends_on_data(ctx: LoweringContext) -> Results:
    raise DeclinedError(DEPENDS_ON_DATA)


def _sized_by_values(ctx: LoweringContext) -> Results:
    inputs = [value for value in ctx.node.inputs if value is not None]
    if all(map(ctx.analysis.at_corners, inputs)) and not ctx.analysis.at_corners(ctx.node.outputs[0]):
        raise DeclinedError(DEPENDS_ON_DATA)
    return None


def _top_k(ctx: LoweringContext) -> Results:
    counts = [int(tensor.value.item()) for tensor in ctx.analysis.at_corners(ctx.input(1)) if tensor.value is not None]
    if counts and max(counts) > LARGEST_K:
        raise DeclinedError(f"its K is {max(counts)}, and TensorRT takes at most {LARGEST_K}")
    return _sized_by_values(ctx)


RULE = LoweringRule(
    "no_replacement",
    "",
    {
        **dict.fromkeys(("NonZero", "NonMaxSuppression", "Unique", "Compress"), _depends_on_data),
        **dict.fromkeys(("Range", "Expand", "Tile", "ConstantOfShape", "Slice", "Reshape", "Pad"), _sized_by_values),
        "TopK": _top_k,
    },
)
