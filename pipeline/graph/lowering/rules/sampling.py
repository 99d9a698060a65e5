"""Replaces RoiAlign and DeformConv, which are plugins in classic TensorRT, by a GridSample at computed points."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import DeclinedError, LoweringContext, LoweringRule, Results

_COORDINATES = "works on coordinates"


def _sampled(ctx: LoweringContext, images: ir.Value, rows: ir.Value, columns: ir.Value) -> ir.Value:
    """Take bilinear samples at pixel positions of [batch, a, b], with zeros outside the image."""
    op = ctx.op
    sizes = ctx.cast(op.Gather(op.Shape(images), [3, 2]), DT.FLOAT)
    pixels = op.Concat(op.Unsqueeze(columns, axes=[3]), op.Unsqueeze(rows, axes=[3]), axis=3)
    grid = op.Sub(op.Div(op.Add(op.Mul(pixels, 2), 1), sizes), 1)
    return ctx.cast(op.GridSample(ctx.cast(images, DT.FLOAT), grid), ctx.dtype(images))


def _roi_axis(ctx: LoweringContext, boxes: ir.Value, axis: int, bins: int, samples: int) -> tuple[ir.Value, ir.Value]:
    """Return positions of [boxes, bins x samples] in the image, and which of them count. Axis 2 is y, and 3 is x."""
    op = ctx.op
    centred = (
        ctx.attribute("coordinate_transformation_mode", "half_pixel" if ctx.opsets[""] >= 16 else "") == "half_pixel"
    )
    start, end = (op.Gather(boxes, [index - axis], axis=1) for index in (3, 5))
    extent = op.Sub(end, start) if centred else op.Max(op.Sub(end, start), 1)
    shares = (np.arange(bins * samples, dtype=np.float32) + 0.5) / (bins * samples)
    at = op.Add(op.Sub(start, 0.5 if centred else 0), op.Mul(extent, shares))
    size = ctx.cast(ctx.dims(ctx.input(0), axis, axis + 1), DT.FLOAT)
    counts = op.And(op.GreaterOrEqual(at, -1), op.LessOrEqual(at, size))
    return op.Min(op.Max(at, 0), op.Sub(size, 1)), counts


def _roi_align(ctx: LoweringContext) -> Results:
    op, x, samples = ctx.op, ctx.input(0), ctx.attribute("sampling_ratio", 0)
    if samples <= 0 or ctx.attribute("mode", "avg") != "avg":
        raise DeclinedError("its replacement needs mode=avg and a sampling_ratio above 0")
    height, width, channels = ctx.attribute("output_height", 1), ctx.attribute("output_width", 1), ctx.size(x, 1)
    with ctx.in_fp32(_COORDINATES):
        boxes = op.Mul(ctx.cast(ctx.input(1), DT.FLOAT), ctx.attribute("spatial_scale", 1.0))
        rows, row_counts = _roi_axis(ctx, boxes, 2, height, samples)
        columns, column_counts = _roi_axis(ctx, boxes, 3, width, samples)
        # The images are stacked into one tall one, so that no box needs a copy of its image. A row of zeros
        # follows each, or a sample on its edge would take in an infinity from the next image.
        x = op.Pad(x, [0, 0, 0, 0, 0, 0, 1, 0])
        tall = ctx.reshape(op.Transpose(x, perm=[1, 0, 2, 3]), [1, channels, -1], ctx.dims(x, 3))
        tops = op.Mul(op.Unsqueeze(ctx.cast(ctx.input(2), DT.INT64), axes=[1]), ctx.dims(x, 2, 3))
        rows, columns = op.Unsqueeze(op.Add(rows, ctx.cast(tops, DT.FLOAT)), axes=[2]), op.Unsqueeze(columns, axes=[1])
        whole = op.Concat(ctx.dims(boxes, 0, 1), [height * samples, width * samples], axis=0)
        points = [
            ctx.reshape(op.Expand(positions, whole), [1, -1, height * width * samples**2])
            for positions in (rows, columns)
        ]
        values = ctx.reshape(_sampled(ctx, tall, *points), [channels, -1, height * samples, width * samples])
    values = op.Where(op.And(op.Unsqueeze(row_counts, axes=[2]), op.Unsqueeze(column_counts, axes=[1])), values, 0)
    means = op.AveragePool(values, kernel_shape=[samples] * 2, strides=[samples] * 2)
    return op.Transpose(means, perm=[1, 0, 2, 3])


def _deform_conv(ctx: LoweringContext) -> Results:
    op, (x, weights, offsets) = ctx.op, map(ctx.input, range(3))
    if ctx.rank(x) != 4:
        raise DeclinedError("its replacement takes only images of two dimensions")
    filters, per_group, *kernel = ctx.sizes(weights)
    groups, channels, taps = ctx.attribute("offset_group", 1), ctx.size(x, 1), kernel[0] * kernel[1]
    strides, dilations = ctx.attribute("strides", [1, 1]), ctx.attribute("dilations", [1, 1])
    with ctx.in_fp32(_COORDINATES):
        shifts = ctx.reshape(ctx.cast(offsets, DT.FLOAT), [-1, taps, 2], ctx.dims(offsets, 2))
        positions = []
        for axis, within in enumerate(np.indices(kernel).reshape(2, taps, 1, 1)):
            corner = ctx.reshape(op.Mul(ctx.count(offsets, 2 + axis), strides[axis]), [-1] + [1] * (1 - axis))
            regular = op.Add(corner, within * dilations[axis] - ctx.attribute("pads", [0] * 4)[axis])
            moved = op.Add(op.Gather(shifts, axis, axis=2), ctx.cast(regular, DT.FLOAT))
            positions.append(ctx.reshape(moved, [0, 0, -1]))
        values = _sampled(ctx, ctx.reshape(x, [-1, channels // groups], ctx.dims(x, 2)), *positions)
    if mask := ctx.optional(4):
        values = op.Mul(values, ctx.reshape(mask, ctx.dims(values, 0, 1), [1, taps, -1]))
    columns = ctx.reshape(values, [-1, channels * taps], ctx.dims(offsets, 2))
    flat = ctx.reshape(weights, [filters, per_group * taps, 1, 1])
    return op.Conv(columns, flat, ctx.optional(3), group=ctx.attribute("group", 1))


RULE = LoweringRule(
    "sampling", "a GridSample at computed positions", {"RoiAlign": _roi_align, "DeformConv": _deform_conv}
)
