"""Each safe form computes what the faulty pattern means, and no longer matches it."""

import ml_dtypes
import numpy as np
import pytest

from pipeline.graph import faults, lowering
from tests.graph.lowering.backend import (
    assert_builds,
    assert_same,
    by_onnx,
    by_onnxruntime,
    normal,
    one_node,
    operators,
    prepared,
    run,
)
from tests.support import proto


def safe(model, name, points=()):
    (fault,) = (fault for fault in faults.FAULTS if fault.name == name)
    outcome = lowering.avoid_faults(prepared(model), [fault], points)
    assert not outcome.remaining
    assert {change.fault for change in outcome.lowered} == {name}
    return outcome.model


@pytest.mark.parametrize(
    ("op", "image", "weights", "attributes"),
    [
        ("Conv", (2, 3, 9, 8), (4, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 3]}),
        ("Conv", (1, 4, 9, 8), (6, 2, 3, 3), {"group": 2, "dilations": [2, 1]}),
        ("Conv", (1, 4, 5, 5), (6, 4, 1, 1), {"strides": [2, 1]}),
        ("Conv", (1, 2, 10), (3, 2, 4), {"auto_pad": "SAME_LOWER", "strides": [3]}),
        ("Conv", (1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"auto_pad": "SAME_UPPER", "strides": [1, 2, 2]}),
        ("ConvTranspose", (2, 4, 3, 5), (4, 3, 4, 2), {"strides": [2, 3], "pads": [1, 0, 1, 1]}),
        ("ConvTranspose", (1, 4, 5), (4, 3, 3), {"group": 2, "strides": [2], "output_padding": [1], "dilations": [2]}),
    ],
)
def test_a_convolution_as_a_product(op, image, weights, attributes):
    filters = weights[0] if op == "Conv" else weights[1] * attributes.get("group", 1)
    model, feeds = one_node(op, [normal(*image), normal(*weights), normal(filters)], constants=[1, 2], **attributes)
    result = safe(model, "tf32_convolution")
    assert op not in operators(result)
    assert_same(run(result, feeds), by_onnxruntime(model, feeds))


def test_a_convolution_as_a_product_takes_every_size_of_its_profile():
    text = """g (float[n,2,h,w] x) => (float[?,?,?,?] y) {
        c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, u) y = ConvTranspose<strides=[2,2]>(c, v) }"""
    model = proto(text, u=(3, 2, 3, 3), v=(3, 2, 2, 2))
    result = safe(model, "tf32_convolution", [{"x": (1, 2, 4, 4)}, {"x": (3, 2, 10, 10)}])
    feeds = {"x": normal(2, 2, 7, 6)}
    assert_same(run(result, feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    "clip", ["r = Clip(c, low, high)", "p = Relu(c) r = Min(p, high)", "p = Max(low, c) r = Min(high, p)"]
)
def test_the_upper_bound_of_a_relu6_comes_first(clip):
    text = f"g (float[4,8] x) => (float[4,8] y) {{ c = MatMul(x, w) {clip} y = Add(r, x) }}"
    model, feeds = proto(text, w=(8, 8), low=np.float32(0), high=np.float32(0.5)), {"x": normal(4, 8)}
    result = safe(model, "clip_upper_bound")
    assert operators(result) == ["MatMul", "Min", "Max", "Add"]
    assert_same(run(result, feeds), by_onnxruntime(model, feeds))


def quantized(product, weights, axis, stored):
    text = f"""g (float16[2,8,{"3,3" if "Conv" in product else ""}] x) => (float16[] y) {{
        w = DequantizeLinear<axis={axis}>(levels, scales) t = Transpose(w) y = {product} }}""".replace(",]", "]")
    scales = (0.01 * 2.0 ** np.arange(weights[axis])).astype(np.float16)
    levels = np.round(normal(*weights) * 4).astype(stored)
    model = proto(text, opset=21, levels=levels, scales=scales, bias=normal(4).astype(np.float16))
    return model, {"x": normal(*(2, 8, 3, 3)[: len(weights)]).astype(np.float16)}


@pytest.mark.parametrize(
    ("product", "weights", "axis", "stays_quantized"),
    [
        ("MatMul(x, w)", (8, 4), 1, True),
        ("MatMul(x, t)", (4, 8), 0, True),
        ("Gemm<transB=1, beta=0.5>(x, w, bias)", (4, 8), 0, True),
        ("Conv(x, w, bias)", (4, 8, 2, 2), 0, True),
        ("MatMul(x, w)", (8, 4), 0, False),
    ],
)
def test_fp16_scales_for_each_channel_move_behind_the_product(product, weights, axis, stays_quantized):
    model, feeds = quantized(product, weights, axis, np.int8)
    result = safe(model, "fp16_channel_scales")
    assert ("DequantizeLinear" in operators(result)) == stays_quantized
    assert_same(run(result, feeds), by_onnx(model, feeds), atol=0.02)


def test_an_fp8_convolution_gets_float_weights():
    model, feeds = quantized("Conv(x, w, bias)", (4, 8, 2, 2), 0, ml_dtypes.float8_e4m3fn)
    result = safe(model, "fp8_convolution")
    assert operators(result) == ["Conv"]
    assert_same(run(result, feeds), by_onnx(model, feeds), atol=0.02)
    assert_builds(result)
