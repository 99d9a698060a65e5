"""The rewrites for attention and what follows it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.graph.analysis import cost, static_shapes
from tests.graph.rewrites.exact import checked, operators, rewritten

NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
GELUS = (
    "d = Div(h, root) e = Erf(d) p = Add(e, one) q = Mul(h, p) g = Mul(q, half)",
    "q = Mul(h, half) d = Div(h, root) e = Erf(d) p = Add(one, e) g = Mul(q, p)",
    "g = Gelu(h)",
)
NORMS = (
    "n = LayerNormalization(a, scale)",
    "m = ReduceMean(a, last) n = Sub(a, m)",
    "t = Transpose<perm=[1,0,2]>(a) u = Tanh(t) n = Transpose<perm=[1,0,2]>(u)",
)
WEIGHTS = {"w": (4, 6), "b": (6,), "v": (6, 4), "scale": (4,), "last": [-1], "position": (1, 5, 4), **NUMBERS}


def block(norm, gelu, selection):
    return f"""s = Softmax<axis=1>(x) a = Add(s, position) {norm} f = MatMul(n, w) h = Add(b, f) {gelu}
        o = MatMul(g, v) r = Add(a, o) y = {selection}"""


def flops(model):
    return sum(node.flops for node in cost.node_costs(model, static_shapes.propagate(model, {"x": (2, 5, 4)})))


@settings(max_examples=30)
@given(
    st.sampled_from(NORMS), st.sampled_from(GELUS), st.integers(-5, 4), st.sampled_from([(), (1,), None]), st.booleans()
)
def test_select_early_computes_one_token(norm, gelu, index, index_shape, varies):
    selection = "Slice(r, index, end, axis)" if index_shape is None else "Gather<axis=-2>(r, index)"
    bounds = {
        "index": np.full((1,) if index_shape is None else index_shape, index),
        "end": [index + 1 or 99],
        "axis": [1],
    }
    outputs = "float[?,?] y" if index_shape == () else "float[?,?,?] y"
    found = checked(
        "select_early", block(norm, gelu, selection), (2, 5, 4), outputs, (1,) * varies, 20, **WEIGHTS, **bounds
    )
    assert flops(found) == 2 * 2 * (4 * 6 + 6 * 4)


@pytest.mark.parametrize(
    ("axis", "more", "products_narrowed"),
    [(2, "z = Neg(x)", 0), (1, "z = Neg(r)", 0), (1, "z = Neg(h)", 1), (0, "z = Neg(x)", 2)],
)
def test_select_early_stops_at_what_mixes_rows_or_is_needed_whole(axis, more, products_narrowed):
    body = f"{block(NORMS[0], GELUS[0], f'Gather<axis={axis}>(r, index)')} {more}"
    found = checked("select_early", body, (2, 5, 4), "float[?,?] y, float[?,?,?] z", index=np.int64(1), **WEIGHTS)
    shapes = (
        [
            static_shapes.propagate(found, {"x": (2, 5, 4)})[node.outputs[0]].shape
            for node in found.graph
            if node.op_type == "MatMul"
        ]
        if found
        else []
    )
    assert sum(shape[axis] == 1 for shape in shapes) == products_narrowed


def test_select_early_moves_one_selection_after_another():
    body = "f = MatMul(x, w) g = Gather<axis=1>(f, index) o = MatMul(g, v) y = Slice(o, start, end)"
    bounds = {"index": [3], "start": [1], "end": [2]}
    assert flops(checked("select_early", body, (2, 5, 4), "float[?,?,?] y", **WEIGHTS, **bounds)) == 2 * (2 + 1) * 24


@pytest.mark.parametrize("gelu", GELUS)
@pytest.mark.parametrize("is_output", [False, True])
def test_unfuse_gelu(gelu, is_output):
    body = f"f = MatMul(x, w) h = Add(b, f) {gelu} y = MatMul(g, v)"
    outputs = "float[?,5,4] y" + ", float[?,5,6] g" * is_output
    found = operators(checked("unfuse_gelu", body, (2, 5, 4), outputs, (3,), 20, **WEIGHTS))
    assert found.count("Reshape") == 2
    assert found.index("Reshape") < found.index("Erf" if "Erf" in gelu else "Gelu")


@pytest.mark.parametrize(
    "activation",
    ['g = Gelu<approximate="tanh">(h) z = Neg(x)', f"{GELUS[0]} z = Neg(e)", "e = Erf(h) g = Relu(h) z = Mul(e, g)"],
)
def test_unfuse_gelu_leaves_the_cheap_form_and_keeps_shared_steps_right(activation):
    body = f"f = MatMul(x, w) h = Add(b, f) {activation} y = MatMul(g, v)"
    found = rewritten("unfuse_gelu", body, (2, 5, 4), "float[?,?,?] y, float[?,?,?] z", opset=20, **WEIGHTS)
    assert (found is None) == ("Relu" not in activation)


def test_a_vocabulary_is_padded_to_whole_tiles():
    found = checked("pad_products", "y = MatMul(x, w)", (2, 4), "float[?,?] y", w=(4, 1001))
    assert tuple(found.graph[0].inputs[1].shape) == (4, 1024)


@settings(max_examples=30)
@given(
    st.sampled_from(["a = Softmax(s)", "m = Add(s, mask) a = Softmax(m)", "m = Add(mask, s) a = Softmax(m)"]),
    st.sampled_from(["Mul(x, root)", "Mul(half, x)", "Mul(x, scale)"]),
    st.sampled_from([-1e4, np.finfo(np.float32).min, -np.inf]),
    st.sampled_from(["", ", float[?,?,?] s", ", float[?,?,?] q"]),
)
def test_plain_attention_keeps_a_guard_that_a_masked_row_needs(softmax, queries, lowest, also):
    body = f"""q = {queries} t = Transpose<perm=[0,2,1]>(x) k = Mul(t, half) s = MatMul(q, k)
        mask = Where(seen, zero, lowest) {softmax} n = IsNaN(a) p = Where(n, zero, a) y = MatMul(p, x)"""
    numbers = {"seen": np.tri(5, k=-1, dtype=bool), "zero": np.float32(0), "lowest": np.float32(lowest)}
    found = rewritten("plain_attention", body, (2, 5, 4), f"float[?,?,?] y{also}", (3,), **WEIGHTS, **numbers)
    needs_guard, scales_once = "mask" in softmax and lowest == -np.inf, "scale" not in queries and "q" not in also
    if needs_guard and not scales_once:
        assert found is None
    else:
        assert ("IsNaN" in found, found.count("Mul")) == (needs_guard, 1 if scales_once else 2)
