"""Defines in numpy the operators that neither onnxruntime nor onnx can run. They share no code with their lowerings."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute
from pipeline.graph.execution.box_overlap import iou

_MOST_CANDIDATES = 4096  # the plugin looks at about this many, by score


def _in_order(box: np.ndarray) -> np.ndarray:
    return np.concatenate([np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])])


def _decoded(box: np.ndarray, anchor: np.ndarray | None, *, is_centred: bool) -> np.ndarray:
    if not is_centred:
        return box if anchor is None else _in_order(box) + _in_order(anchor)
    centre, size = box[:2], box[2:]
    if anchor is not None:
        centre, size = centre * anchor[2:] + anchor[:2], np.exp(size) * anchor[2:]
    return np.concatenate([centre - size / 2, centre + size / 2])


def _efficient_nms(node: ir.Node, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Computes EfficientNMS as the plugin's README and kernels in NVIDIA's TensorRT repository define it."""
    boxes, scores, *anchors = (array.astype(np.float32) for array in inputs)
    (batch, count, classes), most = scores.shape[:3], attribute(node, "max_output_boxes")
    boxes = np.broadcast_to(boxes.reshape(batch, count, -1, 4), (batch, count, classes, 4))
    anchors = [np.broadcast_to(array, (batch, count, 4)) for array in anchors]
    counts, labels = np.zeros((batch, 1), np.int32), np.zeros((batch, most), np.int32)
    corners, kept_scores = np.zeros((batch, most, 4), np.float32), np.zeros((batch, most), np.float32)
    for image, raw in enumerate(scores.reshape(batch, -1)):
        with np.errstate(over="ignore"):
            final = 1 / (1 + np.exp(-raw)) if attribute(node, "score_activation") else raw
        is_object = np.arange(raw.size) % classes != attribute(node, "background_class", -1)
        passing = np.flatnonzero(is_object & (final >= attribute(node, "score_threshold")))
        ordered, kept = np.zeros((most, 4), np.float32), 0
        for index in passing[np.argsort(-raw[passing], kind="stable")][:_MOST_CANDIDATES]:
            row, label = divmod(index, classes)
            anchor = anchors[0][image, row] if anchors else None
            box = _decoded(boxes[image, row, label], anchor, is_centred=bool(attribute(node, "box_coding")))
            rivals = (labels[image, :kept] == label) | bool(attribute(node, "class_agnostic"))
            if not (iou(_in_order(box), ordered[:kept][rivals]) >= attribute(node, "iou_threshold")).any():
                corners[image, kept], kept_scores[image, kept], labels[image, kept] = box, final[index], label
                ordered[kept], kept = _in_order(box), kept + 1
                if kept == most:
                    break
        counts[image] = kept
    return [counts, corners.astype(inputs[0].dtype), kept_scores.astype(inputs[0].dtype), labels]


DEFINITIONS: dict[str, Callable[[ir.Node, list[np.ndarray]], list[np.ndarray]]] = {"EfficientNMS_TRT": _efficient_nms}
