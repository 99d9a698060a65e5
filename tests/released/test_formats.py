"""What users stored with a released version must open in every later one.

format1.zip, from before commit fd410ff, holds a store with caches, a run, a sweep, a bundle and an export in format 1.
They were made on the test double, so their times mean nothing. Never rewrite it: add a sample for each new format.
"""

import zipfile
from pathlib import Path

import pytest

import pipeline
from pipeline.cache.cache_folder import CacheFolder
from pipeline.cache.entries import Store
from tests import support
from tests.doubles import tensorrt


@pytest.fixture(autouse=True)
def unpacked(isolated):
    with zipfile.ZipFile(Path(__file__).with_name("format1.zip")) as archive:
        archive.extractall()


def test_the_store_is_whole_and_its_engine_keeps_its_key(cli, double):
    assert "conv, fp16, tensorrt 10.16.1, passed" in cli("cache", "list").ok().out
    cli("cache", "check").ok()
    assert {cache.kind for cache in CacheFolder(Path("engines/caches")).find()} == {"timing", "runtime"}
    run = cli(
        "model.onnx=conv.onnx",
        "precision=fp16",
        "stages=[build]",
        "builder.platform=windows",
        env=double(classic="10.16.1"),
    )
    assert run.ok()["build"]["reused"]


def test_calibration_ranges_are_used(cli):
    assert "ranges that were calibrated" in cli("model.onnx=conv.onnx", "precision=int8", "stages=[verify]").ok().notes


def test_the_bundle_imports(cli):
    cli("cache", "import", "bundle.zip", "engines_dir=fresh").ok()
    assert [entry.key for entry in Store(Path("fresh")).entries("plans")] == [
        entry.key for entry in Store(Path("engines")).entries("plans")
    ]


def test_runs_and_sweeps_can_be_reported_explained_and_used_as_baselines(cli):
    cli("report", "run", "sweep", "-o", "all.html").ok()
    assert "3 runs" in Path("all.html").read_text(encoding="utf-8")
    assert "Test GPU" in cli("explain", "run").ok().out
    assert (
        cli("model.onnx=conv.onnx", "precision=fp16", "baseline=run", "gate.size_margin=9")
        .ok()
        .record["gate"]["status"]
        == "passed"
    )


def test_the_export_opens(driver_double, tmp_path):
    tensorrt.register(
        tmp_path / "double",
        Path("export/engine.plan").read_bytes(),
        Path("conv.onnx").read_bytes(),
        [{"x": [(1, 3, 8, 8)] * 3}],
    )
    with pipeline.open_engine("export") as engine:
        assert list(engine.inputs) == [item["name"] for item in support.read_json("export/export.json")["inputs"]]
