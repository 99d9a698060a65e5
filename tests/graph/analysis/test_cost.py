"""The share of multiply-adds in each precision counts all the work, wherever it is."""

import numpy as np
import onnx_ir as ir
import pytest

from pipeline.graph.analysis import cost, static_shapes
from pipeline.graph.edit import DT
from pipeline.graph.files import normalize
from pipeline.graph.precision import hazards, mixed, ranges
from tests import exported_cases
from tests.support import assert_valid, graph


def exported(name):
    return normalize.normalize(ir.from_proto(getattr(exported_cases, name)()))


def costs(model, **point):
    return cost.node_costs(model, static_shapes.propagate(model, point))


def test_products_beyond_a_contrib_node_are_converted_and_counted():
    model = exported("ort_gelu")
    assert [item.op for item in mixed.narrow(model, DT.FLOAT16, {})] == ["Gelu"]
    found = costs(model, x=(1, 8, 16))
    assert (sum(item.flops for item in found), cost.flop_shares(found)) == (2 * 4 * 8 * 16 * 16, {"fp16": 1})


def test_a_branch_that_no_input_takes_stays_in_fp32():
    def kept(rate):
        model = exported("rate_picks_branch")
        measured = ranges.measure(model, [{"x": np.ones((1, 64), np.float32), "sr": np.array(rate)}])
        found = mixed.narrow(model, DT.FLOAT16, hazards.find(model, DT.FLOAT16, measured, 4))
        assert_valid(model)
        return [(item.op, "no input reached" in item.reason) for item in found]

    assert kept(8000) == [("Mul", True), ("Mul", True), ("Sqrt", True)]
    assert kept(16000) == [("Mul", False), ("Sqrt", False), ("Abs", True)]


def test_a_mark_for_fp32_survives_an_upgrade():
    model = graph("g (float[2] x) => (float[2] y) { y = Floor(x) }", opset=13)
    model.graph[0].metadata_props["keep_fp32"] = "counts"
    assert list(hazards.find(normalize.at_opset(model, 19, "a test"), DT.FLOAT16, {}, 4).values()) == ["counts"]


BRANCHES = """<then_branch = t () => (float[4,8] u) { p = MatMul(x, w) u = MatMul(p, w) },
    else_branch = e () => (float[4,8] v) { v = Neg(x) }>"""


@pytest.mark.parametrize(
    ("body", "products"),
    [
        (f"a = If(go) {BRANCHES}", 1),
        (f"a = If(yes) {BRANCHES}", 2),
        (
            """a = Loop(three, yes, x) <body = b (int64 i, bool c, float[4,8] v) => (bool d, float[4,8] u) {
            d = Identity(c) u = MatMul(v, w) }>""",
            3,
        ),
        ("a = Scan(x) <num_scan_inputs=1, body = b (float[8] v) => (float[8] u) { u = MatMul(v, w) }>", 1),
        ('a = Einsum<equation="...i,ij->...j">(x, w)', 1),
    ],
    ids=["either branch", "known branch", "loop", "scan", "ellipsis"],
)
def test_work_inside_and_after_subgraphs_is_counted(body, products):
    text = f"g (float[4,8] x, bool go) => (float[4,8] y) {{ {body} y = MatMul(a, w) }}"
    model = graph(text, w=(8, 8), yes=np.array(True), three=np.int64(3))
    assert sum(item.flops for item in costs(model, x=(4, 8), go=())) == 2 * (products + 1) * 4 * 8 * 8


def test_a_product_of_unknown_size_still_shows():
    text = """g (float[4,8] x, bool[4] keep) => (float[n,8] y) {
        c = Cast<to=10>(x) m = MatMul(c, h) f = Cast<to=1>(m) k = Compress<axis=0>(f, keep) y = MatMul(k, w) }"""
    model = graph(text, w=(8, 8), h=np.eye(8, dtype=np.float16))
    assert cost.flop_shares(costs(model, x=(4, 8), keep=(4,))) == {"fp16": 0.8, "fp32": 0.2}


def test_types_go_past_an_operator_that_onnxruntime_wrote_into_an_older_opset():
    text = "g (float[4,8] x) => (float[4,8] y) { n = LayerNormalization(x, gain) m = MatMul(n, w) y = Relu(m) }"
    model = graph(text, opset=13, gain=(8,), w=(8, 8))
    mixed.narrow(model, DT.FLOAT16, {})
    assert cost.flop_shares(costs(model, x=(4, 8))) == {"fp16": 1}
