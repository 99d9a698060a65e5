"""Verify and benchmark with a GPU: on the double everywhere, and on a real one with `-m gpu`."""

import importlib.util

import numpy as np
import pytest

from pipeline.trt.capabilities import has_precision
from pipeline.trt.cuda.devices import find_driver
from tests import support

QUICK = ("benchmark.duration_s=0.2", "benchmark.warmup_ms=20")


def needs_precision(precision):
    if not has_precision(find_driver().gpus[0].compute_capability, precision):
        pytest.skip(f"this GPU has no {precision}")


@pytest.mark.windows
def test_all_four_stages_pass_and_leave_their_artifacts(cli, conv, gpu_host):
    run = cli(conv, "precision=fp16", "batch=[1,2,4]", "benchmark.export_times=true", *QUICK, env=gpu_host).ok()
    timed = run["benchmark"]
    samples = np.genfromtxt(run.folder / timed["samples"], delimiter=",", names=True)
    assert run.record["status"] == "passed"
    assert [case["shapes"]["x"][0] for case in run["verify"]["cases"]] == [2, 1, 4]
    assert 0 < run["verify"]["engine"]["max_error"] < 0.01
    assert len(samples) == timed["iterations"] == len(support.read_json(run.folder / "times.json"))
    assert timed["compute_ms"]["median"] == pytest.approx(np.median(samples["compute_ms"]), abs=1e-4)
    assert timed["samples_per_s"] == pytest.approx(2 * timed["queries_per_s"])
    assert timed["method"]["cuda_graph"] is True
    assert [point["batch"] for point in timed["batch_curve"]] == [1, 2, 4]
    assert "passed" in cli("cache", "list").out


def test_a_deliberately_wrong_engine_fails_verification(cli, conv, gpu_host, tmp_path):
    other = cli(f"model.onnx={support.conv_file(tmp_path / 'other.onnx', seed=1)}", "stages=[build]", env=gpu_host).ok()
    right = cli(conv, "stages=[build]", env=gpu_host).ok()
    wrong = cli(conv, f"engine={other['build']['engine']}", env=gpu_host).refused("the engine does not match", code=4)
    assert (wrong["verify"]["engine"]["status"], wrong["benchmark"]["status"]) == ("failed", "skipped")
    assert cli(conv, f"engine={right['build']['engine']}", *QUICK, env=gpu_host).ok().record["status"] == "passed"


def test_an_engine_that_crashes_fails_its_check_and_the_graph_check_stands(cli, conv, double):
    run = cli(conv, env=double(kernel_crashes=True)).refused("a kernel crashed", "another precision", code=3)
    assert (run["verify"]["graph"]["status"], run["verify"]["engine"]["status"]) == ("passed", "failed")
    assert "ILLEGAL_ADDRESS" in (run.folder / "report.html").read_text(encoding="utf-8")


OVERLAPPING = "model.profiles=[{x:{min:1x3x8x8,opt:2x3x8x8,max:4x3x8x8}},{x:{min:2x3x8x8,opt:2x3x8x8,max:4x3x8x8}}]"


def test_overlapping_profiles_pass(cli, conv, gpu_host):
    assert cli(conv, OVERLAPPING, "stages=[build,verify]", env=gpu_host).ok()["verify"]["status"] == "passed"


@pytest.mark.parametrize("wrong", [0, 1])
def test_a_wrong_profile_fails_though_another_takes_all_its_shapes(cli, conv, double, wrong):
    run = cli(conv, OVERLAPPING, "precision=fp16", "stages=[build,verify]", env=double(wrong_profile=wrong))
    run.refused(f"run on profile {wrong}", code=4)
    assert "repair" not in run["verify"]  # trials are checked on every profile too


def test_a_fixed_profile_follows_the_users_and_takes_only_its_own_shape(cli, conv, gpu_host):
    run = cli(conv, OVERLAPPING, "builder.opt_profile=true", "casting.uint8_inputs=[x]", *QUICK, env=gpu_host).ok()
    assert run.record["status"] == "passed"
    assert run["build"]["profiles"][2:] == [{"x": {end: [2, 8, 8, 3] for end in ("min", "opt", "max")}}]
    assert {point["batch"]: point["profile"] for point in run["benchmark"]["batch_curve"]} == {1: 0, 2: 2, 4: 0}


def test_a_fixed_profile_is_not_added_twice(cli, conv):
    first, second = (cli(conv, "stages=[build]", f"builder.opt_profile={on}").ok()["build"] for on in (False, True))
    assert (second["reused"], second["engine"]) == (True, first["engine"])


def test_overflow_fails_as_the_simulation_predicts_and_protection_or_the_repair_cures_it(cli, case_folder, gpu_host):
    model = (f"model.onnx={case_folder / 'layernorm_overflow.onnx'}", "precision=fp16", "stages=[build,verify]")
    unprotected = cli(*model, "casting.protect=false", "verify.repair_budget_s=900", env=gpu_host).refused(
        "the engine does not match", code=4
    )
    protected = cli(*model, env=gpu_host).ok()
    for run, status in ((unprotected, "failed"), (protected, "passed")):
        assert (run["verify"]["graph"]["status"], run["verify"]["engine"]["status"]) == (status, status)
    assert unprotected["verify"]["first_divergence"]["node"] == "Pow_3"
    assert "Pow_3" in unprotected["verify"]["repair"]["nodes"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("shape_tensor_input", ["model.profiles=[{size:{min:[1,1,4,4],opt:[1,1,8,8],max:[1,1,16,12]}}]"]),
        ("awkward_names", ["batch=[1,2,3]"]),
        ("large_mask_constant", []),
        ("uint8_input", []),
        ("bool_input", []),
        ("int64_input", []),
    ],
)
def test_awkward_interfaces_run(cli, case_folder, gpu_host, name, overrides):
    run = cli(f"model.onnx={case_folder / name}.onnx", "precision=fp16", *overrides, *QUICK, env=gpu_host).ok()
    assert run.record["status"] == "passed"


