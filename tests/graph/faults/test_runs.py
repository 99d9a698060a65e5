"""With default settings and no GPU, no pattern that TensorRT is known to get wrong reaches it."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorrt_rtx as trt

from pipeline.graph import faults
from pipeline.graph.files.normalize import load_normalized
from pipeline.graph.lowering.rules import BY_NAME
from pipeline.sources import known_faults
from tests import reported_cases, support
from tests.graph.lowering.backend import normal, one_node, operators, parsed_network, prepared

HEADS = [normal(1, 2, 32, seed=seed) for seed in range(2)]
RESIDUAL = """g (float[1,16,24,32] x) => (float[1,2,48,64] y) {
    a = Conv(x, w) c = Conv<group=16, pads=[1,1,1,1]>(a, v) r = Clip(c, low, high) s = Add(a, r)
    y = ConvTranspose<strides=[2,2]>(s, u) }"""
GROUP_NORM = """g (float[1,32,32,32] x) => (float[1,32,30,30] y) { g = Reshape(x, groups)
    n = InstanceNormalization(g, gain, shift) i = Reshape(n, image) s = Sigmoid(i) m = Mul(i, s) y = Conv(m, w) }"""
ATTENTION_GRID = """g (float[1,4,196,64] q, float[1,4,64,196] k, float[1,4,196,64] v) => (float[1,14,14,256] y) {
    s = MatMul(q, k) p = Softmax(s) a = MatMul(p, v) r = Reshape(a, grid) t = Transpose<perm=[0,2,3,1,4]>(r)
    j = Reshape(t, joined) y = MatMul(j, w) }"""
POINTWISE_PAIR = "g (float[1,1152,7,7] x) => (float[1,1280,7,7] y) { a = Conv(x, w) b = Add(shift, a) y = Conv(b, v) }"
# The longer convolution leaves most of the GPU idle, so the other can start beside it.
TWO_BRANCHES = """g (float[8,256,16,16] x) => (float[8,256,16,16] y) { a = Conv(x, w) r = Relu(a)
    b = Conv(r, v) c = Conv<pads=[1,1,1,1]>(x, u) s = Add(b, c) y = Relu(s) }"""
SCALED = """g (float16[64,128] x) => (float16[64,64] y) { q = QuantizeLinear(x, step, zero)
    d = DequantizeLinear(q, step, zero) w = DequantizeLinear<axis=1>(levels, scales) y = MatMul(d, w) }"""


def blocked_weights(depth, dtype):
    kind = "float" if dtype == np.float32 else "float16"
    text = f"""g ({kind}[2,7,{depth}] x) => ({kind}[2,7,24] y) {{
        w = DequantizeLinear<axis=1, block_size=32>(q, s) t = Transpose(w) y = MatMul(x, t) }}"""
    levels = np.clip(normal(24, depth) * 3, -8, 7).astype(np.int8).astype(ml_dtypes.int4)
    return support.proto(text, opset=21, q=levels, s=(normal(24, depth // 32) / 20).astype(dtype))


# A model for each fault, and the settings under which it matches.
MODELS = {
    "attention_lengths": (reported_cases.attention_valid_lengths(), ()),
    "grid_sample_zeros": (one_node("GridSample", [normal(1, 2, 3, 2), normal(1, 6, 6, 2)])[0], ()),
    "attention_grid": (
        support.proto(ATTENTION_GRID, grid=[1, 4, 14, 14, 64], joined=[1, 14, 14, 256], w=(256, 256)),
        ("precision=fp16",),
    ),
    "merged_convolutions": (
        support.proto(POINTWISE_PAIR, w=(320, 1152, 1, 1), shift=(320, 1, 1), v=(1280, 320, 1, 1)),
        ("precision=fp16",),
    ),
    "early_residual": (support.proto(TWO_BRANCHES, w=(256, 256, 1, 1), v=(256, 256, 1, 1), u=(256, 256, 3, 3)), ()),
    "narrow_gru": (
        one_node(
            "GRU",
            [normal(3, 1, 2), normal(2, 15, 2), normal(2, 15, 5)],
            constants=[1, 2],
            hidden_size=5,
            direction="bidirectional",
        )[0],
        (),
    ),
    "trilu_default": (one_node("Trilu", [normal(4, 5)])[0], ()),
    "group_norm": (
        support.proto(GROUP_NORM, w=(32, 32, 3, 3), groups=[0, 32, -1], gain=(32,), shift=(32,), image=[1, 32, 32, 32]),
        ("precision=fp16",),
    ),
    "simplified_norm": (one_node("com.microsoft.SkipSimplifiedLayerNormalization", [*HEADS, normal(32)])[0], ()),
    "batch_first_rnn": (
        one_node(
            "LSTM", [normal(3, 2, 4), normal(1, 20, 4), normal(1, 20, 5)], constants=[1, 2], hidden_size=5, layout=1
        )[0],
        (),
    ),
    "clip_upper_bound": (
        support.proto(
            RESIDUAL, w=(16, 16, 1, 1), v=(16, 1, 3, 3), u=(16, 2, 2, 2), low=np.float32(0), high=np.float32(0.5)
        ),
        ("precision=fp16",),
    ),
    "fp16_channel_scales": (
        support.proto(
            SCALED,
            opset=21,
            step=np.float16(0.04),
            zero=np.int8(0),
            levels=(normal(128, 64) * 20).astype(np.int8),
            scales=np.linspace(0.001, 0.01, 64).astype(np.float16),
        ),
        (),
    ),
    "short_last_block": (
        support.proto(
            """g (float[2,100] x) => (float[2,8] y) {
                w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }""",
            opset=21,
            q=(normal(100, 8) * 20).astype(np.int8),
            s=np.abs(normal(4, 8)) / 100,
        ),
        (),
    ),
    "one_block_rows": (blocked_weights(depth=32, dtype=np.float16), ()),
    "fp32_int4_product": (blocked_weights(depth=256, dtype=np.float32), ()),
    "tf32_products": (support.proto(support.CONV, w=(8, 3, 3, 3)), ("precision=fp32",)),
}


def settings_for(name):
    model, settings = MODELS[name]
    onnx.save(model, "model.onnx")
    return "model.onnx=model.onnx", "stages=[parse,build,verify]", *settings


def matched(run):
    return {fault.name for fault in faults.find(load_normalized(Path(run["build"]["onnx"])), faults.FAULTS).values()}


@pytest.mark.parametrize("name", MODELS)
def test_the_safe_form_is_built_and_reported(cli, name):
    run = cli(*settings_for(name)).ok()
    assert name not in matched(run)
    assert run["verify"]["graph"]["status"] == "passed"
    assert name in [change["fault"] for change in (*run["parse"].get("lowered", ()), *run["build"]["avoided_faults"])]
    assert f"known fault {name}" in run.notes


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_the_safe_form_is_right_on_the_gpu_with_no_repair(cli, name):
    assert cli(*settings_for(name), "verify.repair_budget_s=0").ok()["verify"]["engine"]["status"] == "passed"


@pytest.mark.parametrize(
    ("name", "advice"), [("trilu_default", "lowering.enabled=true"), ("tf32_products", "precision=tf32")]
)
def test_without_lowering_the_model_is_refused(cli, name, advice):
    cli(*settings_for(name), "lowering.enabled=false").refused(f"known fault {name}", advice)


def test_a_model_with_no_safe_form_is_refused(cli):
    text = "g (float[3,2,4] x) => (float[3,1,2,5] y) { y = LSTM<hidden_size=5>(x, w, r) }"
    model = support.save(Path("m.onnx"), text, w=(1, 20, 4), r=(1, 20, 5))
    run = cli(f"model.onnx={model}", "precision=fp32", "stages=[build]")
    run.refused("LSTM 'make_y'", "no safe form", "precision=tf32")


def test_a_fault_that_the_user_has_ruled_out_is_left_alone(cli):
    name = "clip_upper_bound"
    assert name in matched(cli(*settings_for(name), f"lowering.assume_fixed=[{name}]").ok())
    cli(*settings_for(name), "lowering.assume_fixed=[clip_bound]").refused("no known fault 'clip_bound'", name)


def test_only_evidence_frees_a_release():
    def names(*release):
        return {fault.name for fault in faults.affecting(*release)}

    every = {fault.name for fault in faults.FAULTS}
    assert names("tensorrt_rtx", "1.4.0.76") == names("") == every
    assert names("tensorrt_rtx", "1.7.1.116") == every - {"grid_sample_mode"}
    assert names("tensorrt", "10.16.1") == every - {"tf32_products"}
    assert {fault.safe_form for fault in faults.FAULTS} <= set(BY_NAME)


@pytest.mark.parametrize(
    ("precision", "expected"), [("fp16", ()), ("fp32", ("tf32_products",)), ("fp8", ("fp8_convolution",))]
)
def test_the_faults_of_a_file_depend_on_the_precision(precision, expected):
    assert (
        known_faults.faults_in(load_normalized(support.conv_file(Path("m.onnx"))), "tensorrt_rtx", "1.7.1", precision)
        == expected
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_the_table_says_whether_this_parser_reads_the_mode_of_a_grid_sample(mode):
    model, _ = one_node("GridSample", [normal(1, 2, 3, 2), normal(1, 6, 6, 2)], mode=mode)
    definition = (network := parsed_network(prepared(model))[1]).definition
    (layer,) = (layer for layer in map(definition.get_layer, range(definition.num_layers)) if layer.name == "node")
    layer.__class__ = trt.IGridSampleLayer
    is_listed = "grid_sample_mode" in {fault.name for fault in faults.affecting("tensorrt_rtx", trt.__version__)}
    assert not network.refusals
    assert is_listed or layer.interpolation_mode.name == mode.upper()


def test_fp8_quantizes_the_matrix_product_and_not_the_convolution(cli):
    text = "g (float[2,16,4,16] x) => (float[2,16,4,16] y) { c = Conv(x, w) r = Relu(c) y = MatMul(r, v) }"
    model = support.save(Path("m.onnx"), text, w=(16, 16, 1, 1), v=(16, 16))
    np.save("data.npy", normal(16, 16, 4, 16))
    run = cli(f"model.onnx={model}", "precision=fp8", "calibration.data=data.npy", "stages=[build]").ok()
    assert run["build"]["quantized"] == ["make_y"]
    assert [change["nodes"] for change in run["build"]["avoided_faults"]] == [["make_c"]]


def test_an_attention_in_a_branch_is_lowered_and_both_branches_stay(cli):
    onnx.save(reported_cases.attention_in_branch(), "model.onnx")
    run = cli("model.onnx=model.onnx").ok()
    assert [change["node"] for change in run["parse"]["lowered"]] == ["Attention_a"]
    assert "If" in operators(load_normalized(Path(run["build"]["onnx"])))


def test_a_product_of_integers_builds(cli):
    onnx.save(reported_cases.integer_matmul(), "model.onnx")
    assert cli("model.onnx=model.onnx").ok()["verify"]["graph"]["status"] == "passed"
