"""Detectors' heads with known contents, and small models that take images."""

import numpy as np

from pipeline.config.postprocess import PostprocessSettings
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.graph.vision import layout, wrapping
from tests import support

CLASSES = 3


def head_of(objects, anchors=40):
    """YOLOv5's rows for (x, y, width, height, score, label), as a batch of one."""
    rows = np.zeros((1, anchors, 5 + CLASSES), np.float32)
    for row, (*box, score, label) in zip(rows[0], objects, strict=False):
        row[:5], row[5 + label] = [*box, score], 1
    return rows


def crowd(seed, batch=2, anchors=400, side=640):
    """Clusters of boxes of all scores and classes, as YOLOv5's rows."""
    rng = np.random.default_rng(seed)
    objects = np.concatenate([rng.uniform(0, side, (batch, 30, 2)), rng.uniform(20, 150, (batch, 30, 2))], axis=2)
    boxes = objects[:, rng.integers(0, 30, anchors)]
    boxes += rng.normal(0, 0.1, boxes.shape) * np.tile(boxes[..., 2:], 2)
    return np.concatenate([boxes, rng.random((batch, anchors, 1 + CLASSES))], axis=2).astype(np.float32)


def clusters(seed, sizes=(40, 100), anchors=8400):
    """300 objects of one class with 15 candidates each, on random anchors. An object's candidates score alike."""
    rng = np.random.default_rng(seed)
    boxes = np.hstack([rng.uniform(0, 640, (300, 2)), rng.uniform(*sizes, (300, 2))]).repeat(15, axis=0)
    boxes += rng.normal(0, 0.05, boxes.shape) * np.tile(boxes[:, 2:], 2)
    scores = rng.uniform(0.4, 1, 300).repeat(15) - rng.uniform(0, 0.1, 4500)
    rows = head_of([(*box, score, 0) for box, score in zip(boxes, scores, strict=True)], anchors)
    return rows[:, rng.permutation(anchors)]


def chain(steps, scores=None, anchors=None):
    """A row of boxes 10 wide, these steps apart, each a little less sure than the one before."""
    scores = np.linspace(0.9, 0.3, len(steps)) if scores is None else scores
    objects = [(x, 100, 10, 10, score, 0) for x, score in zip(np.cumsum(steps), scores, strict=True)]
    return head_of(objects, anchors or len(objects))


def as_yolov8(rows):
    return np.concatenate([rows[..., :4], rows[..., 5:] * rows[..., 4:5]], axis=2).transpose(0, 2, 1).copy()


def detector(output, **settings):
    return layout.find_detector({"y": [output.shape]}, PostprocessSettings(nms=True, **settings))


def with_extras(rows, extras):
    return np.concatenate([rows, np.broadcast_to(extras, (*rows.shape[:2], np.shape(extras)[-1]))], 2, dtype=np.float32)


def suppressing(head, output, opset=17, uncrowded=False):
    """A graph that is given the head's output itself."""
    kind, sizes = {"float32": "float", "float16": "float16"}[output.dtype.name], ", ".join(map(str, output.shape[1:]))
    model = support.graph(f"g ({kind}[n, {sizes}] x) => ({kind}[n, {sizes}] y) {{ y = Identity(x) }}", opset=opset)
    return wrapping.wrap(model, PrePostProcessing(detector=head), {}, uncrowded=uncrowded)


def detector_file(path, *, in_rows=True, batch="n", opset=17):
    """64 anchors on a grid over 32x32 pixels. Their boxes overlap, and about half of them score over 0.25."""
    width = 4 + in_rows + CLASSES
    grid = np.zeros((1, width, 64), np.float32)
    grid[0, :2], grid[0, 2:4] = np.stack(np.meshgrid(np.arange(8), np.arange(8))).reshape(2, 64) * 4, 6
    sizes, last = (f"64, {width}", "Transpose<perm=[0, 2, 1]>") if in_rows else (f"{width}, 64", "Identity")
    text = f"""
    g (float[{batch}, 3, 32, 32] images) => (float[{batch}, {sizes}] output) {{
        centred = Sub(images, half)
        features = Conv<strides=[4, 4]>(centred, w)
        louder = Mul(features, gain)
        boxes = Sigmoid(louder)
        flat = Reshape(boxes, shape)
        scaled = Mul(flat, scales)
        placed = Add(scaled, grid)
        output = {last}(placed)
    }}"""
    scales = np.array([4, 4, 12, 12, *[1] * (width - 4)], np.float32).reshape(1, -1, 1)
    numbers = {"half": np.float32(0.5), "gain": np.float32(8), "shape": np.array([0, width, 64], np.int64)}
    return support.save(path, text, opset=opset, w=(width, 3, 4, 4), scales=scales, grid=grid, **numbers)


def classifier_file(path):
    text = """
    g (float[n, 3, 8, 8] images) => (float[n, 20] scores) {
        flat = Flatten(images)
        scores = Gemm<transB=1>(flat, w)
    }"""
    return support.save(path, text, w=(20, 192))
