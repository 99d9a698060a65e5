"""Verdicts on depth maps, waveforms and regression heads."""

import numpy as np
import pytest

from tests.verify.judging import judge, normal, rounded

ROUNDING = [("fp16", 0.002), ("int8", 0.03)]


def inverse_depth(maps=8):
    """Returns maps whose upper third is sky."""
    return np.float32(np.maximum(np.linspace(-5, 10, 48), 0)[:, None] * (1 + normal(maps, 1, 48) / 10))


def clips(count=8):
    time = np.arange(8000)
    return np.float32(np.sin(time * np.linspace(0.05, 0.3, count)[:, None]) * np.sin(time / 500) ** 2 / 2)


@pytest.mark.parametrize(("precision", "error"), ROUNDING)
@pytest.mark.parametrize("shape", [(8, 48, 48), (8, 1, 48, 48), (8, 48, 48, 1)])
def test_depth_survives_rounding_even_in_the_sky(precision, error, shape):
    expected = inverse_depth().reshape(shape)
    check = judge(expected, rounded(expected, error), precision, task="depth")
    assert (check.reason, check.shortfalls) == (None, ())
    assert check.summary.endswith("of the pixels of 8 maps")


@pytest.mark.parametrize(("precision", "factor"), [("fp16", 1.08), ("int8", 1.4)])
def test_one_object_at_another_depth_fails(precision, factor):
    expected = inverse_depth()
    actual = expected.copy()
    actual[3, 22:34, :16] *= factor
    assert judge(expected, actual, precision, task="tensors").status == "passed"
    assert "changes the depth: only 91.67% of one map" in judge(expected, actual, precision, task="depth").reason
    assert judge(expected, actual, precision, task="depth", min_agreement=0.9).status == "passed"


def test_flat_maps_and_silent_clips_are_no_evidence():
    maps, sounds = inverse_depth(), clips()
    maps[2:], sounds[2:] = 1, 0
    assert "only 2 of the 8 maps of varying depth" in judge(maps, maps, "int8", task="depth").shortfalls[0]
    assert "only 2 of the 8 clips with sound" in judge(sounds, sounds, "int8", task="waveforms").shortfalls[0]


@pytest.mark.parametrize(("precision", "error"), ROUNDING)
@pytest.mark.parametrize("shape", [(10, 8000), (10, 1, 8000), (10, 8000, 1)])
def test_waveforms_survive_rounding_even_in_a_silent_clip(precision, error, shape):
    expected = clips(10).reshape(shape)
    expected[0] = 0
    check = judge(expected, rounded(expected, error), precision, task="waveforms")
    assert (check.reason, check.shortfalls) == (None, ())
    assert check.summary.endswith("or more on 10 clips")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_one_quiet_channel_that_is_lost_fails(precision):
    expected = clips(16).reshape(8, 2, -1)
    expected[5, 1] /= 30
    actual = expected.copy()
    actual[5, 1] = 0
    assert "dB in one clip" in judge(expected, actual, precision, task="waveforms").reason


def test_a_short_gap_fails_however_long_the_clip_is():
    expected = np.tile(clips(), 50)
    actual = expected.copy()
    actual[2, 600:1000] = 0
    assert "in a stretch of 512 audio samples" in judge(expected, actual, "int8", task="waveforms").reason


def test_the_padding_of_a_waveform_does_not_count():
    expected = clips()
    mask = np.int64(np.arange(8000) < np.linspace(1000, 8000, 8)[:, None])
    check = judge(expected, np.where(mask, expected, 1), task="waveforms", feeds={"attention_mask": mask})
    assert (check.reason, check.summary) == (None, "no difference on 8 clips")


@pytest.mark.parametrize(("name", "means"), [("y", [100, 20, 5]), ("logits", [3])])
def test_what_may_be_a_regression_head_is_summarised_by_its_error(name, means):
    expected = {name: np.float32(means) + normal(64, len(means)) / 2}
    actual = {name: rounded(expected[name])}
    check = judge(expected, actual, op="Gemm")
    assert check.summary == f"max error {check.max_error:.2g} on 64 rows"
    assert judge(expected, actual, op="Gemm", task="classes").summary == "same top-1 on 64 of 64"


def test_a_failure_of_such_a_head_still_says_what_changed():
    expected = np.float32([[10, 9.6, 5]] * 64)
    actual = expected.copy()
    actual[0, 1] = 10.1
    assert "another largest column on 1" in judge(expected, actual, op="Gemm").reason
