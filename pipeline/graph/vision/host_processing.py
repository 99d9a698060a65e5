"""Does the work around the source model in plain numpy, as the reference for the operators that we add."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipeline.core.signature import processing
from pipeline.core.signature.processing import Detector, Frame, Pooling, Ranking
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision.boxes import from_centres, overlap
from pipeline.graph.vision.images import ImageInput

SOURCE_OUTPUT = "source output"  # the reference holds it beside the finished ones
LEAST_NORM = 1e-12  # as in torch.nn.functional.normalize


def model_input(frames: np.ndarray, frame: Frame, image: ImageInput) -> np.ndarray:
    """Returns the model's input for a batch of frames."""
    taken, filled = frame.taken, frame.filled
    canvas = np.full((len(frames), *frame.input_size, image.channels), processing.PADDING_GREY, np.float32)
    for source, target in zip(frames, canvas, strict=True):
        part = source[taken.top : taken.top + taken.height, taken.left : taken.left + taken.width]
        resized = _resampled(_resampled(part, filled.height).swapaxes(0, 1), filled.width).swapaxes(0, 1)
        target[filled.top : filled.top + filled.height, filled.left : filled.left + filled.width] = resized
    if frame.swaps_channels:
        canvas[..., :3] = canvas[..., 2::-1].copy()
    return image.from_pixels(canvas)


