"""What `builder.version_compatible` asks of TensorRT."""

import contextlib
import json
from pathlib import Path

import pytest

from pipeline.config.builder import BuilderSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.shapes import ShapeRange
from pipeline.trt import builder, library
from tests import support
from tests.doubles import tensorrt


@pytest.mark.parametrize(("version_compatible", "serialized"), [(True, ["libnvinfer_vc_plugin.so"]), (False, None)])
def test_the_parsers_plugin_libraries_go_into_the_plan(driver_double, monkeypatch, version_compatible, serialized):
    """TensorRT-RTX's parser uses no plugins, so its answer is replaced by that of classic TensorRT for RoiAlign."""
    libraries = ["libnvinfer_vc_plugin.so"]
    monkeypatch.setattr(tensorrt.OnnxParser, "get_used_vc_plugin_libraries", lambda self: libraries, raising=False)
    profile = {"x": ShapeRange(*[(1, 3, 8, 8)] * 3)}
    graph, options = (
        support.conv_file(Path("conv.onnx").absolute()),
        BuilderSettings(version_compatible=version_compatible),
    )
    with contextlib.suppress(InputError):  # TensorRT-RTX has no lean runtime to finish such a plan with
        builder.build(
            library.LibrarySpec("tensorrt_rtx"), builder.BuildRequest(graph, Path("engine.plan"), (profile,), options)
        )
    configured = json.loads(Path("double/builds.log").read_text(encoding="utf-8"))
    assert configured.get("plugins_to_serialize") == serialized
