"""Both sides of a check get the same noise, and the engine that ships keeps its random nodes."""

from pathlib import Path

import numpy as np
import pytest

from pipeline.graph import lowering, noise
from pipeline.verify.noise_twin import NoiseTwin
from tests import support

EVERY_DRAW = """g (float[n, 64] x) => (float[n, 64] y, float[n, 64] z, float[n, 64] coins, int32[n, 3] picks)
    <float ratio = {0.25}, bool training = {1}> {
    a = RandomNormalLike<scale=0.5>(x)
    b = RandomUniformLike<low=-1.0>(x)
    c = RandomNormal<shape=[64]>()
    d = RandomUniform<shape=[1, 64]>()
    dropped = Dropout(x, ratio, training)
    y = Sum(a, b, c, d, dropped)
    z = Tanh(x)
    chances = Sigmoid(x)
    coins = Bernoulli(chances)
    picks = Multinomial<sample_size=3>(x)
}"""
NOISY = """g (float[n, 256] x) => (float[n, 256] y, float[n, 256] z) {
    e = RandomNormalLike(x)  s = Sigmoid(x)  y = Add(s, e)  z = Tanh(x) }"""


def model_of(text):
    return f"model.onnx={support.save(Path('m.onnx'), text)}"


def drawn(nodes, x, outputs="float[n, m] y"):
    return support.evaluate(support.graph(f"g (float[n, m] x) => ({outputs}) {{ {nodes} }}"), x=np.float32(x))


def test_every_random_operator_verifies_and_stays_random_in_the_built_graph(cli, gpu_host):
    run = cli(model_of(EVERY_DRAW), "batch=[1,2,4]", "stages=[build,verify]", env=gpu_host).ok()
    assert run["verify"]["graph"]["status"] == run["verify"]["engine"]["status"] == "passed"
    built = support.onnx.load(run["build"]["onnx"]).graph
    assert sum(node.op_type.startswith("Random") for node in built.node) == 7
    assert [value.name for value in built.input] == ["x"]


def test_a_wrong_engine_fails_in_spite_of_the_noise(cli, double):
    words = model_of(NOISY), "precision=fp16", "verify.repair_trials=0", "stages=[build,verify]"
    cli(*words, env=double(wrong_ops=["Sigmoid"])).refused("the engine does not match", "'y'", code=4)


def test_a_supplied_plan_that_draws_noise_is_not_called_wrong(cli, double):
    plan = cli(model_of(NOISY), "stages=[build]", env=double()).ok()["build"]["engine"]
    run = cli("model.onnx=m.onnx", f"engine={plan}", "stages=[verify]", env=double()).ok()
    assert run["verify"]["status"] == "skipped" and "its own noise" in run["verify"]["reason"]


def test_the_shipped_engine_is_judged_wherever_noise_cannot_excuse_it():
    twin, fixed = NoiseTwin(None, ("y",)), {"y": np.zeros(2), "z": np.zeros(2)}
    for shipped_y, kept in ((np.ones(2), False), (np.array([1, np.inf]), True), (np.ones(3), True)):
        compared = twin.to_compare({"y": shipped_y, "z": np.ones(2)}, fixed, same_shapes=True)
        assert (compared["y"] is shipped_y) == kept and compared["z"].all()


def test_fixed_noise_has_the_distribution_of_its_operator_and_differs_between_nodes():
    zeros = np.zeros((100, 200))
    pair = drawn(
        "y = RandomNormalLike<mean=3.0, scale=2.0>(x)  z = RandomNormalLike(x)", zeros, "float[n, m] y, float[n, m] z"
    )
    assert (pair["y"].mean(), pair["y"].std()) == pytest.approx((3, 2), abs=0.05)
    assert abs(np.corrcoef(pair["y"].ravel(), pair["z"].ravel())[0, 1]) < 0.03
    uniform = drawn("y = RandomUniformLike<low=-1.0, high=3.0>(x)", zeros)["y"]
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((-1, 1, 3), abs=0.05)
    assert drawn("y = Bernoulli(x)", zeros + 0.9)["y"].mean() == pytest.approx(0.9, abs=0.01)
    picks = drawn("y = Multinomial<sample_size=9000>(x)", np.log([[1, 2, 7]]), "int32[n, k] y")["y"]
    assert np.bincount(picks[0]) / 9000 == pytest.approx([0.1, 0.2, 0.7], abs=0.02)


def test_a_loop_keeps_its_fixed_noise_when_it_is_written_out():
    model = support.graph("""g (float[4] x) => (float[4] y) <int64 turns = {3}, bool on = {1}> {
        y = Loop(turns, on, x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
            d = Identity(c)  e = RandomNormalLike(v)  w = Add(v, e) }> }""")
    unrolled = lowering.lower(model.clone(), [{}], frozenset(), lambda model: (), named=["make_y"]).model
    assert noise.draws_noise(unrolled) and all(node.op_type != "Loop" for node in unrolled.graph)
    x = np.zeros(4, np.float32)
    np.testing.assert_allclose(support.evaluate(unrolled, x=x)["y"], support.evaluate(model, x=x)["y"])


def test_one_engine_is_said_to_repeat_its_noise(cli):
    assert "For fresh noise, add lowering.fallback=true" in cli(model_of(NOISY), "stages=[build]").ok().notes
