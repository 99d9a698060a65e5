"""Replaces a Resize that antialiases, crops or keeps its aspect ratio by weighted gathers at fixed sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pipeline.graph.lowering import sparse_maps
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results

_CROPS = "tf_crop_and_resize"
_WHOLE = (0.0, 1.0)


@dataclass(frozen=True)
class Stretch:
    """Describes how a Resize changes one axis."""

    axis: int
    before: int
    after: int
    scale: float
    region: tuple[float, float]


def _stretches(ctx: LoweringContext) -> list[Stretch]:
    """List the axes that change. The others may have any size."""
    x, result = ctx.input(0), ctx.node.outputs[0]
    axes = [axis % ctx.rank(x) for axis in ctx.attribute("axes") or range(ctx.rank(x))]
    regions = [_WHOLE] * len(axes)
    if ctx.attribute("coordinate_transformation_mode") == _CROPS:
        regions = [(start, end) for start, end in ctx.fixed(ctx.input(1)).reshape(2, -1).T.tolist()]
    policy, scales = ctx.attribute("keep_aspect_ratio_policy", "stretch"), None
    if (sizes := ctx.optional(3)) is None:
        scales = ctx.fixed(ctx.input(2)).tolist()
    elif policy != "stretch":
        ratios = [size / ctx.size(x, axis) for axis, size in zip(axes, ctx.fixed(sizes).tolist(), strict=True)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
    ctx.shape(result)
    corners, stretches = list(zip(ctx.analysis.at_corners(x), ctx.analysis.at_corners(result), strict=True)), []
    for index, axis in enumerate(axes):
        stays = scales[index] == 1 if scales else all(one.shape[axis] == other.shape[axis] for one, other in corners)
        if not stays or regions[index] != _WHOLE:
            before, after = ctx.size(x, axis), ctx.size(result, axis)
            stretches.append(Stretch(axis, before, after, scales[index] if scales else after / before, regions[index]))
    return stretches


def _sources(mode: str, stretch: Stretch) -> np.ndarray:
    """Compute where in the input each output lies."""
    at, last = np.arange(stretch.after, dtype=float), stretch.before - 1
    if mode == _CROPS:
        start, end = stretch.region
        return start * last + (end - start) * last * (at / (stretch.after - 1) if stretch.after > 1 else at + 0.5)
    if mode == "align_corners":
        return at * last / max(stretch.after - 1, 1)
    if mode == "pytorch_half_pixel" and stretch.after == 1:
        return at
    if mode in ("asymmetric", "tf_half_pixel_for_nn"):
        return (at if mode == "asymmetric" else at + 0.5) / stretch.scale
    centring = (stretch.before - stretch.after / stretch.scale) / 2 if mode == "half_pixel_symmetric" else 0
    return centring + (at + 0.5) / stretch.scale - 0.5


def _nearest(rounding: str, sources: np.ndarray) -> np.ndarray:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor)(sources + shift)[:, None]


def _filter(ctx: LoweringContext, stretch: Stretch, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_cubic, a = ctx.attribute("mode") == "cubic", ctx.attribute("cubic_coeff_a", -0.75)
    narrowing = min(stretch.scale, 1.0) if ctx.attribute("antialias") else 1.0
    reach = math.ceil((2 if is_cubic else 1) / narrowing)
    indices = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    far = np.abs(indices - sources[:, None]) * narrowing
    weights = np.maximum(1 - far, 0)
    if is_cubic:
        inner, outer = ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
        weights = np.where(far <= 1, inner, np.where(far < 2, outer, 0))
    if ctx.attribute("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < stretch.before))
    totals = weights.sum(1, keepdims=True)
    return indices, weights / np.where(totals == 0, 1, totals)


def _resize(ctx: LoweringContext) -> Results:
    value, mode = ctx.input(0), ctx.attribute("coordinate_transformation_mode", "half_pixel")
    if not ctx.dtype(value).is_floating_point():
        return None
    outside = []
    for stretch in sorted(
        _stretches(ctx), key=lambda stretch: stretch.scale
    ):  # shrinking first keeps the tensors small
        sources = _sources(mode, stretch)
        if ctx.attribute("mode", "nearest") == "nearest":
            indices = _nearest(ctx.attribute("nearest_mode", "round_prefer_floor"), sources)
            weights = np.ones(indices.shape)
        else:
            indices, weights = _filter(ctx, stretch, sources)
        value = sparse_maps.weighted(ctx, value, stretch.axis, indices, weights)
        if mode == _CROPS:
            outside.append(sparse_maps.along(ctx, (sources < 0) | (sources > stretch.before - 1), value, stretch.axis))
    for mask in outside:
        value = ctx.op.Where(mask, ctx.attribute("extrapolation_value", 0.0), value) if mask.any() else value
    return value


RULE = LoweringRule("resize", "weighted gathers along each axis", {"Resize": _resize})
