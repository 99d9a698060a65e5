"""Generates untrained convolutions from 3x192x256 to Cx48x64, arranged to show when TensorRT fuses siblings."""

from __future__ import annotations

import onnx

from pipeline.core.errors import InputError, choices
from pipeline.sources.builtin_models.net import NetworkBuilder

# For each convolution, the input that it reads.
VARIANTS = {"single": ("a",), "dual": ("a", "b"), "shared": ("a", "a"), "concat": ("a", "a")}


def dual_input(width: float, variant: str = "dual") -> onnx.ModelProto:
    """Generates one or two convolutions, on the inputs that the variant names."""
    variant = variant.lower()
    if variant not in VARIANTS:
        raise InputError(f"dual_input has no variant '{variant}'.", choices(variant, VARIANTS))
    net = NetworkBuilder(width, opset=13)
    channels = net.scaled(640)
    for name in dict.fromkeys(VARIANTS[variant]):
        net.input(name, ["batch", 3, 192, 256], (1, 3, 192, 256))
    results = [net.conv(name, channels, 4, 4) for name in VARIANTS[variant]]
    if variant == "concat":
        results = [net.conv(net.op("Concat", *results, axis=1), 64, 1)]
    return net.finish({f"y{i}": (y, ["batch", net.channels(y), 48, 64]) for i, y in enumerate(results)})
