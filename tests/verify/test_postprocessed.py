"""The verdict on `model.postprocess`'s outputs. An engine is played by the host code, on a head that was disturbed."""

import dataclasses

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.core.signature.processing import Frame, PrePostProcessing, Ranking, Region
from pipeline.data.input_cases import Case
from pipeline.graph.vision import boxes, head_checks, host_processing
from pipeline.verify.metrics.postprocessed import measure_for
from pipeline.verify.metrics.tensor_errors import TOLERANCES
from pipeline.verify.verdict_rules import VerdictRules
from tests import scenes

FRAME = Frame(
    "x", (720, 1280), "rgb", "letterbox", (640, 640), Region(0, 0, 720, 1280), Region(140, 0, 360, 640), False
)
TWO = [(100, 300, 80, 80, 0.9, 0), (400, 300, 80, 80, 0.4, 1)]


def verdict(framing, expected, actual, precision):
    size = len(expected["scores"])
    rules = VerdictRules((measure_for(framing),), TOLERANCES[precision])
    return rules.check([Case("case", {}, {}, True, size, size)], [expected], [{0: actual}])


def judged(output, seen, precision="fp16", engine=None, spoil=None, **settings):
    head = scenes.detector(output, **settings)
    expected = host_processing.detections(output, head, FRAME) | {host_processing.SOURCE_OUTPUT: output}
    actual = host_processing.detections(seen, dataclasses.replace(head, **engine or {}), FRAME)
    if spoil:
        spoil(actual)
    differs = (expected["labels"] != actual["labels"]).any() or np.abs(expected["boxes"] - actual["boxes"]).max() > 5
    return verdict(PrePostProcessing((FRAME,), head), expected, actual, precision), differs


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ([(100, 300, 80, 80, 0.252, 0)], [(100, 300, 80, 80, 0.248, 0)]),
        ([(100, 300, 80, 80, 0.248, 0)], [(100, 300, 80, 80, 0.252, 0)]),
        # The two best swap, and the third is then under the other.
        (
            [(100, 300, 80, 80, 0.801, 0), (125, 300, 80, 80, 0.8, 0), (150, 300, 80, 80, 0.7, 0)],
            [(100, 300, 80, 80, 0.8, 0), (125, 300, 80, 80, 0.801, 0), (150, 300, 80, 80, 0.7, 0)],
        ),
        # An overlap crosses the limit, and frees a box that suppresses the next.
        (
            [(100, 300, 80, 80, 0.9, 0), (130.25, 300, 80, 80, 0.8, 0), (150, 300, 80, 80, 0.7, 0)],
            [(100, 300, 80, 80, 0.9, 0), (130.5, 300, 80, 80, 0.8, 0), (150, 300, 80, 80, 0.7, 0)],
        ),
    ],
)
def test_a_near_tie_passes_in_fp16_and_not_in_fp32(source, engine):
    for order in ((source, engine), (engine, source)):
        check, differs = judged(*map(scenes.head_of, order))
        assert differs and check.status == "passed", check.reason
        assert judged(*map(scenes.head_of, order), "fp32")[0].status == "failed"


@pytest.mark.parametrize("settings", [{}, {"per_class": False}, {"max_detections": 40}])
def test_rounding_passes_in_crowds_though_the_lists_differ(settings):
    output = scenes.crowd(1, batch=6)
    noise = np.random.default_rng(0).normal(0, 0.002, output.shape)
    noise[..., :2] /= 10
    check, differs = judged(output, (output * (1 + noise)).astype(np.float16), **settings)
    assert differs and check.status == "passed", check.reason


@pytest.mark.parametrize(
    "engine",
    [
        TWO[:1],
        [*TWO, (250, 300, 80, 80, 0.4, 1)],
        [TWO[0], (406, 300, 80, 80, 0.4, 1)],
        [TWO[0], (400, 300, 80, 80, 0.4, 2)],
        [TWO[0], (400, 300, 80, 80, 0.5, 1)],
        [],
    ],
    ids=["lost", "invented", "moved", "relabelled", "rescored", "none"],
)
def test_a_changed_object_fails(engine):
    check, _ = judged(scenes.head_of(TWO), scenes.head_of(engine))
    assert check.status == "failed" and "of 2 objects" in check.reason


@pytest.mark.parametrize(
    "engine",
    [{"iou": 0.6}, {"iou": 0.3}, {"score": 0.32}, {"score": 0.15}, {"per_class": False}],
)
def test_suppression_by_other_rules_fails(engine):
    output = scenes.crowd(2, batch=4)
    assert judged(output, output, engine=engine)[0].status == "failed"


@pytest.mark.parametrize("row", [0, 10, 30])
def test_one_object_lost_from_a_crowd_fails(row):
    def drop(actual):
        actual["count"][0] -= 1
        for name in ("boxes", "scores", "labels"):
            actual[name][0, row:-1] = actual[name][0, row + 1 :]

    output = scenes.crowd(3)
    assert judged(output, output, spoil=drop)[0].status == "failed"


