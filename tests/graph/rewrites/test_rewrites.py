"""Each rewrite, on seeded random instances of its pattern, gives a valid graph with the same outputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.graph import rewrites
from pipeline.graph.analysis import cost, static_shapes
from tests.graph.rewrites.exact import rewritten
from tests.support import graph

quick = settings(max_examples=25)
sizes = st.tuples(st.integers(1, 2), st.integers(3, 6), st.integers(3, 6))
activations = st.sampled_from(["Identity", "Relu", "Sigmoid", "LeakyRelu<alpha=0.3>"])


@quick
@pytest.mark.parametrize("name", ["conv_before_shuffle", "conv_before_shuffle_offset"])
@given(sizes, st.integers(2, 3), st.sampled_from([3, 5]), st.sampled_from(["DCR", "CRD"]), st.booleans())
def test_conv_before_shuffle(name, size, block, kernel, mode, relu):
    body = f'''d = DepthToSpace<blocksize={block}, mode="{mode}">(x) r = Relu(d)
        y = Conv<pads={[kernel // 2] * 4}>({"r" if relu else "d"}, w, b)'''
    found = rewritten(name, body, (size[0], 2 * block**2, *size[1:]), w=(3, 2, kernel, kernel), b=(3,))
    if name.endswith("offset") and kernel // 2 % block == 0:
        assert found is None
    else:
        assert found.index("Conv") < found.index("DepthToSpace")


@quick
@given(sizes, st.integers(2, 3), st.booleans())
def test_pixel_shuffle(size, block, channels_first):
    n, h, w = size
    split, order = (
        ([n, 2, block, block, h, w], [0, 1, 4, 2, 5, 3])
        if channels_first
        else ([n, block, block, 2, h, w], [0, 3, 4, 1, 5, 2])
    )
    body = f"a = Reshape(x, split) t = Transpose<perm={order}>(a) y = Reshape(t, joined)"
    assert rewritten(
        "pixel_shuffle", body, (n, 2 * block**2, h, w), split=split, joined=[n, 2, h * block, w * block]
    ) == ["DepthToSpace"]
    assert (
        rewritten("pixel_shuffle", body, (n, 2 * block**2, h, w), split=split, joined=[n, 2, h, w * block**2]) is None
    )


@quick
@given(sizes, st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(0, 1), min_size=4, max_size=4))
def test_deconv_as_conv(size, rows, columns, pads):
    pads = [pad * (kernel > 1) for pad, kernel in zip(pads, (rows, columns) * 2, strict=True)]
    body = f"a = ConvTranspose<pads={pads}>(x, w, b) y = ConvTranspose(a, v)"
    assert rewritten(
        "deconv_as_conv", body, (size[0], 2, *size[1:]), w=(2, 3, rows, columns), b=(3,), v=(3, 2, 1, 1)
    ) == ["Conv", "Conv"]


@quick
@given(
    sizes,
    st.sampled_from(
        [(2, 2, 0, 0, 0), (2, 3, 1, 1, 1), (2, 3, 0, 1, 0), (2, 4, 1, 1, 0), (3, 5, 1, 1, 0), (3, 3, 0, 0, 0)]
    ),
    activations,
)
def test_deconv_as_shuffle(size, form, activation):
    stride, kernel, before, after, extra = form
    body = (
        f"c = ConvTranspose<strides={[stride] * 2}, pads={[before, before, after, after]}, "
        f"output_padding={[extra] * 2}>(x, w, b) y = {activation}(c)"
    )
    assert "ConvTranspose" not in rewritten(
        "deconv_as_shuffle", body, (size[0], 2, *size[1:]), w=(2, 3, kernel, kernel), b=(3,)
    )


@quick
@given(
    sizes,
    st.integers(1, 5),
    st.sampled_from(["{0}2 = Relu({0})", "{0}1 = Sigmoid({0}) {0}2 = Mul({0}, {0}1)", "{0}2 = Neg({0})"]),
)
def test_merge_siblings(size, channels, after):
    body = f"a = Conv(x, w, bias) {after.format('a')} b = Conv(x, v) {after.format('b')} y = Concat<axis=1>(b2, a2)"
    assert (
        rewritten(
            "merge_siblings", body, (size[0], 2, *size[1:]), w=(3, 2, 3, 3), bias=(3,), v=(channels, 2, 3, 3)
        ).count("Conv")
        == 1
    )


def test_siblings_that_are_outputs_are_not_merged():
    outputs = "float[?,?,?,?] y, float[?,?,?,?] z"
    assert rewritten("merge_siblings", "y = Conv(x, w) z = Conv(x, w)", (1, 2, 4, 4), outputs, w=(3, 2, 1, 1)) is None


@quick
@given(sizes, st.integers(1, 12).filter(lambda count: count != 8), st.integers(1, 9), activations)
def test_pad_channels(size, middle, last, activation):
    body = f"a = Conv(x, w, b) s = {activation}(a) m = Mul(a, s) c = Conv(m, v) y = Concat<axis=1>(c, s)"
    assert "Slice" in rewritten(
        "pad_channels", body, (size[0], 3, *size[1:]), w=(middle, 3, 1, 1), b=(middle,), v=(last, middle, 1, 1)
    )


@settings(max_examples=60)
@given(st.integers(1, 12).filter(lambda count: count != 8), st.integers(1, 9), activations, st.booleans(), st.data())
def test_pad_products(middle, last, activation, transposed, data):
    bias, shift = (
        data.draw(st.sampled_from([(1,), (width,), (1, width), (3, width), (3, 1)])) for width in (middle, last)
    )
    body = f"""p = MatMul(x, w) a = Add(b, p) s = {activation}(a) m = Mul(a, s)
        y = Gemm<alpha=0.5, beta=2.0, transB={int(transposed)}>(m, v, c) z = Softmax(s)"""
    weights = {"w": (5, middle), "b": bias, "v": (last, middle) if transposed else (middle, last), "c": shift}
    found = rewritten("pad_products", body, (3, 5), "float[?,?] y, float[?,?] z", **weights)
    assert found.count("Slice") == 1 + (last != 8)


def test_pad_products_aligns_both_sides_of_a_stack_and_leaves_other_products():
    text = "g (float[2,3,8] x) => (float[2,3,10] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }"
    result, _ = rewrites.apply(graph(text, w=(8, 12), v=(12, 10)), ["pad_products"], [{"x": (2, 3, 8)}])
    costs = cost.node_costs(result, static_shapes.propagate(result, {"x": (2, 3, 8)}))
    assert [item.channels for item in costs if item.flops] == [(8, 16), (16, 16)]
    assert rewritten("pad_products", "t = Transpose(x) y = MatMul(x, t)", (3, 5), "float[?,?] y") is None
    tied = "t = Transpose(w) i = Identity(t) y = MatMul(x, i)"
    assert rewritten("pad_products", tied, (3, 5), "float[?,?] y", w=(7, 5)) == ["MatMul", "Slice"]
    widening = "p = MatMul(x, w) y = Add(p, b)"
    assert rewritten("pad_products", widening, (3, 5), "float[?,?] y", w=(5, 1), b=(4,)) == ["MatMul", "Slice", "Add"]


@quick
@given(st.permutations(range(4)), st.permutations(range(4)), st.booleans())
def test_cancel_transposes(first, second, inverse):
    second = np.argsort(first).tolist() if inverse else second
    found = rewritten(
        "cancel_transposes", f"a = Transpose<perm={first}>(x) r = Relu(a) y = Transpose<perm={second}>(r)", (2, 3, 4, 5)
    )
    assert found.count("Transpose") == ([first[axis] for axis in second] != [0, 1, 2, 3])


@quick
@given(sizes, st.lists(st.integers(1, 4), min_size=2, max_size=3, unique=True))
def test_chain_pools(size, reaches):
    pools = " ".join(f"p{r} = MaxPool<kernel_shape={[2 * r + 1] * 2}, pads={[r] * 4}>(x)" for r in reaches)
    body = f"{pools} y = Concat<axis=1>({', '.join(f'p{r}' for r in reaches)})"
    assert rewritten("chain_pools", body, (size[0], 2, 3 * size[1], 3 * size[2])).count("MaxPool") == len(reaches)


@quick
@given(sizes, st.floats(-2, 2, width=32), st.floats(-2, 2, width=32))
def test_split_clips(size, low, high):
    bounds = {"low": np.float32(low), "high": np.float32(high)}
    found = rewritten("split_clips", "y = Clip(x, low, high)", size, "float[?,?,?] y", **bounds)
    assert found == (["Min", "Max"] if low <= high else None)
    assert rewritten("split_clips", "y = Clip(x, low)", size, "float[?,?,?] y", low=bounds["low"]) is None


FOLDABLE = """s = Shape(x) n = Gather(s, first) to = Concat<axis=0>(n, rest) r = Reshape(x, to)
    t = Transpose(w) y = MatMul(r, t)"""


@quick
@given(sizes)
def test_fold_constants(size):
    found = rewritten("fold_constants", FOLDABLE, size, "float[?,?] y", first=[0], rest=[-1], w=(40, size[1] * size[2]))
    assert found == ["Reshape", "MatMul"]


def test_shapes_are_not_folded_where_a_profile_lets_them_vary():
    model = graph(f"g (float[n,2,3] x) => (float[?,?] y) {{ {FOLDABLE} }}", first=[0], rest=[-1], w=(40, 6))
    result, _ = rewrites.apply(model, ["fold_constants"], [{"x": (1, 2, 3)}, {"x": (4, 2, 3)}])
    assert [node.op_type for node in result.graph] == ["Shape", "Gather", "Concat", "Reshape", "MatMul"]


def test_costs_follow_computed_shapes():
    model = graph(f"g (float[n,2,3] x) => (float[?,?] y) {{ {FOLDABLE} }}", first=[0], rest=[-1], w=(40, 6))
    product = cost.node_costs(model, static_shapes.propagate(model, {"x": (5, 2, 3)}))[-1]
    assert (product.flops, product.channels, product.writes) == (2 * 5 * 6 * 40, (6, 40), {"y": 5 * 40 * 4})


def test_a_value_that_only_agrees_at_the_corners_is_not_taken_for_fixed():
    """The row is 0 for a batch of 2 or 8, and 1 for a batch of 3."""
    text = """g (float[n,3,4] x) => (float[n,4] y) {
        zero = Constant<value_int = 0>()
        two = Constant<value_int = 2>()
        shape = Shape(x)
        batch = Gather(shape, zero)
        row = Mod(batch, two)
        product = MatMul(x, w)
        y = Gather<axis = 1>(product, row)
    }"""
    model = graph(text, w=(4, 4))
    assert rewrites.apply(model.clone(), ["select_early"], [{"x": (2, 3, 4)}])[1] == ["select_early"]
    assert rewrites.apply(model, ["select_early"], [{"x": (2, 3, 4)}, {"x": (8, 3, 4)}])[1] == []
