"""The report's pictures of the worst samples."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.core.record.pictures import read_gallery
from pipeline.graph.vision.boxes import Boxes
from pipeline.verify import drawing
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.detector_heads import NmsOutputHead
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import TOLERANCES
from tests import support
from tests.deploy.test_ultralytics import detector
from tests.report.test_reports import in_browser

# fp16 rounds x + 40 to steps of 1/32, so grey pixels come out wrong while black and white ones stay exact.
ROUNDING = """g (float[n, 3, 32, 32] x) => (float[n, 3, 32, 32] y) {
    k = Constant<value_float=40.0>() up = Add(x, k) kept = Relu(up) y = Sub(kept, k) }"""
SEGMENTER = """g (float[n, 3, 32, 32] x) => (float[n, 4, 32, 32] mask) { mask = Conv(x, w) }"""
UNREPAIRED = ("precision=fp16", "casting.protect=false", "verify.repair_budget_s=0")


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.jpeg)))).astype(int)


def is_red(picture):
    image = pixels(picture)
    return (image[..., 0] > 200) & (image[..., 1:].max(axis=2) < 90)


@pytest.fixture
def rounding():
    Path("photos").mkdir()
    for name, grey in {"a": 255, "b&": 130, "c": 255, "d": 255, "e": 255}.items():
        stripes = np.tile(np.array([0, grey], np.uint8), (32, 16))
        Image.fromarray(stripes).save(Path("photos", f"{name}.png"))
    return f"model.onnx={support.save(Path('net.onnx'), ROUNDING)}", "verify.data=photos", "verify.task=images"


def test_the_worst_image_comes_first_and_a_repeated_run_draws_nothing(cli, rounding, monkeypatch):
    run = cli(*rounding, *UNREPAIRED).refused(code=4)
    worst, *others = samples = read_gallery(run.folder).samples
    assert (worst.title, worst.output, worst.result[:4]) == ("b&.png", "y", "PSNR")
    assert [sample.result for sample in others] == ["no difference"] * 2
    assert pixels(worst.difference).max() > 240
    page = (run.folder / "report.html").read_text(encoding="utf-8")
    assert "b&amp;.png" in page and 'alt="simulated graph"' in page and 'alt="engine"' not in page
    monkeypatch.delattr(drawing, "pairs")
    assert read_gallery(cli(*rounding, *UNREPAIRED).refused(code=4).folder).samples == samples


def test_the_engines_masks_load_in_a_browser(cli, double):
    model = support.save(Path("net.onnx"), SEGMENTER, w=(4, 3, 1, 1))
    run = cli(f"model.onnx={model}", "batch=8", "stages=[build,verify]", "verify.task=masks", env=double()).ok()
    shown = in_browser(run.folder / "report.html", "[...document.images].map(x => [x.alt, x.naturalWidth])")
    assert shown == [["source model", 400], ["engine", 400], ["difference", 400]] * 3


@pytest.mark.parametrize("outputs", ["verify.task=detections", "model.postprocess.nms=true"])
def test_a_detectors_box_is_drawn_on_its_input(cli, outputs):
    Image.new("RGB", (256, 256), (255, 0, 0)).save("red.png")
    run = cli(detector(), "shapes=images:1x3x256x256", "verify.data=red.png", outputs).ok()
    (sample,) = read_gallery(run.folder).samples
    assert (sample.title, sample.source.caption, sample.checked.caption) == ("red.png", "1 object", "1 object")
    rows, columns = np.nonzero(pixels(sample.checked)[..., 2] > 150)  # the outline is all that has blue in it
    np.testing.assert_allclose([columns.min(), rows.max()], np.array([48, 72]) * 400 / 256, atol=3)


def test_a_model_of_plain_tensors_has_no_pictures(cli, conv):
    run = cli(conv).ok()
    assert not (run.folder / "pictures.json").exists()
    assert "Worst samples" not in (run.folder / "report.html").read_text(encoding="utf-8")


def detections(corners, scores):
    """A finished list for one image, all of class 0."""
    return {"boxes": np.array([[[*box, score, 0] for box, score in zip(corners, scores, strict=True)]], np.float32)}


def box_pair(expected, actual):
    measure = DetectionMetric(
        ("boxes",), head=NmsOutputHead(("boxes",), False), ending=OutputOrigin(), confident=0.35, scales={}
    )
    (pair,) = drawing.pairs(measure, expected, actual, TOLERANCES["fp16"])
    return pair


def test_a_tiny_box_that_rounding_moves_is_not_shown_as_lost():
    pair = box_pair(detections([[600, 600, 600.4, 600.4]], [0.9]), detections([[600.5, 600.5, 601, 601]], [0.9]))
    assert pair.result == "no object lost or added; edges move by at most 0.6"


@pytest.mark.parametrize("unit", [1, 1 / 200], ids=["pixels", "fractions"])
def test_a_lost_box_is_red_where_the_object_is(unit):
    corners = unit * np.array([[10.0, 10, 60, 60], [100, 120, 180, 190]])
    pair = box_pair(detections(corners, [0.9, 0.8]), detections(corners[:1], [0.9]))
    source, checked, _ = pair.draw(np.zeros((200, 200, 3)))
    rows, columns = np.nonzero(is_red(source))
    np.testing.assert_allclose([columns.min(), columns.max(), rows.max()], [200, 360, 380], atol=2)
    assert not is_red(checked).any()
    assert pair.result.startswith("1 of 2 objects lost and 0 added")


def test_a_rotated_box_is_drawn_turned():
    wide = Boxes.of(np.array([[40.0, 90, 160, 110]]), np.array([0.9]), np.zeros(1))
    pair = drawing.BoxPair(*(drawing.DrawnObjects(wide, np.ones(1, bool), np.array([turn])) for turn in (0, np.pi / 2)))
    bottoms = [np.nonzero(is_red(side))[0].max() for side in pair.draw(np.zeros((200, 200, 3)))[:2]]
    np.testing.assert_allclose(bottoms, [220, 320], atol=2)


def test_one_changed_pixel_of_a_large_mask_shows_in_a_small_picture():
    source = np.zeros((2000, 3000), np.int64)
    checked = source.copy()
    checked[1501, 752] = 1
    difference = drawing.MaskPair(source, checked).draw(None)[2]
    image = pixels(difference)[..., 0]
    assert image.shape == (267, 400)
    assert np.unravel_index(image.argmax(), image.shape) == (200, 100)


def test_an_image_with_nan_is_the_worst_and_is_still_drawn():
    source = np.full((20, 20, 1), 0.5, np.float32)
    broken = np.where(np.arange(20)[:, None, None] < 10, np.nan, source)
    pair = drawing.ImagePair(source, broken, 1.0)
    assert pair.damage > drawing.ImagePair(source, 0 * source, 1.0).damage
    difference = pixels(pair.draw(None)[2])
    assert difference[:190].min() > 240 and difference[210:].max() < 15
