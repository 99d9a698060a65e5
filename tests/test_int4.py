"""Weights in 4 bits: those that precision=int4 rounds, and those that a MatMulNBits file brings."""

import shlex

import numpy as np
import onnx
import pytest

from pipeline.graph.precision import block_rounding, input_moments, weight_only
from tests import support

BUILD_AND_VERIFY = "stages=[build,verify]"
# Random weights give flat scores, whose order rounding changes. So these runs compare the numbers themselves.
AS_NUMBERS = "verify.task=tensors"
TIED = """g (int64[1,t] ids) => (float[1,t,{words}] y) {{
    [embed] e = Gather(table, ids)
    [up] u = MatMul(e, w_up)
    a = Tanh(u)
    [down] d = MatMul(a, w_down)
    h = Add(e, d)
    turned = Transpose(table)
    [head] y = MatMul(h, turned)
}}"""
TOKENS = "model.profiles=[{ids:{min:1x1,opt:1x8,max:1x16}}]"
ONE_PROFILE = "builder.opt_profile=false"  # each profile adds code, which a small engine's size would show
CHAIN = """g (float[n,64] x) => (float[n,64] y) {
    [first] a = Gemm<transB=1>(x, w1, b)
    [second] c = MatMul(a, w2)
    [third] y = Gemm(c, w3, b)
}"""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def tied_model(width, words=4096):
    weights = {"table": (words, width), "w_up": (width, 256), "w_down": (256, width)}
    return f"model.onnx={support.save('tied.onnx', TIED.format(words=words), **weights)}"


def correlated_rows(count, seed):
    """Rows that vary mostly in 8 of their 64 directions, as the activations of trained models do."""
    return normal(count, 8, seed=seed) @ normal(8, 64, seed=99) + 0.1 * normal(count, 64, seed=seed + 1)


def chain_model(w2=(64, 64)):
    return f"model.onnx={support.save('chain.onnx', CHAIN, w1=(64, 64), w2=w2, w3=(64, 64), b=normal(64) / 100)}"


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def stored_types(run):
    """Gives the type in which the built graph stores the weights of each node that reads quantized ones."""
    graph = onnx.load(run["build"]["onnx"]).graph
    types = {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in graph.initializer}
    return {node.name.split("/")[0]: types[node.input[0]] for node in graph.node if node.op_type == "DequantizeLinear"}


@pytest.mark.parametrize(
    ("depth", "largest", "size"), [(576, 128, 64), (576, 32, 32), (96, 64, 32), (64, 64, 32), (100, 64, 64)]
)
def test_blocks_divide_the_depth_or_the_last_is_filled(depth, largest, size):
    weights = normal(depth, 24)
    rounded = block_rounding.to_int4(weights, largest)
    assert (rounded.block_size, len(rounded.levels) % size) == (size, 0)
    assert relative_error(rounded.values(), weights) < 0.1


def test_scales_beat_the_largest_magnitude_and_suit_tensorrt():
    weights = normal(64, 3000)
    weights[:, 0] = 0
    rounded = block_rounding.to_int4(weights, 32)
    plain_scales = np.repeat(np.abs(weights[:, 1:]).reshape(2, 32, -1).max(axis=1) / 7, 32, axis=0)
    plain = np.rint(weights[:, 1:] / plain_scales) * plain_scales
    assert relative_error(rounded.values(), weights) < 0.95 * relative_error(plain, weights[:, 1:])
    assert (rounded.scales > 0).all()
    assert np.array_equal(rounded.scales, rounded.scales.astype(np.float16))


def test_only_weights_and_embeddings_are_found():
    model = support.graph(
        """g (int64[4] ids) => (float[4,4] y, float[4,32] angles) {
        [embed] e = Gather(table, ids)
        [rotary] angles = Gather(cosines, ids)
        [wide] a = MatMul(e, w)
        [overflowing] b = MatMul(a, huge)
        [narrow] y = MatMul(b, few) }""",
        table=(100, 64),
        cosines=(100, 32),
        w=(64, 64),
        huge=normal(64, 64) * 1e6,
        few=(64, 4),
    )
    assert [matrix.name for matrix in weight_only.find(model)] == ["embed", "wide"]


