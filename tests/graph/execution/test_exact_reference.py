"""The reference computes what a model means, whatever shortcuts the file permits onnxruntime."""

import numpy as np
import onnx
import pytest

from pipeline.graph.execution import cpu
from pipeline.graph.files.normalize import load_normalized
from tests import reported_cases
from tests.reported_cases import model, node, value


@pytest.mark.parametrize("form", ["accuracy_level", "inside_a_function", "dequantize_and_multiply"])
def test_activations_are_not_rounded_for_4_bit_weights(form, tmp_path):
    rng = np.random.default_rng(0)
    levels, x = rng.integers(0, 16, (16, 64), dtype=np.uint8), rng.standard_normal((8, 64)).astype(np.float32)
    constants = {"packed": (levels[:, ::2] | levels[:, 1::2] << 4).reshape(16, 2, 16), "scales": np.ones(32, "f4")}
    sizes = {"K": 64, "N": 16, "bits": 4, "block_size": 32}
    product = node("MatMulNBits", "x packed scales", "y", accuracy_level=4, domain="com.microsoft", **sizes)
    nodes = [product]
    if form == "inside_a_function":
        nodes = [node("Product", "x packed scales", "y", domain="local")]
    elif form == "dequantize_and_multiply":  # which onnxruntime can fuse into the same operator
        int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
        constants = {"levels": (levels.T.astype(int) - 8).astype(int4), "scales": np.ones((2, 16), "f4")}
        nodes = [node("DequantizeLinear", "levels scales", "w", axis=0, block_size=32), node("MatMul", "x w", "y")]
    made = model(nodes, [value("x", [8, 64])], [value("y", [8, 16])], constants, 21, ["com.microsoft", "local"])
    if form == "inside_a_function":
        body = onnx.helper.make_function("local", "Product", product.input, ["y"], [product], made.opset_import)
        made.functions.append(body)
    onnx.save(made, path := tmp_path / "m.onnx")
    with cpu.open_file(path) as optimized, cpu.open_model(load_normalized(path)) as literal:
        for run in (optimized, literal):
            np.testing.assert_allclose(run({"x": x})["y"], x @ (levels.T - 8.0), atol=1e-4)


def test_a_4_bit_decoder_passes_in_fp32(cli):
    onnx.save(reported_cases.genai_decoder(), "m.onnx")
    profile = "model.profiles=[{dims:{batch:1,tokens:[1,1,8],past:[0,7,24],total:past + tokens}}]"
    assert cli("model.onnx=m.onnx", profile).ok()["verify"]["graph"]["status"] == "passed"
