import numpy as np
import pytest

from pipeline.config.postprocess import PostprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature import processing
from pipeline.graph.vision import host_processing, layout, suppression
from tests import scenes, support


def run(output, opset=17, **settings):
    head = scenes.detector(output, **settings)
    support.assert_valid(model := scenes.suppressing(head, output, opset))
    return support.evaluate(model, x=output)


def assert_greedy(output, opset=17, **settings):
    listed, wanted = (
        run(output, opset, **settings),
        host_processing.detections(output, scenes.detector(output, **settings), None),
    )
    assert list(listed) == list(wanted)
    for name in wanted:
        np.testing.assert_allclose(listed[name], wanted[name], atol=1e-3, strict=True, err_msg=name)
    return listed


def test_the_better_of_two_boxes_stays_and_another_class_is_left_alone():
    objects = [(52, 50, 20, 40, 0.6, 1), (50, 50, 20, 40, 0.9, 1), (50, 50, 20, 40, 0.5, 2), (9, 9, 4, 4, 0.25, 0)]
    listed = run(scenes.head_of(objects), max_detections=3)
    assert listed["boxes"].tolist() == [[[40, 30, 60, 70], [40, 30, 60, 70], [0, 0, 0, 0]]]
    assert listed["scores"][0] == pytest.approx([0.9, 0.5, 0])
    assert (listed["labels"].tolist(), listed["count"].tolist()) == ([[1, 2, -1]], [2])
    assert run(scenes.head_of(objects), per_class=False)["count"].tolist() == [1]


@pytest.mark.parametrize(
    ("form", "opset", "settings"),
    [
        (np.asarray, 9, {}),
        (scenes.as_yolov8, 12, {"per_class": False, "iou": 0.7}),
        (np.asarray, 18, {"max_candidates": 100, "max_detections": 20, "score": 0.1}),
        (lambda rows: scenes.as_yolov8(rows).astype(np.float16), 22, {"max_detections": 500}),
    ],
)
def test_crowded_scenes_give_what_greedy_suppression_does(form, opset, settings):
    assert assert_greedy(form(scenes.crowd(opset)), opset, **settings)["count"].min() >= 20


def test_the_host_reference_is_onnxruntimes_greedy_suppression():
    output = scenes.clusters(0)
    text = """g (float[1, 8400, 4] boxes, float[1, 1, 8400] scores) => (int64[n, 3] kept)
        <int64[1] most = {300}, float[1] iou = {0.45}, float[1] least = {0.25}> {
        kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, iou, least) }"""
    kept = support.evaluate(support.graph(text), boxes=output[..., :4].copy(), scores=output[:, None, :, 4].copy())
    objects = host_processing.objects_in(output[0], scenes.detector(output))
    assert len(objects.scores) > 200 and objects.scores.tolist() == output[0, kept["kept"][:, 2], 4].tolist()


@pytest.mark.parametrize(("sizes", "dtype"), [((5, 9), np.float32), ((50, 150), np.float16)], ids=["apart", "dense"])
def test_300_objects_of_15_candidates_are_exact_with_default_settings(sizes, dtype):
    listed = assert_greedy(scenes.clusters(1, sizes).astype(dtype))  # in fp16, many scores are equal
    assert listed["count"] > 200 and not listed["limited"] & ~processing.TOO_MANY_DETECTIONS


@pytest.mark.parametrize(
    ("steps", "scores"),
    [
        ([3] * 600, None),
        ([1] * 1000, None),
        (np.random.default_rng(0).uniform(0.3, 3.7, 600), None),
        ([3] * 400, [0.5] * 400),
        ([3] * 400, 0.9 - np.abs(np.arange(400) - 150.2) / 500),
        ([*[3] * 199, 50] * 2, np.tile(np.linspace(0.9, 0.3, 200), 2)),
    ],
    ids=["neighbours", "three neighbours", "uneven", "equal scores", "best in the middle", "two chains"],
)
def test_a_long_chain_of_overlapping_boxes_is_exact_with_default_settings(steps, scores):
    listed = assert_greedy(scenes.chain(steps, scores))
    assert listed["count"] >= 200 and listed["limited"] == 0