def frames_like(values: np.ndarray, frame: Frame, image: ImageInput) -> np.ndarray:
    """Returns frames that show roughly what a model input does."""
    filled, (height, width) = frame.filled, frame.size
    pixels = image.to_pixels(values).take(filled.top + np.arange(height) * filled.height // height, axis=1)
    pixels = pixels.take(filled.left + np.arange(width) * filled.width // width, axis=2)
    return pixels.take([2, 1, 0, 3][: image.channels], axis=3) if frame.swaps_channels else pixels


def _resampled(picture: np.ndarray, rows: int) -> np.ndarray:
    """Resizes the first axis linearly between the two nearest pixel centres, as OpenCV's INTER_LINEAR does."""
    places = np.clip((np.arange(rows) + 0.5) * len(picture) / rows - 0.5, 0, len(picture) - 1)
    below = places.astype(int)
    share = (places - below).astype(np.float32)[:, None, None]
    return picture[below] * (1 - share) + picture[np.minimum(below + 1, len(picture) - 1)] * share


@dataclass(frozen=True)
class Anchors:
    """Holds one image's anchors, best first, in the model's own coordinates."""

    corners: np.ndarray
    by_class: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    extras: np.ndarray

    @staticmethod
    def above(output: np.ndarray, head: Detector, least: float) -> Anchors:
        """Decodes the anchors of one image that score more than `least`."""
        rows = (output if head.in_rows else output.T).astype(np.float32)
        by_class = rows[:, head.first_class : head.first_extra] * (rows[:, 4:5] if head.objectness else 1)
        scores = by_class.max(axis=1)
        chosen = np.flatnonzero(scores > np.float32(least))
        chosen = chosen[np.argsort(-scores[chosen], kind="stable")]
        return Anchors(
            corners=from_centres(rows[chosen, :4].astype(np.float64)),
            by_class=by_class[chosen],
            scores=scores[chosen],
            labels=by_class[chosen].argmax(axis=1),
            extras=rows[chosen, head.first_extra :].astype(np.float64),
        )

    def take(self, which: np.ndarray | slice) -> Anchors:
        return Anchors(**{name: values[which] for name, values in vars(self).items()})


def upright_overlap(box: np.ndarray, boxes: np.ndarray, margin: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns the IoU by which a box suppresses others. A box with no area suppresses nothing, not even its copies."""
    return overlap(box, boxes, margin=margin) if (box[2:] > box[:2]).all() else np.zeros(len(boxes))


def rotated_overlap(anchors: Anchors, one: int, others: np.ndarray) -> np.ndarray:
    """Returns ProbIoU (arXiv 2106.06072): one minus the Hellinger distance of Gaussians with the boxes' moments."""
    which = np.append(others, one)
    corners, angles = anchors.corners[which], anchors.extras[which, -1]
    centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, np.maximum(corners[:, 2:] - corners[:, :2], 0)
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1) * sizes[:, None, :]
    covariances = axes @ axes.transpose(0, 2, 1) / 12
    areas = sizes.prod(axis=1)
    has_area = areas[:-1] * areas[-1] > 0
    mean = np.where(has_area[:, None, None], (covariances[:-1] + covariances[-1]) / 2, np.eye(2))
    apart = centres[:-1] - centres[-1]
    distance = np.einsum("ni,nij,nj->n", apart, np.linalg.inv(mean), apart)
    coefficient = np.exp(-distance / 8) * np.sqrt(areas[:-1] * areas[-1] / 144 / np.linalg.det(mean))
    return 1 - np.sqrt(np.maximum(1 - coefficient, 0))


def suppress(anchors: Anchors, head: Detector, most: int) -> np.ndarray:
    """Returns the first `most` anchors that greedy suppression keeps, however many candidates there are."""
    left, kept = np.arange(len(anchors.scores)), list[int]()
    while left.size and len(kept) < most:
        best, left = int(left[0]), left[1:]
        kept.append(best)
        rivals = left[anchors.labels[left] == anchors.labels[best]] if head.per_class else left
        if head.rotated:
            overlaps = rotated_overlap(anchors, best, rivals)
        else:
            overlaps = upright_overlap(anchors.corners[best], anchors.corners[rivals])
        left = np.setdiff1d(left, rivals[overlaps > head.iou], assume_unique=True)
    return np.array(kept, int)


def objects_in(output: np.ndarray, head: Detector) -> Anchors:
    """Returns one image's objects: at most one more than `max_detections`, which shows that the list overflows."""
    anchors = Anchors.above(output, head, head.score)
    return anchors.take(suppress(anchors, head, head.max_detections + 1))


def pixel_size(head: Detector, frame: Frame | None) -> tuple[float, float]:
    """Returns the width and height in the frame of one unit of the model's coordinates."""
    if frame is None:
        return 1, 1
    height, width = frame.input_size if head.in_fractions else (1, 1)
    return width * frame.taken.width / frame.filled.width, height * frame.taken.height / frame.filled.height


def _points_in_frame(points: np.ndarray, head: Detector, frame: Frame) -> np.ndarray:
    """Maps x and y, on the last axis, to frame pixels. A rotated box may reach beyond the frame."""
    taken, filled = frame.taken, frame.filled
    pixels = points * frame.input_size[::-1] if head.in_fractions else points
    shares = (pixels - (filled.left, filled.top)) / (filled.width, filled.height)
    moved = shares * (taken.width, taken.height) + (taken.left, taken.top)
    return moved if head.rotated else np.clip(moved, 0, frame.size[::-1])


def in_frame(corners: np.ndarray, head: Detector, frame: Frame | None) -> np.ndarray:
    """Maps boxes to frame pixels, if there is a frame."""
    return corners if frame is None else _points_in_frame(corners.reshape(-1, 2), head, frame).reshape(-1, 4)


def extras_in_frame(extras: np.ndarray, head: Detector, frame: Frame | None) -> np.ndarray:
    """Maps keypoints to frame pixels, and leaves other further values as they are."""
    if frame is None or head.kpt_shape is None:
        return extras
    keypoints = extras.reshape(-1, head.kpt_shape[1]).copy()
    keypoints[:, :2] = _points_in_frame(keypoints[:, :2], head, frame)
    return keypoints.reshape(extras.shape)


def detections(output: np.ndarray, head: Detector, frame: Frame | None) -> Arrays:
    """Returns what an engine should give for a batch, if its only limit were `max_detections`."""
    shape = len(output), head.max_detections
    boxes, extras = np.zeros((*shape, 4), np.float32), np.zeros((*shape, head.extras), np.float32)
    scores, labels = np.zeros(shape, np.float32), np.full(shape, processing.NO_LABEL, np.int32)
    counts, limited = np.zeros((2, len(output)), np.int32)
    for index, image in enumerate(output):
        objects = objects_in(image, head)
        if len(objects.scores) > head.max_detections:
            objects, limited[index] = objects.take(slice(head.max_detections)), processing.TOO_MANY_DETECTIONS
        count = counts[index] = len(objects.scores)
        boxes[index, :count] = in_frame(objects.corners, head, frame)
        extras[index, :count] = extras_in_frame(objects.extras, head, frame)
        scores[index, :count], labels[index, :count] = objects.scores, objects.labels
    listed: Arrays = {
        processing.BOXES: boxes,
        processing.SCORES: scores,
        processing.LABELS: labels,
        processing.COUNT: counts,
    }
    if head.report_limits:
        listed[processing.LIMITED] = limited
    if head.extras:
        listed[processing.EXTRAS] = extras
    return listed


def class_scores(output: np.ndarray, ranking: Ranking) -> np.ndarray:
    """Returns [batch, classes], after the softmax if one was asked for."""
    rows = output.reshape(len(output), ranking.classes).astype(np.float32)
    if ranking.softmax:
        rows = np.exp(rows - rows.max(axis=1, keepdims=True))
        rows /= rows.sum(axis=1, keepdims=True)
    return rows


def best_classes(output: np.ndarray, ranking: Ranking) -> Arrays:
    """Returns what an engine with `top_k` should give."""
    rows = class_scores(output, ranking)
    labels = np.argsort(-rows, axis=1, kind="stable")[:, : ranking.top_k]
    return {processing.SCORES: np.take_along_axis(rows, labels, axis=1), processing.LABELS: labels.astype(np.int32)}


def embeddings(output: np.ndarray, pooling: Pooling, feeds: Arrays) -> Arrays:
    """Returns what an engine with `pooling` or `normalize` should give. A sample of padding alone pools to zeros."""
    vectors = np.zeros((len(output), pooling.width), np.float64)
    for index, sample in enumerate(output):
        tokens = sample[feeds[pooling.mask][index] > 0] if pooling.mask else sample
        if pooling.method is None:
            vectors[index] = sample
        elif len(tokens):
            chosen = {"mean": tokens, "cls": tokens[:1], "last": tokens[-1:]}[pooling.method]
            vectors[index] = chosen.mean(axis=0, dtype=np.float64)
    if pooling.normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), LEAST_NORM)
    return {processing.EMBEDDING: vectors.astype(np.float32)}
