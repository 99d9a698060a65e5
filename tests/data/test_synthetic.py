"""Synthetic inputs span what is declared, and are valid for decoders."""

from pathlib import Path

import numpy as np
import pytest

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.signature.info import TensorInfo
from pipeline.data import contrast
from pipeline.data.input_cases import SyntheticInputs
from pipeline.graph.execution import synthetic
from pipeline.graph.vision.images import ImageInput, image_inputs
from tests import support

IMAGE = TensorInfo("x", "float32", (2, 3, 16, 16))


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [(PreprocessSettings(scale=1), 0, 255), (PreprocessSettings(mean=(0.5,), std=(0.25,)), -2, 2)],
)
def test_each_picture_reaches_from_black_to_white(settings, low, high):
    point = {"x": IMAGE.shape}
    pictures = SyntheticInputs([IMAGE], image_inputs([IMAGE], point, settings)).at(point, 0)["x"]
    assert pictures.shape == IMAGE.shape
    assert [(x.min(), x.max()) for x in pictures] == [pytest.approx((low, high))] * 2


def test_an_overflow_at_the_declared_range_is_found(cli):
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { a = Mul(x, x) b = Mul(a, x) y = Sqrt(b) }"
    support.save(Path("m.onnx"), text)
    asked = ("model.onnx=m.onnx", "stages=[verify]", "precision=fp16", "verify.repair_budget_s=0")
    cli(*asked, "casting.protect=false").ok()
    cli(*asked, "casting.protect=false", "model.preprocess.scale=1").refused("infinite", code=4)
    cli(*asked, "model.preprocess.scale=1", "casting.uint8_inputs=[x]").ok()


def test_a_decoders_mask_and_positions_follow_its_cache():
    inputs = [
        TensorInfo("attention_mask", "int64", ("batch", "total"), domain="mask"),
        TensorInfo("position_ids", "int64", ("batch", "tokens"), domain="index", limit=9),
        TensorInfo("past_key_values.0.key", "float32", ("batch", 3, "past", 8)),
    ]
    feeds = synthetic.feeds(
        inputs, dict(zip([x.name for x in inputs], [(2, 10), (2, 3), (2, 3, 7, 8)], strict=True)), 0
    )
    assert feeds["attention_mask"].all()
    assert feeds["position_ids"].tolist() == [[7, 8, 8]] * 2  # the table has 9 rows
    assert feeds["past_key_values.0.key"].min() < -1  # three heads are not a picture's channels


def test_neither_a_letterbox_nor_a_few_lights_make_dark_images_span_the_range():
    image = ImageInput(IMAGE, IMAGE.shape, PreprocessSettings("letterbox"))
    pixels = np.random.default_rng(0).integers(0, 41, (2, 16, 16, 3), np.uint8)
    pixels[:, :4], pixels[0, 8, 8] = 114, 255
    values = image.from_pixels(pixels)
    assert contrast.covered_range(image, [values]) == (0, 40)
    bright = image.to_pixels(contrast.stretched(image, values, 0, 40))
    assert (bright[:, :4] == 114).all()
    assert bright[:, 4:].mean() == pytest.approx(128, abs=8)
    assert contrast.covered_range(image, [values - 1]) is None  # such arrays are not in the declared range
