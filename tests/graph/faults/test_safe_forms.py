"""Each safe form computes what the faulty pattern means, and no longer matches it."""

import ml_dtypes
import numpy as np
import pytest

from pipeline.graph import faults, lowering
from pipeline.graph.edit import DT, PRODUCT_OPS, Editor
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


def as_tensor_cores_run_it(model):
    """Rounds both operands of each product to TF32's 11 significant bits."""
    editor = Editor(model := model.clone())
    for node in [node for node in model.graph if node.op_type in PRODUCT_OPS | {"Einsum"}]:
        for index in range(2):  # fp16 has as many, once the small low parts are scaled into its range
            scale = editor.constant(np.float32(1024), "scale")
            narrow = editor.add(
                "Cast", [editor.add("Mul", [node.inputs[index], scale], node)], node, to=10, dtype=DT.FLOAT16
            )
            wide = editor.add("Cast", [narrow], node, to=1, dtype=DT.FLOAT)
            node.replace_input_with(index, editor.add("Div", [wide, scale], node))
    return model


@pytest.mark.parametrize(
    "case",
    [
        one_node("Conv", [normal(2, 4, 9, 8), normal(6, 2, 3, 2), normal(6)], constants=[1, 2], group=2),
        one_node("ConvTranspose", [normal(2, 4, 3, 5), normal(4, 3, 4, 2)], constants=[1], strides=[2, 3]),
        one_node("ConvTranspose", [normal(2, 4, 5), normal(4, 3, 2)], constants=[1], group=2),
        one_node("MatMul", [normal(3, 16), normal(16)]),
        one_node("Gemm", [normal(3, 16), normal(5, 16), normal(5)], constants=[1], transB=1, alpha=0.5, beta=2.0),
        one_node("MatMul", [normal(2, 3, 16), normal(2, 16, 5)]),
        one_node("Einsum", [normal(3, 16), normal(5, 16)], equation="ik,jk->ij"),
    ],
)
def test_split_operands_give_fp32_results_from_tf32_products(case):
    model, feeds = case
    (expected,) = by_onnxruntime(model, feeds)

    def error(graph):
        return np.abs(run(as_tensor_cores_run_it(graph), feeds)[0] - expected).max() / np.abs(expected).max()

    assert error(safe(model, "tf32_products")) < 2e-6 < 1e-4 < error(prepared(model))


