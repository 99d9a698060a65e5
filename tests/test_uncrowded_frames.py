"""A detector's engine for uncrowded frames gives the full engine's results, or leaves the frame to it."""

import shutil

import numpy as np
import pytest

import pipeline
from pipeline.core import files
from pipeline.core.record.export_manifest import write_manifest
from pipeline.core.signature.processing import CROWDED
from tests import scenes, support

ANCHORS = 700


def sparse(seed, candidates=150, batch=1):
    rows = np.zeros((batch, ANCHORS, 5 + scenes.CLASSES), np.float32)
    rows[:, np.random.default_rng(seed).permutation(ANCHORS)[:candidates]] = scenes.crowd(seed, batch, candidates)
    rows[..., 4] = rows[..., 4].round(1)
    rows[..., 5:] = rows[..., 5:].round()  # so that scores tie
    return rows


def apart(count):
    """Boxes that touch no other, on the last anchors."""
    return scenes.chain([20] * count, anchors=ANCHORS)[:, ::-1].copy()


def both(head, **settings):
    detector = scenes.detector(head, **settings)
    return [support.evaluate(scenes.suppressing(detector, head, uncrowded=flag), x=head) for flag in (False, True)]


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (sparse(0, batch=2), {}),
        (sparse(1).astype(np.float16), {"per_class": False}),
        (scenes.as_yolov8(sparse(2)), {"report_limits": False}),
        (scenes.with_extras(sparse(3), [0.3]), {"task": "obb"}),
        (sparse(4) * 0, {}),
        (apart(512), {"max_detections": 512}),
    ],
)
def test_the_results_equal_those_of_the_full_graph(head, settings):
    full, uncrowded = both(head, **settings)
    assert uncrowded.keys() == full.keys()
    for name, expected in full.items():
        np.testing.assert_array_equal(uncrowded[name], expected, strict=True)


@pytest.mark.parametrize(
    ("head", "settings"),
    [(apart(513), {"max_detections": 600}), (apart(301), {}), (scenes.chain([3] * 40, anchors=ANCHORS), {})],
    ids=["candidates", "detections", "rounds"],
)
def test_a_frame_beyond_any_limit_is_given_up(head, settings):
    assert both(np.concatenate([head, head * 0]), **settings)[1]["count"].tolist() == [CROWDED, 0]


@pytest.fixture
def overrides(tmp_path):
    sizes = f"float[1, {ANCHORS}, 8]"
    model = support.save(tmp_path / "head.onnx", f"g ({sizes} x) => ({sizes} y) {{ y = Identity(x) }}")
    np.save(tmp_path / "data.npy", sparse(0, batch=2))
    return f"model.onnx={model}", "model.postprocess.nms=true", "precision=fp32", f"verify.data={tmp_path / 'data.npy'}"


@pytest.mark.parametrize("device", ["double", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_runtime_falls_back_on_crowded_frames(overrides, tmp_path, request, device):
    if device == "double":
        request.getfixturevalue("driver_double")
    run = pipeline.run(*overrides, "stages=[build]")
    tangle = scenes.chain([3] * 40, anchors=ANCHORS)
    frames = [sparse(0), tangle, tangle, tangle, *map(sparse, range(1, 6)), tangle, sparse(6)]

    def refilling():
        buffer = np.empty_like(tangle)
        for frame in frames:
            buffer[...] = frame
            yield buffer

    with pipeline.open_engine(run.engine) as full, pipeline.open_engine(run.folder) as engine:
        expected = [full(frame) for frame in frames]
        assert engine(sparse(0))["count"] > 10
        assert all(lane.context({"x": tangle.shape}).graph is None for lane in engine.lane_pool._lanes)
        for results in ([engine(frame) for frame in frames], list(engine.stream(refilling(), streams=3))):
            for outputs, wanted in zip(results, expected, strict=True):
                assert all(np.array_equal(outputs[name], wanted[name]) for name in wanted)


def test_both_engines_are_verified_timed_and_exported(cli, gpu_host, overrides, tmp_path):
    done = cli(*overrides, "benchmark.duration_s=0.01", f"export.to={tmp_path / 'out'}", env=gpu_host).ok()
    assert done["verify"]["engine"]["status"] == "passed"
    assert (tmp_path / "out" / "uncrowded.plan").stat().st_size
    assert any("engine for uncrowded frames" in note["text"] for note in done.record["notes"])
    again = cli(overrides[0], f"engine={tmp_path / 'out'}", overrides[3], "stages=[verify]", env=gpu_host).ok()
    assert again["build"]["uncrowded"]["engine_sha256"] == done["build"]["uncrowded"]["engine_sha256"]


def test_a_wrong_engine_for_uncrowded_frames_fails(cli, double, overrides, tmp_path):
    export = tmp_path / "out"
    cli(*overrides, f"export.to={export}", "stages=[build,verify]", env=double()).ok()
    lax = cli(*overrides, "model.postprocess.iou=0.99", "stages=[build]", env=double()).ok()["build"]["uncrowded"]
    shutil.copyfile(lax["engine"], export / "uncrowded.plan")
    manifest = files.read_json(export / "export.json")
    manifest["files"]["uncrowded.plan"] = lax["engine_sha256"]
    write_manifest(export, manifest)
    checked = cli(overrides[0], overrides[3], f"engine={export}", "stages=[verify]", env=double())
    checked.refused("engine for uncrowded frames", code=4)


def test_the_second_engine_can_be_left_out(cli, overrides):
    assert (
        "uncrowded" not in cli(*overrides, "model.postprocess.uncrowded_engine=false", "stages=[build]").ok()["build"]
    )
