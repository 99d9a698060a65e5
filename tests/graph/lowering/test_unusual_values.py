"""Replacements stay exact on infinities, NaNs, zero divisors, unequal lengths and padding."""

import numpy as np
import onnx
import pytest

from pipeline.graph import lowering
from pipeline.graph.lowering import bisection
from tests.graph.lowering.backend import (
    assert_builds,
    assert_same,
    by_onnx,
    by_onnxruntime,
    check,
    integers,
    lowered,
    normal,
    one_node,
    operators,
    prepared,
    refusing,
    run,
)
from tests.support import proto

INF = np.inf


def test_an_infinite_update_reaches_only_its_own_row():
    updates = np.float32([[INF, 1, 2], [3, -INF, np.nan], [4, INF, 5], [6, 7, -INF]])
    case = one_node("ScatterND", [normal(4, 3), np.array([[0], [2], [2], [3]]), updates], reduction="add")
    check(case)
    assert_builds(lowered(case[0]))


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_an_infinite_coordinate_is_outside_the_image(mode, padding):
    """onnxruntime moves such a coordinate to the first pixel, so a large finite one gives the expected values."""
    unusual = np.float32([[INF, 0], [-INF, 0], [0, 3e38], [np.nan, 0], [0.3, 0.1]]).reshape(1, 1, -1, 2)
    ordinary = np.float32([[9, 0], [-9, 0], [0, 9], [-1, 0], [0.3, 0.1]]).reshape(1, 1, -1, 2)
    model, feeds = one_node("GridSample", [normal(1, 2, 3, 3), ordinary], mode=mode, padding_mode=padding)
    assert_same(
        run(lowered(model, refusals=refusing("GridSample")), feeds | {"in1": unusual}), by_onnxruntime(model, feeds)
    )


def test_zero_padding_gives_zero_beside_an_infinite_pixel():
    model, feeds = one_node("GridSample", [np.full((1, 1, 2, 2), INF, np.float32), np.float32([[[[5, 0]]]])])
    assert run(lowered(model), feeds)[0].item() == 0


def test_a_pool_keeps_an_infinity_infinite():
    image = normal(1, 1, 5, 5)
    image[0, 0, 0, 0] = image[0, 0, 2, 1] = INF
    check(one_node("AveragePool", [image], kernel_shape=[2, 2], dilations=[2, 2], pads=[1, 1, 1, 1]))