def test_split_operands_keep_infinities_and_the_largest_numbers():
    left = np.float32([[np.inf, 1], [1e37, 2], [np.nan, 3], [0.1, 0.2]])
    model, feeds = one_node("MatMul", [left, np.float32([[1, -0.3], [2, 0.7]])], constants=[1])
    assert_same(run(safe(model, "tf32_products"), feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize(("mode", "padding"), [("linear", "zeros"), ("linear", "reflection"), ("cubic", "zeros")])
@pytest.mark.parametrize("align", [0, 1])
def test_a_grid_sample_loses_the_name_of_its_mode(mode, padding, align):
    inputs = [normal(2, 2, 5, 4), normal(2, 6, 6, 2)]
    model, feeds = one_node("GridSample", inputs, mode=mode, padding_mode=padding, align_corners=align)
    assert_same(run(safe(model, "grid_sample_mode"), feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize("clip", ["r = Clip(c, low, high)", "p = Max(low, c) r = Min(high, p)"])
def test_the_upper_bound_of_a_relu6_comes_first(clip):
    text = f"g (float[4,8] x) => (float[4,8] y) {{ c = MatMul(x, w) {clip} y = Add(r, x) }}"
    model, feeds = proto(text, w=(8, 8), low=np.float32(0), high=np.float32(0.5)), {"x": normal(4, 8)}
    result = safe(model, "clip_upper_bound")
    assert operators(result) == ["MatMul", "Min", "Max", "Add"]
    assert_same(run(result, feeds), by_onnxruntime(model, feeds))


def test_a_narrow_gru_is_padded():
    inputs = [normal(4, 2, 3), normal(2, 15, 3), normal(2, 15, 5), normal(2, 30), np.int32([4, 2]), normal(2, 2, 5)]
    model, feeds = one_node("GRU", inputs, outputs=2, constants=[1, 2, 3], hidden_size=5, direction="bidirectional")
    assert_same(run(safe(model, "narrow_gru"), feeds), by_onnxruntime(model, feeds))


def test_a_group_normalization_is_written_out():
    model, feeds = one_node("GroupNormalization", [normal(2, 6, 3, 4), normal(6), normal(6, seed=1)], num_groups=2)
    assert_same(run(safe(model, "group_norm"), feeds), by_onnxruntime(model, feeds))


def test_zero_padding_gives_zero_at_an_infinite_coordinate():
    model, feeds = one_node("GridSample", [normal(1, 1, 3, 3), np.float32([[[[np.inf, 0], [0, -np.inf], [0, 0]]]])])
    assert run(safe(model, "grid_sample_zeros"), feeds)[0].ravel().tolist() == [0, 0, feeds["in0"][0, 0, 1, 1]]


@pytest.mark.parametrize(("rows", "products_left"), [(1, 0), (3, 2)])
def test_a_chain_of_vector_products_becomes_sums(rows, products_left):
    model = proto(f"""g (float[2,{rows},6] v, float[2,6,6] x) => (float[2,{rows},6] y) {{
        m = Tanh(x) p = MatMul(v, m) s = Sub(v, p) r = Relu(s) y = MatMul(r, m) }}""")
    feeds, result = {"v": normal(2, rows, 6), "x": normal(2, 6, 6)}, safe(model, "vector_product_chain")
    assert operators(result).count("MatMul") == products_left
    assert_same(run(result, feeds), by_onnxruntime(model, feeds))


def quantized(product, weights, axis, stored):
    text = f"""g (float16[2,8,{"3,3" if "Conv" in product else ""}] x) => (float16[] y) {{
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis={axis}>(levels, scales) t = Transpose(w) y = {product} }}""".replace(",]", "]")
    scales = (0.01 * 2.0 ** np.arange(weights[axis])).astype(np.float16)
    levels = np.round(normal(*weights) * 4).astype(stored)
    model = proto(
        text,
        opset=21,
        levels=levels,
        step=np.float16(1 / 16),
        zero=np.zeros((), stored),
        scales=scales,
        bias=normal(4).astype(np.float16),
    )
    return model, {"x": normal(*(2, 8, 3, 3)[: len(weights)]).astype(np.float16)}


@pytest.mark.parametrize(
    ("product", "weights", "axis", "stays_quantized"),
    [
        ("MatMul(d, w)", (8, 4), 1, True),
        ("MatMul(d, t)", (4, 8), 0, True),
        ("Gemm<transB=1, beta=0.5>(d, w, bias)", (4, 8), 0, True),
        ("Conv(d, w, bias)", (4, 8, 2, 2), 0, True),
        ("MatMul(d, w)", (8, 4), 0, False),
    ],
)
def test_fp16_scales_for_each_channel_move_behind_the_product(product, weights, axis, stays_quantized):
    model, feeds = quantized(product, weights, axis, np.int8)
    result = safe(model, "fp16_channel_scales")
    assert operators(result).count("DequantizeLinear") == 1 + stays_quantized
    assert_same(run(result, feeds), by_onnx(model, feeds), atol=0.02)


def test_an_fp8_convolution_gets_float_weights():
    model, feeds = quantized("Conv(d, w, bias)", (4, 8, 2, 2), 0, ml_dtypes.float8_e4m3fn)
    result = safe(model, "fp8_convolution")
    assert operators(result) == ["QuantizeLinear", "DequantizeLinear", "Conv"]
    assert_same(run(result, feeds), by_onnx(model, feeds), atol=0.02)
    assert_builds(result)
