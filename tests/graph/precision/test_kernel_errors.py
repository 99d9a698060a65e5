"""The simulation errs as much as real kernels do. The figures are from TensorRT-RTX 1.4 on an H100."""

import numpy as np
import pytest

from pipeline.graph.edit import DT
from pipeline.graph.precision import mixed
from pipeline.graph.precision.simulate import simulation
from tests import support
from tests.support import assert_valid, evaluate, graph


def simulated_error(body, x_shape, w_shape, terms, *, pinned=()):
    """The RMS error of `body` in fp16. Operands are exact in fp16, unless the product is pinned to fp32."""
    rng, stored = np.random.default_rng(0), np.float32 if pinned else np.float16
    x = rng.normal(0.5, 1, x_shape).astype(stored).astype(np.float32)
    w = rng.normal(0, terms**-0.5, w_shape).astype(stored).astype(np.float32)
    b = rng.normal(0, 1, w_shape[0]).astype(np.float16).astype(np.float32)
    sizes, unknown = ",".join(map(str, x_shape)), ",".join("?" * len(x_shape))
    text = f"g (float[{sizes}] x) => (float[{unknown}] y, float[{sizes}] other) {{ y = {body} other = Tanh(x) }}"
    model = graph(text, w=w, b=b)
    expected = evaluate(model, x=x)["y"]
    mixed.narrow(model, DT.FLOAT16, {node: "pinned" for node in model.graph if node.name in pinned})
    assert_valid(simulated := simulation(model))
    return np.linalg.norm(evaluate(simulated, x=x)["y"] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("body", "x_shape", "w_shape", "terms", "on_the_gpu"),
    [
        ("MatMul(x, w)", (64, 64), (64, 256), 64, 3.28e-4),
        ("MatMul(x, w)", (64, 768), (768, 256), 768, 1.03e-3),
        ("MatMul(x, w)", (64, 3072), (3072, 256), 3072, 2.05e-3),
        ("MatMul(x, w)", (1, 4096), (4096, 1024), 4096, 2.08e-4),
        ('Einsum<equation="bhwc,hkc->bhwk">(x, w)', (1, 16, 16, 64), (16, 64, 64), 64, 3.27e-4),
        ("Conv<pads=[1,1,1,1]>(x, w, b)", (1, 256, 14, 14), (256, 256, 3, 3), 2304, 1.21e-3),
        ("Conv<pads=[1,1,1,1]>(x, w, b)", (2, 36, 28, 28), (36, 36, 3, 3), 324, 6.92e-4),
        ("Conv<strides=[16,16]>(x, w)", (1, 3, 128, 128), (256, 3, 16, 16), 768, 2.33e-3),
        ("Conv<group=240>(x, w, b)", (1, 240, 14, 14), (240, 1, 5, 5), 25, 2.07e-4),
        ("ConvTranspose<strides=[2,2]>(x, w)", (1, 512, 4, 4), (512, 64, 2, 2), 512, 2.08e-4),
    ],
)
def test_an_fp16_product_errs_with_the_length_of_its_sums(body, x_shape, w_shape, terms, on_the_gpu):
    assert simulated_error(body, x_shape, w_shape, terms) == pytest.approx(on_the_gpu, rel=0.25)


def test_a_product_that_is_kept_in_fp32_has_the_error_of_tf32():
    error = simulated_error("MatMul(x, w)", (64, 768), (768, 256), 768, pinned=["make_y"])
    assert error == pytest.approx(2.97e-4, rel=0.1)


def test_tf32_keeps_the_range_of_fp32():
    text = "g (float[2,1] x, float16[1] h) => (float[2,1] y, float16[1] z) { y = MatMul(x, w) z = Tanh(h) }"
    x = np.array([[3e38], [1e-30]], np.float32)
    y = evaluate(simulation(graph(text, w=np.ones((1, 1), np.float32))), x=x, h=np.ones(1, np.float16))["y"]
    np.testing.assert_allclose(y, x, rtol=1e-3)


@pytest.mark.gpu
def test_the_graph_check_predicts_the_error_of_a_real_engine(cli, tmp_path):
    text = "g (float[64,3072] x) => (float[64,256] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, v) }"
    model = support.save(tmp_path / "m.onnx", text, w=(3072, 768), v=(768, 256))
    checks = cli(f"model.onnx={model}", "precision=fp16", "stages=[build,verify]").ok()["verify"]
    assert checks["engine"]["rms_error"] < 1.5 * checks["graph"]["rms_error"]
