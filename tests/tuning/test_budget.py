"""Tuning chooses within the absolute limits."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from pipeline.config import budget
from pipeline.config.resolved import Config
from tests import support
from tests.tuning.test_tuning import FIXED, QUICK

PRODUCT = "g (float[2, 512] x) => (float[2, 512] y) { y = MatMul(x, w) }"
WASTEFUL = """g (float[2, 512] x) => (float[2, 512] y) {
    a = Transpose<perm=[1, 0]>(x)  b = Transpose<perm=[1, 0]>(a)  y = MatMul(b, w) }"""
# Only the fp16 graph has a Cast. So the plain engine takes 14 ms and 8 once tuned, and fp16 takes 8 and 2.
COSTS = {"*": 20, "Transpose": 3, "Cast": 0, "MatMul": 8, "MatMul+Cast": 2}
ACCURACY = (*QUICK, *FIXED, "tuning.objective=accuracy", "tuning.workers=1")
MIB = 1 << 20


def model(text=WASTEFUL):
    return f"model.onnx={support.save('m.onnx', text, w=(512, 512))}"


def outcomes(tuning):
    return [(candidate["precision"], candidate["outcome"]) for candidate in tuning["candidates"]]


def test_a_precision_that_fits_only_once_tuned_beats_a_narrower_one_that_fits_as_it_is(cli, double):
    run = cli(model(), *ACCURACY, "tuning.precisions=[fp16]", "gate.max_latency_ms=10", env=double(simulated_ms=COSTS))
    tuning = run.ok().record["tuning"]
    assert tuning["changes"] == {"tuning.rewrites": ["cancel_transposes"]}
    assert outcomes(tuning) == [("native", "over the latency cap"), ("fp16", "within the limits"), ("native", "chosen")]
    assert [candidate["latency_ms"] for candidate in tuning["candidates"]] == pytest.approx([14, 8, 8], abs=0.1)
    assert tuning["candidates"][2]["error"] < tuning["candidates"][1]["error"]
    page = (run.folder / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("limit 10 ms", "native, tuned (chosen)", 'class="ring"'))
    assert "the most accurate within the limits is" in (run.folder / "summary.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_with_none_within_the_limits_the_nearest_miss_is_named(cli, double):
    job = (model(), *ACCURACY, "tuning.precisions=[fp16]", "gate.max_latency_ms=1", "export.to=dist")
    run = cli(*job, env=double(simulated_ms=COSTS))
    run.refused("nearest miss is precision=fp16", "cancel_transposes", "(2 ms, ", code=5)
    assert not Path("dist").exists()


@pytest.mark.slow
def test_a_slower_candidate_wins_if_only_it_fits_in_memory(cli, double):
    host = double(simulated_ms={"*": 20, "Cast": 3, "MatMul": 1})
    job = (model(PRODUCT), *QUICK, *FIXED, "tuning.precisions=[fp16]", "tuning.workers=1", "export.to=dist")
    plain, half = cli(*job, env=host).ok().record["tuning"]["candidates"]
    assert (plain["outcome"], half["outcome"]) == ("chosen", "within the limits")
    limit = f"gate.max_memory={sum(half['memory'][part] for part in ('weights', 'scratch', 'buffers', 'contexts'))}B"
    assert "gate.max_memory" in cli("status", *job, limit, env=host).out  # a search must choose again
    run = cli(*job, limit, env=host).ok()
    assert (run.record["tuning"]["changes"], run.record["gate"]["status"]) == ({"precision": "fp16"}, "passed")
    assert run.record["tuning"]["speedup"] < 1


@pytest.mark.slow
def test_the_default_precisions_are_verified_on_the_same_held_out_samples(cli, double):
    np.save("data.npy", np.random.default_rng(0).normal(size=(160, 512)).astype(np.float32))
    job = (model(PRODUCT), *ACCURACY, "calibration.data=data.npy", "verify.task=tensors", "gate.max_latency_ms=5")
    run = cli(*job, env=double(simulated_ms=COSTS)).ok()
    errors = {candidate["precision"]: candidate["error"] for candidate in run.record["tuning"]["candidates"]}
    assert errors["native"] < errors["fp16"] < errors["int8"]
    assert (run["build"]["precision"], run["verify"]["engine"]["rms_error"]) == ("fp16", errors["fp16"])
    assert (run["verify"]["inputs"], run["verify"]["coverage"]["held_out"]) == ("real", True)


@pytest.mark.slow
def test_a_precision_that_fails_verification_is_repaired_where_no_wider_one_fits(cli, double):
    text = """g (float[2, 512] x) => (float[2, 512] y) {
        k = Constant<value_float=1000.0>()  m = MatMul(x, w)  a = Add(m, k)  y = Sub(a, k) }"""
    job = (model(text), *ACCURACY, "tuning.precisions=[fp16]", "verify.task=tensors", "gate.max_memory=0.9")
    tuning = cli(*job, env=double(simulated_ms=COSTS)).ok().record["tuning"]
    assert outcomes(tuning)[1:] == [("fp16", "failed verification"), ("fp16", "chosen")]
    assert tuning["changes"]["casting.keep_nodes"]


@pytest.mark.slow
def test_a_model_in_parts_gets_the_widest_precision_in_which_the_whole_fits(cli, double):
    support.save("a.onnx", PRODUCT, w=(512, 512))
    support.save("b.onnx", "g (float[2, 512] y) => (float[2, 512] z) { z = MatMul(y, w) }", w=(512, 512))
    job = ("model.parts={a:a.onnx,b:b.onnx}", *ACCURACY, "tuning.budget_s=0", "gate.max_memory=1.9")
    run = cli(*job, env=double()).ok()
    tuning = run.record["tuning"]
    assert outcomes(tuning) == [("native", "over the memory limit"), ("fp16", "chosen")]
    assert (tuning["changes"], run["build"]["precision"]) == ({"precision": "fp16"}, "fp16")
    assert cli(*shlex.split(tuning["command"])[3:], "stages=[build]").ok()["build"]["precision"] == "fp16"


@pytest.mark.parametrize(
    ("values", "searched"),
    [
        ({}, ("fp32", "tf32", "fp16")),
        ({"precision": "fp16"}, ("fp32", "tf32")),
        ({"tuning.precisions": ["bf16"]}, ("bf16",)),
        ({"calibration.data": "."}, ("fp32", "tf32", "fp16", "int8", "fp8")),
        ({"verify.data": ".", "gate.max_memory": 1}, ("fp32", "tf32", "fp16", "int4")),
        ({"tune": False}, ()),
        ({"tuning.objective": "latency"}, ()),
    ],
)
def test_quantized_precisions_are_searched_only_with_their_data(values, searched):
    config = Config({"tune": True, "tuning": {"objective": "accuracy"}}).changed(values)
    assert budget.searched_precisions(config.settings) == searched


@pytest.mark.gpu
def test_on_a_gpu_the_most_accurate_precision_that_fits_is_chosen(cli):
    text = "g (float[8, 4096] x) => (float[8, 8192] y) { y = MatMul(x, w) }"  # 128 MiB of weights in fp32
    job = (f"model.onnx={support.save('m.onnx', text, w=(4096, 8192))}", "benchmark.duration_s=0.1")
    plain = cli(*job, "stages=[build,benchmark]").ok()["benchmark"]["gpu_memory"]
    total = sum(plain[part] for part in ("weights", "scratch", "buffers", "contexts"))
    search = ("tune=true", "tuning.objective=accuracy", "gate.max_latency_ms=50")
    run = cli(*job, *search, f"gate.max_memory={total - 32 * MIB}B").ok()
    assert (run["build"]["precision"], run.record["gate"]["status"]) == ("fp16", "passed")
    assert 64 * MIB < run["benchmark"]["gpu_memory"]["weights"] < 70 * MIB
    cli(*job, *search, "gate.max_memory=4MiB").refused("nearest miss is precision=fp16", code=5)
