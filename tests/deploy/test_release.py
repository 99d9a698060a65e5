"""export.to and status: what is current, and what is never lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline.cli.compose import loader
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.deploy import provenance
from pipeline.deploy.staleness import ExportPaths, StalenessChecker
from pipeline.trt import environment
from tests import support

JOB = ("model.onnx=conv.onnx", "export.to=dist/${model.name}", "verify.data=data")
VALUES = {"model": {"onnx": "conv.onnx"}, "export": {"to": "dist/conv"}, "verify": {"data": "data"}}
_MADE = []


@pytest.fixture
def exported(cli, tmp_path_factory):
    """A project with one export and no store. It is built once, so each test also finds it in another folder."""
    if not _MADE:
        support.conv_file(Path("conv.onnx"))
        Path("data").mkdir()
        np.save("data/a.npy", np.random.default_rng(0).random((2, 3, 8, 8), np.float32))
        assert cli(*JOB).ok().record["export"]["was"] == "missing"
        _MADE.append(tmp_path_factory.mktemp("project"))
        for name in ("data", "dist"):
            shutil.copytree(name, _MADE[0] / name)
        shutil.copy("conv.onnx", _MADE[0])
        shutil.rmtree("engines")
    shutil.copytree(_MADE[0], ".", dirs_exist_ok=True)
    return Path("dist/conv")


def reasons(**changes):
    values = json.loads(json.dumps(VALUES))
    for key, value in changes.items():
        options.put(values, key.replace("__", "."), value)
    return "; ".join(StalenessChecker().target(options.read(Settings, values)).reasons)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


def test_a_current_export_is_left_alone_and_status_writes_nothing(cli, exported):
    everything = snapshot(".")
    status = json.loads(cli("status", *JOB, "--json").ok().out)
    assert (status["current"], status["targets"][0]["state"], snapshot(".")) == (True, "current", everything)
    before, run = snapshot("dist"), cli(*JOB).ok()
    assert (run["build"]["status"], run.record["export"]["was"]) == ("skipped", "current")
    assert (snapshot("dist"), Path("engines").exists()) == (before, False)
    missing = cli("status", "-m", JOB[0], "precision=fp16,fp32", "export.to=other/${precision}")
    assert (missing.code, missing.out.count("missing")) == (6, 2)
    cli("status", JOB[0]).refused("export.to is not set")


def test_each_cause_of_staleness_is_named(exported, monkeypatch):
    assert reasons() == ""
    assert (
        reasons(precision="fp16", builder__sparsity=True) == "precision native -> fp16; builder.sparsity false -> true"
    )
    assert reasons(require_gpu=True) == "it was never verified on a GPU, and require_gpu=true"
    assert reasons(backend="tensorrt") == "backend tensorrt_rtx -> tensorrt"
    with monkeypatch.context() as patch:
        patch.setattr(environment, "installed", lambda name: environment.Backend(name, "9.9", None))
        assert reasons().endswith("-> 9.9")
    for name, cause in [
        ("data/a.npy", "verify data changed"),
        ("conv.onnx", "weights or graph changed (conv.onnx)"),
        ("dist/conv/engine.plan", "engine.plan was altered"),
    ]:
        whole = Path(name).read_bytes()
        Path(name).write_bytes(whole + b" ")
        assert reasons().startswith(cause)
        Path(name).write_bytes(whole)
    manifest = exported / "export.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"unverified"', b'"passed"'))
    assert reasons() == "export.json was altered or removed"


def test_how_and_where_to_run_do_not_count(exported):
    shutil.copytree("data", "moved")
    for name in (".DS_Store", "README.txt", "__MACOSX/._a.npy", "@eaDir/a.npy/thumb.jpg"):
        files.write_text(Path("moved", name), "x")
    assert not reasons(verify__data="moved", engines_dir="x", gate__size_margin=1, benchmark__iterations=5)


def test_a_new_setting_counts_without_being_listed_and_leaves_older_exports_current():
    listed = {key for key, _ in options.walk(Settings)} - set(provenance.counted_keys())
    assert not [key for key in listed if key.startswith(("verify.", "casting.", "calibration.", "lowering."))]
    new = provenance.describe(Settings())
    old = {key: value for key, value in new.items() if key != "tune"}
    assert provenance.changes(old, new, Settings()) == []
    tuned = Settings(tune=True)
    assert provenance.changes(old, provenance.describe(tuned), tuned) == ["tune false -> true"]


def test_external_weights_are_listed_and_watched(cli, case_folder):
    for name in ("external_data.onnx", "external_data.weights"):
        shutil.copy(case_folder / name, name)
    job = ("model.onnx=external_data.onnx", "export.to=out", "stages=[build]")
    cli(*job).ok()
    manifest = support.read_json("out/export.json")
    assert list(manifest["weights_sha256"]) == ["external_data.weights"]
    assert manifest["source_sha256"] != manifest["graph_sha256"]
    assert "without the verify stage" in cli("status", *job[:2]).out
    Path("external_data.weights").write_bytes(np.ones(32, np.float32).tobytes())
    assert "weights changed (external_data.weights)" in cli("status", *job).out


def test_a_failed_job_and_a_users_file_leave_the_export_as_it_was(cli, exported):
    before = snapshot("dist")
    cli(*JOB, "precision=fp16", "verify.max_error=1e-9", "verify.repair_budget_s=0").refused(code=4)
    cli(*JOB, "precision=fp16", "baseline=dist/conv").refused("graph error", code=5)
    assert snapshot("dist") == before
    (exported / "notes.txt").write_text("mine", encoding="utf-8")
    assert reasons() == ""
    assert cli(*JOB, "precision=fp16").refused("notes.txt")["parse"]["status"] == "skipped"
    cli(JOB[0], "export.to=data").refused("is not an export")
    (exported / "notes.txt").unlink()
    for name in (".DS_Store", "._engine.plan", "Thumbs.db", "@eaDir/infer.py@SynoResource"):
        files.write_text(exported / name, "x")
    assert cli(*JOB, "precision=fp16").ok().record["export"]["why"] == ["precision native -> fp16"]
    assert [path.name for path in Path("dist").iterdir()] == ["conv"]


@pytest.mark.parametrize("second", ["a/b", "A/B", "a", "a/b/c", "a/x/../b"])
def test_two_jobs_cannot_claim_one_place(second):
    claims = ExportPaths()
    claims.add(0, Path("a/b"))
    claims.add(1, Path("ab"))
    with pytest.raises(InputError, match="jobs 0 and 2"):
        claims.add(2, Path(second))


def test_a_sweep_with_one_place_for_two_jobs_builds_and_writes_nothing(cli, conv):
    sweep = cli("-m", conv, "precision=fp16,fp32", "export.to=dist").refused("jobs 0 and 1", "same place")
    assert (sweep.folder.exists(), Path("engines").exists()) == (False, False)


def test_the_name_in_export_to_is_the_one_that_reports_show():
    assert loader.resolve(["model=dual_input", "export.to=d/${model.name}"])[0]["export"]["to"] == "d/dual_input-dual"


def test_an_export_built_with_no_gpu_is_verified_later(cli, conv, double):
    job = (conv, "precision=fp16", "batch=[1,2,3]", "export.to=out")
    cli(*job, env=double(gpus=0)).ok()
    shutil.rmtree("engines")
    other = f"model.onnx={support.conv_file(Path('other.onnx'), seed=1)}"
    cli("engine=out", other).refused("another model")
    later = ("engine=out", conv, "stages=[verify]", "verify.repair_budget_s=0")
    assert "stricter" in cli(*later, "verify.max_error=1e-9", env=double()).refused(code=4).notes
    assert cli("status", *job, "require_gpu=true").code == 6
    assert cli(*later, env=double()).ok()["build"]["precision"] == "fp16"
    verified = support.read_json("out/export.json")["verified"]
    assert (verified["status"], verified["later"]["gpu"], verified["graph"]["status"]) == (
        "passed",
        "Test GPU",
        "passed",
    )
    cli("status", *job, "require_gpu=true").ok()
    cli(*later, env=double(gain=2)).refused(code=4)
    assert "failed a later verification" in cli("status", *job).out


@pytest.mark.gpu
def test_a_later_verification_on_a_real_gpu(cli, conv):
    cli(conv, "precision=fp16", "batch=[1,2,3]", "export.to=out", "stages=[build]", env={}).ok()
    cli("engine=out", conv, "stages=[verify]", env={}).ok()
    assert support.read_json("out/export.json")["verified"]["status"] == "passed"
