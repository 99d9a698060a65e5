import numpy as np
import pytest
from PIL import Image

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.processing import PrePostProcessing, Region
from pipeline.graph.vision import host_processing, layout, wrapping
from pipeline.graph.vision.images import ImageInput
from tests import scenes, support


def placed(shape, **settings):
    image = ImageInput(TensorInfo("x", "float32", shape), shape, PreprocessSettings(**settings))
    return layout.place("x", image, PreprocessSettings(**settings)), image


@pytest.mark.parametrize(
    ("settings", "taken", "filled"),
    [
        ({}, (0, 0, 720, 1280), (0, 0, 640, 640)),
        ({"resize": "letterbox"}, (0, 0, 720, 1280), (140, 0, 360, 640)),
        ({"resize": "stretch_crop", "crop_fraction": 0.875}, (45, 80, 630, 1120), (0, 0, 640, 640)),
        ({"resize": "center_crop", "crop_fraction": 0.875}, (45, 325, 630, 630), (0, 0, 640, 640)),
    ],
)
def test_where_a_frame_goes(settings, taken, filled):
    frame, _ = placed((1, 3, 640, 640), frame=(720, 1280), **settings)
    assert (frame.taken, frame.filled) == (Region(*taken), Region(*filled))


@pytest.mark.parametrize(
    ("shape", "opset", "settings"),
    [
        ((2, 3, 16, 16), 11, {"frame": (45, 80), "resize": "letterbox", "mean": (0.1, 0.2, 0.3), "std": (0.5,)}),
        ((2, 3, 16, 24), 17, {"frame": (9, 5), "resize": "letterbox", "frame_channels": "bgr"}),
        ((2, 16, 20, 3), 13, {"frame": (45, 80), "resize": "center_crop", "crop_fraction": 0.8}),
        ((2, 1, 16, 16), 21, {"frame": (16, 16), "scale": 1.0}),
    ],
)
def test_the_graph_prepares_a_frame_as_the_host_does(shape, opset, settings):
    frame, image = placed(shape, **settings)
    kind = f"float[n, {', '.join(map(str, shape[1:]))}]"
    model = support.graph(f"g ({kind} x) => ({kind} y) {{ y = Neg(x) }}", opset=opset)
    support.assert_valid(model := wrapping.wrap(model, PrePostProcessing((frame,)), {"x": image}))
    pixels = np.random.default_rng(0).integers(0, 256, (2, *frame.shape), np.uint8)
    wanted = host_processing.model_input(pixels, frame, image)
    np.testing.assert_allclose(-support.evaluate(model, x=pixels)["y"], wanted, atol=1e-4, strict=True)


def test_the_host_enlarges_as_pillow_does_and_pads_with_grey():
    frame, image = placed((1, 3, 32, 32), frame=(6, 12), resize="letterbox", frame_channels="bgr", scale=1.0)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 12, 3), np.uint8)
    found = host_processing.model_input(pixels, frame, image)[0].transpose(1, 2, 0)
    wanted = Image.fromarray(pixels[0, ..., ::-1]).resize((32, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(found[8:24], np.asarray(wanted), atol=1)
    assert (found[:8] == 114).all() and (found[24:] == 114).all()


@pytest.mark.parametrize(("units", "scale"), [("pixels", 1), ("fractions", 640)])
@pytest.mark.parametrize(
    ("resize", "wanted"),
    [
        ("letterbox", [1100, 0, 1280, 120]),
        ("stretch", [1100, 112.5, 1280, 225]),
        ("center_crop", [898.75, 112.5, 1011.25, 225]),
    ],
)
def test_boxes_come_back_in_frame_pixels_and_inside_the_frame(resize, wanted, units, scale):
    output = scenes.head_of([(*np.array([600, 150, 100, 100]) / scale, 0.9, 0)])
    head, (frame, image) = (
        scenes.detector(output, box_units=units),
        placed((1, 3, 640, 640), frame=(720, 1280), resize=resize),
    )
    model = support.graph("g (float[1, 3, 640, 640] x, float[1, 40, 8] h) => (float[1, 40, 8] y) { y = Identity(h) }")
    model = wrapping.wrap(model, PrePostProcessing((frame,), head), {"x": image})
    found = support.evaluate(model, x=np.zeros((1, 720, 1280, 3), np.uint8), h=output)
    for outputs in (found, host_processing.detections(output, head, frame)):
        assert outputs["boxes"][0, 0] == pytest.approx(wanted, abs=1e-3)


def in_a_letterboxed_frame(output, **settings):
    """What the graph and the host code each give, where 720x1280 frames are halved and padded by 140 above."""
    head = scenes.detector(output, **settings)
    frame, image = placed((1, 3, 640, 640), frame=(720, 1280), resize="letterbox")
    sizes = f"float[1, 40, {head.width}]"
    model = support.graph(f"g (float[1, 3, 640, 640] x, {sizes} h) => ({sizes} y) {{ y = Identity(h) }}")
    model = wrapping.wrap(model, PrePostProcessing((frame,), head), {"x": image})
    return support.evaluate(model, x=np.zeros((1, 720, 1280, 3), np.uint8), h=output), host_processing.detections(
        output, head, frame
    )


def test_keypoints_come_back_in_frame_pixels_with_their_visibility():
    output = scenes.with_extras(scenes.head_of([(600, 150, 100, 100, 0.9, 0)]), [610, 160, -3, 650, 130, 0.5])
    for outputs in in_a_letterboxed_frame(output, kpt_shape=(2, 3)):
        assert outputs["extras"][0, 0].tolist() == [1220, 40, -3, 1280, 0, 0.5] and not outputs["extras"][0, 1:].any()


def test_a_rotated_box_at_the_frames_edge_keeps_its_centre_and_size():
    output = scenes.with_extras(scenes.head_of([(600, 150, 100, 100, 0.9, 0)]), [0.5])
    for outputs in in_a_letterboxed_frame(output, task="obb"):
        assert outputs["boxes"][0, 0].tolist() == [1100, -80, 1300, 120] and outputs["extras"][0, 0] == 0.5
