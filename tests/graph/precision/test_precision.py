"""Mixed precision, the simulation, quantization, and locating and repairing a failure."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tensorrt_rtx
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.builder import BuilderSettings
from pipeline.graph.edit import DT, all_nodes
from pipeline.graph.files import load
from pipeline.graph.precision import calibrate, hazards, mixed, quantize, ranges
from pipeline.graph.precision.retype import own_type
from pipeline.graph.precision.simulate import simulation
from pipeline.trt import builder, library
from pipeline.verify.metrics.tensor_errors import TOLERANCES, compare
from tests import support
from tests.support import assert_valid, evaluate, graph

X = np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8)
f32 = np.float32


def to_fp16(model, **feeds):
    """The converted copy, checked to be valid and to match, and the nodes kept in fp32."""
    converted = model.clone()
    kept = mixed.narrow(
        converted, DT.FLOAT16, hazards.find(converted, DT.FLOAT16, ranges.measure(converted, [feeds]), 4)
    )
    assert_valid(converted)
    expected, actual = evaluate(model, **feeds), evaluate(simulation(converted), **feeds)
    found = [compare(name, values, actual[name], TOLERANCES["fp16"]) for name, values in expected.items()]
    assert [item.problem for item in found if item.problem] == []
    return converted, {item.node.removeprefix("make_") for item in kept}


def ops(model):
    return [node.op_type for node in all_nodes(model.graph)]


def test_reasons_name_a_constant_as_the_file_does():
    model = graph("g (float[2,8] x) => (float[2,8] y) { floor = Constant<value_float=-1e9>() y = Max(x, floor) }")
    assert list(hazards.find(model, DT.FLOAT16, {}, 4).values()) == ["constant 'floor' holds 1e+09, beyond fp16"]


@pytest.mark.parametrize(("size", "helps"), [(3e4, True), (1e5, False), (1e-4, True), (1e-5, False)])
def test_a_reason_names_the_headroom_only_where_less_of_it_would_help(size, helps):
    model = graph("g (float[2,8] x) => (float[2,8] y) { y = Exp(x) }")
    (reason,) = hazards.find(model, DT.FLOAT16, {"y": size}, 4).values()
    assert ("casting.headroom=4" in reason) == helps == (not hazards.find(model, DT.FLOAT16, {"y": size}, 1))


def test_casts_appear_only_at_the_borders():
    text = """g (float[2,8] x) => (float[2,8] y, float[2,8] t) {
        t = Tanh(x) c = Cast<to=1>(t) m = MatMul(c, w) y = Add(m, x) }"""
    converted, kept = to_fp16(graph(text, w=(8, 8)), x=X)
    assert (ops(converted).count("Cast"), kept) == (3, set())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = Mul(x, k) s = Mul(b, b) r = Reshape(s, shape) q = Sqrt(r) y = Tanh(q)", {"s", "r", "q"}),
        ("a = Div(x, k) b = Div(a, k) c = Mul(b, k) y = Mul(c, k)", {"b", "c"}),
        ("s = Mul(x, x) e = Add(s, eps) r = Sqrt(e) d = Div(x, r) y = Tanh(d)", {"e", "r", "d"}),
        ("b = Mul(x, k) n = ReduceL2(b) y = Div(b, n)", {"n"}),
        ("a = Abs(x) p = Mul(a, k) i = Cast<to=7>(p) g = Gather(table, i) y = Tanh(g)", {"a", "p"}),
        ("c = Min(x, huge) y = Tanh(c)", {"c"}),
    ],
    ids=["overflow", "underflow", "epsilon", "hidden squares", "index", "huge bound"],
)
def test_only_what_needs_fp32_keeps_it(body, expected):
    constants = {"k": f32(1000), "eps": f32(1e-12), "huge": f32(3e38), "shape": [2, 8], "table": (2001,)}
    assert to_fp16(graph(f"g (float[2,8] x) => (float[2,8] y) {{ {body} }}", **constants), x=X)[1] == expected


def test_a_mask_is_protected_even_where_the_measured_inputs_mask_nothing():
    text = """g (float[2,8] x, float[2,8] drop) => (float[2,8] y) {
        b = Mul(drop, fill) m = Add(x, b) s = Softmax(m) y = MatMul(s, w) }"""
    assert to_fp16(graph(text, fill=f32(-1e9), w=(8, 8)), x=X, drop=0 * X)[1] == {"b", "m", "s"}


def test_ranges_are_measured_and_nodes_converted_inside_subgraphs():
    text = """g (float[2,8] x, bool go) => (float[2,8] y) {
        t = Tanh(x)
        y = If(go) <
            then_branch = yes () => (float[2,8] looped) {
                looped = Loop(count, go, t) <
                    body = step (int64 i, bool c, float[2,8] v) => (bool again, float[2,8] next) {
                    again = Identity(c)  [grow] big = Mul(v, k)  [square] sq = Mul(big, big)
                    [root] r = Sqrt(sq)  [product] next = MatMul(r, w)
                }>
            },
            else_branch = no () => (float[2,8] other) { [untaken] other = Neg(t) }
        >
    }"""
    model = graph(text, count=np.int64(2), k=f32(400), w=np.eye(8, dtype=f32) / 400)
    converted, kept = to_fp16(model, x=X, go=np.array(True))
    assert kept == {"square", "root", "untaken"}
    assert {own_type(node) for node in all_nodes(converted.graph) if node.name in ("grow", "product")} == {DT.FLOAT16}


def test_local_functions_unnamed_nodes_and_constant_nodes_are_handled():
    text = """g (float[2,8] x) => (float[2,8] y) { a = local.Norm(x)  y = local.Norm(a) }
        <domain: "local", opset_import: ["" : 17]>
        Norm (v) => (out) {
            k = Constant<value = float {500.0}>()  like = CastLike(k, v)
            b = Mul(v, like)  s = Mul(b, b)  r = Sqrt(s)  out = Div(r, like) }"""
    converted, kept = to_fp16(graph(text), x=X)
    names = [node.name for node in converted.graph]
    assert (len(kept), len(converted.functions), len(set(names))) == (4, 0, len(names))


def test_the_simulation_overflows_where_onnxruntime_does_not():
    model = graph("g (float16[1] x) => (float16[1] y) { s = Mul(x, x) y = Div(s, x) }")
    assert np.isinf(evaluate(simulation(model), x=np.array([300], np.float16))["y"]).all()


_STEPS = (
    "Tanh({a})", "Relu({a})", "Softmax({a})", "Add({a}, {b})", "Mul({a}, {b})", "Max({a}, {b})", "MatMul({a}, w)",
    "Cast<to=1>({a})", "Mul({a}, big)", "Div({a}, big)", "Add({a}, eps)", "Reshape({a}, shape)", "Min({a}, huge)",
)  # fmt: skip


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(_STEPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=8),
    st.sampled_from([11, 13, 17, 21]),
)
def test_random_graphs_convert_to_valid_onnx_that_builds_and_matches(tmp_path, steps, opset):
    lines = [
        f"v{n + 1} = " + step.format(a=f"v{n - a % min(n + 1, 2)}", b=f"v{b % (n + 1)}")
        for n, (step, a, b) in enumerate(steps)
    ]
    text = f"g (float[2,8] v0) => (float[2,8] v{len(steps)}) {{ {'  '.join(lines)} }}"
    model = graph(text, opset=opset, w=(8, 8), big=f32(256), eps=f32(1e-9), huge=f32(1e30), shape=[2, 8])
    load.save(to_fp16(model, v0=X)[0], tmp_path / "m.onnx")
    builder.build(
        library.LibrarySpec("tensorrt_rtx"),
        builder.BuildRequest(tmp_path / "m.onnx", tmp_path / "m.plan", (), BuilderSettings()),
    )
    assert (tmp_path / "m.plan").read_bytes()[1:4] == b"trt"


def test_pins_by_pattern_and_operator_and_a_pin_that_matches_nothing(cli, conv):
    for pin in ("casting.keep_nodes=[make_c*]", "casting.keep_ops=[conv]"):
        run = cli(conv, "precision=fp16", pin, "stages=[build]").ok()
        assert ([item["node"] for item in run["build"]["kept_fp32"]], run["build"]["multiply_adds"]) == (
            ["make_c"],
            {"fp32": 1},
        )
    cli(conv, "precision=fp16", "casting.keep_nodes=[nothing]").refused("no node matches")


def test_an_fp16_file_is_not_converted_and_fp32_widens_it(cli):
    support.save(
        Path("m.onnx"), "g (float16[2,8] x) => (float16[2,8] y) { y = MatMul(x, w) }", w=np.eye(8, dtype=np.float16)
    )
    half, full = (cli("model.onnx=m.onnx", f"precision={name}").ok() for name in ("fp16", "fp32"))
    assert [node.op_type for node in onnx.load(half["build"]["onnx"]).graph.node] == ["MatMul"]
    assert (full["build"]["multiply_adds"], full["build"]["outputs"][0]["dtype"]) == ({"fp32": 1}, "float16")


def test_bf16_builds_from_an_old_opset(cli):
    run = cli(
        f"model.onnx={support.save(Path('m.onnx'), support.CONV, opset=9, w=(8, 3, 3, 3))}", "precision=bf16"
    ).ok()
    assert run["build"]["multiply_adds"] == {"bf16": 1}
    assert run["verify"]["graph"]["max_error"] > 1e-3
    onnx.checker.check_model(run["build"]["onnx"], full_check=True)


def test_a_file_converted_elsewhere_fails_with_no_gpu_and_the_saved_repair_passes(cli, case_folder):
    elsewhere = cli(
        f"model.onnx={case_folder / 'layernorm_overflow.onnx'}",
        "precision=fp16",
        "casting.protect=false",
        "stages=[build]",
    )
    failed = cli(f"model.onnx={elsewhere['build']['onnx']}").refused("first diverges at Pow 'Pow_3'", code=4)
    found = failed["verify"]
    assert set(found["repair"]["nodes"]) == {"Pow_3", "ReduceMean_4", "Add_5", "Sqrt_6"}
    assert np.load(found["failing_inputs"])["x"].shape == (2, 32)
    cli(f"model.onnx={elsewhere['build']['onnx']}", found["repair"]["override"]).ok()
    cli(*shlex.split(found["repair"]["command"])[3:]).ok()
    cli("export", failed.folder, "--to", "out").refused("failed verification", code=4)
    hurried = cli(f"model.onnx={elsewhere['build']['onnx']}", "verify.repair_budget_s=0.000001", "engines_dir=empty")
    hurried.refused("raise verify.repair_budget_s", code=4)


@pytest.mark.parametrize(
    ("method", "low", "high"), [("minmax", 100, 100), ("percentile", 3, 5), ("entropy", 3, 12), ("mse", 90, 100)]
)
def test_calibration_methods_treat_an_outlier_differently(method, low, high):
    batches = [{"x": np.random.default_rng(seed).standard_normal(20_000).astype(f32)} for seed in range(3)]
    batches[1]["x"][0] = -100
    model = graph("g (float[20000] x) => (float[20000] y) { y = Neg(x) }")
    assert low <= calibrate.calibrate(model, ["y"], lambda: iter(batches), method, 99.99).ranges["y"] <= high


WIDE = """g (float[n,16,8,8] x) => (float[n,16,8,8] y) {
    c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) d = Conv(r, v) y = Tanh(d) }"""
builds_quantized = pytest.mark.skipif(
    tensorrt_rtx.__version__ < "1.7", reason="older TensorRT-RTX cannot build these with no GPU"
)


@builds_quantized
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantized_graphs_build_and_another_host_needs_only_the_ranges(cli, precision):
    model = (
        f"model.onnx={support.save(Path('m.onnx'), WIDE, w=(16, 16, 3, 3), v=(16, 16, 1, 1))}",
        f"precision={precision}",
        "lowering.assume_fixed=[fp8_convolution,fp16_channel_scales]",
    )
    cli(*model).refused("calibration.data=")
    np.save("data.npy", np.random.default_rng(0).uniform(-2, 2, (5, 16, 8, 8)))
    first = cli(*model, "calibration.data=data.npy", "batch=2").ok()
    quantized = ir.load(first["build"]["onnx"])
    assert_valid(quantized)
    assert (first["build"]["multiply_adds"], ops(quantized).count("DequantizeLinear")) == ({precision: 1}, 4)
    scales = [node.inputs[1].const_value.size for node in quantized.graph if node.op_type == "DequantizeLinear"]
    assert scales == [1, 16, 1, 16]  # with one scale for a convolution's weights, a trained YOLOv5n fails in fp8
    assert next(node for node in quantized.graph if node.op_type == "Tanh").outputs[0].dtype == DT.FLOAT16
    assert 1e-3 < first["verify"]["graph"]["rms_error"] < 0.1
    Path("data.npy").unlink()
    assert cli(*model, "batch=2").ok()["build"]["reused"]
    elsewhere = cli(*model, "batch=2", "engines_dir=other", f"calibration.ranges={first.folder / 'ranges.json'}").ok()
    assert elsewhere["build"]["recipe"] == first["build"]["recipe"]


@builds_quantized
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_matrix_product_has_one_scale_for_its_weights(cli, precision):
    text = "g (float[4,16] x) => (float[4,32] y) { a = MatMul(x, w) y = Gemm<transB=1>(a, v, b) }"
    np.save("data.npy", np.random.default_rng(0).uniform(-2, 2, (16, 16)))
    path = support.save(Path("m.onnx"), text, w=(16, 32), v=(32, 32), b=(32,))
    run = cli(f"model.onnx={path}", f"precision={precision}", "calibration.data=data.npy").ok()
    assert_valid(model := ir.load(run["build"]["onnx"]))
    assert [node.inputs[1].const_value.size for node in model.graph if node.op_type == "DequantizeLinear"] == [1] * 4
    assert (run["build"]["multiply_adds"], run["build"]["kept_fp32"]) == ({precision: 1}, [])


@settings(max_examples=25)
@given(
    st.sampled_from(["MatMul(x, w)", "Gemm(x, w, b)", "Gemm<alpha=0.5, beta=2.0, transB=1>(x, t, b)"]),
    st.lists(st.sampled_from([0, 1e-4, 0.01, 1, 100]), min_size=6, max_size=6),
    st.booleans(),
)
def test_int8_is_as_exact_in_a_small_channel_as_in_a_large_one(product, sizes, is_output):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(-1, 1, (64, 16)).astype(f32), (rng.standard_normal((16, 6)) * sizes).astype(f32)
    text = f"g (float[64,16] x) => (float[64,6] {'p' if is_output else 'y'}) {{ p = {product} y = Neg(p) }}"
    model = graph(text, opset=19, w=w, t=w.T.copy(), b=w[0].copy())
    (expected,) = evaluate(model, x=x).values()
    quantize.quantize(model, quantize.quantizable(model, "int8", ()), "int8", calibrate.CalibrationResult({"x": 1.0}))
    assert_valid(model)
    (actual,) = evaluate(simulation(model), x=x).values()
    assert ops(model).count("QuantizeLinear") == 2
    assert np.all(np.abs(actual - expected).max(axis=0) <= 0.02 * np.abs(expected).max(axis=0))
    assert (model.graph.outputs[0] if is_output else model.graph[-1].inputs[0]).name == "p"


@builds_quantized
def test_a_quantized_model_passes_through_without_data(cli, case_folder):
    assert "quantized already" in cli(f"model.onnx={case_folder / 'qdq_symmetric.onnx'}", "precision=int8").ok().notes


@builds_quantized
def test_the_node_that_quantization_breaks_is_found_and_runs_in_fp16(cli):
    """One input channel of the third product is huge and unused, so its scale rounds the other channels to zero."""
    text = """g (float[4,16] x) => (float[4,16] y) {
        a = MatMul(x, w) b = MatMul(a, w) big = Mul(b, gain) c = MatMul(big, deaf) y = MatMul(c, w) }"""
    gain, deaf = np.array([2000] + [1] * 15, f32), np.diag([0] + [1] * 15).astype(f32)
    np.save("data.npy", np.random.default_rng(0).uniform(-2, 2, (16, 16)))
    path = support.save(Path("m.onnx"), text, w=(16, 16), gain=gain, deaf=deaf)
    model = (f"model.onnx={path}", "precision=int8", "calibration.data=data.npy")
    failed = cli(*model, "verify.repair=suggest").refused(
        "1 node left unquantized", "calibration.skip_nodes=[make_c]", code=4
    )
    assert cli(*model, failed["verify"]["repair"]["override"]).ok()["build"]["multiply_adds"] == {
        "fp16": 0.25,
        "int8": 0.75,
    }
    cli(*model, "calibration.skip_nodes=[nothing]").refused("calibration.skip_nodes: no node matches")


@builds_quantized
def test_tied_weights_behind_a_transpose_are_quantized(cli):
    text = "g (float[4,16] x) => (float[4,16] y) { a = MatMul(x, w) t = Transpose(w) y = MatMul(a, t) }"
    np.save("data.npy", np.random.default_rng(0).uniform(-2, 2, (16, 16)))
    run = cli(
        f"model.onnx={support.save(Path('m.onnx'), text, w=(16, 32))}", "precision=int8", "calibration.data=data.npy"
    )
    assert run.ok()["build"]["multiply_adds"] == {"int8": 1}
