"""An input that picks a branch of an If is checked on each branch, at shapes that the branch takes."""

from pathlib import Path

import numpy as np
import pytest

from pipeline.graph.analysis import branch_inputs
from tests import support

# As in a merged decoder, the branch that reads the cache needs a long enough one, and the other takes any.
MERGED = """g (float[1, tokens, 4] x, float[1, past, 4] cache, bool[1] cached) => (float[1, tokens, 4] y) {
    y = If(cached) <
        then_branch = t () => (float[1, tokens, 4] u) { s = Gather<axis=1>(cache, first)  u = Add(x, s) },
        else_branch = e () => (float[1, tokens, 4] v) { v = Tanh(x) }> }"""


def checked(run, setting):
    cases = run.ok()["verify"]["cases"]
    return {(case["shapes"]["x"][1], case["shapes"]["cache"][1]) for case in cases if setting in case["label"]}


@pytest.fixture
def merged():
    return f"model.onnx={support.save(Path('m.onnx'), MERGED, first=np.array([2]))}"


def test_each_branch_is_checked_at_the_corners_that_it_takes(cli, merged):
    run = cli(merged, "shapes={dims:{tokens:[1,1,4],past:[1,3,6]}}")
    assert run["verify"]["graph"]["status"] == "passed"
    assert checked(run, "cached=0") == {(1, 1), (1, 3), (4, 6)}
    assert checked(run, "cached=1") == {(1, 3), (4, 6)}
    assert "with cached=1 the source model cannot run at cache:1x1x4" in run.notes


def test_the_branch_that_the_data_never_takes_is_checked_too(cli, merged):
    np.savez("data.npz", x=np.ones((1, 1, 4), "f4"), cache=np.ones((1, 3, 4), "f4"), cached=np.array([False]))
    assert checked(cli(merged, "shapes={dims:{tokens:1,past:3}}", "verify.data=data.npz"), "cached=1") == {(1, 3)}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("Equal(rate, limit)", [16000, 16001]), ("Less(rate, limit)", [16000, 15999]), ("Less(size, limit)", [])],
)
def test_a_number_gets_a_value_on_each_side_of_its_comparison(condition, expected):
    text = f"""g (float[n] x, int64 rate) => (float[n] y) {{ size = Size(x)  c = {condition}  y = If(c) <
        then_branch = t () => (float[n] u) {{ u = Neg(x) }}, else_branch = e () => (float[n] v) {{ v = Abs(x) }}> }}"""
    assert [
        setting["rate"] for setting in branch_inputs.settings(support.graph(text, limit=np.array(16000)))
    ] == expected


# Its weights of attention are [1, tokens, tokens] for a prompt, and [1, tokens, past + tokens] with a cache.
ATTENDING = """g (float[1, tokens, 4] x, float[1, past, 4] cache, bool[1] cached) => (float[1, tokens, total] y) {
    y = If(cached) <
        then_branch = t () => (float[1, tokens, total] u) {
            all = Concat<axis=1>(cache, x)  k = Transpose<perm=[0, 2, 1]>(all)  a = MatMul(x, k)  u = Softmax(a) },
        else_branch = e () => (float[1, tokens, tokens] v) {
            own = Transpose<perm=[0, 2, 1]>(x)  b = MatMul(x, own)  v = Softmax(b) }> }"""
SUMMED = ATTENDING.replace("[1, tokens, total] y", "[1, 1, 1] sum").removesuffix("}") + " sum = ReduceSum(y) }"


def test_an_inner_shape_that_the_branch_decides_gives_each_branch_an_engine(cli):
    run = cli(f"model.onnx={support.save(Path('m.onnx'), SUMMED)}", "shapes={dims:{tokens:[1,1,4],past:[0,3,6]}}").ok()
    assert list(run.record["parts"]) == ["if_false", "if_true"]
    assert run["verify"]["graph"]["status"] == "passed"