@pytest.mark.parametrize(
    ("name", "value"), [("count", 1), ("count", 3), ("count", -1), ("limited", 1), ("boxes", np.nan)]
)
def test_a_list_that_contradicts_itself_fails(name, value):
    output = scenes.head_of(TWO)
    assert judged(output, output, spoil=lambda x: x[name].fill(value))[0].status == "failed"


@pytest.mark.parametrize(
    ("changes", "status"), [({}, "passed"), ({3: 6.99}, "passed"), ({1: 9.1}, "failed"), ({0: 0}, "failed")]
)
def test_classes_may_change_places_only_in_a_near_tie(changes, status):
    output, ranking = np.array([[9, 8, 7, 7.001, *[0] * 16]], np.float32), Ranking("y", 20, 3, False)
    seen = output.copy()
    seen[0, list(changes)] = list(changes.values())
    expected = host_processing.best_classes(output, ranking) | {host_processing.SOURCE_OUTPUT: output}
    assert (
        verdict(
            PrePostProcessing(ranking=ranking), expected, host_processing.best_classes(seen, ranking), "fp16"
        ).status
        == status
    )


@pytest.mark.parametrize(
    ("settings", "extras", "error"),
    [
        ({"task": "obb"}, [0.5], [0.3]),
        ({"kpt_shape": (2, 3)}, [100, 300, 0.9, 110, 310, 0.2], [0, 0, 0, 45, 0, 0]),
        ({"kpt_shape": (2, 3)}, [100, 300, 0.9, 110, 310, 0.2], [0, 0, 0, 0, 0, 0.5]),
        ({"classes": 3}, [2, -1, 0.5], [0, 0.6, 0]),
    ],
    ids=["angle", "keypoint", "visibility", "coefficient"],
)
def test_a_wrong_further_value_fails_and_a_rounded_one_passes(settings, extras, error):
    output = scenes.with_extras(scenes.head_of(TWO), extras)
    assert judged(output, output.astype(np.float16), **settings)[0].status == "passed"
    check, _ = judged(output, scenes.with_extras(scenes.head_of(TWO), np.add(extras, error)), **settings)
    assert check.status == "failed" and "extras" in check.reason


def test_rotated_boxes_pass_when_rounded_and_fail_when_suppressed_upright():
    output = scenes.with_extras(scenes.crowd(6), np.random.default_rng(0).uniform(-0.8, 2.3, (400, 1)))
    assert judged(output, output.astype(np.float16), task="obb")[0].status == "passed"
    assert judged(output, output, engine={"task": "detect"}, task="obb")[0].status == "failed"


def test_a_rare_class_that_is_lost_fails_in_int8():
    objects = [(20 + 30 * (index % 20), 160 + 30 * (index // 20), 20, 20, 0.9, index // 195) for index in range(200)]
    check, _ = judged(scenes.head_of(objects, 200), scenes.head_of(objects[:195], 200), "int8")
    assert check.status == "failed" and "class 1" in check.reason


def test_objects_lost_to_a_limit_fail_with_the_setting_to_raise():
    check, _ = judged(scenes.head_of(TWO), scenes.head_of(TWO[:1]), spoil=lambda outputs: outputs["limited"].fill(1))
    assert check.status == "failed" and "max_candidates" in check.reason


def test_a_full_list_must_say_that_it_is_full():
    output = scenes.crowd(4)
    assert (
        judged(output, output, spoil=lambda outputs: outputs["limited"].fill(0), max_detections=10)[0].status
        == "failed"
    )
    assert head_checks.full_lists(output, scenes.detector(output)) == []
    (warning,) = head_checks.full_lists(output, scenes.detector(output, max_detections=10))
    assert "on 2 of 2 images" in warning and "max_detections" in warning


@pytest.mark.parametrize(
    ("columns", "change", "settings", "phrase"),
    [
        (slice(7, 8), lambda values: values - 0.5, {}, "classes=2"),
        (slice(7, 8), lambda values: values * 3 - 0.8, {"classes": 2}, "task=obb"),
        (slice(4, 8), lambda values: values * 9 - 4, {}, "sigmoid"),
        (slice(0, 4), lambda values: values / 640, {}, "box_units=fractions"),
        (slice(0, 4), boxes.from_centres, {}, "corners"),
    ],
)
def test_a_misread_head_is_refused_with_its_setting(columns, change, settings, phrase):
    output = scenes.crowd(5)
    head = scenes.detector(output, **settings)
    head_checks.refuse_misread_head(output, head, FRAME)
    output[..., columns] = change(output[..., columns])
    with pytest.raises(InputError) as refusal:
        head_checks.refuse_misread_head(output, head, FRAME)
    assert phrase in str(refusal.value)
