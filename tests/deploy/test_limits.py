"""The gate's absolute limits on latency and memory."""

from pathlib import Path

import numpy as np
import pytest

from tests import decoders, support
from tests.doubles.cuda_driver import CONTEXT_BYTES
from tests.parts.test_generative_model import SHORT, write_repository
from tests.test_uncrowded_frames import ANCHORS, sparse

NEGATE = "g (float[n, 1024] x) => (float[n, 1024] y) { y = Neg(x) }"
ROW_BYTES = 2 * 4096  # of the input and the output
SCRATCH_BYTES = 1024  # of each of the double's engines
TIMED = ("stages=[build,benchmark]", "benchmark.layers=false", "benchmark.batch_curve=false")


@pytest.fixture
def job():
    return f"model.onnx={support.save('m.onnx', NEGATE)}", "batch=[1,2,64]"


@pytest.fixture
def host(double):
    return double(simulated_ms={"*": 3})


def checks(run):
    return {check["name"]: check["status"] for check in run.record["gate"]["checks"]}


def test_limits_block_an_export_and_judge_a_current_one_by_its_figures(cli, job, host):
    job = (*job, *TIMED, "benchmark.streams=2", "export.to=dist")
    run = cli(*job, "gate.max_latency_ms=2", env=host).refused("3 ms, over gate.max_latency_ms=2", code=5)
    cli("export", run.folder, "--to", "dist").refused("over gate.max_latency_ms=2", code=5)
    assert (Path("dist").exists(), run.record["objective"]) == (False, None)
    assert "<failure" in (run.folder / "junit.xml").read_text(encoding="utf-8")
    weights, scratch, buffers = run["build"]["engine_bytes"], 2 * SCRATCH_BYTES, 2 * 64 * ROW_BYTES
    assert run.record["gate"]["memory"] == {
        "weights": weights,
        "scratch": scratch,
        "buffers": buffers,
        "measured": True,
        "contexts": 2 * CONTEXT_BYTES,
    }
    total = weights + scratch + buffers + 2 * CONTEXT_BYTES
    run = cli(*job, "gate.max_latency_ms=4", f"gate.max_memory={total}B", env=host).ok()
    assert checks(run) == {"max latency": "passed", "max memory": "passed"}
    exported = Path("dist/export.json").read_bytes()
    run = cli(*job, "gate.max_latency_ms=4", f"gate.max_memory={total - 1}B", "baseline=dist")
    run.refused(f"GPU memory is {total:,} B", "as exported", code=5)
    assert checks(run).items() >= {"latency": "passed", "max latency": "passed", "max memory": "failed"}.items()
    cli(*job, "gate.max_latency_ms=2").refused("over gate.max_latency_ms=2", code=5)
    assert Path("dist/export.json").read_bytes() == exported
    cli(*job[:2], "engine=dist", "stages=[benchmark]", "gate.max_memory=0.25", env=host).refused("max_memory", code=5)


def test_with_no_gpu_only_the_memory_that_is_known_can_fail(cli, job):
    job = (*job, "stages=[build,benchmark]", "export.to=dist")
    cli(*job, "gate.max_memory=0.5").refused("GPU memory is at least", "buffers 512 KiB, scratch unknown", code=5)
    limits = ("gate.max_memory=1GiB", "gate.max_latency_ms=0.001")
    run = cli(*job, *limits).ok()
    assert (run.record["status"], run.record["gate"]["status"]) == ("incomplete", "skipped")
    assert checks(run) == {"max latency": "skipped", "max memory": "skipped"}
    assert "gate.max_memory was not checked" in run.notes
    assert "GPU memory is at least" in run.out
    cli(*job, *limits, "require_gpu=true").refused("could not be checked", "engine=")


def test_in_a_sweep_a_limit_fails_its_job_and_the_latency_cap_only_warns(cli, job, host):
    sweep = cli("-m", *job, *TIMED, "gate.max_latency_ms=2,4", "tuning.latency_cap_ms=1", env=host)
    rows = support.read_json(sweep.folder / "summary.json")["jobs"]
    assert (sweep.code, [row["exit_code"] for row in rows]) == (5, [5, 0])


@pytest.mark.parametrize("word", ["gate.max_memory=0", "gate.max_memory=lots", "gate.max_latency_ms=-1"])
def test_a_limit_that_makes_no_sense_is_refused(cli, job, word):
    cli(*job, word).refused(word.partition("=")[0])


def test_a_chain_takes_the_memory_of_all_its_engines(cli, host):
    support.save("a.onnx", NEGATE.replace("[n,", "[1,"))
    support.save("b.onnx", "g (float[1, 1024] y) => (float[1, 1024] z) { z = Abs(y) }")
    run = cli("model.parts={a:a.onnx,b:b.onnx}", *TIMED, "gate.max_memory=1KiB", env=host).refused("memory", code=5)
    memory = run.record["gate"]["memory"]
    weights = run["build"]["engine_bytes"]
    assert list(memory.values()) == [weights, 2 * SCRATCH_BYTES, 2 * ROW_BYTES, True, 2 * CONTEXT_BYTES]


@pytest.mark.slow
def test_a_detectors_second_engine_counts(cli, double):
    sizes = f"float[1, {ANCHORS}, 8]"
    model = support.save("head.onnx", f"g ({sizes} x) => ({sizes} y) {{ y = Identity(x) }}")
    np.save("data.npy", sparse(0, batch=2))
    job = (f"model.onnx={model}", "model.postprocess.nms=true", "verify.data=data.npy", "gate.max_memory=1GiB")
    run = cli(*job, *TIMED, env=double()).ok()
    memory, second = run.record["gate"]["memory"], Path(run["build"]["uncrowded"]["engine"])
    assert memory["weights"] == run["build"]["engine_bytes"] + second.stat().st_size
    assert memory["scratch"] == 2 * SCRATCH_BYTES


@pytest.mark.slow
def test_a_generative_model_counts_the_cache_of_a_full_batch_and_the_time_of_a_whole_generation(cli, double):
    job = (f"model.onnx={write_repository(decoders.llama(layers=1))['decoder']}", *SHORT, "gate.max_memory=1GiB")
    tuned = ("tune=true", "tuning.budget_s=0")  # the sampler's job is never tuned, and the saved config must not say so
    run = cli(*job, *TIMED, *tuned, "gate.max_latency_ms=0.001", env=double()).refused("max_new_tokens", code=5)
    assert run.record["gate"]["checks"][0]["value"] == run["benchmark"]["latency_ms"]["median"]
    assert run.record["gate"]["memory"]["contexts"] == 2 * CONTEXT_BYTES  # for the prompt's chunks, and for steps
    known = cli(*job, "stages=[build]").ok().record["gate"]["memory"]
    assert (
        run.record["gate"]["memory"]["buffers"] >= known["buffers"] >= 2 * run["benchmark"]["generation"]["cache_bytes"]
    )
