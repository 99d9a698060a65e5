"""Generated images span the pixel range that the settings declare."""

from pathlib import Path

import pytest

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.signature.info import Interface, ModelInfo, TensorInfo
from pipeline.core.signature.shapes import ShapeRange
from pipeline.sources import pixel_inputs
from pipeline.sources.source_model import OnnxFile, SourceModel

SHAPE = (1, 3, 64, 64)


@pytest.mark.parametrize(("settings", "top"), [({}, 1), ({"scale": 1.0}, 255)])
def test_feeds_span_the_declared_range(settings, top):
    info = ModelInfo((TensorInfo("x", "float32", SHAPE),), (), 17, 9, nodes=1, parameters=0, precision="fp32")
    source = SourceModel(
        "m",
        OnnxFile("", Path("m.onnx"), None),
        info,
        profiles=({"x": ShapeRange(SHAPE, SHAPE, SHAPE)},),
        interface=Interface(),
        preprocess=PreprocessSettings(**settings),
        pixel_inputs=(),
    )
    assert top / 2 < pixel_inputs.synthetic_feeds(source, source.opt, 0)["x"].max() <= top
