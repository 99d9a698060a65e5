"""Labels are read as they were meant, or refused."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from pipeline.verify.ground_truth import label_fit
from tests import support

VERIFY = ("model.onnx=m.onnx", "stages=[verify]", "verify.repair_budget_s=0")
NUMBERS = [str(number) for number in range(12)]


def save_model(text, names=None, **weights):
    model = support.proto(text, **weights)
    if names:
        onnx.helper.set_model_props(model, {"names": str(dict(enumerate(names)))})
    onnx.save(model, "m.onnx")


def classifier(names=None):
    save_model("g (float[n,12] x) => (float[n,12] logits) { logits = MatMul(x, w) }", names, w=np.eye(12, dtype="f"))


def save_folders(folders):
    """Each folder holds samples of the class that is its place in the list."""
    for number, folder in enumerate(folders):
        Path("d", folder).mkdir(parents=True)
        np.save(f"d/{folder}/x.npy", np.eye(12)[[number] * 4])


def source_score(run):
    return run.ok()["verify"]["graph"]["scores"][0]["source"]


@pytest.mark.parametrize(
    "folders", [[f"class_{x}" for x in NUMBERS], sorted(f"class_{x}" for x in NUMBERS), NUMBERS, sorted(NUMBERS)]
)
def test_folders_are_numbered_in_the_order_that_the_source_model_fits(cli, folders):
    classifier()
    save_folders(folders)
    assert source_score(cli(*VERIFY, "verify.labels=d", "batch=4")) == 1


def test_folders_are_matched_to_the_names_in_the_metadata_and_refused_without_them(cli):
    names = [f"Kind {letter}" for letter in "lkjihgfedcba"]
    save_folders([name.lower().replace(" ", "_") for name in names])
    classifier(names)
    assert source_score(cli(*VERIFY, "verify.labels=d", "batch=4")) == 1
    classifier()
    cli(*VERIFY, "verify.labels=d", "batch=4").refused("do not fit the model", "0 of 48 right")


@pytest.mark.parametrize("order", [list, sorted])
def test_files_beside_an_array_of_labels_are_in_the_order_that_the_source_model_fits(cli, order):
    classifier()
    labels = np.random.default_rng(0).integers(0, 12, 120)
    Path("d").mkdir()
    for name, label in zip(order(f"img{number}.npy" for number in range(120)), labels, strict=True):
        np.save(f"d/{name}", np.eye(12)[label])
    np.save("y.npy", labels)
    assert source_score(cli(*VERIFY, "verify.data=d", "verify.labels=y.npy", "batch=8")) == 1


@pytest.mark.parametrize(("classes", "accuracy"), [(2, 0.7), (10, 0.35), (1000, 0.2)])
def test_a_weak_model_fits_its_labels_but_not_shuffled_ones(classes, accuracy):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, classes, 256)
    answers = np.where(rng.random(256) < accuracy, labels, (labels + rng.integers(1, classes, 256)) % classes)
    assert label_fit.misfit(labels, answers) is None
    assert "guessing" in label_fit.misfit(rng.permutation(labels), answers)


def test_two_swapped_classes_are_refused_and_two_merged_ones_are_not():
    labels = np.arange(120) % 6
    assert "answers 1 for 20 of the 20 that are labelled 0" in label_fit.misfit(labels, labels ^ (labels < 2))
    assert label_fit.misfit(labels, np.maximum(labels, 1)) is None


def save_detections(categories, ids, names=None, boxes=([4, 12, 8, 8], [20, 14, 8, 4]), image_id=int):
    pytest.importorskip("pycocotools")
    rows = np.zeros((1, 40, 6), np.float32)
    rows[0, :2] = [[8, 16, 8, 8, 0.9, 0], [24, 16, 8, 4, 0, 0.8]]
    text = "g (float[1,3,32,32] x) => (float[1,40,6] y) { m = ReduceMin(x) s = Reshape(m, one) y = Add(rows, s) }"
    save_model(text, names, rows=rows, one=[1])
    Path("d").mkdir()
    for number in range(4):
        Image.new("RGB", (32, 32)).save(f"d/{number}.png")
    record = {
        "images": [{"id": image_id(number), "file_name": f"{number}.png"} for number in range(4)],
        "annotations": [
            {"image_id": number, "category_id": category, "bbox": box}
            for number in range(4)
            for category, box in zip(ids, boxes, strict=True)
        ],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
    }
    Path("coco.json").write_text(json.dumps(record), encoding="utf-8")
    return (*VERIFY, "verify.data=d", "verify.labels=coco.json", "verify.task=detections")


@pytest.mark.parametrize(
    "labels",
    [
        {"categories": {0: "pets", 1: "cat", 2: "dog"}, "ids": [1, 2]},
        {"categories": {0: "cat", 1: "dog", 2: "cat"}, "ids": [2, 1], "names": ["Cat", "Dog"]},
        {"categories": {"1": "cat", "2": "dog"}, "ids": ["1", "2"], "image_id": str},
        {"categories": {"c": "cat", "d": "dog"}, "ids": ["c", "d"]},
    ],
)
def test_coco_categories_are_matched_whatever_their_ids(cli, labels):
    assert source_score(cli(*save_detections(**labels))) == pytest.approx(1)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"ids": [2, 1]}, "gives only 0 their category"),
        ({"ids": [1, 2], "boxes": ([4, 12, 12, 20], [20, 14, 28, 18])}, "0 are where a labelled box is"),
    ],
)
def test_coco_labels_that_the_source_model_does_not_fit_are_refused(cli, labels, words):
    cli(*save_detections({1: "cat", 2: "dog"}, names=["cat", "dog"], **labels)).refused(words)
