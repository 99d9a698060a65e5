"""Exports for Ultralytics. The tests of `YOLO()` itself run where that package and torch are installed."""

import ast
import contextlib
import json
import types
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import support
from tests.doubles import ultralytics_host

TO_ULTRALYTICS = ("stages=[build]", "export.to=out", "export.format=ultralytics")
METADATA = {
    "task": "detect",
    "stride": "32",
    "imgsz": "[640, 640]",
    "names": "{0: 'é', 1: 'b'}",
    "args": "{'dynamic': True}",
}
# Each cell of 32 pixels gives the same box, and scores class 0 by how much more red than blue it is.
DETECTOR = """g (float[n, 3, h, w] images) => (float[n, 6, anchors] output0) {
    cells = AveragePool<kernel_shape=[32, 32], strides=[32, 32]>(images)
    signed = Conv(cells, weights, bias)
    head = Relu(signed)
    shape = Constant<value_ints=[0, 6, -1]>()
    output0 = Reshape(head, shape)
}"""
ANY_SIZE = "model.profiles=[{images:{min:1x3x32x32,opt:1x3x640x640,max:4x3x640x640}}]"
FIXED = "shapes=images:2x3x128x128"


def detector(text=DETECTOR, metadata=METADATA):
    weights = np.zeros((6, 3, 1, 1), np.float32)
    weights[4, :, 0, 0] = 0.9, 0, -0.9
    model = support.proto(text, weights=weights, bias=np.array([64, 64, 32, 16, 0, 0], np.float32))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "yolo.onnx")
    return "model.onnx=yolo.onnx"


@pytest.fixture
def classic(double):
    return double(classic="10.16.1")


def header_and_plan():
    data = Path("out/yolo.engine").read_bytes()
    length = int.from_bytes(data[:4], "little")
    return json.loads(data[4 : 4 + length]), data[4 + length :]


def test_the_format_is_a_header_before_the_plan_and_is_read_back(cli, classic):
    run = cli(detector(), FIXED, *TO_ULTRALYTICS, env=classic).ok()
    header, plan = header_and_plan()
    assert plan == Path(run["build"]["engine"]).read_bytes()
    assert header == {
        "task": "detect",
        "stride": 32,
        "batch": 2,
        "channels": 3,
        "imgsz": [128, 128],
        "names": {"0": "é", "1": "b"},
        "args": {"dynamic": False, "batch": 2},
    }
    read = cli("model.onnx=yolo.onnx", "engine=out/yolo.engine", FIXED, "stages=[parse,build]").ok()
    assert Path(read["build"]["engine"]).read_bytes() == plan
    assert support.python("out/infer.py", env=classic).ok().out == "output0 float32 (2, 6, 16)\n"


