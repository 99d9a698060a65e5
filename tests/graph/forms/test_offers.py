"""The forms that were measured fastest are among the first on offer, and a layer with no hope is offered none."""

import re
from pathlib import Path

import pytest

from pipeline.graph.forms.composition import plausible_forms
from pipeline.graph.forms.layers import Convolution, Pool, Window
from pipeline.graph.forms.sizes import shape_of
from pipeline.graph.forms.transformations import TRANSFORMATIONS


def same(kernel, stride=1):
    return Window(kernel, stride, before=kernel // 2, after=kernel // 2)


@pytest.mark.parametrize(
    ("layer", "form"),
    [
        (Convolution((1, 768, 499), (same(128),), 768, groups=16), "fold_space_4+as_product"),
        (Convolution((2, 3, 16, 112, 112), (same(3), same(7, 2), same(7, 2)), 64), "taps_to_inputs_3+pad_inputs_32"),
        (Convolution((1, 3, 1024, 1024), (Window(16, 16),) * 2, 768), "fold_space_1x1"),
        (Convolution((8, 512, 7, 7), (same(3),) * 2, 512), "taps_to_outputs_1"),
        (Convolution((1, 242, 48, 64), (same(3),) * 2, 96), "pad_inputs_32"),
        (Convolution((8, 128, 56, 56), (same(3),) * 2, 128, groups=32), "merge_groups_32"),
        (Convolution((8, 2048, 7, 7), (Window(),) * 2, 512), "as_product"),
        (Convolution((8, 480, 1, 1), (Window(),) * 2, 120), "as_product+as_sums"),
        (Pool((3072, 1, 48, 64), (Window(2, 2),) * 2, "AveragePool"), "as_slices"),
    ],
)
def test_a_measured_winner_is_among_the_first_three(layer, form):
    assert form in plausible_forms(layer, TRANSFORMATIONS)[:3]


def test_a_layer_that_fills_the_tensor_cores_is_offered_nothing():
    assert plausible_forms(Convolution((2, 64, 16, 56, 56), (same(3),) * 3, 64), TRANSFORMATIONS) == []


def test_a_form_must_fit_in_memory_at_the_largest_shapes():
    def offers(longest):
        shape = shape_of([(1, 768, 499), (1, 768, longest)])
        return plausible_forms(Convolution(shape, (same(128),), 768, groups=16), TRANSFORMATIONS)

    assert "as_product" in offers(1000)
    assert "as_product" not in offers(10000)


def test_the_manual_lists_every_transformation():
    page = (Path(__file__).parents[3] / "docs" / "forms.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`([a-z_]+?)(?:_N|_NxN|_AXIS)?`", page))
    assert {transformation.name for transformation in TRANSFORMATIONS} <= listed
