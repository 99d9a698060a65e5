"""Where Q/DQ pairs go, what they cost in accuracy, and that TensorRT builds them."""

import numpy as np
import pytest
import tensorrt_rtx

from pipeline.config.builder import BuilderSettings
from pipeline.graph.edit import DT, constant
from pipeline.graph.files import load
from pipeline.graph.precision import calibrate, mixed, quantize, sensitivity, simulate
from pipeline.graph.precision.calibrate import CalibrationResult
from pipeline.trt import builder, library
from tests.support import assert_valid, evaluate, graph

X = np.random.default_rng(0).uniform(0, 2, (2, 16, 8, 8)).astype(np.float32)
POINT = dict.fromkeys("uvwp", (16, 16, 1, 1))
RESIDUAL = """g (float[2,16,8,8] x) => (float[2,16] y) {
    a = Conv(x, u) ar = Relu(a) b = Conv(ar, v) side = Conv(x, w) s = Add(side, b) sr = Relu(s)
    c = Conv(sr, p) cs = Sigmoid(c) silu = Mul(c, cs) t = Add(sr, silu) tr = Relu(t)
    pool = GlobalAveragePool(tr) flat = Flatten(pool) y = MatMul(flat, m) }"""
PYRAMID = """g (float[2,16,8,8] x) => (float[2,16,8,8] y) {
    a = Conv(x, u) ar = Relu(a) b = Conv(ar, v) big = Mul(b, gain)
    pool = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(ar) all = Concat<axis=1>(ar, pool, big) y = Conv(all, wide) }"""


def model_of(text, gain=1.5):
    return graph(text, opset=19, **POINT, m=(16, 16), wide=(16, 48, 1, 1), gain=np.float32(gain))


def measured(model, method="minmax"):
    return calibrate.calibrate(model, quantize.worth_calibrating(model), lambda: [{"x": X}], method, 100)


def quantized(model, precision="int8", skip=(), calibrated=None):
    model, calibrated = model.clone(), calibrated or measured(model)
    wide = {node for node in model.graph if node.outputs[0].name in skip}
    quantize.quantize(model, quantize.quantizable(model, precision, wide), precision, calibrated, wide)
    mixed.narrow(model, DT.FLOAT16, {})
    assert_valid(model)
    return model


def pairs(model):
    """The scale of each pair on an activation, by the node that reads it and the index of that input."""
    return {
        (user.name.removeprefix("make_"), index): float(constant(node.inputs[1]))
        for node in model.graph
        if node.op_type == "DequantizeLinear" and node.inputs[0].producer().inputs[0].const_value is None
        for user, index in node.outputs[0].uses()
    }


def beyond_products(model):
    products = {node.name.removeprefix("make_") for node in model.graph if node.op_type in ("Conv", "MatMul")}
    return {edge for edge in pairs(model) if edge[0] not in products}


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ((), {("s", 0), ("t", 0), ("pool", 0)}),
        (("y",), set()),
        (("b",), {("t", 0), ("pool", 0)}),
        (("c",), set()),
        (("pool",), set()),
    ],
)
def test_a_shortcut_is_quantized_where_the_sum_stays_in_8_bits(skip, expected):
    assert beyond_products(quantized(model_of(RESIDUAL), skip=skip)) == expected


def test_ranges_of_the_products_alone_still_serve():
    model = model_of(RESIDUAL)
    released = CalibrationResult({name: measured(model).ranges[name] for name in ("x", "ar", "sr", "flat")})
    assert len(pairs(quantized(model, calibrated=released))) == 5


def test_what_a_concat_joins_has_one_scale():
    model = model_of(PYRAMID)
    found = pairs(quantized(model))
    assert set(found) == {("a", 0), ("b", 0), ("pool", 0), ("all", 0), ("y", 0)}
    assert found["b", 0] == found["pool", 0] == found["all", 0] == found["y", 0] != found["a", 0]
    alone = pairs(quantized(model, skip=("y",)))
    assert (set(alone), alone["b", 0] < found["b", 0]) == ({("a", 0), ("b", 0)}, True)
    lopsided = pairs(quantized(model_of(PYRAMID, gain=10)))
    assert lopsided["b", 0] == alone["b", 0] < lopsided["all", 0] == lopsided["y", 0]


