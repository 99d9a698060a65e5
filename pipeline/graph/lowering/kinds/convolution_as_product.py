"""Writes a convolution as one matrix product of its weights with shifted copies of its input (im2col).

TensorRT-RTX honours the TF32 flag in matrix products and not in convolutions, so this form gives true fp32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.lowering.rule import Kind
from pipeline.graph.lowering.site import DeclinedError, Results, Site


def _spans(site: Site, kernel: Sequence[int]) -> list[int]:
    """Return the distance from the kernel's first tap to its last, along each axis."""
    dilations = site.attribute("dilations", [1] * len(kernel))
    return [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]


def _padded(site: Site, image: ir.Value, pads: Sequence[int]) -> ir.Value:
    half = len(pads) // 2
    return site.op.Pad(image, [0, 0, *pads[:half], 0, 0, *pads[half:]]) if any(pads) else image


def _padded_to_same_size(site: Site, image: ir.Value, kernel: Sequence[int], strides: Sequence[int]) -> ir.Value:
    op = site.op
    unreached = op.Mod(op.Sub(site.dims(image, 2), 1), strides)  # the pixels after the last window's first
    total = op.Max(op.Sub(_spans(site, kernel), unreached), 0)
    lesser = op.Div(total, 2)
    greater = op.Sub(total, lesser)
    before, after = (lesser, greater) if site.attribute("auto_pad") == "SAME_UPPER" else (greater, lesser)
    return op.Pad(image, op.Concat([0, 0], before, [0, 0], after, axis=0))


def _correlate(
    site: Site, image: ir.Value, weights: ir.Value, shape: Sequence[int], strides: Sequence[int]
) -> ir.Value:
    """Convolve an image that is padded already. `shape` is that of the weights, as Conv takes them."""
    op, groups, (filters, channels, *kernel) = site.op, site.attribute("group", 1), shape
    rank, depth = len(kernel), channels * math.prod(kernel)
    dilations = site.attribute("dilations", [1] * rank)
    patches = site.reshape(image, [0, groups, channels], site.dims(image, 2))
    for axis, span in enumerate(_spans(site, kernel)):
        if span or strides[axis] > 1:
            starts = range(0, span + 1, dilations[axis])
            shifted = [site.slice(patches, 3 + axis, start, start - span or None, strides[axis]) for start in starts]
            patches = op.Concat(*shifted, axis=2)
    # Each Concat puts its taps outermost, so the last axis of the kernel varies slowest and the channel fastest.
    rows = site.reshape(op.Transpose(weights, perm=[0, *range(rank + 1, 0, -1)]), [1, groups, -1, depth])
    product = op.MatMul(rows, site.reshape(patches, [0, groups, depth, -1]))
    result = site.reshape(product, [0, filters], site.dims(patches, 3))
    return op.Add(result, site.reshape(bias, [1, filters] + [1] * rank)) if (bias := site.optional(2)) else result


def _convolution(site: Site) -> Results:
    image, weights = site.input(0), site.input(1)
    shape = site.sizes(weights)
    strides = site.attribute("strides", [1] * len(shape[2:]))
    if site.attribute("auto_pad", "NOTSET").startswith("SAME"):
        image = _padded_to_same_size(site, image, shape[2:], strides)
    else:
        image = _padded(site, image, site.attribute("pads", []))
    return _correlate(site, image, weights, shape, strides)


def _transposed(site: Site) -> Results:
    """Spread the pixels out with zeros between them, then convolve with the mirrored kernel."""
    if site.attribute("output_shape") or site.attribute("auto_pad", "NOTSET").startswith("SAME"):
        raise DeclinedError("its padding depends on a size that varies in the profiles")
    op, image, weights, groups = site.op, site.input(0), site.input(1), site.attribute("group", 1)
    channels, per_group, *kernel = site.sizes(weights)
    rank = len(kernel)
    strides, extras = site.attribute("strides", [1] * rank), site.attribute("output_padding", [0] * rank)
    for axis, stride in enumerate(strides, start=2):
        if stride > 1:
            ends = [stride - 1 if index == axis + 1 else 0 for index in range(rank + 3)]
            spread = op.Pad(op.Unsqueeze(image, axes=[axis + 1]), [0] * (rank + 3) + ends)
            image = site.reshape(spread, [0] * axis + [-1], site.dims(image, axis + 1))
    crops, spans = site.attribute("pads", [0] * 2 * rank), _spans(site, kernel)
    before = [spans[axis] - crops[axis] for axis in range(rank)]
    after = [spans[axis] - crops[rank + axis] + extras[axis] - (strides[axis] - 1) for axis in range(rank)]
    taps = math.prod(kernel)
    mirrored = op.Gather(site.reshape(weights, [groups, -1, per_group, taps]), list(reversed(range(taps))), axis=3)
    shape = [groups * per_group, channels // groups, *kernel]
    weights = site.reshape(op.Transpose(mirrored, perm=[0, 2, 1, 3]), shape)
    return _correlate(site, _padded(site, image, before + after), weights, shape, [1] * rank)


KIND = Kind(
    "convolution_as_product",
    "a matrix product with shifted copies of its input",
    {"Conv": _convolution, "ConvTranspose": _transposed},
)
