"""Writes the self-test's models and data.

They are the same on every host, so that one host's caches fit another's builds.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

_MODELS: dict[str, tuple[str, dict[str, tuple[int, ...]]]] = {
    "conv": (
        """(float[n, 3, 32, 32] x) => (float[n, 16, 16, 16] y) {
            a = Conv<pads=[1, 1, 1, 1]>(x, w)  b = Relu(a)  y = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(b, v) }""",
        {"w": (16, 3, 3, 3), "v": (16, 16, 3, 3)},
    ),
    "expand": ("(float[1, 8] x, int64[2] size) => (float[n, 8] y) { a = Expand(x, size)  y = Tanh(a) }", {}),
    # Products, because TensorRT-RTX 1.4 cannot build int8 convolutions.
    "products": (
        "(float[16, 64] x) => (float[16, 32] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v) }",
        {"w": (64, 128), "v": (128, 32)},
    ),
}


def write(folder: Path) -> None:
    """Writes the ONNX models and the calibration data to a folder."""
    rng = np.random.default_rng(0)
    for name, (text, weights) in _MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {name} {text}')
        for weight, shape in weights.items():
            values = (rng.random(shape, np.float32) - 0.5) / 4
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
        onnx.save(model, folder / f"{name}.onnx")
    np.save(folder / "calibration.npy", rng.random((128, 64), np.float32))
