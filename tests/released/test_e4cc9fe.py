"""What commit e4cc9fe wrote opens whole. Its engines are reused and its exports current, unless a fix changes them.

e4cc9fe.tar.xz is a project folder that it filled with TensorRT-RTX 1.7.1, partly on the test double. `COMMANDS` has
its runs, each of which exported to `exports/NAME`. Never rewrite it: add a sample for each release.
"""

import io
import lzma
import tarfile
from pathlib import Path

import pytest
import tensorrt_rtx

from pipeline.cli.compose import loader
from pipeline.config.resolved import Config
from pipeline.core import files
from pipeline.core.record import stored
from pipeline.core.record.export_manifest import read_manifest
from pipeline.deploy.verify_export import with_export_settings
from tests import support
from tests.released.test_fd410ff import lost

SAMPLE = lzma.decompress(Path(__file__).with_name("e4cc9fe.tar.xz").read_bytes())
CONV = "model.onnx=conv.onnx"
COMMANDS = {
    "rtx": (CONV, "precision=fp16", "batch=[1,2,4]"),
    "no_gpu": (CONV, "precision=fp16"),
    "int8": (CONV, "precision=int8", "calibration.data=data.npy"),
    "triton": (CONV, "batch=[1,2,4]", "export.format=triton"),
    "nms": ("model.onnx=yolo.onnx", "precision=fp16", "model.postprocess.nms=true"),
    "clip": ("model.onnx=clip.onnx", "precision=fp16"),
}


@pytest.fixture(autouse=True)
def unpacked(isolated):
    with tarfile.open(fileobj=io.BytesIO(SAMPLE)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall()


@pytest.fixture
def same_tensorrt():
    built_with = support.read_json("runs/rtx/run.json")["environment"]["tensorrt"]
    if tensorrt_rtx.__version__ != built_with:
        pytest.skip(f"the sample's engines are of TensorRT-RTX {built_with}")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_and_its_export_are_read_with_nothing_lost(cli, name):
    assert lost(support.read_json(f"runs/{name}/run.json"), stored.as_json(stored.read_run(Path("runs", name)))) == []
    manifest = next(Path("exports", name).rglob("export.json"))
    saved = support.read_json(manifest)
    del saved["checksum"]
    assert lost(saved, files.plain(read_manifest(manifest.parent))) == []
    cli("report", f"runs/{name}").ok()


def test_its_sweep_is_compared_with_a_run(cli):
    cli("report", "runs/rtx", "sweep", "-o", "all.html").ok()
    assert "3 runs" in Path("all.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["rtx", "no_gpu"])
def test_what_no_fix_changes_is_current_and_reused_from_the_store_and_the_bundle(cli, same_tensorrt, name):
    cli("status", *COMMANDS[name], f"export.to=exports/{name}").ok()
    cli("cache", "check").ok()
    cli("cache", "import", "bundle.zip", "engines_dir=fresh").ok()
    sha256 = support.read_json(f"runs/{name}/run.json")["stages"]["build"]["engine_sha256"]
    for store in ("engines", "fresh"):
        built = cli(*COMMANDS[name], "stages=[build]", f"engines_dir={store}").ok()["build"]
        assert (built["reused"], built["engine_sha256"]) == (True, sha256)


@pytest.mark.parametrize(("name", "cause"), [("int8", "scales"), ("nms", "suppression"), ("clip", "clip")])
def test_what_a_fix_changes_is_stale_and_says_why(cli, same_tensorrt, name, cause):
    status = cli("status", *COMMANDS[name], f"export.to=exports/{name}")
    assert status.code == 6
    assert cause in status.out


def test_its_detector_is_verified_without_the_output_that_it_lacks():
    config = with_export_settings(Config(loader.resolve(["engine=exports/nms", "model.onnx=yolo.onnx"])[0]))
    assert (config.settings.model.postprocess.nms, config.settings.model.postprocess.report_limits) == (True, False)
