"""Reads a detector's outputs as objects in the pixels of the image file."""

from __future__ import annotations

import numpy as np

from pipeline.config.postprocess import PostprocessSettings
from pipeline.core.overrides import Values
from pipeline.core.signature import processing
from pipeline.deploy.answering.deployed_model import DeployedModel
from pipeline.deploy.answering.samples import ImageSample
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.detector_heads import BoxesAndScoresHead, DetectorHead, NmsOutputHead, YoloHead

_DEFAULTS = PostprocessSettings()
_LEAST_QUERY_SCORE = 0.5  # the queries of a DETR are not suppressed, so faint ones repeat the sure ones
_LARGEST_FRACTION = 2  # a box may reach beyond the image
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]


def has_angles(head: DetectorHead, outputs: Arrays) -> bool:
    """Tells whether one value follows a YOLO head's scores. That is an angle, without which its boxes are wrong."""
    return isinstance(head, YoloHead) and head.rows(outputs).shape[2] == head.end + 1


def from_head(head: DetectorHead, outputs: Arrays, sample: ImageSample, model: DeployedModel) -> list[Values]:
    """Decodes the outputs of the model's own head for one image, and suppresses overlaps where the head does not."""
    has_queries = isinstance(head, BoxesAndScoresHead) and head.activation != "none"
    (boxes,) = head.decode(outputs, _LEAST_QUERY_SCORE if has_queries else _DEFAULTS.score)
    if not (has_queries or isinstance(head, NmsOutputHead)):
        boxes = boxes.suppressed(_DEFAULTS.iou, _DEFAULTS.max_detections)
    every_box = head.rows(outputs) if isinstance(head, YoloHead) else outputs[head.outputs[0]]
    frame = model.processing.boxes_frame
    points = boxes.corners[:, _CORNERS].astype(np.float64)
    in_fractions = bool(every_box[..., :4].max(initial=0) <= _LARGEST_FRACTION)
    if frame:
        if in_fractions:
            points *= frame.input_size[::-1]
        filled, taken = frame.filled, frame.taken
        shares = (points - (filled.left, filled.top)) / (filled.width, filled.height)
        points = shares * (taken.width, taken.height) + (taken.left, taken.top)
    points = sample.reader.in_file(points, sample.path, in_fractions=in_fractions and not frame)
    return _objects(points, boxes.scores, boxes.labels, model)


def from_suppression(outputs: Arrays, sample: ImageSample, model: DeployedModel) -> list[Values]:
    """Reads the objects that an engine with `model.postprocess.nms` lists for one image."""
    head, count = model.processing.detector, int(outputs[processing.COUNT][0])
    assert head
    in_fractions = head.in_fractions and not model.processing.frames
    corners = outputs[processing.BOXES][0, :count][:, _CORNERS].astype(np.float64)
    extras = outputs[processing.EXTRAS][0, :count] if head.extras else np.zeros((count, 0))
    if head.rotated:
        centres, cos, sin = corners.mean(axis=1, keepdims=True), np.cos(extras[:, -1]), np.sin(extras[:, -1])
        corners = (corners - centres) @ np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1) + centres
    corners = sample.reader.in_file(corners, sample.path, in_fractions=in_fractions)
    objects = _objects(corners, outputs[processing.SCORES][0, :count], outputs[processing.LABELS][0, :count], model)
    if head.rotated:
        return [entry | {"corners": points.round(1).tolist()} for entry, points in zip(objects, corners, strict=True)]
    if head.kpt_shape:
        keypoints = extras.reshape(count, *head.kpt_shape).astype(np.float64)
        keypoints[..., :2] = sample.reader.in_file(keypoints[..., :2], sample.path, in_fractions=in_fractions)
        return [entry | {"keypoints": rows.round(2).tolist()} for entry, rows in zip(objects, keypoints, strict=True)]
    return objects


def _objects(corners: np.ndarray, scores: np.ndarray, labels: np.ndarray, model: DeployedModel) -> list[Values]:
    boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)]).round(1)
    return [
        {"label": model.class_name(label), "index": label, "score": score, "box": box}
        for label, score, box in zip(labels.tolist(), scores.tolist(), boxes.tolist(), strict=True)
    ]
