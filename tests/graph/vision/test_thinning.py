"""Scenes with more candidates than the rounds have room for, whose duplicates must be removed first."""

import numpy as np
import pytest

from pipeline.core.signature import processing
from tests import scenes
from tests.graph.vision.test_detections import assert_greedy

OBJECTS = np.arange(300)


def duplicated(x, y, size, *, labels=0, classes=1):
    """YOLOv8's columns for 300 objects of 15 equally sure candidates each, on random anchors."""
    rng = np.random.default_rng(0)
    objects = np.zeros((300, 4 + classes), np.float32)
    objects[:, 0], objects[:, 1], objects[:, 2:4] = x, y, size
    objects[OBJECTS, 4 + labels] = 0.5
    rows = rng.permutation(objects.repeat(15, axis=0))
    rows[:, :4] += rng.normal(0, 0.03 * size, (4500, 4))
    return rows.T[None].copy()


@pytest.mark.parametrize(
    ("output", "settings"),
    [
        (lambda: duplicated(256, OBJECTS * 12, 8), {}),
        (lambda: duplicated(OBJECTS % 20 / 20, OBJECTS // 20 / 20, 0.03), {"box_units": "fractions"}),
        (lambda: duplicated(OBJECTS // 100 * 64, 64, 50, labels=OBJECTS % 100, classes=100), {}),
    ],
    ids=["in one column", "in fractions", "many classes on one spot"],
)
def test_a_crowd_is_exact_however_it_lies(output, settings):
    listed = assert_greedy(output(), **settings)
    assert (listed["count"], listed["limited"]) == (300, 0)


def test_a_crowd_of_large_boxes_that_mostly_cover_each_other_is_exact():
    assert assert_greedy(scenes.clusters(0, sizes=(150, 300)))["limited"] == 0


def test_of_more_equal_scores_than_there_is_room_for_the_earliest_anchors_are_listed():
    listed = assert_greedy(scenes.chain([20] * 1500, scores=[0.5] * 1500))
    assert listed["limited"] == processing.TOO_MANY_DETECTIONS
