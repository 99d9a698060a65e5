"""Generates untrained detectors with the layers and sizes of YOLOv5s and YOLOv3-SPP."""

from __future__ import annotations

import numpy as np
import onnx

from pipeline.sources.builtin_models.net import Dimensions, NetworkBuilder

_ANCHORS = {8: (10, 13, 16, 30, 33, 23), 16: (30, 61, 62, 45, 59, 119), 32: (116, 90, 156, 198, 373, 326)}


def _max_pool(net: NetworkBuilder, x: str, size: int) -> str:
    return net.op("MaxPool", x, kernel_shape=[size] * 2, pads=[size // 2] * 4, strides=[1, 1])


def yolov5(width: float) -> onnx.ModelProto:
    """Generates YOLOv5s for 640x640 images, with the decoded boxes and the three raw heads as outputs."""
    net = NetworkBuilder(width, opset=12)

    def conv(x: str, channels: int, kernel: int = 1, stride: int = 1) -> str:
        y = net.conv(x, net.scaled(channels), kernel, stride)
        return net.op("Mul", y, net.op("Sigmoid", y))

    def cross_stage(x: str, channels: int, depth: int = 1, *, residual: bool = True) -> str:
        y = conv(x, channels // 2)
        for _ in range(depth):
            inner = conv(conv(y, channels // 2), channels // 2, 3)
            y = net.op("Add", y, inner) if residual else inner
        return conv(net.op("Concat", y, conv(x, channels // 2), axis=1), channels)

    def join(first: str, second: str, channels: int) -> str:
        return cross_stage(net.op("Concat", first, second, axis=1), channels, residual=False)

    x = conv(net.input("images", ["batch", 3, 640, 640], (1, 3, 640, 640)), 32, 6, 2)
    fine = cross_stage(conv(cross_stage(conv(x, 64, 3, 2), 64), 128, 3, 2), 128, 2)
    medium = cross_stage(conv(fine, 256, 3, 2), 256, 3)
    pools = [conv(cross_stage(conv(medium, 512, 3, 2), 512), 256)]
    for _ in range(3):
        pools.append(_max_pool(net, pools[-1], 5))
    coarse = conv(conv(net.op("Concat", *pools, axis=1), 512), 256)
    medium = conv(join(net.upsample(coarse), medium, 256), 128)
    fine = join(net.upsample(medium), fine, 128)
    medium = join(conv(fine, 128, 3, 2), medium, 256)
    coarse = join(conv(medium, 256, 3, 2), coarse, 512)

    raw: dict[str, tuple[str, Dimensions]] = {}
    decoded = []
    for stride, features in zip(_ANCHORS, (fine, medium, coarse), strict=True):
        cells = 640 // stride
        head = net.op(
            "Reshape", net.conv(features, 255, 1, shift=-1), net.constant([-1, 3, 85, cells, cells], np.int64)
        )
        head = net.op("Transpose", head, perm=[0, 1, 3, 4, 2])
        raw[f"head{stride}"] = head, ["batch", 3, cells, cells, 85]
        decoded.append(_decode(net, head, stride, cells))
    return net.finish({"output": (net.op("Concat", *decoded, axis=1), ["batch", 25200, 85]), **raw})


def _decode(net: NetworkBuilder, head: str, stride: int, cells: int) -> str:
    scores = net.op("Sigmoid", head)

    def columns(start: int, end: int) -> str:
        return net.op("Slice", scores, *(net.constant([bound], np.int64) for bound in (start, end, 4)))

    grid = np.stack(np.meshgrid(np.arange(cells), np.arange(cells)), axis=-1)[None, None] - 0.5
    centre = net.op("Add", net.op("Mul", columns(0, 2), net.constant(2)), net.constant(grid))
    size = net.op("Pow", net.op("Mul", columns(2, 4), net.constant(2)), net.constant(2))
    centre = net.op("Mul", centre, net.constant(stride))
    size = net.op("Mul", size, net.constant(np.reshape(_ANCHORS[stride], (1, 3, 1, 1, 2))))
    boxes = net.op("Concat", centre, size, columns(4, 85), axis=4)
    return net.op("Reshape", boxes, net.constant([-1, 3 * cells * cells, 85], np.int64))


def yolov3_spp(width: float) -> onnx.ModelProto:
    """Generates YOLOv3-SPP for 416x416 images. It has one class, so each head has 3 anchors of 6 numbers."""
    net = NetworkBuilder(width, opset=12)

    def conv(x: str, channels: int, kernel: int = 1, stride: int = 1) -> str:
        return net.op("LeakyRelu", net.conv(x, net.scaled(channels), kernel, stride), alpha=0.1)

    def squeeze(x: str, channels: int, times: int) -> str:
        x = conv(x, channels)
        for _ in range(times):
            x = conv(conv(x, 2 * channels, 3), channels)
        return x

    x = conv(net.input("images", ["batch", 3, 416, 416], (1, 3, 416, 416)), 32, 3)
    stages = {}
    for channels, depth in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        x = conv(x, channels, 3, 2)
        for _ in range(depth):
            x = net.op("Add", x, conv(conv(x, channels // 2), channels, 3))
        stages[channels] = x
    x = squeeze(x, 512, 1)
    x = squeeze(net.op("Concat", *(_max_pool(net, x, size) for size in (13, 9, 5)), x, axis=1), 512, 1)
    outputs: dict[str, tuple[str, Dimensions]] = {}
    for stride, channels in ((32, 512), (16, 256), (8, 128)):
        if stride < 32:
            x = squeeze(net.op("Concat", net.upsample(conv(x, channels)), stages[2 * channels], axis=1), channels, 2)
        outputs[f"head{stride}"] = (
            net.conv(conv(x, 2 * channels, 3), 18, 1),
            ["batch", 18, 416 // stride, 416 // stride],
        )
    return net.finish(outputs)
