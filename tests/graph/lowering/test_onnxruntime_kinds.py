"""What onnxruntime's optimizer leaves, against onnxruntime's own kernels."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.lowering.backend import check, integers, normal, one_node

few = settings(max_examples=8)
flag = st.integers(0, 1)
ACTIVATIONS = {"Relu": None, "Tanh": None, "LeakyRelu": [0.3], "Clip": [-0.5, 0.7], "HardSigmoid": [0.3, 0.4]}


def maybe(draw, array):
    return array if draw(st.booleans()) else None


@few
@given(st.sampled_from(list(ACTIVATIONS)), st.sampled_from([11, 13, 21]), st.integers(1, 2), st.integers(1, 2))
def test_fused_conv(activation, opset, group, stride):
    inputs = [normal(2, 4, 6, 6), normal(4, 4 // group, 3, 3), normal(4)]
    attributes = {"activation": activation, "activation_params": ACTIVATIONS[activation], "strides": [stride] * 2}
    check(one_node("com.microsoft.FusedConv", inputs, opset, group=group, pads=[1, 0, 1, 2], **attributes))


@few
@given(flag, flag, st.sampled_from([{"activation": "Relu"}, {"activation": "LeakyRelu", "activation_alpha": 0.3}]))
def test_fused_gemm(left, right, activation):
    inputs = [normal(3, 3), normal(3, 3, seed=1), normal(3)]
    check(one_node("com.microsoft.FusedGemm", inputs, transA=left, transB=right, alpha=0.5, beta=2.0, **activation))


@few
@given(st.fixed_dictionaries(dict.fromkeys(["transA", "transB", "transBatchA", "transBatchB"], flag)))
def test_fused_matmul(flags):
    check(one_node("com.microsoft.FusedMatMul", [normal(3, 3, 3, 3), normal(3, 3, 3, 3, seed=1)], alpha=0.5, **flags))


@few
@given(st.sampled_from([("Gelu", 1), ("QuickGelu", 1), ("BiasGelu", 2), ("FastGelu", 2)]), st.sampled_from([13, 20]))
def test_gelus(form, opset):
    check(one_node(f"com.microsoft.{form[0]}", [normal(2, 3, 8), normal(8)][: form[1]], opset))


@few
@given(st.booleans(), st.sampled_from([13, 17]), st.data())
def test_normalization_with_a_skip(simplified, opset, data):
    extras = [maybe(data.draw, normal(8, seed=seed)) for seed in range(1 if simplified else 2)]
    op = f"com.microsoft.Skip{'Simplified' * simplified}LayerNormalization"
    inputs = [normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(8, seed=5), *extras]
    check(one_node(op, inputs, opset, ["y", "", "", "sum"], epsilon=0.01))


@few
@given(st.sampled_from([-2, -1, 1, 2]))
def test_simplified_normalization(axis):
    check(one_node("SimplifiedLayerNormalization", [normal(2, 3, 8), normal(*(2, 3, 8)[axis:])], axis=axis))


@few
@given(st.booleans(), st.data())
def test_normalized_embedding(has_segments, data):
    tokens, positions, segments = (integers(0, high, (2, 5), np.int32) for high in (9, 6, 1))
    mask = (np.arange(5) < [[3], [5]]).astype(np.int32)
    inputs = [tokens, segments if has_segments else None, normal(10, 8), normal(7, 8)]
    inputs += [normal(2, 8) if has_segments else None, normal(8), normal(8, seed=1)]
    inputs += [maybe(data.draw, mask), maybe(data.draw, positions)]
    check(one_node("com.microsoft.EmbedLayerNormalization", inputs, outputs=3, epsilon=1e-3))


def masks(tokens, keys):
    lengths = np.array([keys - 1, keys], np.int32)
    flags = (np.arange(keys) < lengths[:, None]).astype(np.int32)
    return st.sampled_from([None, lengths, flags, np.repeat(flags[:, None], tokens, 1)])


@few
@given(st.sampled_from([1, 2]), flag, st.sampled_from([0, 2]), st.sampled_from([None, 0.3]), st.data())
def test_attention_with_its_projection(heads, causal, past, scale, data):
    cache = normal(2, 2, heads, past, 8 // heads) if past else None
    inputs = [normal(2, 3, 6), normal(6, 24), normal(24), data.draw(masks(3, 3 + past)), cache]
    inputs.append(None if past else maybe(data.draw, normal(2, heads, 3, 3)))
    attributes = {"num_heads": heads, "unidirectional": causal, "scale": scale}
    check(one_node("com.microsoft.Attention", inputs, 13, outputs=2 if past else 1, **attributes))


@few
@given(st.sampled_from([1, 2]), flag, st.sampled_from([0, 2]), st.data())
def test_multi_head_attention(heads, causal, past, data):
    caches = [normal(2, heads, past, 8 // heads, seed=seed) for seed in range(2)] if past else []
    inputs = [*(normal(2, 3, 8, seed=seed) for seed in range(3)), maybe(data.draw, normal(24))]
    inputs += [data.draw(masks(3, 3 + past)), maybe(data.draw, normal(1, heads, 3, 3 + past)), *caches]
    attributes = {"num_heads": heads, "unidirectional": causal}
    check(one_node("com.microsoft.MultiHeadAttention", inputs, outputs=3 if past else 1, **attributes))


@settings(max_examples=12)
@given(
    st.sampled_from([(3, 0, [2, 2]), (1, 4, [4, 2]), (2, 3, [4])]),
    st.sampled_from([1, 2]),
    st.booleans(),
    st.fixed_dictionaries(
        {"do_rotary": flag, "rotary_interleaved": flag},
        optional={"softcap": st.just(1.5), "local_window_size": st.just(2), "scale": st.just(0.4)},
    ),
)
def test_grouped_query_attention(step, shared, packed, attributes):
    tokens, past, last = step
    new = [normal(len(last), tokens, 16 * heads, seed=seed) for seed, heads in enumerate((4, shared, shared))]
    inputs = [np.concatenate(new, 2), None, None] if packed else new
    inputs += [normal(len(last), shared, past, 16, seed=seed) if past else None for seed in range(2)]
    inputs += [np.array(last, np.int32), np.int32(past + tokens)]
    inputs += [np.cos(normal(8, 8)), np.sin(normal(8, 8))] if attributes["do_rotary"] else []
    op = "com.microsoft.GroupQueryAttention"
    check(one_node(op, inputs, outputs=3, constants=[6], num_heads=4, kv_num_heads=shared, **attributes))


@few
@given(st.sampled_from([(2, 3, 16), (2, 2, 3, 8)]), flag, st.sampled_from([4, 8]), st.booleans())
def test_rotary_embedding(shape, interleaved, turning, from_offset):
    positions = np.array([2]) if from_offset else integers(0, 5, (2, 3))
    inputs = [normal(*shape), positions, np.cos(normal(6, turning // 2)), np.sin(normal(6, turning // 2))]
    partly = {"rotary_embedding_dim": turning, "num_heads": 2} if turning < 8 else {}
    check(one_node("com.microsoft.RotaryEmbedding", inputs, interleaved=interleaved, **partly))


@few
@given(st.sampled_from([4, 8]), st.sampled_from([16, 32]), st.sampled_from([32, 40]), st.data())
def test_packed_weights(bits, block, depth, data):
    blocks = -(-depth // block)
    weights = integers(0, 255, (5, blocks, block * bits // 8), np.uint8)
    zeros = maybe(data.draw, integers(0, 255, (5 * -(-blocks * bits // 8),), np.uint8))
    inputs = [normal(2, depth), weights, normal(5 * blocks) / 100, zeros, None, maybe(data.draw, normal(5))]
    attributes = {"K": depth, "N": 5, "bits": bits, "block_size": block}
    check(one_node("com.microsoft.MatMulNBits", inputs, constants=range(1, 6), **attributes))


def test_packed_weights_whose_blocks_are_scattered():
    blocks = np.random.default_rng(0).permutation(np.arange(48, dtype=np.int32) // 16)
    inputs = [normal(2, 48), integers(0, 255, (5, 3, 8), np.uint8), normal(15) / 100, None, blocks]
    check(one_node("com.microsoft.MatMulNBits", inputs, constants=range(1, 5), K=48, N=5, bits=4, block_size=16))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("axis", "with_zeros"), [(0, True), (1, True), (1, False)])
def test_an_embedding_of_a_4_bit_type_whose_last_block_is_short(dtype, axis, with_zeros):
    blocks = (2, 24) if axis == 0 else (24, 2)
    table, zeros = (integers(0, 16, shape).astype(dtype) for shape in ((24, 24), blocks))
    inputs = [table, integers(0, 23, (2, 3)), normal(*blocks), zeros if with_zeros else None]
    attributes = {"quantize_axis": axis, "block_size": 16}
    check(one_node("com.microsoft.GatherBlockQuantized", inputs, constants=[0, 2, 3], **attributes))


@few
@given(st.sampled_from([4, 8]), st.data())
def test_packed_embedding(bits, data):
    zeros = maybe(data.draw, integers(0, 255, (6, 2 * bits // 8), np.uint8))
    inputs = [integers(0, 255, (6, 32 * bits // 8), np.uint8), integers(0, 5, (2, 3)), normal(6, 2), zeros]
    check(one_node("com.microsoft.GatherBlockQuantized", inputs, constants=[0, 2, 3], bits=bits, block_size=16))
