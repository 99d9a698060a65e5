"""Replaces GridSample by gathers of the neighbouring pixels and their weighted sum.

An infinite coordinate lies outside the image like any other large one. A NaN counts as -1, as it does in PyTorch.
"""

from __future__ import annotations

import functools
import itertools
import math

import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

# No coordinate beyond this reaches the image, however small that is, and float32 holds its position in any image.
_FAR = 1024.0


def _finite(ctx: LoweringContext, grid: ir.Value) -> ir.Value:
    op = ctx.op
    if ctx.attribute("padding_mode") == "reflection":  # an infinity is reflected to no place in particular
        return op.Where(op.Less(op.Abs(grid), math.inf), grid, -1)
    return op.Where(op.IsNaN(grid), -1, op.Clip(grid, -_FAR, _FAR))


def _position(ctx: LoweringContext, unit: ir.Value, size: int) -> ir.Value:
    """Convert a coordinate that runs from -1 to 1 into a position in pixels."""
    op, padding = ctx.op, ctx.attribute("padding_mode", "zeros")
    low, span = (0.0, size - 1.0) if ctx.attribute("align_corners") else (-0.5, float(size))
    offset = op.Mul(op.Add(unit, 1), span / 2)
    if padding == "reflection" and span:
        within = op.Sub(offset, op.Mul(op.Floor(op.Div(offset, 2 * span)), 2 * span))
        offset = op.Sub(span, op.Abs(op.Sub(within, span)))
    at = op.Add(offset, low)
    return at if padding == "zeros" else op.Clip(at, 0, size - 1)


def _kernel(ctx: LoweringContext, distance: ir.Value) -> ir.Value:
    """Weigh a pixel by its distance. The cubic kernel is Keys', with a = -0.75 as ONNX has it."""
    op = ctx.op
    if "cubic" not in ctx.attribute("mode", ""):
        return op.Sub(1, distance)
    inner = op.Add(op.Mul(op.Mul(op.Sub(op.Mul(distance, 1.25), 2.25), distance), distance), 1)
    beyond = op.Sub(distance, 2)
    return op.Where(op.Less(distance, 1), inner, op.Mul(op.Mul(op.Mul(beyond, beyond), op.Sub(distance, 1)), -0.75))


def _neighbours(ctx: LoweringContext, at: ir.Value, size: int, stride: int) -> list[tuple[ir.Value, ir.Value]]:
    """List the pixels next to a position along one axis: the offset in the flat image, and a weight, 0 outside."""
    op, neighbours = ctx.op, []
    mode = ctx.attribute("mode", "linear")
    steps = range(-1, 3) if "cubic" in mode else range(2)
    for pixel in [op.Round(at)] if mode == "nearest" else [op.Add(op.Floor(at), step) for step in steps]:
        inside = op.Clip(pixel, 0, size - 1)
        weight = 1 if mode == "nearest" else _kernel(ctx, op.Abs(op.Sub(at, pixel)))
        counts = ctx.cast(op.Less(op.Abs(op.Sub(inside, pixel)), 0.5), DT.FLOAT)
        neighbours.append((op.Mul(ctx.cast(inside, DT.INT32), stride), op.Mul(counts, weight)))
    return neighbours


def _weighted(ctx: LoweringContext, pixels: ir.Value, weights: ir.Value) -> ir.Value:
    """Multiply pixels by their weights. A weight of 0 gives 0 even where the pixel is infinite."""
    return ctx.op.Where(ctx.op.Equal(weights, 0), 0, ctx.op.Mul(pixels, ctx.cast(weights, ctx.dtype(pixels))))


def _sample(ctx: LoweringContext) -> Results:
    op, x, grid = ctx.op, ctx.input(0), ctx.input(1)
    is_cubic = "cubic" in ctx.attribute("mode", "")
    if is_cubic and ctx.attribute("padding_mode", "zeros") != "zeros":
        raise DeclinedError("its replacement has the cubic mode only with zero padding")
    sizes, axes = ctx.sizes(x, 2), []
    with ctx.in_fp32("works on coordinates"):
        points = ctx.reshape(_finite(ctx, ctx.cast(grid, DT.FLOAT)), [0, 1, -1, len(sizes)])
        for axis, size in enumerate(sizes):  # the grid lists them last to first
            at = _position(ctx, op.Gather(points, len(sizes) - 1 - axis, axis=3), size)
            axes.append(_neighbours(ctx, at, size, math.prod(sizes[axis + 1 :])))
        corners = [zip(*corner, strict=True) for corner in itertools.product(*axes)]
        taps = [(functools.reduce(op.Add, offsets), functools.reduce(op.Mul, weights)) for offsets, weights in corners]
    flat, channels = ctx.reshape(x, [0, 0, -1]), op.Concat([1], ctx.dims(x, 1, 2), [1], axis=0)
    terms = [
        _weighted(ctx, op.GatherElements(flat, op.Expand(offsets, channels), axis=2), weights)
        for offsets, weights in taps
    ]
    return ctx.reshape(functools.reduce(op.Add, terms), ctx.dims(x, 0, 2), ctx.dims(grid, 1, -1))


def _without_mode_name(ctx: LoweringContext) -> Results:
    """Leave a linear mode to the default, which needs no name. The cubic mode has to be gathered."""
    return _sample(ctx) if ctx.attribute("mode") == "cubic" else ctx.again(ctx.node.inputs, mode=None)


def _on_finite_grid(ctx: LoweringContext) -> Results:
    with ctx.in_fp32("works on coordinates"):
        grid = _finite(ctx, ctx.input(1))
    return ctx.again([ctx.input(0), grid])


ON_FINITE_GRID = LoweringRule(
    "finite_grid", "a GridSample whose coordinates are clamped", {"GridSample": _on_finite_grid}
)
BY_DEFAULT_MODE = LoweringRule(
    "default_mode", "a sampling with no mode for the parser to misread", {"GridSample": _without_mode_name}
)
RULE = LoweringRule(
    "grid_sample", "gathers of the neighbouring pixels, and their weighted sum", {"GridSample": _sample}
)