def test_a_region_takes_nothing_from_the_next_image():
    images = np.stack([normal(1, 4, 4), np.full((1, 4, 4), INF, np.float32)])
    check(one_node("RoiAlign", [images, np.float32([[1, 3, 3, 6]]), np.array([0])], sampling_ratio=2))


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_mask_still_guards_integer_division(op):
    model = proto(f"""g (int64[4] x, int64[4] a, int64[4] b, bool[4] m) => (int64[4] y) {{
        r = NonZero(m) i = Transpose(r) p = GatherND(a, i) q = GatherND(b, i)
        u = {op}(p, q) y = ScatterND(x, i, u) }}""")
    divisors = np.array([2, 0, -3, 0])
    feeds = {"x": np.arange(4), "a": np.array([7, 8, 10, 11]), "b": divisors, "m": divisors != 0}
    result = lowered(model, refusals=refusing("NonZero"), named=())
    assert_same(run(result, feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("queries", "keys", "past"), [(2, 5, 0), (5, 2, 0), (1, 4, 0), (2, 4, 3), (3, 1, 2), (1, 3, 2)]
)
def test_causal_attention_with_unequal_lengths(queries, keys, past):
    inputs = [normal(2, queries, 8), normal(2, keys, 8, seed=1), normal(2, keys, 8, seed=2)]
    inputs += [None, None, None, normal(2, 2, past, 4), normal(2, 2, past, 4, seed=1)] if past else []
    check(one_node("com.microsoft.MultiHeadAttention", inputs, outputs=3 if past else 1, num_heads=2, unidirectional=1))


@pytest.mark.parametrize("window", [1, 2, 3, 8])
def test_a_window_over_a_padded_prompt(window):
    inputs = [normal(2, 6, 32), normal(2, 6, 16), normal(2, 6, 16, seed=1), None, None, np.int32([5, 1]), np.int32(6)]
    attributes = {"num_heads": 2, "kv_num_heads": 1, "local_window_size": window}
    check(one_node("com.microsoft.GroupQueryAttention", inputs, outputs=3, constants=[6], **attributes))


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_leaves_out_the_padding_of_its_keys(causal):
    heads = [normal(2, 2, 3, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 8, seed=1)]
    model, feeds = one_node("Attention", [*heads, None, None, None, np.array([4, 6])], 24, is_causal=causal)
    assert_same(run(lowered(model, named=()), feeds), by_onnx(model, feeds))


@pytest.mark.parametrize(("left", "right"), [((2, 8), (8, 4)), ((3, 1, 2, 8), (5, 8, 4)), ((8,), (8,))])
def test_a_product_of_integers_is_exact(left, right):
    check(one_node("MatMul", [integers(-9000, 9000, shape, np.int32) for shape in (left, right)]))


def test_an_embedding_that_shares_the_packed_weights_of_the_last_product():
    model = proto(
        """g (int64[1,3] ids) => (float[1,3,20] y) {
        table = Reshape(packed, rows)
        x = com.microsoft.GatherBlockQuantized<bits=4, block_size=16>(table, ids, scales)
        y = com.microsoft.MatMulNBits<K=32, N=20, bits=4, block_size=16>(x, packed, scales) }""",
        opset=21,
        packed=integers(0, 255, (20, 2, 8), np.uint8),
        rows=[20, 16],
        scales=normal(20, 2) / 9,
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    feeds = {"ids": np.array([[0, 19, 7]])}
    outcome = lowering.lower(prepared(model), (), frozenset(), refusing("GatherBlockQuantized", "MatMulNBits"))
    assert operators(outcome.model) == ["DequantizeLinear", "Gather", "DequantizeLinear", "Transpose", "MatMul"]
    assert_same(run(outcome.model, feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize("culprit", ["Erf", "Cos", "Abs", "Relu", "If"])
def test_bisection_goes_into_branches(culprit):
    model = prepared(
        proto("""g (float[2] x, bool c) => (float[2] y) { r = Relu(x)
        y = If(c) <then_branch = a () => (float[2] t) { s = Sin(r) u = Abs(s) t = Neg(u) },
        else_branch = b () => (float[2] e) { k = Cos(r) e = If(c) <
            then_branch = d () => (float[2] f) { g = Erf(k) f = Neg(g) },
            else_branch = h () => (float[2] i) { i = Exp(k) }> }> }""")
    )

    def builds(trial):
        run(trial, {"x": normal(2), "c": np.array(True)})  # every trial is a valid model
        return culprit not in operators(trial)

    assert bisection.first_failing(model, builds).op_type == culprit


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("is_complete", [False, True])
def test_a_gru_over_sequences_of_unequal_lengths(direction, is_complete):
    sides = 2 if direction == "bidirectional" else 1
    inputs = [normal(4, 2, 3), normal(sides, 15, 3), normal(sides, 15, 5)]
    inputs += [normal(sides, 30), np.int32([4, 2]), normal(sides, 2, 5)] if is_complete else []
    attributes = {"hidden_size": 5, "direction": direction, "linear_before_reset": int(is_complete)}
    check(one_node("GRU", inputs, outputs=2, constants=[1, 2, 3], **attributes))


def test_an_instance_normalization_far_from_zero():
    check(one_node("InstanceNormalization", [normal(2, 3, 4, 5) + 100, normal(3), normal(3, seed=1)]), atol=1e-3)
