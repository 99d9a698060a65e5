"""Measures how boxes overlap. It needs only numpy, so a stored verdict is read without loading onnx."""

from __future__ import annotations

import numpy as np


def iou(box: np.ndarray, boxes: np.ndarray, margin: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns the intersection over union of one box with each of the others, all given as corners.

    The intersection's sides are taken to be longer by `margin`, which may be negative.
    """
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2]) + margin
    shared = np.clip(sides, 0, None).prod(1)
    areas = np.clip(box[2:] - box[:2], 0, None).prod(), np.clip(boxes[:, 2:] - boxes[:, :2], 0, None).prod(1)
    return shared / np.maximum(np.maximum(areas[0] + areas[1] - shared, shared), 1e-30)