def test_a_large_batch_is_compared_in_parts_with_the_same_result(monkeypatch):
    monkeypatch.setattr(suppression, "_MOST_PAIRS", 1_000_000)
    assert assert_greedy(scenes.crowd(0, anchors=1300))["count"].min() > 100


@pytest.mark.parametrize("seed", range(4))
def test_a_list_is_exact_unless_it_says_otherwise(seed):
    output, outcomes = scenes.crowd(seed, batch=8), set()
    for settings in ({"rounds": 2}, {"rounds": 5}, {"max_candidates": 60, "max_detections": 45}):
        listed = run(output, **settings)
        wanted = host_processing.detections(output, scenes.detector(output, **settings), None)
        for image, limited in enumerate(listed["limited"]):
            is_exact = np.allclose(listed["boxes"][image], wanted["boxes"][image], atol=1e-3)
            assert is_exact or limited & (processing.TOO_FEW_ROUNDS | processing.TOO_MANY_CANDIDATES)
            outcomes.add(is_exact)
    assert outcomes == {True, False}


def test_candidates_that_were_left_out_are_reported_only_if_the_list_could_hold_them():
    output = scenes.chain([20] * 30)
    assert run(output, max_candidates=30, max_detections=30)["limited"] == 0
    assert run(output, max_candidates=20, max_detections=20)["limited"] == processing.TOO_MANY_CANDIDATES
    assert run(output, max_candidates=20, max_detections=10)["limited"] == processing.TOO_MANY_DETECTIONS
    assert "limited" not in run(output, report_limits=False)


def test_more_candidates_make_room_for_a_chain_that_thinning_does_not_shorten():
    output = scenes.chain([0.5] * 1200)
    assert run(output)["limited"] == processing.TOO_MANY_CANDIDATES
    assert assert_greedy(output, max_candidates=6000)["count"] == 150


def test_rotated_boxes_are_suppressed_by_how_they_lie():
    # Upright, the first three are one box. Turned, the second crosses the first, and the fourth lies on it.
    objects = [(50, 50, 60, 8, 0.9, 0), (50, 50, 60, 8, 0.8, 0), (51, 51, 60, 8, 0.7, 0), (50, 50, 8, 60, 0.6, 0)]
    angles = np.zeros((40, 1))
    angles[:4, 0] = [0.7, -0.7, 0.72, 0.7 + np.pi / 2]
    listed = assert_greedy(scenes.with_extras(scenes.head_of(objects), angles), task="obb", max_detections=3)
    assert listed["extras"][0, :, 0] == pytest.approx([0.7, -0.7, 0])
    assert listed["boxes"][0, :2].tolist() == [[20, 46, 80, 54]] * 2


def test_a_crowd_of_rotated_boxes_gives_what_the_host_does():
    angles = np.random.default_rng(0).uniform(-0.8, 2.3, (400, 1))
    assert assert_greedy(scenes.with_extras(scenes.crowd(0), angles), task="obb")["count"].min() > 50


def test_boxes_of_an_fp16_head_keep_their_fractions_and_large_areas_do_not_overflow():
    output = scenes.head_of([(1500, 1500, 1001, 1001, 0.9, 0), (1510, 1500, 1001, 1001, 0.8, 0)]).astype(np.float16)
    listed = run(output)
    assert listed["count"] == 1 and listed["boxes"][0, 0].tolist() == [999.5, 999.5, 2000.5, 2000.5]


def test_an_anchor_that_is_not_a_number_spoils_no_other():
    output = scenes.head_of([(50, 50, 20, 40, 0.9, 1)])
    output[0, 1] = np.nan
    listed = run(output)
    assert listed["count"] == 1 and all(np.isfinite(array).all() for array in listed.values())


