"""Every form of a single layer computes what the layer does, whatever its rank and attributes."""

import os
from collections import Counter

import numpy as np
import pytest

from pipeline.graph.forms.layers import (
    Convolution,
    InstanceNormalization,
    Pool,
    Product,
    Reduction,
    TransposedConvolution,
)
from pipeline.graph.forms.resizing import Resampling
from pipeline.graph.forms.transformations import TRANSFORMATIONS
from tests.graph.forms.equal import Example

SCALE = int(os.environ.get("FORMS_SCALE", "1"))  # raise it after changing a transformation
ENDINGS = ["y = Identity(c)", "y = Relu(c)", "s = Sigmoid(c) y = Mul(c, s)"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, count, *choices):
    return [pick(rng, *choices) for _ in range(count)]


def with_varied(rng, shape, spatial=True):
    """Returns the shape, and perhaps others that differ in the batch or along the spatial axes."""
    batch, channels, *space = shape
    larger = [(batch + step, channels, *space) for step in (1, 3)]
    longer = [(batch + step // 2, channels, *(size + step for size in space)) for step in (1, 2)]
    return [tuple(shape), *pick(rng, [], [], larger, longer if spatial else [])]


def sliding(rng, rank, *, dilated=True):
    """Returns random strides, a kernel, dilations, and spatial sizes that hold a window."""
    kernel, strides = numbers(rng, rank, 1, 2, 3, 3, 4), numbers(rng, rank, 1, 1, 1, 2, 3)
    kernel, strides = pick(rng, (kernel, strides), (kernel, [1] * rank), (kernel, kernel), ([1] * rank, [1] * rank))
    dilations = pick(rng, [1] * rank, numbers(rng, rank, 1, 2, 3)) if dilated else [1] * rank
    space = [(k - 1) * d + int(rng.integers(1, 7)) for k, d in zip(kernel, dilations, strict=True)]
    return kernel, strides, dilations, space


def convolution(rng):
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 1, 2, 4, 16)
    inputs, outputs = pick(rng, (1, 1), (3, 5), (2, 8), (8, 3))
    kernel, strides, dilations, space = sliding(rng, rank)
    reach = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
    same = [n // 2 for n in reach] + [n - n // 2 for n in reach]
    padding = pick(rng, f"pads={numbers(rng, 2 * rank, 0, 0, 1, 2, 3)}", *[f"pads={same}"] * 2, 'auto_pad="VALID"')
    shapes = with_varied(rng, (pick(rng, 1, 2, 8), groups * inputs, *space))
    if max(dilations) == 1 and len(shapes) == 1 and min(np.subtract(kernel, strides)) >= 0:
        padding = pick(rng, padding, 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"')
    node = f"Conv<strides={strides}, dilations={dilations}, group={groups}, {padding}>(x, w{pick(rng, '', ', b')})"
    weights = {"w": (groups * outputs, inputs, *kernel), "b": (groups * outputs,)}
    return Example(f"c = {node} {pick(rng, *ENDINGS)}", *shapes, opset=pick(rng, 11, 18), **weights)


def transposed_convolution(rng):
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2)
    kernel, _, dilations, _ = sliding(rng, rank)
    strides = numbers(rng, rank, 1, 2, 2, 3)
    extra, pads = [int(rng.integers(stride)) for stride in strides], numbers(rng, 2 * rank, 0, 1, 1, 2)
    attributes = f"strides={strides}, dilations={dilations}, group={groups}, pads={pads}, output_padding={extra}"
    shapes = with_varied(rng, (2, 3 * groups, *numbers(rng, rank, 5, 6)))
    body = f"c = ConvTranspose<{attributes}>(x, w{pick(rng, '', ', b')}) {pick(rng, *ENDINGS)}"
    return Example(body, *shapes, w=(3 * groups, 2, *kernel), b=(2 * groups,))


def pool(rng):
    rank, op = pick(rng, 1, 2, 2, 3), pick(rng, "MaxPool", "AveragePool")
    kernel, strides, dilations, space = sliding(rng, rank, dilated=op == "MaxPool")
    pads = pick(rng, [0] * 2 * rank, [int(rng.integers(size // 2 + 1)) for size in kernel * 2])
    more = f", count_include_pad={pick(rng, 0, 1)}" if op == "AveragePool" else f", dilations={dilations}"
    node = f"{op}<kernel_shape={kernel}, strides={strides}, pads={pads}, ceil_mode={pick(rng, 0, 0, 1)}{more}>(x)"
    shapes = with_varied(rng, (pick(rng, 2, 8), pick(rng, 1, 4), *space))
    return Example(f"c = {node} {pick(rng, *ENDINGS)}", *shapes, opset=pick(rng, 11, 18))


def product(rng):
    inputs, outputs = pick(rng, 5, 16, 48), pick(rng, 1, 3, 8)
    rows = pick(rng, [(2,)], [(1,), (5,)], [(2, 3)], [(1, 2), (2, 3)], [(2, 1, 2)])
    node, weights = "MatMul(x, w)", (inputs, outputs)
    if len(rows[0]) == 1 and pick(rng, True, False):
        node, weights = "Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", (outputs, inputs)
    shapes = [(*leading, inputs) for leading in rows]
    return Example(f"c = {node} {pick(rng, *ENDINGS)}", *shapes, w=weights, b=pick(rng, (outputs,), (1, outputs), (1,)))


def reduction(rng):
    space = pick(rng, (256,), (16, 16), (6, 6), (4, 2, 6))
    axes = pick(rng, list(range(2, 2 + len(space))), [-1], [1], [1, 2])
    reduce = f"{pick(rng, 'ReduceMean', 'ReduceMax')}<axes={axes}, keepdims={pick(rng, 0, 1)}>(x)"
    node = pick(rng, "GlobalAveragePool(x)", "GlobalMaxPool(x)", reduce, "ReduceSum(x, axes)")
    return Example(f"c = {node} y = Neg(c)", *with_varied(rng, (2, 3, *space)), axes=np.array(axes))


def normalization(rng):
    shapes = with_varied(rng, (2, 3, *pick(rng, (12,), (4, 6), (2, 2, 4))))
    return Example(f"c = InstanceNormalization<epsilon=0.1>(x, w, b) {pick(rng, *ENDINGS)}", *shapes, w=(3,), b=(3,))


def resize(rng):
    rank = pick(rng, 1, 2, 2, 3)
    mode = pick(rng, 'mode="linear"', 'nearest_mode="floor"', 'nearest_mode="round_prefer_ceil"')
    coordinates = pick(rng, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    shape, factors = (2, 3, *numbers(rng, rank, 2, 4)), np.float32([1, 1, *numbers(rng, rank, 1, 2, 3, 2, 0.5, 1.4)])
    operands, shapes = pick(rng, ('"", factors', with_varied(rng, shape)), ('"", "", sizes', [shape]))
    body = f'c = Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, {operands}) y = Neg(c)'
    return Example(body, *shapes, factors=factors, sizes=(factors * shape).astype(np.int64))


@pytest.mark.parametrize(
    ("make", "layer_type", "examples"),
    [
        (convolution, Convolution, 50),
        (transposed_convolution, TransposedConvolution, 12),
        (pool, Pool, 24),
        (product, Product, 10),
        (reduction, Reduction, 12),
        (normalization, InstanceNormalization, 3),
        (resize, Resampling, 24),
    ],
)
def test_forms_compute_what_their_layer_does(make, layer_type, examples):
    rng, tried = np.random.default_rng(0), Counter()
    for _ in range(examples * SCALE):
        example = make(rng)
        if "make_c" in example.matches:
            example.check_some("make_c", rng, 3, tried)
    assert {(t.name, layer_type) for t in TRANSFORMATIONS if t.layer_type is layer_type} <= set(tried)
