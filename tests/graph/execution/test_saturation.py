"""The reference's integer products are exact. Only a CPU without VNNI shows the fault, so the types are checked too."""

import numpy as np
import onnx
import pytest

from pipeline.graph.execution import cpu, saturation
from pipeline.graph.files import load
from tests import support

BODIES = {
    "MatMulInteger": "i = MatMulInteger(q, w, z)  f = Cast<to=1>(i)  y = Mul(f, s)",
    "with zero points": "i = MatMulInteger(q, w, z, wz)  f = Cast<to=1>(i)  y = Mul(f, s)",
    "QLinearMatMul": "i = QLinearMatMul(q, one, z, w, s, wz, step, z)  y = DequantizeLinear(i, step, z)",
    "QGemm": "y = com.microsoft.QGemm(q, one, z, w, s, wz)",
    "MatMulIntegerToFloat": "y = com.microsoft.MatMulIntegerToFloat(q, w, one, columns, z)",
    "DynamicQuantizeMatMul": "y = com.microsoft.DynamicQuantizeMatMul(x, w, columns)",
    "QLinearConv": """a = Reshape(q, image)  t = Transpose(w)  k = Reshape(t, kernel)
        i = QLinearConv(a, one, z, k, s, wz, step, z)  d = DequantizeLinear(i, step, z)  y = Flatten(d)""",
}


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_large_products_do_not_saturate(tmp_path, name, computed):
    rng = np.random.default_rng(0)
    x, w = rng.integers(200, 256, (4, 32)).astype(np.float32), rng.integers(100, 128, (32, 16)).astype(np.int8)
    x[0, 0] = 255  # so that a dynamic scale is 1
    numbers = {"z": np.uint8(0), "wz": np.int8(0), "one": np.float32(1), "s": np.float32(0.5), "step": np.float32(2048)}
    numbers |= {"columns": np.full(16, 0.5, np.float32), "image": [4, 32, 1, 1], "kernel": [16, 32, 1, 1]}
    start = f"q = QuantizeLinear(x, one, z)  {'w = Identity(given)' * computed}"
    text = f"g (float[4,32] x, int8[32,16] given) => (float[4,16] y) {{ {start}  {BODIES[name]} }}"
    proto = support.proto(text, **numbers, **({} if computed else {"w": w}))
    proto.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(proto, path := tmp_path / "m.onnx")
    model = load.load(path)
    for opened in (cpu.open_file(path), cpu.open_model(model)):
        with opened as run:
            found = run({"x": x, "given": w})["y"]
        np.testing.assert_allclose(found, x @ w / 2, atol=1024 * ("QLinear" in name))
    (product,) = (node for node in saturation.avoided(model).graph if node.op_type in saturation._SLOTS)
    assert "INT8" not in {value.dtype.name for value in product.inputs if value}