TRANSPOSED = DETECTOR.replace("n, 6, anchors", "n, anchors, 8").replace("[0, 6, -1]", "[0, -1, 8]")
SECOND_OUTPUT = DETECTOR.replace("output0) {", "output0, float[n, 6, a, b] head) {")
REFUSED = {
    "finished boxes": ({}, ["shapes=images:1x3x640x640", "model.postprocess.nms=true"], "leave model.postprocess out"),
    "dynamic batch": (
        {},
        ["model.profiles=[{images:{min:1x3x640x640,opt:1x3x640x640,max:4x3x640x640}}]"],
        "shapes=images:4x3x640x640",
    ),
    "small images": ({}, [ANY_SIZE.replace("640", "320")], "from 32x32 to 640x640"),
    "two profiles": ({}, ["model.profiles=[{images:1x3x64x64},{images:1x3x96x96}]"], "first profile"),
    "a profile for opt": ({}, [ANY_SIZE, "builder.opt_profile=true"], "first profile"),
    "version compatible": ({}, [FIXED, "builder.version_compatible=true"], "version-compatible"),
    "pixels": ({}, [FIXED, "casting.uint8_inputs=[images]"], "uint8 pixels"),
    "other pixels": ({}, [FIXED, "model.preprocess.mean=[0.5]"], "model.preprocess.mean"),
    "input name": ({"text": DETECTOR.replace("images", "x")}, ["shapes=x:1x3x64x64"], "this model's is 'x'"),
    "no task": ({"metadata": {}}, [FIXED], "verify.task=detections"),
    "anchors in rows": ({"text": TRANSPOSED, "metadata": {}}, [FIXED, "verify.task=detections"], "4 + classes"),
    "another output first by name": ({"text": SECOND_OUTPUT}, [FIXED], "order of their names"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_ultralytics_would_misread_is_refused_before_the_build(cli, classic, case):
    model, overrides, phrase = REFUSED[case]
    refused = cli(detector(**model), *overrides, *TO_ULTRALYTICS, env=classic).refused("Ultralytics", phrase)
    assert refused["build"]["status"] == "skipped"
    assert not Path("out").exists()


def test_the_export_command_refuses_as_a_job_does(cli, classic):
    run = cli(detector(), FIXED, "stages=[build]").ok()
    cli("export", run.folder, "--to", "out", "--format", "ultralytics").refused("TensorRT-RTX", "backend=tensorrt")
    run = cli(detector(), FIXED, "model.postprocess.nms=true", "stages=[build]", env=classic).ok()
    cli("export", run.folder, "--to", "out", "--format", "ultralytics").refused("leave model.postprocess out")
    assert not Path("out").exists()


@pytest.mark.network
def test_ultralytics_own_reader_takes_the_header(cli, classic, tmp_path):
    """Their module imports torch, so only the two functions that read a header are run."""
    run = cli(detector(), FIXED, *TO_ULTRALYTICS, env=classic).ok()
    support.unpack_package("ultralytics==8.4.190", tmp_path / "wheel")
    tree = ast.parse((tmp_path / "wheel/ultralytics/nn/backends/base.py").read_bytes())
    wanted = [node for node in ast.walk(tree) if getattr(node, "name", "") in ("engine_header", "apply_metadata")]
    theirs = {"json": json, "ast": ast, "contextlib": contextlib, "Path": Path}
    exec(compile(ast.Module(wanted, []), "base.py", "exec"), theirs)
    offset, metadata = theirs["engine_header"]("out/yolo.engine")
    theirs["apply_metadata"](backend := types.SimpleNamespace(dynamic=False), metadata)
    assert Path("out/yolo.engine").read_bytes()[offset:] == Path(run["build"]["engine"]).read_bytes()
    assert (backend.task, backend.imgsz, backend.stride, backend.dynamic) == ("detect", [128, 128], 32, False)


# The overrides, the metadata, and where the box lands in an image of 64 by 128 pixels.
WORKING = {
    "fixed": ([FIXED], METADATA, [48, 24, 80, 40]),
    "fixed, in fp16": ([FIXED, "precision=fp16", "casting.io=fp16"], METADATA, [48, 24, 80, 40]),
    "no multiple of the stride": (["shapes=images:1x3x112x128"], METADATA, [48, 32, 80, 48]),
    "no metadata": ([FIXED, "verify.task=detections"], {}, [48, 24, 80, 40]),
    "dynamic": ([ANY_SIZE], METADATA, [9.6, 11.2, 16, 14.4]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", WORKING)
def test_yolo_itself_finds_the_box(cli, classic, monkeypatch, tmp_path, case):
    for name, value in {"OFFLINE": True, "AUTOINSTALL": False, "VERBOSE": False, "CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(f"YOLO_{name}", str(value))
    ultralytics = pytest.importorskip("ultralytics", minversion="8.4.190")
    overrides, metadata, box = WORKING[case]
    run = cli(detector(metadata=metadata), *overrides, *TO_ULTRALYTICS, env=classic).ok()
    ultralytics_host.install(monkeypatch, run["build"])
    red = np.full((64, 128, 3), (0, 0, 255), np.uint8)
    for result in ultralytics.YOLO("out/yolo.engine")([red] * 3, device="cpu"):
        np.testing.assert_allclose(result.boxes.data.numpy(), [[*box, 0.9, 0]], atol=0.01)
