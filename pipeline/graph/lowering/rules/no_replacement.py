"""Says why no equal graph of fixed sizes exists for some nodes."""

from __future__ import annotations

from pipeline.graph.lowering.context import DeclinedError, LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule

LARGEST_K = 3840
DEPENDS_ON_DATA = "the size of its output depends on the data"


def _depends_on_data(site: LoweringContext) -> Results:
    raise DeclinedError(DEPENDS_ON_DATA)


def _sized_by_values(site: LoweringContext) -> Results:
    inputs = [value for value in site.node.inputs if value is not None]
    if all(map(site.known.at_corners, inputs)) and not site.known.at_corners(site.node.outputs[0]):
        raise DeclinedError(DEPENDS_ON_DATA)
    return None


def _top_k(site: LoweringContext) -> Results:
    counts = [int(fact.value.item()) for fact in site.known.at_corners(site.input(1)) if fact.value is not None]
    if counts and max(counts) > LARGEST_K:
        raise DeclinedError(f"its K is {max(counts)}, and TensorRT takes at most {LARGEST_K}")
    return _sized_by_values(site)


RULE = LoweringRule(
    "no_replacement",
    "",
    {
        **dict.fromkeys(("NonZero", "NonMaxSuppression", "Unique", "Compress"), _depends_on_data),
        **dict.fromkeys(("Range", "Expand", "Tile", "ConstantOfShape", "Slice", "Reshape", "Pad"), _sized_by_values),
        "TopK": _top_k,
    },
)
