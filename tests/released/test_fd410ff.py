"""What commit fd410ff wrote opens whole, and its store gives hits.

fd410ff.tar.xz is a project folder that it filled, with TensorRT-RTX 1.7.1.116 on the test double, so its times mean
nothing. `COMMANDS` has the runs that built engines. Never rewrite it: add a sample for each release.
"""

import io
import lzma
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorrt_rtx

import pipeline
from pipeline.core import files, system
from pipeline.core.record import stored
from pipeline.core.record.export_manifest import read_manifest
from tests import support
from tests.doubles import tensorrt

SAMPLE = lzma.decompress(Path(__file__).with_name("fd410ff.tar.xz").read_bytes())
CONV = "model.onnx=conv.onnx"
COMMANDS = {
    "rtx": (CONV, "precision=fp16", "batch=[1,2,4]"),
    "classic": (CONV, "builder.platform=null"),
    "cross": (CONV, "precision=fp16", "builder.platform=windows"),
    "int8": (CONV, "precision=int8"),  # from its stored ranges; calibration.data=data.npy would now give better ones
    "failed": ("model.onnx=overflow.onnx", "precision=fp16", "casting.protect=false"),
    "generated": ("model=dual_input", "model.width=0.03", "precision=fp16"),
}
RUNS = [*(f"runs/{name}" for name in (*COMMANDS, "gated", "tuned", "refused")), "sweep/0_conv-fp16-parse"]


@pytest.fixture(autouse=True)
def unpacked(isolated):
    with tarfile.open(fileobj=io.BytesIO(SAMPLE)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()


def lost(old, new, place=""):
    """The values of `old` that `new` lacks. A field that holds nothing may be left out."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [item for key, value in old.items() for item in lost(value, new.get(key), f"{place}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [item for pair in zip(old, new, strict=True) for item in lost(*pair, f"{place}[]")]
    return [] if old == new or (new is None and old in (False, [], {})) else [f"{place}: {old!r} became {new!r}"]


@pytest.mark.parametrize("run", RUNS)
def test_a_record_is_read_with_nothing_lost(run):
    assert lost(support.read_json(f"{run}/run.json"), stored.as_json(stored.read_run(Path(run)))) == []


@pytest.mark.parametrize("folder", ["export", "triton/conv"])
def test_an_exports_manifest_is_read_with_nothing_lost(folder):
    assert lost(support.read_json(f"{folder}/export.json"), files.plain(read_manifest(Path(folder)))) == []


def test_runs_are_reported_again_compared_and_explained(cli):
    for run in RUNS:
        Path(run, "report.html").unlink()
        cli("report", run).ok()
        assert Path(run, "report.html").exists()
    cli("report", "runs/rtx", "runs/classic", "sweep", "-o", "all.html").ok()
    assert "4 runs" in Path("all.html").read_text(encoding="utf-8")
    assert "Test GPU" in cli("explain", "runs/rtx").ok().out


def assert_reused(cli, double, name, *overrides):
    old = support.read_json(f"runs/{name}/run.json")["stages"]["build"]
    classic = old["recipe"]["backend"] == "tensorrt"
    host = double(classic="10.16.1") if classic else None
    new = cli(*COMMANDS[name], "stages=[build]", *overrides, env=host).ok()["build"]
    if classic or tensorrt_rtx.__version__ == old["recipe"]["tensorrt"]:
        assert (new["reused"], new.get("miss"), new["engine_sha256"]) == (True, None, old["engine_sha256"])
    else:
        assert new["miss"] == f"TensorRT {old['recipe']['tensorrt']} -> {tensorrt_rtx.__version__}"


linux_only = pytest.mark.skipif(system.WINDOWS, reason="classic TensorRT built this engine for Linux")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("rtx", marks=pytest.mark.windows),
        pytest.param("cross", marks=pytest.mark.windows),
        pytest.param("classic", marks=linux_only),
        "failed",
        "generated",
    ],
)
def test_the_store_gives_a_hit(cli, double, name):
    assert_reused(cli, double, name)


def test_its_ranges_give_an_int8_engine_with_corrected_scales(cli):
    run = cli(*COMMANDS["int8"], "stages=[build]").ok()
    assert "ranges that were calibrated" in run.notes
    assert run["build"]["quantized"] and not run["build"]["reused"]


@pytest.mark.windows
def test_the_store_is_whole_and_the_bundle_brings_all_of_it(cli, double):
    def listed(*overrides):
        cli("cache", "check", *overrides).ok()
        return sorted(line.split()[:2] for line in cli("cache", "list", *overrides).ok().out.splitlines())

    cli("cache", "import", "bundle.zip", "engines_dir=fresh").ok()
    assert listed("engines_dir=fresh") == listed()
    assert [sum(row[:1] == [kind] for row in listed()) for kind in ("engine", "ranges", "runtime", "timing")] == [
        8,
        1,
        3,
        1,
    ]
    assert_reused(cli, double, "rtx", "engines_dir=fresh")


def test_its_timing_cache_is_taken(cli, double):
    run = cli(CONV, "workspace=1G", "stages=[build]", "cache.strict=true", env=double(classic="10.16.1")).ok()
    assert [item["taken"] for item in run["build"]["timing_cache"]["offered"]] == [True]


def test_a_run_serves_as_a_baseline(cli):
    assert cli(*COMMANDS["rtx"], "baseline=runs/rtx", "gate.size_margin=9").ok().record["gate"]["status"] == "passed"


def test_the_repair_that_it_saved_passes(cli):
    run = cli("--config-dir", "runs/failed/conf", "+experiment=repaired")
    assert run.ok()["verify"]["graph"]["status"] == "passed"


@pytest.mark.windows
def test_the_export_and_its_script_run(driver_double, tmp_path):
    profile = {"x": [(size, 3, 8, 8) for size in (1, 2, 4)]}
    plan, graph = Path("export/engine.plan").read_bytes(), Path("conv.onnx").read_bytes()
    tensorrt.register(tmp_path / "double", plan, graph, [profile])
    with pipeline.open_engine("export") as engine:
        assert engine(np.ones((3, 3, 8, 8), np.float32))["y"].shape == (3, 8, 8, 8)
    assert support.python("export/infer.py").ok().out == "y float32 (2, 8, 8, 8)\n"
