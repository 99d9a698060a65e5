import numpy as np
import pytest

from pipeline.graph.files import load
from pipeline.graph.interface import free_batch
from tests.support import assert_valid, evaluate, graph


def ints(*values):
    return np.array(values, np.int64)


GRAPHS = {
    "flatten": ("r = Reshape(x, a)  y = Relu(r)", "1, 48", {"a": ints(1, -1)}),
    "rows": ("r = Reshape(x, a)  m = Relu(r)  y = Reshape(m, b)", "1, 48", {"a": ints(12, 4), "b": ints(1, 48)}),
    "batch_second": (
        "t = Transpose<perm=[1,0,2,3]>(x)  r = Reshape(t, a)  s = Softmax(r)  y = Transpose<perm=[1,0,2]>(s)",
        "1, 3, 16",
        {"a": ints(3, 1, 16)},
    ),
    "target_made_of_constants": ("c = Concat<axis=0>(a, b)  y = Reshape(x, c)", "1, 48", {"a": ints(1), "b": ints(48)}),
    "class_token": ("r = Reshape(x, a)  y = Concat<axis=1>(t, r)", "1, 4, 16", {"a": ints(1, 3, 16), "t": (1, 1, 16)}),
    "resize": ('y = Resize(x, "", "", a)', "1, 3, 8, 8", {"a": ints(1, 3, 8, 8)}),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_freed_batch_gives_what_each_sample_gives_alone(name):
    body, shape, weights = GRAPHS[name]
    saved = graph(f"g (float[1, 3, 4, 4] x) => (float[{shape}] y) {{ {body} }}", **weights)
    free_batch.free(freed := saved.clone(), load.describe(saved).inputs)
    assert_valid(freed)
    assert [item.shape[0] for item in (*load.describe(freed).inputs, *load.describe(freed).outputs)] == ["batch"] * 2
    x = np.random.default_rng(0).standard_normal((3, 3, 4, 4)).astype(np.float32)
    alone = np.concatenate([evaluate(saved, x=sample[None])["y"] for sample in x])
    np.testing.assert_allclose(evaluate(freed, x=x)["y"], alone, atol=1e-6)
