"""Heads with angles, keypoints and masks, and the limits of suppression, through whole runs."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from tests import reported_cases, scenes, support
from tests.reported_cases import node

NMS, CHECK = "model.postprocess.nms=true", "stages=[parse,build,verify]"
FRAME = ("model.preprocess.frame=90x160", "model.preprocess.resize=letterbox")


def saved(model):
    onnx.save(model, "head.onnx")
    return "model.onnx=head.onnx"


def segmentation_head():
    model = reported_cases.yolo_head(2, 3, [node("Neg", "e", "extra"), node("Tanh", "images", "output1")])
    model.graph.output.append(reported_cases.value("output1", [1, 3, 128, 128]))
    onnx.helper.set_model_props(model, {"task": "segment"})
    return model


@pytest.mark.parametrize(
    ("case", "further_outputs"),
    [
        (reported_cases.obb_head, {"extras": [1, 300, 1]}),
        (reported_cases.pose_head, {"extras": [1, 300, 6]}),
        (segmentation_head, {"extras": [1, 300, 3], "prototypes": [1, 3, 128, 128]}),
    ],
)
def test_further_values_are_carried_and_verified_from_the_metadata_alone(cli, gpu_host, case, further_outputs):
    done = cli(saved(case()), *FRAME, NMS, "precision=fp16", CHECK, env=gpu_host).ok()
    assert {output["name"]: output["shape"] for output in done["build"]["outputs"][5:]} == further_outputs
    assert done["verify"]["engine"]["status"] == "passed" and done["verify"]["engine"]["outputs"][0]["detections"] > 20


def test_a_misread_head_is_not_exported(cli):
    model = reported_cases.obb_head()
    del model.metadata_props[:]
    cli(saved(model), NMS, "export.to=shipped").refused("model.postprocess.classes=2")
    assert not Path("shipped").exists()


def test_rotated_boxes_are_not_stretched(cli):
    cli(saved(reported_cases.obb_head()), NMS, FRAME[0]).refused("resize=letterbox")


def test_the_runtime_and_the_exported_script_warn_of_a_limit_with_no_setting(cli, driver_double, double):
    text = "g (float[1, 400, 8] x) => (float[1, 400, 8] y) { y = Identity(x) }"
    cli(f"model.onnx={support.save(Path('head.onnx'), text)}", NMS, "stages=[build]", "export.to=shipped").ok()
    few, many = scenes.chain([20] * 300, anchors=400), scenes.chain([20] * 301, anchors=400)
    with pipeline.open_engine("shipped") as engine:
        assert engine(few)["limited"] == 0
        with pytest.warns(RuntimeWarning, match="max_detections") as caught:
            engine(many)
            list(engine.stream([few, many, few]))
    assert [warning.filename for warning in caught] == [__file__] * 2
    for frame, warns in ((few, False), (many, True)):
        np.savez("in.npz", x=frame)
        done = support.python("shipped/infer.py", "in.npz", env=double()).ok()
        assert ("max_detections" in done.err) == warns
