import pytest

from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange

DECODER = [
    TensorInfo("ids", "int64", ("batch", "tokens")),
    TensorInfo("mask", "int64", ("batch", "total")),
    *(TensorInfo(f"cache{index}", "float32", ("batch", 4, "past", 8)) for index in range(48)),
]
DIMS = {"batch": 1, "tokens": [1, 1, 8], "past": [0, 7, 24], "total": "past + tokens"}


def resolve(inputs, profile, batch=None):
    return shapes.resolve(inputs, [shapes.read_profile(profile)], batch)[0][0]


def test_one_line_covers_every_input_with_sums_and_an_empty_cache():
    profile = resolve(DECODER, {"dims": DIMS})
    assert profile["mask"] == ShapeRange((1, 1), (1, 8), (1, 32))
    assert profile["cache47"] == ShapeRange((1, 4, 0, 8), (1, 4, 7, 8), (1, 4, 24, 8))


def test_a_dimension_whose_name_is_a_sum_needs_no_size_but_may_have_one():
    inputs = [TensorInfo("mask", "int64", (1, "past + 1")), TensorInfo("cache", "float32", (1, "past"))]
    assert resolve(inputs, {"dims": {"past": 4}})["mask"].opt == (1, 5)
    assert resolve(inputs, {"dims": {"past": 4, "past + 1": "past + 3"}})["mask"].opt == (1, 7)


def test_the_batch_may_be_left_out_and_batch_is_applied_last():
    dims = {name: size for name, size in DIMS.items() if name != "batch"}
    assert resolve(DECODER, {"dims": dims})["ids"].max == (1, 8)
    assert resolve(DECODER, {"dims": DIMS}, (1, 2, 4))["ids"].max == (4, 8)


def test_inputs_with_unnamed_dimensions_stand_beside_dims():
    inputs = [TensorInfo("x", "float32", (1, "n")), TensorInfo("y", "float32", (1, "?"))]
    assert resolve(inputs, {"dims": {"n": 3}, "y": "1x5"}) == {
        "x": ShapeRange(*[(1, 3)] * 3),
        "y": ShapeRange(*[(1, 5)] * 3),
    }


def test_an_input_that_is_called_dims_still_takes_its_shapes():
    span = resolve([TensorInfo("dims", "float32", ("n",))], {"dims": {"min": 1, "opt": 2, "max": 3}})["dims"]
    assert span == ShapeRange((1,), (2,), (3,))


def test_an_unread_input_follows_the_dimensions_that_it_shares():
    inputs = [TensorInfo("x", "float32", (1, "n")), TensorInfo("spare", "float32", (2, "n", "m"), unread=True)]
    assert resolve(inputs, {"x": "1x6"})["spare"].opt == (2, 6, 1)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"pats": 3}, "no dimension 'pats'"),
        ({"total": "past + token"}, "adds 'token'"),
        ({"past": "total"}, "sum of itself"),
        ({"past": [9, 7, 24]}, "out of order"),
        ({"batch": 0}, "at least 1"),
    ],
)
def test_mistakes_are_named(change, phrase):
    with pytest.raises(InputError) as caught:
        resolve(DECODER, {"dims": DIMS | change})
    assert phrase in str(caught.value)


def test_a_missing_size_is_named():
    with pytest.raises(InputError, match="no size for 'tokens' of input 'ids'"):
        resolve(DECODER, {"dims": {"past": 1}})


@pytest.mark.parametrize("size", [-1, [1, 2], 1.5, "a +", None, [1, "a", 2]])
def test_a_size_that_is_none_is_refused(size):
    with pytest.raises(ValueError, match="under dims"):
        shapes.read_profile({"dims": {"n": size}})