def test_pixel_inputs_and_fp16_outputs_pass(cli, conv, gpu_host):
    interface = (
        "casting.uint8_inputs=[x]",
        "casting.io=fp16",
        "model.preprocess.mean=[0.4,0.5,0.6]",
        "model.preprocess.std=0.25",
    )
    assert cli(conv, "precision=fp16", *interface, *QUICK, env=gpu_host).ok().record["status"] == "passed"


@pytest.fixture
def products(tmp_path):
    """Makes the override for two matrix products with `width` columns between them."""
    text = "g (float[16,64] x) => (float[16,32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }"
    return lambda width: f"model.onnx={support.save(tmp_path / 'products.onnx', text, w=(64, width), v=(width, 32))}"


def test_padded_products_pass(cli, products, gpu_host):
    run = cli(products(50), "precision=fp16", "tuning.rewrites=[pad_products]", *QUICK, env=gpu_host).ok()
    assert (run.record["status"], run["build"]["rewrites"]) == ("passed", ["pad_products"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantized_products_pass(cli, products, precision):
    needs_precision(precision)
    np.save("data.npy", np.random.default_rng(0).random((128, 64), np.float32))
    run = cli(products(128), f"precision={precision}", "calibration.data=data.npy", "verify.task=tensors", *QUICK)
    assert (run.ok().record["status"], run["build"]["multiply_adds"]) == ("passed", {precision: 1})


def test_the_runtime_cache_is_saved_beside_a_timing_cache_file_and_taken_next_time(cli, conv, gpu_host, tmp_path):
    (tmp_path / "trtexec.cache").write_bytes(b"precious")
    runs = [
        cli(conv, "backend=tensorrt_rtx", "timing_cache=trtexec.cache", "stages=[build,verify]", env=gpu_host).ok()
        for _ in range(2)
    ]
    assert [run["verify"]["engine"]["runtime_cache"]["taken"] for run in runs] == [False, True]
    assert "cold" in runs[1]["verify"]["engine"]["runtime_cache"]["summary"]
    assert (tmp_path / "trtexec.cache").read_bytes() == b"precious"
    assert len(list((tmp_path / "trtexec.cache.d").rglob("*.cache"))) == 1


@pytest.mark.gpu
def test_pycuda_runs_every_stage(cli, conv):
    if not importlib.util.find_spec("pycuda"):
        pytest.skip("pycuda is not installed")
    run = cli(conv, "benchmark.cuda=pycuda", *QUICK, env={}).ok()
    assert (run.record["status"], run["benchmark"]["method"]["cuda_graph"]) == ("passed", False)
    assert "pycuda cannot capture" in run.notes


def test_an_engine_built_with_no_gpu_is_verified_later_without_a_rebuild(cli, conv, double):
    cli(conv, "stages=[verify,benchmark]", env=double()).refused("no engine to run")
    assert cli(conv, env=double(gpus=0)).ok().record["status"] == "incomplete"
    later = cli(conv, "stages=[verify,benchmark]", *QUICK, env=double()).ok()
    assert (later.record["status"], later["build"]["status"], later["build"]["reused"]) == ("passed", "skipped", True)


def test_a_gpu_that_the_back_end_cannot_use_counts_as_none(cli, conv, double):
    hopper = double(gpu="NVIDIA H100", capability=(9, 0), unsupported_gpu=True)
    run = cli(conv, env=hopper).ok()
    assert run.record["status"] == "incomplete"
    assert "pip install tensorrt" in run["benchmark"]["reason"]
    assert "pip install tensorrt" in cli("doctor", env=hopper).out


def test_an_engine_for_other_gpus_is_not_run(cli, conv, double):
    run = cli(conv, "builder.compute_capabilities=[8.9]", env=double(capability=(8, 6))).ok()
    assert "targets compute capability 8.9" in run["benchmark"]["reason"]


def test_a_precision_that_the_gpu_lacks_is_refused_in_plain_words(cli, conv, double):
    cli(conv, "precision=bf16", env=double(capability=(7, 5))).refused("has no bf16", "Ampere")


def test_an_fp32_engine_with_the_accuracy_of_tf32_fails_and_is_told_to_ask_for_that(cli, conv, double):
    quick = (conv, "stages=[build,verify]", "verify.repair_budget_s=0")
    cli(*quick, "precision=fp32", env=double(gain=1.002)).refused("set precision=tf32", code=4)
    cli(*quick, "precision=tf32", env=double(gain=1.002)).ok()
    run = cli(*quick, "precision=fp32", env=double(gain=1.02))
    run.refused("raise verify.max_error", code=4)
    assert "precision=" not in run["verify"]["reason"] + run.record["error"]["fix"]


def test_a_missing_device_is_refused(cli, conv, double):
    cli(conv, "builder.device=3", env=double()).refused("no GPU 3", "0 (Test GPU)")