@pytest.mark.parametrize(
    ("shapes", "settings", "read_as"),
    [
        ({"y": (1, 25200, 85), "raw": (1, 3, 80, 80, 85)}, {}, (True, True, 80)),
        ({"y": (1, 84, 8400)}, {}, (False, False, 80)),
        ({"y": (1, 8400, 5)}, {}, (True, False, 1)),
        ({"y": (1, 8400, 84)}, {"objectness": False}, (True, False, 80)),
        ({"y": (1, 84, 21)}, {"layout": "yolov8"}, (False, False, 80)),
        ({"y": (1, 116, 8400), "masks": (1, 32, 160, 160)}, {"classes": 80}, (False, False, 80)),
    ],
)
def test_a_head_is_read_by_its_shape(shapes, settings, read_as):
    head = layout.find_detector(
        {name: [shape] for name, shape in shapes.items()}, PostprocessSettings(nms=True, **settings)
    )
    assert (head.output, head.in_rows, head.objectness, head.classes) == ("y", *read_as)


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ({"logits": (1, 100, 92), "boxes": (1, 100, 4)}, {}, "needs an output"),
        ({"y": (1, 18, 13, 13)}, {}, "1x18x13x13"),
        ({"a": (1, 84, 400), "b": (1, 84, 1600)}, {}, "several outputs"),
        ({"y": (1, 84, 8400)}, {"classes": 81}, "81 class scores"),
    ],
)
def test_what_is_no_yolo_head_is_refused(shapes, settings, message):
    with pytest.raises(InputError, match=message):
        layout.find_detector(
            {name: [shape] for name, shape in shapes.items()}, PostprocessSettings(nms=True, **settings)
        )


def names(count):
    return {"names": repr(dict.fromkeys(range(count), "thing"))}


@pytest.mark.parametrize(
    ("shapes", "metadata", "settings", "read_as"),
    [
        ({"y": (1, 20, 8400)}, {"task": "obb"}, {}, (False, 15, 1, "obb")),
        ({"y": (1, 20, 8400)}, {"task": "obb"}, {"task": "detect"}, (False, 16, 0, "detect")),
        ({"y": (1, 56, 8400)}, {"task": "pose", "kpt_shape": "[17, 3]"}, {}, (False, 1, 51, "pose")),
        ({"y": (1, 8400, 56)}, {}, {"kpt_shape": (17, 3)}, (False, 1, 51, "pose")),
        ({"y": (1, 116, 8400), "p": (1, 32, 160, 160)}, {"task": "segment"}, {}, (False, 80, 32, "segment")),
        ({"y": (1, 25200, 117), "p": (1, 32, 160, 160)}, names(80), {}, (True, 80, 32, "segment")),
        ({"y": (1, 116, 8400)}, {"task": "segment", **names(80)}, {}, (False, 80, 32, "segment")),
        ({"y": (1, 8400, 84)}, names(80), {}, (False, 80, 0, None)),
        ({"y": (1, 84, 8400)}, {"names": "{0: broken"}, {}, (False, 80, 0, None)),
        ({"y": (1, 84, 8400)}, names(3), {"classes": 70}, (False, 70, 10, None)),
    ],
)
def test_settings_and_then_metadata_say_what_a_head_holds(shapes, metadata, settings, read_as):
    outputs = {name: [shape] for name, shape in shapes.items()}
    head = layout.find_detector(outputs, PostprocessSettings(nms=True, **settings), metadata)
    assert (head.objectness, head.classes, head.extras, head.task) == read_as
    assert head.prototypes == ("p" if "p" in shapes else None)


@pytest.mark.parametrize(
    ("shape", "metadata", "message"),
    [
        ((1, 84, 8400), names(3), "3 class scores .one for each name"),
        ((1, 56, 8400), {"task": "pose"}, "does not say how many"),
        ((1, 6, 8400), {"task": "obb", **names(2)}, "and an angle"),
        ((1, 300, 6), {"end2end": "True"}, "finished list"),
    ],
)
def test_metadata_that_contradicts_the_head_is_refused(shape, metadata, message):
    with pytest.raises(InputError, match=message):
        layout.find_detector({"y": [shape]}, PostprocessSettings(nms=True), metadata)
