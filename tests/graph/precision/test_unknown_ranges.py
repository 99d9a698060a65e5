"""What could not be measured, or cannot be converted, stays in fp32."""

import numpy as np
import pytest

from pipeline.graph.edit import DT
from pipeline.graph.precision import hazards, mixed, ranges
from pipeline.graph.precision.simulate import simulation
from tests import support
from tests.support import evaluate, graph

X = np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8)


def in_fp16(model, measured):
    converted = model.clone()
    kept = mixed.narrow(converted, DT.FLOAT16, hazards.find(converted, DT.FLOAT16, measured, 4))
    return simulation(converted), {node.node.removeprefix("make_") for node in kept}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Mul(a, a) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) d = Div(a, r)", {"s", "m", "r", "d"}),
        ("t = Div(a, k) e = Exp(t) s = ReduceSum(e) d = Div(e, s)", {"e", "s", "d"}),
    ],
)
def test_squares_and_exponentials_do_not_overflow_where_nothing_was_measured(body, expected):
    text = f"g (float[2,8] x) => (float[2,8] y) {{ a = Abs(x) {body} y = Tanh(d) }}"
    model = graph(text, k=np.float32(64))
    converted, kept = in_fp16(model, None)
    assert kept == expected
    np.testing.assert_allclose(evaluate(converted, x=500 * X)["y"], evaluate(model, x=500 * X)["y"], atol=5e-3)


@pytest.mark.parametrize(("other", "expected"), [("Mul(t, k)", {"other", "s", "y"}), ("Identity(t)", {"other"})])
def test_what_follows_a_branch_that_no_input_reached_is_right_when_it_is_taken(other, expected):
    text = f"""g (float[2,8] x, bool go) => (float[2,8] y) {{
        t = Tanh(x)
        c = If(go) <then_branch = yes () => (float[2,8] a) {{ a = Neg(t) }},
                    else_branch = no () => (float[2,8] b) {{ [other] b = {other} }}>
        s = Mul(c, c)  y = Sqrt(s) }}"""
    model = graph(text, k=np.float32(1000))
    converted, kept = in_fp16(model, ranges.measure(model, [{"x": X, "go": np.array(True)}]))
    assert kept == expected
    feeds = {"x": X, "go": np.array(False)}
    np.testing.assert_allclose(evaluate(converted, **feeds)["y"], evaluate(model, **feeds)["y"], rtol=5e-3)


def test_no_constant_becomes_infinite_even_without_protection(cli, tmp_path):
    text = "g (float[2,8] x) => (float[2,8] y) { b = Mul(x, k) d = Div(b, k) y = Tanh(d) }"
    model = support.save(tmp_path / "m.onnx", text, k=np.float32(1e9))
    run = cli(f"model.onnx={model}", "precision=fp16", "casting.protect=false", "stages=[verify]").ok()
    assert run["verify"]["graph"]["status"] == "passed"
