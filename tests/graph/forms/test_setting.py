"""`tuning.forms` reaches the build, and other settings still find the nodes that a form replaced."""

import dataclasses

import onnx
import pytest

from pipeline.cache import keys
from pipeline.sources.source_model import RewrittenModel
from tests import support

MODEL = """
g (float[n, 4, 8, 8] x) => (float[n, 8, 8, 8] y) {
    c = Conv<pads=[1, 1, 1, 1], group=2>(x, w)
    r = Relu(c)
    y = Conv(r, v)
}"""


@pytest.fixture
def model():
    return f"model.onnx={support.save('m.onnx', MODEL, w=(6, 2, 3, 3), v=(8, 6, 1, 1))}"


def test_a_form_is_built_verified_and_recorded(cli, model):
    run = cli(model, "precision=fp16", "batch=[1,2,4]", "tuning.forms=[make_c:as_product]").ok()
    graph = onnx.load(run["build"]["onnx"]).graph
    assert {node.name: node.op_type for node in graph.node}["make_c"] == "MatMul"
    assert not any(node.metadata_props for node in graph.node)
    assert (run["build"]["forms"], run["verify"]["graph"]["status"]) == (["make_c:as_product"], "passed")


@pytest.mark.parametrize("pin", ["casting.keep_nodes=[make_r]", "casting.keep_ops=[Conv]"])
def test_a_pin_holds_for_the_nodes_that_stand_for_its_own(cli, model, pin):
    run = cli(model, "precision=fp16", "stages=[build]", "tuning.forms=[make_c:as_product]", pin).ok()
    assert {"MatMul", "Relu"} <= {node["op"] for node in run["build"]["kept_fp32"]}


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        ("[as_product]", "a list of SITE:FORM"),
        ("[make_d:as_product]", "no site 'make_d'"),
        ("[make_c:fold_space_2]", "'fold_space_2' is not a form of 'make_c'"),
        ("[make_c:as_product,make_c:split_groups]", "two forms"),
    ],
)
def test_a_form_that_does_not_fit_is_refused(cli, model, entries, phrase):
    cli(model, "stages=[build]", f"tuning.forms={entries}").refused(phrase)


def test_keys_without_forms_are_those_of_earlier_releases():
    earlier = dataclasses.make_dataclass("Earlier", ["source", "rewrites"])("model", ("pad_channels",))
    assert keys.key_of(RewrittenModel("model", ("pad_channels",))) == keys.key_of(earlier)
    assert keys.key_of(RewrittenModel("model", ("pad_channels",), ("a:b",))) != keys.key_of(earlier)
