"""Images that keep their proportions get a size of their own, within the first profile."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange, corner
from pipeline.data import batching, data_files
from pipeline.graph.vision.images import ImageInput
from pipeline.graph.vision.proportions import scaled_size
from tests import support

DETR = ShapeRange((267, 267), (800, 1066), (1333, 1333))
DPT = ShapeRange((182, 182), (518, 686), (1036, 1036))
TO_PATCHES = {"resize": "nearest_side", "side_multiple": 14, "rounding": "nearest"}
IMAGE = TensorInfo("x", "float32", ("n", 3, "h", "w"))
PROFILE = {"x": ShapeRange((1, 3, 4, 4), (2, 3, 16, 24), (2, 3, 48, 48))}
SHORT_SIDE = PreprocessSettings("short_side")
# A list of one object of class 1, whose box is in the input's pixels and reaches from its corner to its middle.
QUARTER = """
g (float[1, 3, h, w] x) => (float[1, 40, 6] y) {
    dims = Shape(x)
    picked = Gather(dims, order)
    sides = Cast<to=1>(picked)
    boxes = Mul(sides, shares)
    y = Add(boxes, scores)
}"""
QUARTER_JOB = (
    "model.onnx=net.onnx",
    "model.preprocess.resize=short_side",
    "shapes={x:{min:1x3x4x4,opt:1x3x16x24,max:1x3x48x48}}",
    "verify.task=detections",
)
SIZES = {"a": (200, 100), "b": (60, 90), "c": (400, 100)}


@pytest.mark.parametrize(
    ("image", "sizes", "settings", "expected"),
    [
        ((400, 600), DETR, {}, (800, 1200)),
        ((640, 427), DETR, {}, (1199, 800)),
        ((1080, 1920), DETR, {}, (750, 1333)),
        ((100, 3000), DETR, {}, (267, 1333)),
        ((1, 1), DETR, {}, (800, 800)),
        ((640, 427), DETR, {"side_multiple": 32}, (1184, 800)),
        ((640, 427), DETR, {"side_multiple": 32, "rounding": "up"}, (1216, 800)),
        ((1080, 1920), DPT, TO_PATCHES, (518, 924)),
        ((300, 451), DPT, TO_PATCHES, (350, 518)),
        ((640, 427), ShapeRange(*[(800, 1066)] * 3), {}, (800, 1066)),
    ],
)
def test_an_image_gets_its_size(image, sizes, settings, expected):
    assert scaled_size(*image, sizes, PreprocessSettings(**{"resize": "short_side"} | settings)) == expected


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["nchw", "nhwc"])
def test_a_file_is_read_upright_and_points_map_back_to_it(order):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.new("RGB", (100, 50)).save("a.jpg", exif=exif)
    shapes = ShapeRange(*(tuple(corner(PROFILE, which)["x"][i] for i in order) for which in ("min", "opt", "max")))
    image = ImageInput(IMAGE, shapes.opt, SHORT_SIDE, shapes)
    assert image.read(Path("a.jpg")).shape == tuple((1, 3, 32, 16)[axis] for axis in order)
    assert image.in_file(np.array([[8, 8]]), Path("a.jpg")).tolist() == [[25, 25]]
    assert image.in_file(np.array([[0.5, 0.5]]), Path("a.jpg"), in_fractions=True).tolist() == [[25, 50]]


def loader(widths):
    Path("d").mkdir()
    for number, width in enumerate(widths):
        Image.new("RGB", (width, 16)).save(f"d/{number}.png")
    listing = data_files.find(Path("d"))
    return batching.DataLoader(listing, [IMAGE], corner(PROFILE, "opt"), SHORT_SIDE, profiles=[PROFILE])


def test_images_of_one_size_share_a_batch_and_a_corner_stretches_them():
    reader = loader([20, 32, 20])
    batches = sorted((batch.feeds["x"].shape, len(batch.origins)) for batch in reader.batches())
    assert batches == [((2, 3, 16, 20), 2), ((2, 3, 16, 32), 1)]
    assert {batch.feeds["x"].shape for batch in reader.at(corner(PROFILE, "max")).batches()} == {(2, 3, 48, 48)}


def test_images_of_many_sizes_do_not_all_wait_for_a_batch(monkeypatch):
    reader, decoded, read = loader(range(16, 48)), [], ImageInput.read
    monkeypatch.setattr(ImageInput, "read", lambda self, path: decoded.append(path) or read(self, path))
    batches = reader.batches()
    first = next(batches)
    assert len(decoded) < 20
    assert len({origin for batch in (first, *batches) for origin in batch.origins}) == 32


def test_frames_cannot_keep_their_proportions_this_way():
    with pytest.raises(InputError, match="cannot apply to frames"):
        PreprocessSettings("short_side", frame=(720, 1280))


def save_quarter_model():
    shares, scores = np.zeros((2, 1, 40, 6), np.float32)
    shares[0, 0, :4], scores[0, 0, 4:] = (0, 0, 0.5, 0.5), (0.9, 1)
    support.save(Path("net.onnx"), QUARTER, order=np.array([3, 2, 3, 2, 0, 0]), shares=shares, scores=scores)
    Path("d").mkdir()
    for name, size in SIZES.items():
        Image.new("RGB", size).save(f"d/{name}.png")


def test_infer_gives_boxes_in_each_files_own_pixels(cli, gpu_host):
    save_quarter_model()
    cli(*QUARTER_JOB, "stages=[build]", "export.to=ship", env=gpu_host).ok()
    assert support.read_json("ship/export.json")["preprocessing"]["x"]["resize"] == "short_side"
    results = json.loads(cli("infer", "ship", "d", "--json", env=gpu_host).ok().out)["results"]
    boxes = [found["box"] for result in results for found in result["answers"][0]["objects"]]
    assert boxes == [[0, 0, width / 2, height / 2] for width, height in SIZES.values()]


def test_labelled_boxes_are_scored_at_each_images_own_size(cli):
    pytest.importorskip("pycocotools")
    save_quarter_model()
    labels = {
        "images": [{"id": number, "file_name": f"{name}.png"} for number, name in enumerate(SIZES)],
        "annotations": [
            {"image_id": number, "category_id": 1, "bbox": [0, 0, width / 2, height / 2]}
            for number, (width, height) in enumerate(SIZES.values())
        ],
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    }
    Path("coco.json").write_text(json.dumps(labels), encoding="utf-8")
    done = cli(*QUARTER_JOB, "stages=[verify]", "verify.data=d", "verify.labels=coco.json").ok()
    assert done["verify"]["graph"]["scores"][0]["source"] == pytest.approx(1)
    assert "stretched" not in done.out


def test_a_profile_of_one_size_says_that_images_are_stretched(cli):
    save_quarter_model()
    assert "stretched" in cli(*QUARTER_JOB[:2], "shapes=x:1x3x16x24", "stages=[parse]").ok().out
