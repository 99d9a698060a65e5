"""An export is never made from, or kept current by, something that does not belong to its model and settings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.core import files
from tests import support

INT8 = ("precision=int8", "stages=[build]")


def write_images(folder, brightest=255):
    Path(folder).mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, brightest + 1, (4, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(f"{folder}/{number}.png")


def why(status):
    return "; ".join(json.loads(status.out)["targets"][0]["reasons"])


def test_ranges_are_taken_only_under_the_settings_that_they_were_measured_under(cli, conv):
    write_images("images")
    plain = cli(conv, *INT8, "calibration.data=images").ok()
    from_file, scaled = f"calibration.ranges={plain.folder / 'ranges.json'}", "model.preprocess.scale=1"
    cli(conv, *INT8, scaled).refused("model.preprocess.scale was its default and is now 1.0", "calibration.data")
    cli(conv, *INT8, scaled, from_file).refused("model.preprocess.scale")
    retrained = support.conv_file(Path("retrained.onnx"), seed=1)
    cli(f"model.onnx={retrained}", *INT8, from_file).refused("other weights")
    cli(conv, *INT8, scaled, "calibration.data=images").ok()
    reached = [
        support.read_json(cli(conv, *INT8, *more).ok().folder / "ranges.json")["ranges"]["x"]
        for more in (["batch=2"], [scaled])
    ]
    assert reached == pytest.approx([1, 255], rel=0.02)


def test_ranges_that_do_not_say_how_they_were_measured_must_fit_the_declared_pixels(cli, conv):
    ranges = {"format": 1, "model": files.sha256_of(Path("conv.onnx")), "ranges": {"x": 254.0}}
    files.write_json(Path("ranges.json"), ranges)
    cli(conv, *INT8, "calibration.ranges=ranges.json").refused("reach 254")
    cli(conv, *INT8, "calibration.ranges=ranges.json", "model.preprocess.scale=1").ok()


def test_calibrating_again_makes_an_export_stale(cli, conv):
    write_images("dark", brightest=30)
    write_images("bright")
    job = (conv, *INT8, "export.to=dist")
    cli(conv, *INT8, "calibration.data=dark").ok()
    cli(*job).ok()
    cli(conv, *INT8, "calibration.data=bright", "model.preprocess.channels=bgr").ok()
    cli("status", *job).ok()
    cli(conv, *INT8, "calibration.data=bright").ok()
    assert why(cli("status", *job, "--json")) == "the model was calibrated again"
    cli("status", *job, "engines_dir=empty").ok()
    assert cli(*job).ok().record["export"]["was"] == "stale"
    cli("status", *job).ok()


def test_an_export_that_could_not_be_tuned_says_so_and_is_stale_where_it_can_be(cli, conv, double):
    job = (conv, "tune=true", "tuning.budget_s=0", "stages=[build]", "export.to=dist", "backend=tensorrt_rtx")
    no_gpu, gpu = double(backend="tensorrt_rtx", gpus=0), double(backend="tensorrt_rtx")
    cli(*job, env=no_gpu).ok()
    assert "no GPU" in support.read_json("dist/export.json")["untuned"]
    cli("status", *job, env=no_gpu).ok()
    assert "was not tuned" in why(cli("status", *job, "--json", env=gpu))
    cli(*job, env=gpu).ok()
    cli("status", *job, env=gpu).ok()


def test_a_plan_that_was_not_checked_against_the_model_is_not_exported(cli, conv):
    other = support.conv_file(Path("other.onnx"), seed=1)
    shutil.copy(cli(f"model.onnx={other}", "stages=[build]").ok()["build"]["engine"], "other.plan")
    cli(conv, "stages=[build]", "export.to=dist").ok()
    before = Path("dist/export.json").read_bytes()
    run = cli(conv, "engine=other.plan", "export.to=dist").refused("not shown to be this model's")
    cli("export", run.folder, "--to", "new").refused("not shown to be this model's")
    assert (Path("dist/export.json").read_bytes(), Path("new").exists()) == (before, False)
    cli(conv, "engine=dist", "export.to=copy").ok()


def test_an_engine_over_the_latency_cap_fails_and_is_not_exported(cli, conv, double):
    job, slow = (conv, "stages=[build,benchmark]", "export.to=dist"), double(seconds_per_node=0.003)
    cli(*job, "tuning.latency_cap_ms=1", env=slow).refused("over tuning.latency_cap_ms=1", code=5)
    assert not Path("dist").exists()
    cli(*job, "tuning.latency_cap_ms=1000000", env=slow).ok()


def test_a_setting_that_has_no_effect_is_named_and_leaves_an_export_current(cli, conv):
    job, idle = (conv, "stages=[build]", "export.to=dist"), ("tuning.budget_s=5", "tuning.precisions=[fp16]")
    notes = cli(*job, *idle, "gate.size_margin=1", "tuning.latency_cap_ms=1").ok().notes
    assert "tuning.precisions, tuning.budget_s have no effect without tune=true." in notes
    assert "gate.size_margin has no effect without baseline=." in notes
    assert "tuning.latency_cap_ms was not checked" in notes
    cli("status", *job, "tuning.latency_cap_ms=1").ok()
