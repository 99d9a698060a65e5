"""Agreement in the terms of the model's task, which is recognised from the output's shape and range."""

from __future__ import annotations

import math

import numpy as np

AGREEMENTS = ("top5_agreement", "detections_matched", "iou")
CONFIDENT = 0.35  # a detection this sure must be found on the other side too
PRESENT = 0.15  # where it may be this much less sure
_SAME_OBJECT_IOU = 0.5
_MOST_DETECTIONS = 100


def metrics(expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    if expected.ndim == 2 and expected.shape[1] > 1:
        return _classes(expected, actual)
    if expected.ndim == 3:
        return _detections(expected, actual)
    if expected.ndim == 4 and sorted(expected.shape[1:])[1] >= 16 and min(expected.shape[1], expected.shape[3]) <= 4:
        return _picture(expected, actual)
    return {}


def _classes(expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    """How often the reference's best class is the other side's best, and among its five best."""
    best = np.take_along_axis(actual, expected.argmax(axis=1)[:, None], axis=1)
    rank = (actual > best).sum(axis=1)
    return {"top1_agreement": float(np.mean(rank < 1)), "top5_agreement": float(np.mean(rank < 5))}


def iou(expected: np.ndarray, actual: np.ndarray) -> float:
    union = np.count_nonzero(expected | actual)
    return float(np.count_nonzero(expected & actual) / union) if union else 1.0


def _picture(expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    low, high = float(expected.min()), float(expected.max())
    error = float(np.mean(np.square(actual - expected, dtype=np.float64)))
    probabilities = low >= 0 and high <= 1
    peak = 1.0 if probabilities else (high - low) or 1.0
    found = {"psnr_db": min(200.0, 10 * math.log10(peak**2 / error)) if 0 < error < math.inf else 200.0 * (not error)}
    if probabilities and min(expected.shape[1], expected.shape[3]) <= 2:
        found["iou"] = iou(expected > 0.5, actual > 0.5)
    return found


def _detections(expected: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    """YOLOv5's rows of box, objectness and class scores, or YOLOv8's columns of box and class scores."""
    in_rows = expected.shape[1] > expected.shape[2]
    if not in_rows:
        expected, actual = expected.transpose(0, 2, 1), actual.transpose(0, 2, 1)
    if expected.shape[1] < 100 or expected.shape[2] < 5 or expected[..., :4].max() < 2:
        return {}
    if expected[..., 4:].min() < 0 or expected[..., 4:].max() > 1:
        return {}

    def scores(rows: np.ndarray) -> np.ndarray:
        return rows[:, 5:] * rows[:, 4:5] if in_rows and rows.shape[1] > 5 else rows[:, 4:]

    reference = total = matched = 0
    for first, second in zip(expected, actual, strict=True):
        sides = [(rows[:, :4], scores(rows)) for rows in (first, second)]
        objects = [find_objects(*side) for side in sides]
        reference += len(objects[0])
        for found, (boxes, other_scores) in zip(objects, reversed(sides), strict=True):
            total += len(found)
            for box, label in found:
                matched += bool((_overlap(box, boxes[other_scores[:, label] >= PRESENT]) >= _SAME_OBJECT_IOU).any())
    return {"detections": reference} | ({"detections_matched": matched / total} if total else {})


def find_objects(boxes: np.ndarray, scores: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Confident boxes and their classes, after non-maximum suppression."""
    best = scores.max(axis=1)
    order = np.flatnonzero(best >= CONFIDENT)
    order = order[np.argsort(-best[order], kind="stable")]
    boxes, labels = boxes[order], scores[order].argmax(axis=1)
    found: list[tuple[np.ndarray, int]] = []
    while len(boxes) and len(found) < _MOST_DETECTIONS:
        found.append((boxes[0], int(labels[0])))
        other = (labels[1:] != labels[0]) | (_overlap(boxes[0], boxes[1:]) < _SAME_OBJECT_IOU)
        boxes, labels = boxes[1:][other], labels[1:][other]
    return found


def _overlap(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Intersection over union of boxes given as centre and size."""
    start = np.maximum(box[:2] - box[2:] / 2, boxes[:, :2] - boxes[:, 2:] / 2)
    end = np.minimum(box[:2] + box[2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2)
    shared = np.clip(end - start, 0, None).prod(axis=1)
    return shared / np.maximum(box[2:].prod() + boxes[:, 2:].prod(axis=1) - shared, 1e-9)
