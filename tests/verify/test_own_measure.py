"""Labels and callables, through the command."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import support

# 8-bit pixels are 1/255 apart, and fp16 steps by 1/32 at 40: so fp16 loses small leads between channels.
CHANNELS = """g (float[n,3,4,4] x) => (float[n,3] logits) {
    p = GlobalAveragePool(x) f = Flatten(p) a = Add(f, level) logits = MatMul(a, same) }"""
VERIFY = ("model.onnx=m.onnx", "stages=[verify]", "verify.repair_budget_s=0")
COLOURS = {"a red": (200, 0, 0), "b green": (0, 200, 0), "c blue": (0, 0, 200)}


@pytest.fixture
def photos():
    """Seven of eight are in the right folder, and two of those only just."""
    support.save(Path("m.onnx"), CHANNELS, level=np.float32(40), same=np.eye(3, dtype=np.float32))
    samples = [*COLOURS.items()] * 2
    samples[-1:] = [("c blue", (200, 0, 0)), ("b green", (0, 1, 0)), ("c blue", (0, 0, 1))]
    for index, (folder, colour) in enumerate(samples):
        Path("photos", folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(f"photos/{folder}/{index}.png")


@pytest.mark.windows
def test_a_folder_for_each_class_gives_accuracy_and_limits_its_drop(cli, photos):
    asked = (*VERIFY, "verify.labels=photos", "batch=3", "precision=fp16", "casting.protect=false")
    check = cli(*asked, "verify.max_drop=0.25").ok()["verify"]["graph"]
    assert check["scores"] == [{"name": "accuracy", "source": 7 / 8, "found": 5 / 8, "samples": 8}]
    assert check["summary"].startswith("same top-1 on 6 of 8 (2 more are near ties); accuracy 0.625 against")
    cli(*asked, "verify.max_drop=0.2").refused("a drop of 0.25, limit 0.2", "verify.max_drop", code=4)


def test_labels_in_an_array_follow_their_samples_and_a_change_is_not_served_from_the_store(cli, photos):
    labels = np.arange(20) % 3
    np.save("x.npy", np.eye(3)[labels][..., None, None] * np.ones((4, 4)))
    for given, accuracy in ((labels, 1), (np.eye(3)[(labels + (np.arange(20) < 5)) % 3], 0.75)):
        np.save("y.npy", given)
        run = cli(*VERIFY, "verify.data=x.npy", "verify.labels=y.npy", "batch=4").ok()
        assert run["verify"]["graph"]["scores"][0]["source"] == accuracy
    np.save("y.npy", labels[:7])
    cli(*VERIFY, "verify.data=x.npy", "verify.labels=y.npy").refused("holds 7 labels, but the data has 20")
    np.save("y.npy", labels + 1)
    cli(*VERIFY, "verify.data=x.npy", "verify.labels=y.npy").refused("class 3")


def test_label_masks_give_mean_iou(cli):
    support.save(Path("m.onnx"), "g (float[n,2,16,16] x) => (float[n,2,16,16] mask) { mask = Softmax<axis=1>(x) }")
    truth = np.zeros((2, 16, 16), np.uint8)
    truth[:, :8] = 1
    np.save("x.npy", np.stack([truth == 0, truth == 1], axis=1) * 4.0)
    truth[:, 4:8], truth[:, 12:] = 0, 255
    np.save("y.npy", truth)
    (score,) = cli(*VERIFY, "verify.data=x.npy", "verify.labels=y.npy").ok()["verify"]["graph"]["scores"]
    assert (score["name"], score["source"]) == ("mIoU", 0.5)


@pytest.mark.parametrize("categories", [[1, 2], [3, 18]])
def test_coco_labels_give_map_in_the_images_own_pixels(cli, categories):
    pytest.importorskip("pycocotools")
    rows = np.zeros((1, 40, 6), np.float32)
    rows[0, :2] = [[8, 16, 8, 8, 0.9, 0], [24, 16, 8, 4, 0, 0.8]]
    text = "g (float[1,3,32,32] x) => (float[1,40,6] y) { m = ReduceMin(x) s = Reshape(m, one) y = Add(rows, s) }"
    support.save(Path("m.onnx"), text, rows=rows, one=[1])
    Path("photos").mkdir()
    Image.new("RGB", (128, 64)).save("photos/Wide.png")
    boxes = zip(categories, ([16, 16, 32, 32], [0, 0, 9, 9]), strict=True)
    record = {
        "images": [{"id": 7, "file_name": "val\\wide.PNG"}],
        "annotations": [{"image_id": 7, "category_id": number, "bbox": box} for number, box in boxes],
        "categories": [{"id": number} for number in categories],
    }
    Path("coco.json").write_text(json.dumps(record), encoding="utf-8-sig")
    asked = ("verify.data=photos", "verify.labels=coco.json", "model.preprocess.resize=letterbox")
    (score,) = cli(*VERIFY, *asked, "verify.task=detections").ok()["verify"]["graph"]["scores"]
    assert (score["name"], score["source"], score["found"]) == ("mAP", pytest.approx(0.5), pytest.approx(0.5))


def test_a_metric_is_run_afresh_and_never_from_a_record(cli, photos):
    def write(tolerance):
        body = f"abs(expected['logits'] - actual['logits']).max() < {tolerance} and len(labels) == len(inputs['x'])"
        marker = "open('loaded', 'w').close()"
        Path("mine.py").write_text(f"{marker}\ndef close(expected, actual, inputs, labels): return {body}", "utf-8")

    asked = (*VERIFY, "precision=fp16", "verify.labels=photos", "verify.metric=mine.py:close", "verify.max_drop=0.5")
    write("9e-1")
    run = cli(*asked).ok()
    assert run["verify"]["graph"]["scores"][1] == {"name": "metric", "source": 1, "found": 1, "samples": 8}
    write("9e-9")
    cli(*asked).refused("metric 0 against the source model's 1", code=4)
    Path("loaded").unlink()
    assert [cli(command, run.folder).code for command in ("explain", "report")] == [0, 0]
    assert not Path("loaded").exists()


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (["verify.max_drop=0.01"], "nothing to measure a drop in"),
        (["verify.labels=photos", "verify.max_drop=1"], "verify.max_drop=0.01"),
        (["verify.labels=m.onnx"], "add verify.data"),
        (["verify.labels=photos", "verify.task=tensors"], "verify.labels cannot apply"),
        (["verify.metric=absent.py:f"], "cannot be loaded"),
        (["verify.metric=math.sqrt"], "failed: TypeError"),
        (["verify.task=[logits:masks,x:classes]"], "not an output"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, photos, asked, words):
    cli(*VERIFY, *asked).refused(words)
