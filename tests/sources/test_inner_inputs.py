"""`model.inputs` starts a model from inner tensors."""

from pathlib import Path

import pytest

from tests import support

MODEL = """g (float[n, 8] x, float[4] bias, float[n, 8] other) => (float[n, 4] y, float[n, 8] z) {
    places = NonZero(x)
    counted = Cast<to=1>(places)
    total = ReduceSum(counted)
    scaled = Mul(x, total)
    hidden = MatMul(scaled, w)
    y = Add(hidden, bias)
    z = Neg(other)
}"""


@pytest.fixture
def model():
    return f"model.onnx={support.save(Path('m.onnx'), MODEL, w=(8, 4))}"


def test_the_engine_takes_the_inner_tensor_and_the_inputs_that_are_still_read(cli, model):
    run = cli(model, "model.inputs=[scaled]", "model.outputs=[y]", "batch=[1,2,4]", "precision=fp16").ok()
    inputs = {tensor["name"]: tensor["shape"] for tensor in run["build"]["inputs"]}
    assert inputs == {"scaled": ["n", 8], "bias": [4]}
    assert run["verify"]["graph"]["status"] == "passed"


def test_a_profile_gives_the_rank_that_onnx_cannot_infer(cli):
    text = "g (float[n] x, int64[k] s) => (float[a, b] y) { r = Reshape(x, s)  y = Relu(r) }"
    words = f"model.onnx={support.save(Path('m.onnx'), text)}", "model.inputs=[r]"
    cli(*words).refused("the shape of 'r' cannot be inferred", "shapes=")
    assert cli(*words, "shapes=r:2x3").ok()["verify"]["graph"]["status"] == "passed"


@pytest.mark.parametrize(
    ("names", "phrase"),
    [("scald", "did you mean 'scaled'"), ("y", "no inner tensor 'y'"), ("scaled,hidden", "nothing reads 'scaled'")],
)
def test_a_tensor_that_cannot_start_the_model_is_refused(cli, model, names, phrase):
    cli(model, f"model.inputs=[{names}]").refused(phrase)
