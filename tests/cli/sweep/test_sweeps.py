"""Sweeps under each launcher: every job ends as one true row."""

import contextlib
import csv
import importlib.util
import signal
import time
from pathlib import Path

import psutil
import pytest

from pipeline.cli.compose import loader
from pipeline.cli.main import main
from pipeline.cli.sweep import folder, plan
from pipeline.core import system
from pipeline.core.errors import InputError
from pipeline.sources import builtin_models
from tests import support

LAUNCHERS = {
    "basic": [],
    "joblib": ["launcher=parallel", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


def launcher(name):
    if name != "basic" and not importlib.util.find_spec(f"hydra_plugins.hydra_{name}_launcher"):
        pytest.skip(f"the {name} extra is not installed")
    return LAUNCHERS[name]


def rows(root):
    return support.read_json(root / "summary.json")["jobs"]


def builder_of(sweep, job):
    """Waits until this job of the sweep is building, and returns its process."""
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline and sweep.poll() is None:
        for path in Path("out").glob(f"{job}_*/progress.json"):
            with contextlib.suppress(OSError):
                progress = support.read_json(path)
                if progress["running"] == "build":
                    return psutil.Process(progress["pid"])
        time.sleep(0.01)
    pytest.fail(f"job {job} was never seen building: {support.finish(sweep).err}")


@pytest.mark.windows
def test_a_failing_job_stops_no_other_and_sets_the_exit_code(cli, conv, case_folder):
    models = f"{conv},=missing.onnx,{case_folder / 'layernorm_overflow.onnx'}"
    sweep = cli(models, "precision=fp16", "-m", "casting.protect=false", "verify.repair_budget_s=0", "model.name==1+1")
    sweep.refused("job 1:", "job 2:", code=4)
    assert [(row["status"], row["exit_code"]) for row in rows(sweep.folder)] == [
        ("incomplete", 0),
        ("failed", 2),
        ("failed", 4),
    ]
    with open(sweep.folder / "summary.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [(row["model"], row["latency_ms"]) for row in table] == [("'=1+1", ""), ("", ""), ("'=1+1", "")]
    assert all((sweep.folder / row["folder"] / "report.html").exists() for row in table)


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.slow
def test_a_bad_model_and_a_killed_worker_each_give_one_true_row(name, tmp_path, double):
    models = [support.conv_file(Path(f"m{index}.onnx"), seed=index).name for index in range(7)]
    Path("m5.onnx").write_bytes(
        builtin_models.generate("yolov5", 0.125).SerializeToString()
    )  # slow enough to be caught building
    Path("bad.onnx").write_bytes(b"not a model")
    command = [
        "-m",
        "pipeline",
        "-m",
        f"model.onnx={','.join([*models, 'bad.onnx'])}",
        "stages=[build]",
        *launcher(name),
    ]
    sweep = support.start([*command, "hydra.sweep.dir=out"], tmp_path)
    victim = builder_of(sweep, 5)
    if name == "submitit":  # the launcher's own worker, which ends a plain Hydra sweep
        victim = victim.parent()
    victim.kill()
    support.finish(sweep).refused("job 5:", "job 7:", code=3)
    assert [row["exit_code"] for row in rows(tmp_path / "out")] == [0] * 5 + [3] + [0] + [2]
    support.finish(support.start([*command, "hydra.sweep.dir=again"], tmp_path)).refused("job 7:")
    assert [row["job"] for row in rows(tmp_path / "again") if row["reused"] is False] == [5]


@pytest.mark.slow
@pytest.mark.windows
def test_when_a_joblib_worker_dies_the_jobs_that_it_took_down_run_again(conv, tmp_path):
    command = [
        "-m",
        "pipeline",
        "-m",
        conv,
        "batch=1,2,3,4,5",
        "stages=[build]",
        "hydra.sweep.dir=out",
        *launcher("joblib"),
    ]
    sweep = support.start(command, tmp_path)
    builder_of(sweep, 1).parent().kill()
    support.finish(sweep, tmp_path).ok()
    assert [row["status"] for row in rows(tmp_path / "out")] == ["passed"] * 5


@pytest.mark.skipif(system.WINDOWS, reason="a test cannot send Ctrl-C to one process here")
@pytest.mark.parametrize("name", ["basic", "joblib"])
@pytest.mark.slow
def test_an_interrupted_sweep_leaves_a_summary_of_what_finished(name, conv, tmp_path):
    sweep = support.start(
        ["-m", "pipeline", "-m", conv, "batch=range(1,13)", "stages=[build]", "hydra.sweep.dir=out", *launcher(name)],
        tmp_path,
    )
    builder_of(sweep, 3)
    sweep.send_signal(signal.SIGTERM)
    assert support.finish(sweep).code == 130
    statuses = [row["status"] for row in rows(tmp_path / "out")]
    assert (len(statuses), statuses[0], statuses[-1], set(statuses)) == (
        12,
        "passed",
        "interrupted",
        {"passed", "interrupted"},
    )


@pytest.mark.slow
def test_a_job_that_hangs_is_one_failed_row(cli, conv, double):
    sweep = cli("-m", conv, "stages=[parse],[build]", "job_timeout_s=12", env=double(gpus=0, build_seconds=600))
    sweep.refused("job 1: the job passed its time limit", code=3)
    assert [row["status"] for row in rows(sweep.folder)] == ["passed", "failed"]


@pytest.mark.slow
def test_jobs_spread_over_the_gpus_share_their_references_and_return_an_objective(cli, conv, double):
    quick = ("benchmark.duration_s=0", "benchmark.warmup_ms=0")
    sweep = cli("-m", conv, "precision=fp32,tf32,fp16", *quick, *launcher("joblib"), env=double(gpus=2)).ok()
    records = [support.read_json(sweep.folder / row["folder"] / "run.json") for row in rows(sweep.folder)]
    assert [record["environment"]["gpu"]["index"] for record in records] == [0, 1, 0]
    assert [record["objective"] for record in records] == [row["latency_ms"] for row in rows(sweep.folder)]
    # True fp32 has a graph of its own, which keeps TensorRT-RTX from using TF32.
    assert (len(list(Path("engines/references").iterdir())), len(list(Path("engines/graphs").iterdir()))) == (1, 3)
    assert "best" in (sweep.folder / "report.html").read_text(encoding="utf-8").partition("<tbody>")[2]


@pytest.mark.slow
def test_the_shipped_experiment_sweeps_the_built_in_models(cli):
    sweep = cli("experiment=builtin", "model.width=0.03", "precision=fp16", "stages=[parse]").ok()
    assert len({row["model"] for row in rows(sweep.folder)}) == 6


def test_ten_million_jobs_are_refused_at_the_limit(cli, conv):
    for command in ((), ("status",)):
        cli(*command, "-m", conv, "batch=range(1,10001)", "verify.seed=range(1000)").refused("10,000,000", "10,000")


@pytest.mark.parametrize("name", ["summary.json", "summary.csv", "report.html", "multirun.yaml", ".jobs/0.json"])
def test_a_users_file_in_the_sweeps_folder_is_not_overwritten(name):
    Path("out/.jobs").mkdir(parents=True)
    Path("out", name).write_text("{}", encoding="utf-8")
    with pytest.raises(InputError, match="did not write"):
        folder.clear(Path("out"))


@pytest.mark.windows
def test_a_sweeps_folder_can_be_used_again_but_not_as_its_own_baseline(conv):
    sweep = ["-m", conv, "stages=[parse]", "hydra.sweep.dir=out"]
    assert main(sweep) == 0
    Path("out/.jobs/notes.txt").write_text("mine", encoding="utf-8")
    assert [main(sweep), main([*sweep, "baseline=out"])] == [0, 2]
    assert Path("out/.jobs/notes.txt").exists()


def test_planned_values_are_those_that_hydra_composes():
    Path("conf/experiment").mkdir(parents=True)
    params = "hydra: {sweeper: {params: {model: 'yolov5,minilm'}}}"
    text = f"defaults: [{{override /builder: quick}}]\nverify: {{seed: 3}}\n{params}"
    Path("conf/experiment/app.yaml").write_text(f"# @package _global_\n{text}", encoding="utf-8")
    common = ["+experiment=app", "export.to=d/${model.name}/${precision}", "model.preprocess.mean=[1,2,3]"]
    expected = [loader.resolve([f"model={name}", *common])[0] for name in ("yolov5", "minilm")]
    assert plan.all_jobs(common, None) == expected


def test_the_slurm_config_composes(cli):
    launcher("submitit")
    assert "gres: gpu:1" in cli("launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher").ok().out
