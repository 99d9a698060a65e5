"""A residual stream that overflows in one layer is protected in all, as other inputs may overflow an earlier one."""

import numpy as np
import pytest

from pipeline.graph.edit import DT
from pipeline.graph.precision import hazards, mixed, ranges
from pipeline.graph.precision.simulate import simulation
from tests.support import evaluate, graph

LAYER = """
    squares# = Mul(x#, x#) mean# = ReduceMean<axes=[1]>(squares#) root# = Sqrt(mean#) normal# = Div(x#, root#)
    mixed# = MatMul(normal#, mix) half# = Add(x#, mixed#)
    up# = MatMul(normal#, up_weights#) on# = Relu(up#) down# = MatMul(on#, down_weights#) NEXT = Add(half#, down#)
"""
USUAL, RARE = np.float32([[1, -1, 1, 1]]), np.float32([[1, 1, 1, 1]])


def two_layers(gain):
    """The second layer always adds a value of about `gain`, and the first only where the second feature is positive."""
    body = "".join(LAYER.replace("NEXT", f"x{index + 1}").replace("#", str(index)) for index in range(2))
    weights = {"mix": np.eye(4, dtype=np.float32) / 4}
    for index, feature in enumerate((1, 0)):
        weights[f"up_weights{index}"] = up = np.zeros((4, 8), np.float32)
        weights[f"down_weights{index}"] = down = np.zeros((8, 4), np.float32)
        up[feature, 0], down[0, 0] = 100, gain / 100
    return graph(f"g (float[1,4] x0) => (float[1,4] x2) {{ {body} }}", **weights)


def in_fp16(model):
    converted = model.clone()
    reasons = hazards.find(converted, DT.FLOAT16, ranges.measure(converted, [{"x0": USUAL}]), 4)
    return converted, {node.node.removeprefix("make_") for node in mixed.narrow(converted, DT.FLOAT16, reasons)}


def test_an_input_that_overflows_an_earlier_layer_than_those_measured_is_right():
    converted, kept = in_fp16(model := two_layers(gain=1e5))
    expected = evaluate(model, x0=RARE)["x2"]
    assert evaluate(simulation(converted), x0=RARE)["x2"] == pytest.approx(expected, rel=5e-3)
    assert {"down0", "down1"} <= kept
    assert not {"up0", "up1", "mixed0", "mixed1"} & kept


def test_a_stream_that_only_comes_near_the_limit_keeps_its_other_layers_in_fp16():
    _, kept = in_fp16(two_layers(gain=3e4))
    assert "down1" in kept
    assert not {"down0", "half0"} & kept
