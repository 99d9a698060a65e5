"""Generates untrained 4x super-resolution networks, laid out as tf2onnx exports them: NHWC outside, NCHW inside."""

from __future__ import annotations

import onnx

from pipeline.sources.builtin_models.net import NetworkBuilder


def _start(net: NetworkBuilder, probe_size: int) -> str:
    x = net.input("input:0", ["N", "H", "W", 3], (1, probe_size, probe_size, 3))
    return net.op("Transpose", x, perm=[0, 3, 1, 2])


def _layer(net: NetworkBuilder, x: str, channels: int, stride: int = 1, *, transpose: bool = False) -> str:
    return net.op("Relu", net.conv(x, net.scaled(channels), 3, stride, transpose=transpose))


def _upscale(net: NetworkBuilder, x: str) -> onnx.ModelProto:
    for _ in range(2):
        x = net.op("DepthToSpace", _layer(net, x, 256), blocksize=2)
    y = net.op("Transpose", net.conv(x, 3), perm=[0, 2, 3, 1])
    return net.finish({"output:0": (y, ["N", "H4", "W4", 3])})


def superres(width: float) -> onnx.ModelProto:
    """Generates a plain stack of convolutions that ends in two pixel shuffles."""
    net = NetworkBuilder(width, opset=13)
    x = _start(net, 64)
    for channels in (256, 128, 64, 32):
        x = _layer(net, x, channels)
    for channels in (32, 64, 128, 256):
        x = _layer(net, x, channels, transpose=True)
    return _upscale(net, x)


def superres_unet(width: float) -> onnx.ModelProto:
    """Generates a U-Net that ends in two pixel shuffles. Height and width must be multiples of 16."""
    net = NetworkBuilder(width, opset=13)
    skips = [_layer(net, _start(net, 128), 128)]
    for channels in (256, 512, 1024, 2048):
        skips.append(_layer(net, skips[-1], channels, 2))
    x = skips.pop()
    for channels in (1024, 512, 256, 128):
        x = net.op("Add", _layer(net, x, channels, 2, transpose=True), skips.pop())
    return _upscale(net, x)
