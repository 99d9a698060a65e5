"""Forms of several layers together compute the same, in the whole model and in a site's tiny model."""

from collections import Counter

import numpy as np
import pytest

from pipeline.core.errors import InputError
from tests.graph.forms.equal import Example, operators
from tests.graph.forms.test_layers import ENDINGS, SCALE, numbers, pick, with_varied

POSITIVE = np.linspace(1, 2, 4, dtype=np.float32)
NEAREST = 'Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">'


def centred(rng, name, rank, strides, groups=(1,)):
    """Returns a Conv of `x` whose window is centred, and its weights."""
    kernel, dilation, group = numbers(rng, rank, 1, 3, 3, 5), pick(rng, 1, 1, 2), pick(rng, *groups)
    pads = [size // 2 * dilation for size in kernel] * 2
    attributes = f"strides={strides}, pads={pads}, dilations={[dilation] * rank}, group={group}"
    return f"{name} = Conv<{attributes}>(x, w{name}, b{name})", {f"w{name}": (4, 4 // group, *kernel), f"b{name}": (4,)}


def two_convolutions(rng, groups=(1,)):
    rank = pick(rng, 1, 2, 3)
    strides = pick(rng, [1] * rank, numbers(rng, rank, 1, 2))
    (one, weights), (other, more) = (centred(rng, name, rank, strides, groups) for name in "pq")
    return f"{one} {other}", with_varied(rng, (2, 4, *numbers(rng, rank, 5, 6))), weights | more, max(strides) == 1


def siblings(rng):
    body, shapes, weights, _ = two_convolutions(rng)
    ending = f"r = Relu(p) s = {pick(rng, 'Relu', 'Tanh')}(q) y = Sub(r, s)"
    return Example(f"{body} {ending}", *shapes, **weights), "siblings@make_p"


def sibling_products(rng):
    body = "p = MatMul(x, w) q = MatMul(x, v) r = Gemm<transB=1>(x, u, b) y = Concat<axis=1>(r, p, q)"
    shapes = pick(rng, [(2, 16)], [(1, 16), (3, 16)])
    return Example(body, *shapes, w=(16, 3), v=(16, 5), u=(2, 16), b=(2,)), "siblings@make_p"


def branches(rng):
    body, shapes, weights, keeps_size = two_convolutions(rng, groups=(1, 2, 4))
    third = pick(rng, "Relu(x)", "BatchNormalization(x, n, m, m, n)", None) if keeps_size else "Relu(p)"
    if third == "Relu(p)":
        terms = "c = Add(p, normal)"
    else:
        terms = f"t = {third} a = Add(t, normal) c = Add(p, a)" if third else "a = Add(p, normal) c = Add(a, x)"
    body += f" normal = BatchNormalization<epsilon=0.1>(q, m, n, n, n) {terms} {pick(rng, *ENDINGS)}"
    return Example(body, *shapes, n=POSITIVE, m=(4,), **weights), "branches@make_c"


def upsampled(rng):
    rank, groups, factor = pick(rng, 1, 2, 3), pick(rng, 1, 2), pick(rng, 2, 2, 3)
    upsampling, channels = f'{NEAREST}(x, "", factors)', 2
    if rank == 2 and groups == 1:
        upsampling, channels = f'DepthToSpace<blocksize={factor}, mode="{pick(rng, "CRD", "DCR")}">(x)', 2 * factor**2
    kernel, pads, strides = (
        numbers(rng, rank, 2, 3, 3),
        numbers(rng, 2 * rank, 0, 1, 1),
        numbers(rng, rank, 1, 1, factor),
    )
    source = pick(rng, f"u = {upsampling}", f"e = {upsampling} u = Tanh(e)")
    body = f"{source} c = Conv<pads={pads}, strides={strides}, group={groups}>(u, w, b) {pick(rng, *ENDINGS)}"
    weights = {"w": (4, 2 // groups, *kernel), "b": (4,), "factors": np.float32([1, 1, *[factor] * rank])}
    return Example(body, *with_varied(rng, (2, channels, *[3] * rank)), **weights), "upsampled@make_c"


def resampled(rng):
    resize = pick(rng, NEAREST, 'Resize<mode="linear">', 'Resize<mode="cubic">')
    by_size = 's = Shape<end=2>(x) t = Concat<axis=0>(s, large) u = {}(x, "", "", t)'
    enlarged = pick(rng, f'u = {resize}(x, "", twice)', by_size.format(resize))
    body, channels = pick(
        rng,
        (f"{enlarged} c = Conv(u, w, b) y = Relu(c)", 3),
        (f'{enlarged} v = {NEAREST}(x, "", twice) r = Neg(v) j = Concat<axis=1>(r, u) c = Conv(j, w, b) y = Neg(c)', 6),
        ("c = Conv(x, w, b) y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)", 3),
        (f'c = Conv(x, w, b) y = {resize}(c, "", half)', 3),
    )
    constants = {"twice": np.float32([1, 1, 2, 2]), "half": np.float32([1, 1, 0.5, 0.5]), "large": np.array([8, 12])}
    shapes = with_varied(rng, (2, 3, 4, 6), spatial=False)
    return Example(body, *shapes, w=(5, channels, 1, 1), b=(5,), **constants), "resampled@make_c"


@pytest.mark.parametrize(
    ("make", "examples"), [(siblings, 6), (sibling_products, 2), (branches, 10), (upsampled, 10), (resampled, 10)]
)
def test_forms_compute_what_their_layers_do(make, examples):
    rng, tried = np.random.default_rng(0), Counter()
    for _ in range(examples * SCALE):
        example, site = make(rng)
        example.check_some(site, rng, 2, tried)
    example, site = make(np.random.default_rng(1))
    example.check_tiny_models(site, example.forms(site)[0])


BIASES = """
    grid = Reshape(q, as_grid)
    by_row = Einsum<equation="bnhwc,hkc->bnhwk">(grid, rows) row = Unsqueeze(by_row, last)
    by_column = Einsum<equation="bnhwc,wkc->bnhwk">(grid, columns) column = Unsqueeze(by_column, next_to_last)
"""
SCALED_SCORES = "m = MatMul(q, k) s = Div(m, root)"
SCALED_OPERANDS = "sq = Mul(q, root) sk = Mul(root, k) s = MatMul(sq, sk)"
BIAS_FIRST = "sum = Add(row, column) flat = Reshape(sum, as_scores) z = Add(s, flat)"
SCORES_ON_GRID = "on = Reshape(s, on_grids) a = Add(on, row) b = Add(a, column) z = Reshape(b, as_scores)"
GUARDED = "w = Softmax<axis=-1>(masked) bad = IsNaN(w) p = Where(bad, zero, w)"


def attention(scores, adding, softmax, mask, batches=(2,)):
    body = f"""
        q = MatMul(x, wq) keys = MatMul(x, wk) k = Transpose<perm=[0,1,3,2]>(keys) v = MatMul(x, wv)
        {BIASES} {scores} {adding} masked = Add(z, mask) {softmax} c = MatMul(p, v) y = Neg(c)"""
    shapes = {"as_grid": [0, 2, 2, 3, 5], "as_scores": [0, 2, 6, 6], "on_grids": [0, 2, 2, 3, 2, 3]}
    constants = {name: np.array(value) for name, value in (shapes | {"last": [-1], "next_to_last": [-2]}).items()}
    constants |= {"root": np.float32(0.7), "zero": np.float32(0), "mask": np.float32(mask)}
    weights = {"wq": (4, 5), "wk": (4, 5), "wv": (4, 3), "rows": (2, 2, 5), "columns": (3, 3, 5)}
    return Example(body, *((batch, 2, 6, 4) for batch in batches), **constants, **weights)


@pytest.mark.parametrize(
    ("scores", "adding", "softmax", "mask", "batches"),
    [
        (SCALED_SCORES, BIAS_FIRST, "p = Softmax<axis=3>(masked)", np.triu(np.full((6, 6), -np.inf), 1), (1, 3)),
        (SCALED_OPERANDS, BIAS_FIRST, GUARDED, np.triu(np.full((6, 6), -np.inf)), (2,)),
        (SCALED_OPERANDS, SCORES_ON_GRID, GUARDED, np.array([0, -np.inf] * 3).reshape(1, 1, 1, 6), (2, 1)),
    ],
)
def test_an_attention_takes_in_its_grid_biases_and_keeps_its_mask(scores, adding, softmax, mask, batches):
    example, site = attention(scores, adding, softmax, mask, batches), "attention@make_c"
    for form in ("pad_heads_8", "pad_values+fold_bias+pad_heads_16+pad_values"):
        example.check(f"{site}:{form}")
    assert operators(example.check(f"{site}:fold_bias")).count("Add") == 1
    example.check_tiny_models(site, "fold_bias")


def test_a_mask_of_rows_is_not_folded():
    mask = np.float32([0, -np.inf]).reshape(1, 1, 1, 1, 2, 1) * np.ones((2, 2, 2, 3, 1, 1), np.float32)
    adding = "on = Reshape(s, on_grids) a = Add(on, mask) masked = Reshape(a, as_scores) z = Identity(a)"
    body = f"q = Neg(x) k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(q, k) {adding} p = Softmax(masked) y = MatMul(p, x)"
    shapes = {"on_grids": np.array([2, 2, 2, 3, 2, 3]), "as_scores": np.array([2, 2, 6, 6])}
    finite = Example(body, (2, 2, 6, 4), mask=mask.clip(-9), **shapes)
    finite.check("attention@make_y:fold_bias")
    with pytest.raises(InputError):
        Example(body, (2, 2, 6, 4), mask=mask, **shapes).check("attention@make_y:fold_bias")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_padding_carries_through_branches_of_two_widths(rank):
    same, halving = f"pads={[1] * 2 * rank}", f"pads={[1] * 2 * rank}, strides={[2] * rank}"
    body = f"""
        a = Conv(x, w0) n = InstanceNormalization(a, scale, scale) b = Conv<{same}>(n, w1) r = Relu(b) s = Add(r, n)
        d = Conv<{halving}>(s, w2) e = Relu(d) f = Conv(e, w3) u = {NEAREST}(f, "", twice)
        soft = Softmax<axis=1>(a) t = Add(u, soft) m = Add(t, s) y = Conv(m, w4)"""
    point, window = [1] * rank, [3] * rank
    weights = {"w0": (6, 2, *point), "w1": (6, 6, *window), "w2": (12, 6, *window), "w3": (6, 12, *point)}
    weights |= {"w4": (8, 6, *point), "scale": (6,), "twice": np.float32([1, 1, *[2] * rank])}
    example = Example(body, (1, 2, *[4] * rank), (2, 2, *[6] * rank), **weights)
    result = example.check("channels@6:pad_8", "channels@12:pad_32")
    widths = [tuple(node.inputs[1].shape[:2]) for node in result.graph if node.op_type == "Conv"]
    assert widths == [(8, 2), (8, 8), (32, 8), (8, 32), (8, 8)]
    assert [op for op in operators(result) if op in ("Slice", "Pad")] == ["Slice", "Pad"]  # around the Softmax
    example.check_tiny_models("channels@6", "pad_8")
    example.check("channels@6:pad_8", "make_b:as_product", f"make_d:fold_space_{'x'.join('1' * rank)}")


def stack(prefix, seed, channels=4):
    names = [f"{prefix}{index}" for index in range(4)]
    lines = [f"{new} = Conv({old}_r, w) {new}_r = Relu({new})" for old, new in zip(["x", *names], names, strict=False)]
    weights = np.random.default_rng(seed).random((channels, channels, 1, 1), np.float32)
    return Example(f"x_r = Neg(x) {' '.join(lines)} y = Neg({names[-1]}_r)", (1, channels, 3, 3), w=weights)


def test_a_signature_holds_geometry_and_neighbours_but_no_names_or_weights():
    one, other, wider = stack("a", seed=0), stack("b", seed=1), stack("a", seed=0, channels=5)
    assert one.sites["make_a1"].signature == other.sites["make_b1"].signature
    assert len({one.sites["make_a0"].signature, *(model.sites["make_a1"].signature for model in (one, wider))}) == 3


def test_a_tiny_model_reaches_from_the_previous_convolution_to_the_next():
    tiny = stack("a", seed=0).check_tiny_models("make_a2", "as_product")
    assert [node.name for node in tiny.graph if node.op_type == "Conv"] == ["make_a1", "make_a2", "make_a3"]


def test_sites_that_share_a_node_cannot_both_have_a_form():
    example, site = sibling_products(np.random.default_rng(0))
    assert example.sites[site].overlaps(example.sites["make_q"])
    assert not example.sites["make_p"].overlaps(example.sites["make_q"])
    with pytest.raises(InputError, match="both hold 'make_q'"):
        example.check(f"{site}:merge", "make_q:as_sums")


def test_weights_are_read_through_the_arithmetic_that_makes_them():
    body = "n = ReduceL2<axes=[0,1]>(v) unit = Div(v, n) w = Mul(unit, g) y = Conv<group=2>(x, w)"
    result = Example(body, (1, 16, 9), v=(16, 8, 4), g=(1, 1, 4)).check("make_y:as_product")
    assert "ReduceL2" not in operators(result)
