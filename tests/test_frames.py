"""Frames in and detections out, through whole runs."""

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.graph.execution import synthetic
from tests import scenes, support

FRAME = ("model.preprocess.frame=45x80", "model.preprocess.resize=letterbox")
NMS = "model.postprocess.nms=true"
CHECK = "stages=[parse,build,verify]"


@pytest.fixture
def yolo(tmp_path):
    return f"model.onnx={scenes.detector_file(tmp_path / 'yolo.onnx')}"


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for index, size in enumerate([(45, 80), (90, 70), (20, 30)]):
        pixels = synthetic.picture((1, *size, 3), 3, np.random.default_rng(index))[0]
        Image.fromarray((pixels * 255).astype(np.uint8)).save(folder / f"{index}.png")
    return folder


def interface(outcome):
    return {x["name"]: (x["dtype"], x["shape"]) for side in ("inputs", "outputs") for x in outcome["build"][side]}


@pytest.mark.windows
def test_tensorrt_builds_an_engine_from_frames_to_boxes(cli, yolo, pictures):
    done = cli(yolo, *FRAME, NMS, "precision=fp16", "batch=[1,2,3]", f"verify.data={pictures}").ok()
    assert interface(done) == {
        "images": ("uint8", ["n", 45, 80, 3]),
        "boxes": ("float32", ["n", 300, 4]),
        "scores": ("float32", ["n", 300]),
        "labels": ("int32", ["n", 300]),
        "count": ("int32", ["n"]),
        "limited": ("int32", ["n"]),
    }
    assert done["build"]["status"] == done["verify"]["graph"]["status"] == "passed"
    assert done["verify"]["graph"]["outputs"][0]["detections"] > 20
    assert done["parse"]["framing"]["frames"][0]["filled"] == {"top": 7, "left": 0, "height": 18, "width": 32}


@pytest.mark.parametrize(
    ("in_rows", "overrides"),
    [
        (False, (*FRAME, NMS, "model.postprocess.report_limits=false", "precision=fp16", "batch=[1,2,4]")),
        pytest.param(True, (NMS, "batch=2"), marks=pytest.mark.slow),
        pytest.param(True, ("model.preprocess.frame=45x80", "precision=bf16"), marks=pytest.mark.slow),
    ],
)
def test_the_engine_verifies_and_is_timed(cli, gpu_host, tmp_path, in_rows, overrides):
    model = scenes.detector_file(tmp_path / "yolo.onnx", in_rows=in_rows)
    done = cli(f"model.onnx={model}", *overrides, "benchmark.duration_s=0.05", env=gpu_host).ok()
    assert done["verify"]["engine"]["status"] == done["benchmark"]["status"] == "passed"


def test_the_example_draws_on_each_image_and_a_plan_verifies_alone(cli, gpu_host, yolo, pictures, tmp_path):
    built = cli(yolo, *FRAME, NMS, "model.postprocess.max_detections=5", "stages=[build]", env=gpu_host).ok()
    (pictures / "notes.txt").write_text("no image")
    drawn = support.python(support.ROOT / "examples" / "draw_boxes.py", built.folder, pictures, "drawn", env=gpu_host)
    assert drawn.ok().out.count("5 objects") == 3 and "notes.txt: skipped" in drawn.out
    before, after = (
        np.asarray(Image.open(path), int) for path in (pictures / "1.png", tmp_path / "drawn" / "1.png.jpg")
    )
    assert np.abs(before - after).max() > 100
    plan = f"engine={built['build']['engine']}", "model.postprocess.max_detections=5"
    assert cli(yolo, *FRAME, NMS, *plan, CHECK, env=gpu_host).ok()["verify"]["engine"]["status"] == "passed"


def test_a_classifier_gives_its_best_classes(cli, gpu_host, tmp_path):
    model = f"model.onnx={scenes.classifier_file(tmp_path / 'classes.onnx')}"
    asked = "model.preprocess.resize=center_crop", "model.postprocess.top_k=3", "model.postprocess.softmax=true"
    done = cli(model, FRAME[0], *asked, "precision=fp16", "batch=[1,2,4]", CHECK, env=gpu_host).ok()
    assert done["verify"]["engine"]["status"] == "passed"
    assert interface(done)["labels"] == ("int32", ["n", 3]) and interface(done)["scores"] == ("float32", ["n", 3])


def test_limits_are_reported_and_a_failure_leaves_frames_to_rerun(cli, yolo):
    limits = "model.postprocess={nms:true,rounds:1,iou:0.1,max_candidates:30,max_detections:30}"
    failed = cli(yolo, *FRAME, limits, "precision=fp16", "verify.repair_budget_s=0.5")
    failed.refused("model.postprocess.rounds", code=4)
    assert np.load(failed["verify"]["failing_inputs"])["images"].shape == (1, 45, 80, 3)


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["model.preprocess.frame=720"], "HEIGHTxWIDTH"),
        (["model.preprocess.frame_channels=bgr"], "without model.preprocess.frame"),
        (["model.postprocess.iou=0.5"], "without model.postprocess.nms"),
        ([NMS, "model.postprocess.top_k=5"], "exclude each other"),
        ([NMS, "model.postprocess.max_candidates=10"], "cannot fill 300"),
        (["model.postprocess.top_k=5"], "'output' (1x64x8)"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(cli, yolo, overrides, phrase):
    cli(yolo, *overrides).refused(phrase)


@pytest.mark.gpu
@pytest.mark.parametrize("anchors", [64, 8400])
def test_a_real_engine_suppresses_crowds_and_chains_as_the_host_does(cli, tmp_path, anchors):
    from pipeline.graph.vision import host_processing

    crowd = scenes.clusters(0) if anchors == 8400 else scenes.crowd(0, batch=1, anchors=anchors)
    output = np.concatenate([crowd, scenes.chain([3] * min(anchors, 600), anchors=anchors)])
    text = f"g (float[n, {anchors}, 8] x) => (float[n, {anchors}, 8] y) {{ y = Identity(x) }}"
    model = f"model.onnx={support.save(tmp_path / 'head.onnx', text)}"
    done = cli(model, NMS, "batch=[1,2,3]", "stages=[build]", env={}).ok()
    wanted = host_processing.detections(output, scenes.detector(output), None)
    with pipeline.open_engine(done.folder) as engine:
        for name, array in engine(output).items():
            np.testing.assert_allclose(array, wanted[name], atol=1e-3)