def test_moments_are_the_same_when_they_take_several_passes(monkeypatch):
    model = support.graph(CHAIN, w1=(64, 64), w2=(64, 64), w3=(64, 64), b=normal(64))
    passes = []

    def batches():
        passes.append(1)
        return [{"x": correlated_rows(32, seed)} for seed in range(3)]

    together = dict(input_moments.measure(model, weight_only.find(model), batches))
    monkeypatch.setattr(input_moments, "_BYTES_IN_A_PASS", 2 * 4 * 64 * 64)
    apart = dict(input_moments.measure(model, weight_only.find(model), batches))
    assert len(passes) == 1 + 2
    for matrix, moments in together.items():
        np.testing.assert_allclose(apart[matrix], moments, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_tied_model_is_stored_once_in_under_a_third_of_its_fp16_size(cli):
    model = tied_model(192, words=8192)
    half, int4 = (
        cli(model, TOKENS, ONE_PROFILE, f"precision={name}", "stages=[build]").ok()["build"]
        for name in ("fp16", "int4")
    )
    # Whatever their size, quantized products bring about 0.5 MB of code.
    assert int4["engine_bytes"] - 600_000 < 0.3 * min(half["engine_bytes"], 2 * 192 * (8192 + 512))
    assert (int4["weights"], sorted(int4["quantized"])) == ({"int4": 1.0}, ["down", "embed", "head", "up"])
    assert "weights" not in half


@pytest.mark.parametrize(("width", "eight_bit"), [(96, "up"), (100, "head")])
def test_the_engine_computes_what_its_graph_does(cli, gpu_host, width, eight_bit):
    overrides = ("precision=int4", f"calibration.int8_nodes=[{eight_bit}]", BUILD_AND_VERIFY, AS_NUMBERS)
    run = cli(tied_model(width, words=1001), TOKENS, *overrides, env=gpu_host).ok()
    wider = {"up"} if eight_bit == "up" else {"embed", "head"}
    assert stored_types(run) == {name: "INT8" if name in wider else "INT4" for name in ("embed", "up", "down", "head")}
    assert run["verify"]["engine"]["rms_error"] == pytest.approx(run["verify"]["graph"]["rms_error"], rel=0.02)


def test_calibration_data_lowers_the_error_on_other_samples(cli):
    np.save("calibration.npy", correlated_rows(512, seed=1))
    np.save("verify.npy", correlated_rows(64, seed=3))
    overrides = (chain_model(), "batch=32", "precision=int4", "verify.data=verify.npy", BUILD_AND_VERIFY, AS_NUMBERS)
    plain, fitted = (
        cli(*overrides, *more).ok()["verify"]["graph"] for more in ((), ["calibration.data=calibration.npy"])
    )
    assert fitted["rms_error"] < 0.7 * plain["rms_error"]


def test_the_search_gives_8_bits_to_the_weights_that_need_them_under_the_limits_of_int8(cli):
    # One large weight in each block takes the whole scale, and the input that it multiplies is always 0.
    w1, w2 = normal(64, 64) / 8, normal(64, 64, seed=1) / 8
    w1[::32], w2[::32] = 0, 2
    support.save("chain.onnx", CHAIN, w1=w1, w2=w2, w3=(64, 64), b=np.zeros(64, np.float32))
    np.save("rows.npy", normal(128, 64))
    overrides = ("model.onnx=chain.onnx", "batch=16", "verify.data=rows.npy", BUILD_AND_VERIFY, AS_NUMBERS)
    run = cli(*overrides, "precision=int4").ok()
    (repair,) = run["build"]["repairs"]
    assert (repair["setting"], repair["nodes"]) == ("calibration.int8_nodes", ["second"])
    assert stored_types(run) == {"first": "INT4", "second": "INT8", "third": "INT4"}
    assert (run["verify"]["tolerance"]["rms_error"], run["verify"]["tolerance"]["min_agreement"]) == (0.2, 0.95)
    saved = cli(*shlex.split(repair["command"].replace("\\", "/"))[3:]).ok()
    assert (saved["build"]["engine"], saved["build"].get("repairs")) == (run["build"]["engine"], None)
    cli(*overrides, "precision=int4", "calibration.search_trials=0", "verify.repair_trials=0").refused(
        "precision=fp16", code=4
    )


def test_nodes_stay_in_fp16_where_8_bits_are_too_few(cli):
    exact = (np.random.default_rng(0).integers(-7, 8, (64, 64)) / 32).astype(np.float32)
    exact[::32] = exact[:, ::32] = 7 / 32
    support.save("chain.onnx", CHAIN, w1=exact, w2=(64, 64), w3=exact, b=np.zeros(64, np.float32))
    run = cli(
        "model.onnx=chain.onnx", "batch=16", "precision=int4", "verify.rms_error=0.003", BUILD_AND_VERIFY, AS_NUMBERS
    )
    (repair,) = run.ok()["build"]["repairs"]
    assert (repair["setting"], repair["nodes"]) == ("calibration.skip_nodes", ["second"])


def test_a_product_that_overflows_fp16_stays_in_fp32_and_keeps_4_bit_weights(cli, gpu_host):
    model = chain_model(w2=normal(64, 64) * 4000)
    run = cli(
        model, "batch=4", "precision=int4", "casting.keep_nodes=[first]", BUILD_AND_VERIFY, AS_NUMBERS, env=gpu_host
    )
    assert stored_types(run.ok()) == {"second": "INT4", "third": "INT4"}
    assert {"second", "second/DequantizeLinear"} <= {kept["node"] for kept in run["build"]["kept_fp32"]}


def test_a_file_in_fp16_is_quantized_too(cli):
    weights = {name: (normal(64, 64) / 8).astype(np.float16) for name in ("w1", "w2", "w3")}
    support.save("half.onnx", CHAIN.replace("float", "float16"), b=np.zeros(64, np.float16), **weights)
    run = cli("model.onnx=half.onnx", "batch=4", "precision=int4", BUILD_AND_VERIFY, AS_NUMBERS).ok()
    assert run["build"]["weights"]["int4"] > 0.6


def test_a_model_with_nothing_to_quantize_and_settings_with_no_effect_are_reported(cli, conv):
    run = cli(conv, "precision=int4", "calibration.method=minmax", "stages=[build]").ok()
    assert "has none left to quantize" in run.notes
    assert "calibration.method has no effect with precision=int4" in run.notes
    cli(conv, "precision=int4", "calibration.block_size=48").refused("16, 32, 64, 128")
    cli(conv, "precision=int4", "calibration.int8_nodes=[absent]").refused("calibration.int8_nodes", "absent")


def test_it_is_not_exported_on_synthetic_inputs(cli, double):
    text = "g (float[n,64] x) => (float[n,10] y) { s = MatMul(x, w) y = Softmax(s) }"
    model = f"model.onnx={support.save('classes.onnx', text, w=(64, 10))}"
    run = cli(model, "batch=4", "precision=int4", BUILD_AND_VERIFY, "export.to=dist", env=double())
    assert run.code != 0
    assert "this quantized engine is not exported" in run.err


def packed_model(*, bits, block, depth, zero_points, words=2048):
    """Saves an embedding and the product that is tied to it, both as onnxruntime packs them."""
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    scales = (rng.choice([-1, 1], (words, blocks)) * rng.uniform(0.5, 1, (words, blocks)) / 2**bits).astype(np.float32)
    scales[1] = 0
    packed = rng.integers(0, 256, (words, blocks, block * bits // 8), np.uint8)
    weights = {"packed": packed, "scales": scales, "bias": normal(words), "rows": np.array([words, -1])}
    weights |= {name: np.array([value]) for name, value in (("start", 0), ("end", depth), ("last", -1))}
    zeros = "zeros" if zero_points else '""'
    if zero_points:
        weights["zeros"] = rng.choice(np.uint8([0x88, 0x79, 0x6A, 0x97]), (words, -(-blocks * bits // 8)))
    text = f"""g (int64[1,t] ids) => (float[1,t,{words}] y) {{
        table = Reshape(packed, rows)
        e = com.microsoft.GatherBlockQuantized<bits={bits}, block_size={block}>(table, ids, scales, {zeros})
        x = Slice(e, start, end, last)
        y = com.microsoft.MatMulNBits<K={depth}, N={words}, bits={bits}, block_size={block}>(
            x, packed, scales, {zeros}, "", bias) }}"""
    model = support.proto(text, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, "packed.onnx")
    return packed.size * 8 // bits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "bits", "block", "depth", "zero_points"),
    [
        ("native", 4, 32, 256, False),
        ("fp16", 4, 128, 200, True),
        ("int4", 4, 16, 512, True),
        ("fp16", 8, 64, 256, False),
    ],
)
def test_packed_weights_keep_their_width_and_their_values(cli, gpu_host, precision, bits, block, depth, zero_points):
    count = packed_model(bits=bits, block=block, depth=depth, zero_points=zero_points)
    run = cli(
        "model.onnx=packed.onnx",
        TOKENS,
        ONE_PROFILE,
        f"precision={precision}",
        BUILD_AND_VERIFY,
        AS_NUMBERS,
        env=gpu_host,
    ).ok()
    assert run["build"]["engine_bytes"] < 1.5 * count * bits / 8 + 1_000_000  # one copy, and the code
    assert run["build"]["weights"][f"int{bits}"] > 0.9
    assert run["verify"]["engine"]["rms_error"] < 0.007


def test_packed_weights_can_still_be_calibrated_for_int8(cli):
    packed_model(bits=4, block=32, depth=64, zero_points=False, words=64)
    np.save("ids.npy", np.arange(128).reshape(16, 8) % 64)
    run = cli("model.onnx=packed.onnx", TOKENS, "precision=int8", "calibration.data=ids.npy", "stages=[build]").ok()
    assert run["build"]["multiply_adds"] == {"int8": 1.0}