@pytest.mark.skipif(tensorrt_rtx.__version__ < "1.7", reason="older TensorRT-RTX cannot build these with no GPU")
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("text", [RESIDUAL, PYRAMID], ids=["residual", "pyramid"])
def test_the_placed_pairs_build_and_stay_close(tmp_path, text, precision):
    source = model_of(text)
    model = quantized(source, precision)
    expected, actual = evaluate(source, x=X)["y"], evaluate(simulate.simulation(model), x=X)["y"]
    assert 0 < np.linalg.norm(actual - expected) < (0.03 if precision == "int8" else 0.1) * np.linalg.norm(expected)
    load.save(model, tmp_path / "m.onnx")
    request = builder.BuildRequest(tmp_path / "m.onnx", tmp_path / "m.plan", (), BuilderSettings())
    builder.build(library.LibrarySpec("tensorrt_rtx"), request)
    assert (tmp_path / "m.plan").read_bytes()[1:4] == b"trt"


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_rounding_the_weights_once_is_what_onnxruntime_does_each_time(monkeypatch, precision):
    model = quantized(model_of(RESIDUAL), precision)
    once = simulate.simulation(model)
    monkeypatch.setattr(simulate, "_round_weights_once", lambda model: None)
    each_time = simulate.simulation(model)
    assert len(once.graph) < len(each_time.graph)
    np.testing.assert_array_equal(evaluate(once, x=X)["y"], evaluate(each_time, x=X)["y"])


@pytest.mark.parametrize(("groups", "bias"), [(1, ""), (4, ", b"), (16, ", b")])
def test_the_bias_takes_up_what_rounded_weights_add_on_average(groups, bias):
    text = f"g (float[2,16,8,8] x) => (float[2,16,6,6] y) {{ y = Conv<group={groups}>(x, w{bias}) }}"
    weights = np.random.default_rng(0).uniform(0, 0.1, (16, 16 // groups, 3, 3)).astype(np.float32)
    weights[:, 0, 0, 0] = 30  # so that all the others round to zero
    model = graph(text, opset=19, w=weights, b=(16,))
    full = measured(model)

    def shift(calibrated):
        actual = evaluate(simulate.simulation(quantized(model, calibrated=calibrated)), x=X)["y"]
        return abs(np.mean(actual - evaluate(model, x=X)["y"]))

    assert shift(full) < shift(CalibrationResult(full.ranges)) / 5


def test_mse_clips_a_long_tail_but_keeps_a_bounded_tensor_whole():
    rng = np.random.default_rng(0)

    def kept(values):
        return calibrate.least_error_bins(np.histogram(values, calibrate.BINS, (0, values.max()))[0]) / calibrate.BINS

    tail = rng.exponential(size=3_000_000)
    tail[0] = 20
    assert 0.6 < kept(tail) < 0.95 < kept(rng.uniform(size=100_000))


@pytest.mark.parametrize("most_parts", [64, 2])
def test_a_node_counts_by_the_error_that_reaches_the_output(monkeypatch, most_parts):
    """The four add alike errors to their own results, but only those of `b` are not damped."""
    text = """g (float[2,16,8,8] x) => (float[2,16,8,8] y) {
        a = Conv(x, u) b = Conv(x, v) c = Conv(x, w) d = Conv(x, p)
        s = Sum(a, c, d) t = Mul(s, small) y = Add(t, b) }"""
    monkeypatch.setattr(sensitivity, "MOST_PARTS", most_parts)
    model = graph(text, opset=19, **POINT, small=np.float32(0.01))
    calibrated, nodes = measured(model), quantize.quantizable(model, "int8", ())

    def error(expected, actual, feed):
        return float(np.sum((expected["y"] - actual["y"]) ** 2))

    found = dict(sensitivity.measure(model, nodes, "int8", calibrated, [{"x": X}], error))
    assert found["make_b"] > 1000 * found["make_d"] > 0
    assert (found["make_a"] == found["make_b"]) == (most_parts == 2)
