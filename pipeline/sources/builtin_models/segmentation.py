"""Generates an untrained U-Net from a 1600x832 image to a mask of the same size."""

from __future__ import annotations

import onnx

from pipeline.sources.builtin_models.net import NetworkBuilder


def segmentation(width: float) -> onnx.ModelProto:
    """Generates a U-Net with four levels of pooling and a sigmoid mask as its output."""
    net = NetworkBuilder(width, opset=13)

    def block(x: str, channels: int) -> str:
        for _ in range(2):
            x = net.op("Relu", net.conv(x, net.scaled(channels)))
        return x

    skips = [block(net.input("image", ["batch", 3, 1600, 832], (1, 3, 256, 256)), 16)]
    for channels in (32, 64, 128, 256):
        skips.append(block(net.op("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2]), channels))
    x = skips.pop()
    for channels in (128, 64, 32, 16):
        x = block(net.op("Concat", net.upsample(x), skips.pop(), axis=1), channels)
    return net.finish({"mask": (net.op("Sigmoid", net.conv(x, 1, 1)), ["batch", 1, 1600, 832])})
