"""A model that TensorRT refuses as one engine runs as a chain of engines and steps on onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import pipeline
from pipeline.parts import dividing
from pipeline.parts.division import Division
from pipeline.sources import refusals
from tests import reported_cases, support
from tests.sources.test_branches import ATTENDING

# The rows whose score is positive go through a second layer.
SELECTING = """g (float[n, 64] x) => (float[k, 64] y) <float zero = {0}, int64 first = {0}> {
    a = MatMul(x, w1)
    h = Tanh(a)
    score = Gather<axis=1>(h, first)
    keep = Greater(score, zero)
    rows = Compress<axis=0>(h, keep)
    b = MatMul(rows, w2)
    y = Tanh(b)
}"""
# As in a voice: each token lasts for a predicted number of frames, which is rounded up, and noise is added.
VOICE = """g (float[1, t, 64] x, float[1] speed) => (float[1, f, 64] audio)
    <float zero = {0}, float one = {1}, int64 time = {1}, int64[1] last = {2}, int64[1] column = {1}> {
    a = MatMul(x, w1)
    h = Tanh(a)
    logs = MatMul(h, w3)
    lengths = Exp(logs)
    scaled = Div(lengths, speed)
    durations = Ceil(scaled)
    total = ReduceSum<keepdims=0>(durations)
    frames = Range(zero, total, one)
    ends = CumSum(durations, time)
    passed = LessOrEqual(ends, frames)
    counted = Cast<to=7>(passed)
    tokens = ReduceSum<keepdims=0>(counted, column)
    flat = Squeeze(tokens, batch_axis)
    spread = Gather<axis=1>(h, flat)
    noise = RandomNormalLike<scale=0.1>(spread)
    noisy = Add(spread, noise)
    b = MatMul(noisy, w2)
    audio = Tanh(b)
}"""
SQUARE = {"w1": (64, 64), "w2": (64, 64)}
FALLBACK, UNTIMED = "lowering.fallback=true", "stages=[build,verify]"


def model_of(text, **weights):
    return f"model.onnx={support.save(Path('m.onnx'), text, **weights)}"


def voice():
    w3 = np.random.default_rng(1).standard_normal((64, 1), np.float32) / 12
    return model_of(VOICE, **SQUARE, w3=w3, batch_axis=np.array([0]))


def runtimes(run):
    return [step["runtime"] for step in run.record["layout"]["chain"]["steps"]]


def on_onnxruntime(**feeds):
    return onnxruntime.InferenceSession("m.onnx").run(None, feeds)[0]


def test_selected_rows_are_right_at_any_count_even_outside_the_engines_profile(cli, any_gpu):
    model = model_of(SELECTING, **SQUARE), "batch=[1,64,256]", UNTIMED
    cli(*model).refused("Compress 'make_rows'", "add lowering.fallback=true")
    run = cli(*model, FALLBACK, "lowering.headroom=1").ok()
    assert runtimes(run) == ["tensorrt", "onnxruntime", "tensorrt"]
    assert run["verify"]["graph"]["status"] == run["verify"]["engine"]["status"] == "passed"
    assert run["build"]["gpu_share"] == 1
    most = run.record["parts"]["engine_2"]["stages"]["parse"]["profiles"][0]["rows"]["max"][0]
    assert 64 < most < 256
    kept = support.onnx.numpy_helper.to_array(support.onnx.load("m.onnx").graph.initializer[-2])[:, 0]
    with pipeline.open_engine(run.folder) as engine:
        for count in (0, 1, most, 256):
            x = np.float32([kept] * count + [-kept] * (256 - count))
            np.testing.assert_allclose(engine(x)["y"], on_onnxruntime(x=x), atol=5e-3)
            assert len(engine(x)["y"]) == count


def test_a_voice_passes_although_fp16_changes_its_length_and_it_draws_fresh_noise(cli, any_gpu, monkeypatch):
    words = voice(), "shapes={x:{min:1x1x64,opt:1x64x64,max:1x3000x64}}", "precision=fp16", FALLBACK, UNTIMED
    with monkeypatch.context() as without_near_ties:
        without_near_ties.setattr(Division, "watched", {})
        cli(*words).refused("'audio'", "No part fails alone", code=4)
    run = cli(*words).ok()
    assert runtimes(run) == ["tensorrt", "onnxruntime", "tensorrt"]
    assert run["verify"]["graph"]["status"] == run["verify"]["engine"]["status"] == "passed"
    feeds = {"x": np.ones((1, 20, 64), np.float32), "speed": np.ones(1, np.float32)}
    with pipeline.open_engine(run.folder) as engine:
        assert list(engine.inputs) == ["x", "speed"]
        first, second = engine(feeds)["audio"], engine(feeds)["audio"]
    assert first.shape == on_onnxruntime(**feeds).shape and 0.01 < np.abs(first - second).mean() < 0.2


def test_each_branch_of_a_merged_decoder_gets_an_engine_by_default(cli, any_gpu):
    run = cli(model_of(ATTENDING), "shapes={dims:{tokens:[1,1,4],past:[0,3,6]}}", UNTIMED).ok()
    assert list(run.record["parts"]) == ["if_false", "if_true"] and "model.parts" in run.notes
    labels = " ".join(case["label"] for case in run["verify"]["cases"])
    assert run["verify"]["engine"]["status"] == "passed" and "cached=0" in labels and "cached=1" in labels
    rng = np.random.default_rng(0)
    feeds = {"x": rng.random((1, 2, 4), np.float32), "cache": rng.random((1, 5, 4), np.float32)}
    with pipeline.open_engine(run.folder) as engine:
        for cached in (np.array([True]), np.array([False])):
            actual = engine(feeds | {"cached": cached})["y"]
            np.testing.assert_allclose(actual, on_onnxruntime(**feeds, cached=cached), atol=2e-3)


def test_a_list_of_maps_is_given_as_onnxruntime_gives_it(cli, any_gpu):
    support.onnx.save(reported_cases.sklearn_mlp_zipmap(), "m.onnx")
    run = cli("model.onnx=m.onnx", FALLBACK).ok()
    assert runtimes(run) == ["tensorrt", "onnxruntime"] and run["verify"]["engine"]["status"] == "passed"
    session = onnxruntime.InferenceSession("m.onnx")
    feeds = {tensor.name: np.ones((1, tensor.shape[1]), np.float32) for tensor in session.get_inputs()}
    with pipeline.open_engine(run.folder) as engine:
        outputs = engine(feeds)
    assert list(outputs) == [tensor.name for tensor in session.get_outputs()]
    assert outputs["output_probability"][0] == pytest.approx(session.run(None, feeds)[1][0], abs=1e-3)


def test_strings_go_in_and_out(cli, any_gpu):
    text = """g (string[n, 64] text) => (string[n, 64] written) {
        x = Cast<to=1>(text)  a = MatMul(x, w1)  written = Cast<to=8>(a) }"""
    np.savez("data.npz", text=np.arange(128).reshape(2, 64).astype(str))
    run = cli(model_of(text, w1=(64, 64)), FALLBACK, "verify.data=data.npz", "batch=[1,1,2]", UNTIMED).ok()
    assert runtimes(run) == ["onnxruntime", "tensorrt", "onnxruntime"]
    text = np.full((1, 64), "0.5", object)
    with pipeline.open_engine(run.folder) as engine:
        written = engine(text)["written"]
    np.testing.assert_allclose(written.astype(float), on_onnxruntime(text=text).astype(float), atol=1e-2)


def test_one_of_the_users_own_parts_is_divided_and_keeps_its_settings(cli):
    support.save(Path("first.onnx"), "g (float[n, 64] image) => (float[n, 64] x) { h = Neg(image)  x = Tanh(h) }")
    support.save(Path("m.onnx"), SELECTING, **SQUARE)
    words = "model.parts={first:first.onnx,second:{onnx:m.onnx,precision:fp16}}", "batch=[1,32,64]"
    run = cli(*words, FALLBACK).ok()
    precisions = {name: part["stages"]["build"]["precision"] for name, part in run.record["parts"].items()}
    assert list(precisions) == ["first", "second_engine_1", "second_cpu_1", "second_engine_2"]
    assert precisions["second_engine_2"] == "fp16" and run["verify"]["graph"]["status"] == "passed"


def test_a_node_that_only_an_engines_own_parse_refuses_moves_too_and_is_remembered(cli, monkeypatch):
    text = """g (float[8, 64] x) => (float[1, 1] y) {
        a = MatMul(x, w1)  b = Sin(a)  c = MatMul(b, w2)  places = NonZero(c)
        d = Cast<to=1>(places)  y = ReduceSum(d) }"""
    words = model_of(text, **SQUARE), FALLBACK, "lowering.fallback_nodes=[*_b]"
    run = cli(*words).ok()
    assert runtimes(run) == ["tensorrt", "onnxruntime"] * 2 and "1 Sin, 1 NonZero" in run.notes
    assert run.notes.count("onnxruntime runs") == 1
    monkeypatch.setattr(dividing, "divide", None)
    monkeypatch.setattr(refusals, "ask", None)
    assert cli(*words).ok()["build"]["reused"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["lowering.fallback_nodes=[make_y]"], "add lowering.fallback=true"),
        ([FALLBACK, "lowering.fallback_nodes=[make_why]"], "did you mean 'make_y'"),
        ([FALLBACK, "lowering.headroom=0.5"], "lowering.headroom"),
    ],
)
def test_a_mistaken_setting_is_refused(cli, conv, words, phrase):
    cli(conv, *words).refused(phrase)


def test_a_model_that_needs_no_fallback_stays_one_engine(cli, conv):
    run = cli(conv, FALLBACK, "stages=[build]").ok()
    assert run["build"]["engine"] and not run.record.get("parts")


def test_a_length_that_is_wrong_by_more_than_rounding_fails_until_its_small_engine_is_in_fp32(cli):
    # The step on onnxruntime magnifies the engine's rounding, so the durations are off by a few percent.
    text = VOICE.replace("lengths = Exp(logs)", "far = Mul(logs, gain)  wave = Sin(far)  lengths = Exp(wave)")
    weights = {"w1": (64, 64), "w2": (64, 256), "w3": (64, 1), "batch_axis": np.array([0]), "gain": np.float32(30)}
    words = model_of(text.replace("f, 64]", "f, 256]"), **weights), "shapes=x:1x200x64", "precision=fp16", FALLBACK
    words += ("lowering.fallback_nodes=[make_far]",)
    cli(*words, "verify.repair=suggest").refused("'audio'", code=4)
    parts = cli(*words).ok().record["parts"]
    assert [parts[name]["stages"]["build"]["precision"] for name in ("engine_1", "engine_2")] == ["fp32", "fp16"]


def test_noise_in_the_middle_of_a_model_is_fresh_in_each_call_and_leaves_one_engine(cli, any_gpu):
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w1)  e = RandomNormalLike(a)  b = Add(a, e)  coins = Bernoulli(half)  c = Mul(b, coins)
        y = MatMul(c, w2) }"""
    weights = {"w1": (64, 64), "w2": np.eye(64, dtype=np.float32), "half": np.full(64, 0.5, np.float32)}
    run = cli(model_of(text, **weights), "batch=[1,32,64]", "precision=fp16", FALLBACK, UNTIMED).ok()
    assert runtimes(run) == ["onnxruntime", "tensorrt"] and run["verify"]["engine"]["status"] == "passed"
    with pipeline.open_engine(run.folder) as engine:
        noises = [engine(np.zeros((50, 64), np.float32))["y"] for _ in range(4)]
    assert [noise[noise != 0].std() for noise in noises] == pytest.approx([1] * 4, abs=0.2)
    assert len({noise.tobytes() for noise in noises}) == 4
