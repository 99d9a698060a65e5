"""Inputs and outputs that an engine cannot have as they are, wildcards, and sizes of 0."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests import reported_cases, support


def saved(case):
    onnx.save(case(), "m.onnx")
    return "model.onnx=m.onnx"


def offered(run):
    return shlex.split(re.search(r"fix: add (\S+?),? ", run.err)[1].replace('"', "'"))[0]


def names(run, side):
    assert run.ok()["verify"]["graph"]["status"] == "passed"
    return [tensor["name"] for tensor in run["build"][side]]


def test_a_zipmap_is_named_and_its_scores_build(cli):
    model = saved(reported_cases.sklearn_mlp_zipmap)
    refusal = cli(model).refused("'output_probability'", "zipmap=False")
    run = cli(model, offered(refusal))
    assert names(run, "outputs") == ["scores"]
    assert "checker" not in run.notes
    rest = onnxruntime.InferenceSession(run.folder / run["parse"]["remainder"])
    assert rest.run(None, {"scores": np.float32([[0, 1, 0]])})[1] == [{3: 0, 5: 1, 7: 0}]


def test_a_string_that_is_only_passed_on_is_dropped_with_its_output(cli):
    model = saved(reported_cases.string_key_passthrough)
    refusal = cli(model).refused("'key' is not a numeric tensor", "model.outputs=[scores]")
    run = cli(model, offered(refusal))
    assert (names(run, "inputs"), names(run, "outputs")) == (["x"], ["scores"])
    cli(model, "model.outputs=[key_out]").refused("'key' is not a numeric tensor")


def test_outputs_are_selected_by_wildcards(cli):
    text = """g (float[1, 4] x) => (float[1, 4] y, float[1, 4] out1, float[1, 4] out2) {
        outer = Neg(x)  y = Tanh(outer)  out1 = Relu(x)  out2 = Abs(x) }"""
    model = f"model.onnx={support.save(Path('m.onnx'), text)}"
    assert names(cli(model, "model.outputs=[out2,out*]"), "outputs") == ["out2", "out1"]
    assert names(cli(model, "model.outputs=[o?ter]"), "outputs") == ["outer"]
    cli(model, "model.outputs=[z*]").refused("no output 'z*'")


@pytest.mark.parametrize(
    "text",
    [
        "g (float[2, 0, 4] past, float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Concat<axis=1>(past, x) }",
        "g (float[0, 4] past, float[3, 4] x) => (float[3, 4] y) { y = Concat<axis=0>(past, x) }",
    ],
)
def test_a_declared_size_of_0_is_a_size(cli, text):
    run = cli(f"model.onnx={support.save(Path('m.onnx'), text)}")
    assert names(run, "inputs") == ["past", "x"]
    assert 0 in run["parse"]["inputs"][0]["shape"]
    assert all(0 in case["shapes"]["past"] for case in run["verify"]["cases"])


@pytest.mark.parametrize(("overrides", "batch"), [((), 1), (("batch=3",), 3)])
def test_a_0_that_would_leave_the_weights_no_data_is_an_unknown_size(cli, overrides, batch):
    model = support.save(Path("m.onnx"), "g (float[0, 4] x) => (float[0, 2] y) { y = MatMul(x, w) }", w=(4, 2))
    run = cli(f"model.onnx={model}", *overrides)
    assert names(run, "outputs") == ["y"]
    assert run["build"]["profiles"][0]["x"]["opt"] == [batch, 4]
