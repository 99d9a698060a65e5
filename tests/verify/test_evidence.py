"""What the source model's own outputs show of its batch."""

import numpy as np

from pipeline.core.signature.info import TensorInfo
from pipeline.data.input_cases import Case
from pipeline.verify.reference_checks import BatchCheck, check_batch

INPUTS = [TensorInfo("x", "float32", ("n", 3))]


def run(feeds):
    x = feeds["x"]
    masked = np.where([True, True, False], x, -np.inf)
    return {"rows": 2 * x, "masked": masked, "columns": x.T, "fixed": np.ones(3), "mixed": masked + x.mean(axis=0)}


def checked(x):
    return check_batch(INPUTS, [Case("", {"x": x.shape}, {"x": x}, real=True)], [run({"x": x})], run)


def test_only_outputs_with_a_row_of_its_own_for_each_sample_are_batch_first():
    for x in (np.arange(12, dtype=np.float32).reshape(4, 3), np.full((4, 3), 5, np.float32)):
        assert checked(x).batch_first == ("rows", "masked")
        assert ["mix in output 'mixed'" in problem for problem in checked(x).problems] == [True]


def test_a_batch_of_one_shows_nothing():
    assert checked(np.ones((1, 3), np.float32)) == BatchCheck((), None)
