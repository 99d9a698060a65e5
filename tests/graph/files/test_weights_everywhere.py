"""Weights are found wherever ONNX lets a file keep them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from pipeline.graph.files import load
from pipeline.graph.files.normalize import load_normalized
from tests import support
from tests.reported_cases import model, node, value

PLACES = ["initializer", "constant", "branch", "function", "function_default", "sparse_initializer", "sparse_constant"]
WEIGHTS = np.arange(1, 5, dtype=np.float32)


def save_with_weights_in(place, weights=WEIGHTS):
    """Saves y = x * w, with w in weights.bin."""
    Path("weights.bin").write_bytes(weights.tobytes())
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[4], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="weights.bin")
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(4)), [4])
    made = model([node("Mul", "x w", "y")], [value("x", [1, 4])], [value("y", [1, 4])], domains=["local"])
    if place == "initializer":
        made.graph.initializer.append(tensor)
    elif place == "sparse_initializer":
        made.graph.sparse_initializer.append(sparse)
    elif place == "constant":
        made.graph.node.insert(0, node("Constant", "", "w", value=tensor))
    elif place == "sparse_constant":
        made.graph.node.insert(0, node("Constant", "", "w", sparse_value=sparse))
    elif place == "branch":
        body = helper.make_graph([node("Constant", "", "inner", value=tensor)], "body", [], [value("inner", [4])])
        made.graph.initializer.append(numpy_helper.from_array(np.array(True), "yes"))
        made.graph.node.insert(0, node("If", "yes", "w", then_branch=body, else_branch=body))
    else:
        constant = node("Constant", "", "out", value=tensor)
        function = helper.make_function("local", "Weights", [], ["out"], [constant], made.opset_import[:1])
        if place == "function_default":
            function.attribute_proto.append(helper.make_attribute("stored", tensor))
            function.node[0].attribute[0].ClearField("t")
            function.node[0].attribute[0].ref_attr_name = "stored"
        made.functions.append(function)
        made.graph.node.insert(0, node("Weights", "", "w", domain="local"))
    Path("m.onnx").write_bytes(made.SerializeToString())
    return Path("m.onnx").resolve()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_external_weights_are_listed_and_read_from_the_models_folder(place, streamed, monkeypatch, tmp_path):
    path = save_with_weights_in(place)
    monkeypatch.chdir(tmp_path.parent)
    if streamed:
        monkeypatch.setattr(load, "STREAM_FROM_BYTES", 0)
    assert load.external_files(load.parse(path)) == ("weights.bin",)
    assert load.complaint(load.load(path)) is None
    np.testing.assert_array_equal(support.evaluate(load_normalized(path), x=np.ones((1, 4)))["y"][0], WEIGHTS)


def test_a_model_is_saved_while_an_array_of_its_small_external_weights_is_held():
    graph = load_normalized(save_with_weights_in("initializer"))
    held = graph.graph.initializers["w"].const_value.numpy()
    load.save(graph, Path("again.onnx"))
    np.testing.assert_array_equal(numpy_helper.to_array(onnx.load("again.onnx").graph.initializer[0]), held)


def test_new_weights_inside_a_function_give_a_new_engine(cli):
    first = cli(f"model.onnx={save_with_weights_in('function')}").ok()
    second = cli(f"model.onnx={save_with_weights_in('function', WEIGHTS * 2)}").ok()
    assert second["build"]["engine"] != first["build"]["engine"]
    assert second["verify"]["graph"]["status"] == "passed"
