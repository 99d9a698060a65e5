"""Checks the outputs of `model.postprocess` against everything that the source model saw.

Two finished lists cannot be compared well: one near tie at a threshold adds or drops a box, which frees or suppresses
others in turn. So the engine's list is held to what defines suppression instead. Each box in it is one of the source
model's candidates; no two of them clearly overlap; and each clear candidate is in it, or under a box that is as good.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature import processing
from pipeline.core.signature.processing import (
    BOXES,
    COUNT,
    EXTRAS,
    LABELS,
    LIMITED,
    PROTOTYPES,
    SCORES,
    Detector,
    Frame,
    PrePostProcessing,
    Ranking,
)
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision import host_processing
from pipeline.graph.vision.host_processing import SOURCE_OUTPUT, Anchors
from pipeline.verify.metrics.base import Metric, MetricState
from pipeline.verify.metrics.classes import ClassificationMetric
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.detector_heads import NmsOutputHead
from pipeline.verify.metrics.embeddings import EmbeddingMetric
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import Comparison, Tolerance, difference, magnitude

_LIMITS_THAT_SPOIL_A_LIST = (processing.TOO_MANY_CANDIDATES, processing.TOO_FEW_ROUNDS)


def measure_for(around: PrePostProcessing, task: str | Mapping[str, str] | None = None) -> Metric | None:
    """Returns the metric for the outputs of `model.postprocess`, or None without it. `task` is `verify.task`."""
    if not around.outputs:
        return None
    implied = (DetectionMetric if around.detector else EmbeddingMetric if around.pooling else ClassificationMetric).task
    if others := set(task.values() if isinstance(task, Mapping) else [task or implied]) - {implied}:
        raise InputError(
            f"verify.task={min(others)} cannot apply: model.postprocess makes the outputs {implied}.",
            "set verify.task=auto.",
        )
    if around.pooling:
        return EmbeddingMetric(around.outputs)
    if head := around.detector:
        listed = NmsOutputHead(around.outputs, False, SCORES, LABELS, COUNT)
        return NmsMetric(around.outputs, listed, OutputOrigin(), head.score, {}, head, around.boxes_frame)
    return TopKMetric(around.outputs, SCORES, LABELS, ranked=True, ranking=around.ranking)


@dataclass(frozen=True)
class NmsMetric(DetectionMetric):
    """Checks a list of objects that the engine has suppressed."""

    detector: Detector
    frame: Frame | None

    evidence = (SOURCE_OUTPUT,)

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        if problem := _malformed(expected, actual, self.detector):
            return MetricState.of(problem)
        head, state = self.detector, MetricState()
        for index, output in enumerate(expected[SOURCE_OUTPUT]):
            listed = _ObjectList.of(actual, index)
            audit = _Audit(output, listed, head, self.frame, tolerance)
            missing = audit.missing()
            lost_by_class = Counter(audit.anchors.labels[missing[audit.belongs_in_list(missing)]].tolist())
            wanted_by_class = Counter(expected[LABELS][index, : int(expected[COUNT][index])].tolist())
            for label, total in (wanted_by_class | lost_by_class).items():
                state.count_group(f"class {label}", total - lost_by_class[label], total)
            lost = lost_by_class.total()
            doubled, unknown = audit.doubled(), len(listed.scores) - len(audit.matches)
            objects = max(lost, int(expected[COUNT][index]))
            state.answer("found", objects - lost, objects)
            state.answer("real", len(listed.scores) - doubled - unknown, len(listed.scores))
            state.add(audit.errors())
            if LIMITED not in self.outputs:
                continue
            limited = int(actual[LIMITED][index])
            if lost or doubled:
                for bit in _LIMITS_THAT_SPOIL_A_LIST:
                    state.counts[f"limit {bit}"] += bool(limited & bit)
            elif not audit.allows(limited, overflows=bool(missing.size)):
                state.differences.append(Comparison(LIMITED, f"is {limited} instead of {expected[LIMITED][index]}"))
        if head.prototypes:
            state.add(MetricState.of(difference(PROTOTYPES, expected[PROTOTYPES], actual[PROTOTYPES])))
        return state

    def summary(self, state: MetricState) -> str:
        (matched, total), (real, listed) = (state.answers.get(kind, (0, 0)) for kind in ("found", "real"))
        text = f"{matched:.0f} of {total:.0f} objects" if total else "no object in the source model's outputs"
        if listed > real:
            text += f", and {listed - real:.0f} that the source model does not give"
        if limited := sum(bit for bit in _LIMITS_THAT_SPOIL_A_LIST if state.counts.get(f"limit {bit}")):
            text += f"; suppression reached a limit, so {processing.describe_limits(limited)}"
        return text

    def figures(self, state: MetricState) -> Mapping[str, float]:
        return {**super().figures(state), "detections": int(state.answers.get("found", (0, 0))[1])}


def _malformed(expected: Arrays, actual: Arrays, head: Detector) -> Comparison | None:
    for name in actual:
        if actual[name].shape != expected[name].shape:
            return Comparison(name, f"has shape {actual[name].shape}, not {expected[name].shape}")
    counts = actual[COUNT]
    if ((counts < 0) | (counts > head.max_detections)).any():
        return Comparison(COUNT, f"is not between 0 and {head.max_detections}")
    if (np.diff(actual[SCORES]) > 0).any():
        return Comparison(SCORES, "is not in falling order")
    spare = np.arange(head.max_detections) >= counts[:, None]
    filled = any(actual[name][spare].any() for name in (BOXES, SCORES, EXTRAS) if name in actual)
    if filled or (actual[LABELS][spare] != processing.NO_LABEL).any():
        return Comparison(COUNT, "is less than the number of rows that are filled")
    return None


@dataclass(frozen=True)
class _ObjectList:
    """Holds the rows of the engine's outputs that are one image's objects."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    extras: np.ndarray

    @staticmethod
    def of(outputs: Arrays, image: int) -> _ObjectList:
        count = int(outputs[COUNT][image])
        boxes, scores, labels = (outputs[name][image, :count] for name in (BOXES, SCORES, LABELS))
        extras = outputs[EXTRAS][image, :count] if EXTRAS in outputs else np.zeros((count, 0))
        return _ObjectList(boxes, scores, labels, extras)


class _Audit:
    """Compares one image's list with the source model's candidates for that image."""

    def __init__(
        self, output: np.ndarray, listed: _ObjectList, head: Detector, frame: Frame | None, tolerance: Tolerance
    ) -> None:
        self.listed, self.head, self.tolerance = listed, head, tolerance
        self.anchors = anchors = Anchors.above(output, head, head.score - float(self._allowed(head.score)))
        self.boxes = host_processing.in_frame(anchors.corners, head, frame)
        sizes = np.abs(anchors.corners[:, 2:] - anchors.corners[:, :2])
        # Rounding moves an edge by a share of the box's size, and by a share of its distance from the origin.
        extent = sizes + np.abs(anchors.corners).max(axis=1, keepdims=True, initial=0) / 8
        share = (
            tolerance.max_error if "max_error" in tolerance.asked else min(tolerance.max_error, 1 - tolerance.box_iou)
        )
        self.reach = np.tile(extent * host_processing.pixel_size(head, frame) * share / 2, 2) + 1e-12
        self.tie = tolerance.score_tie
        self.margins = extent * self.tie / 2
        self.extras = host_processing.extras_in_frame(anchors.extras, head, frame)
        self.extras_scale = self._extras_scale(extent * host_processing.pixel_size(head, frame))
        # For each row that is a candidate: the anchors that it may be, likeliest first.
        self.matches = {row: alike for row in range(len(listed.scores)) if (alike := self._match(row)).size}
        self.rows = np.array(list(self.matches), int)
        self.best = np.array([alike[0] for alike in self.matches.values()], int)
        self.wanted_scores = anchors.by_class[self.best, listed.labels[self.rows]]
        self.score_noise = float(np.abs(self.wanted_scores - listed.scores[self.rows]).max(initial=0))

    def _extras_scale(self, extent: np.ndarray) -> np.ndarray:
        """Returns what an error in each anchor's further values is measured against."""
        if self.head.kpt_shape:
            points, values = self.head.kpt_shape
            keypoints = self.extras.reshape(-1, points, values)
            scale = np.full_like(keypoints, max(1.0, magnitude(keypoints[..., 2:])))
            # As for an edge: the box's size, and a share of the distance from the origin.
            scale[..., :2] = np.maximum(extent[:, None], np.abs(keypoints[..., :2]) / 8) + 1e-12
            return scale.reshape(self.extras.shape)
        return np.full_like(self.extras, 1.0 if self.head.rotated else magnitude(self.extras))

    def _allowed(self, scores: np.ndarray | float) -> np.ndarray:
        """Returns the largest error of a score that is no fault."""
        share = 1 if "max_error" in self.tolerance.asked else 1 - self.tolerance.score_kept
        return np.minimum(self.tolerance.max_error, share * np.asarray(scores))

    def _doubt(self, scores: np.ndarray) -> np.ndarray:
        """Returns how far a score outside the list may have moved: little, if those in it have moved little."""
        return np.minimum(self._allowed(scores), self.tie + 2 * self.score_noise)

    def _match(self, row: int) -> np.ndarray:
        box, score, label, anchors = (
            self.listed.boxes[row],
            self.listed.scores[row],
            self.listed.labels[row],
            self.anchors,
        )
        if not 0 <= label < self.head.classes or score < np.float32(self.head.score):
            return np.zeros(0, int)
        near = np.flatnonzero(np.abs(self.boxes[:, 0] - box[0]) <= self.reach[:, 0])
        class_scores, allowed = anchors.by_class[near, label], self._allowed(anchors.scores[near]) + 1e-12
        parts = [
            (np.abs(self.boxes[near] - box) / self.reach[near]).max(axis=1, initial=0),
            np.abs(class_scores - score) / allowed,
            (anchors.scores[near] - class_scores) / (2 * allowed),
        ]
        errors = np.max(parts, axis=0)
        near, errors = near[errors <= 1], errors[errors <= 1]
        # Anchors with nearly one box and score may still differ in their further values, which tells them apart.
        unlike = np.abs(self.extras[near] - self.listed.extras[row]) / self.extras_scale[near]
        errors = np.maximum(errors, unlike.max(axis=1, initial=0) / self.tolerance.max_error)
        order = np.argsort(errors, kind="stable")
        return near[order[errors[order] <= 2 * errors.min(initial=np.inf) + 0.01]]

    def _overlap(self, anchor: int, others: np.ndarray, sign: int) -> np.ndarray:
        """Returns the most (sign 1) or least (-1) that rounding can make of these overlaps."""
        corners, margins = self.anchors.corners, self.margins[anchor] + self.margins[others]
        if not self.head.rotated:
            return host_processing.upright_overlap(corners[anchor], corners[others], sign * margins)
        # ProbIoU falls by about as much as a box moves, in units of its shorter side.
        sides = (corners[others, 2:] - corners[others, :2] + corners[anchor, 2:] - corners[anchor, :2]).min(axis=1) / 2
        doubt = margins.max(axis=1) / np.maximum(sides, 1e-12)
        return host_processing.rotated_overlap(self.anchors, anchor, others) + sign * doubt

    def missing(self) -> np.ndarray:
        """Returns the anchors of clear objects that are neither in the list nor under a box that is."""
        anchors, listed, head = self.anchors, self.listed, self.head
        doubt = self._doubt(anchors.scores)
        left = np.flatnonzero(anchors.scores - doubt > head.score)
        left = np.setdiff1d(left, np.concatenate([left[:0], *self.matches.values()]))
        for row, alike in self.matches.items():
            under = anchors.scores[left] - doubt[left] <= listed.scores[row]
            if head.per_class:
                under &= anchors.by_class[left, listed.labels[row]] >= anchors.scores[left] - 2 * doubt[left]
            under[under] = np.max([self._overlap(anchor, left[under], 1) for anchor in alike[:8]], axis=0) > head.iou
            left = left[~under]
        return left[host_processing.suppress(anchors.take(left), head, head.max_detections)]

    def belongs_in_list(self, anchors: np.ndarray) -> np.ndarray:
        """Returns whether there is a row for each: a free one, or one whose object is clearly fainter."""
        scores = self.anchors.scores[anchors]
        is_full = len(self.listed.scores) == self.head.max_detections
        return scores - self._doubt(scores) > (self.listed.scores[-1] if is_full else self.head.score)

    def doubled(self) -> int:
        """Counts the boxes in the list that a better one in it clearly overlaps."""
        rows, listed, count = self.rows, self.listed, 0
        for place, row in enumerate(rows):
            clash = self._overlap(self.best[place], self.best[:place], -1) > self.head.iou
            if not self.head.rotated:
                # Boxes that the frame's edge has cut may be any of several anchors, so what shows must overlap too.
                clash &= host_processing.upright_overlap(listed.boxes[row], listed.boxes[rows[:place]]) > self.head.iou
            count += bool(
                (clash & ((listed.labels[rows[:place]] == listed.labels[row]) | (not self.head.per_class))).any()
            )
        return count

    def errors(self) -> MetricState:
        boxes, listed = self.boxes[self.best], self.listed
        differences = [
            difference(BOXES, boxes, listed.boxes[self.rows], magnitude(boxes)),
            difference(SCORES, self.wanted_scores, listed.scores[self.rows], 1.0),
        ]
        if self.head.extras:
            reference, scale = self.extras[self.best], self.extras_scale[self.best]
            differences.append(difference(EXTRAS, reference, listed.extras[self.rows], scale))
        return MetricState.of(*differences)

    def allows(self, limited: int, *, overflows: bool) -> bool:
        """Returns whether the engine's `limited` can be true. `overflows` says that clear objects found no row."""
        if limited & processing.TOO_MANY_DETECTIONS and len(self.listed.scores) < self.head.max_detections:
            return False
        if limited & processing.TOO_MANY_CANDIDATES and len(self.anchors.scores) <= self.head.max_detections:
            return False
        return bool(limited) or not overflows


@dataclass(frozen=True)
class TopKMetric(ClassificationMetric):
    """Checks the best classes that the engine lists."""

    ranking: Ranking | None = None

    evidence = (SOURCE_OUTPUT,)

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        """The engine's scores take the place of the source model's for those classes, and are judged as any are."""
        assert self.ranking
        reference, labels = host_processing.class_scores(expected[SOURCE_OUTPUT], self.ranking), actual[LABELS]
        if labels.min() < 0 or labels.max() >= self.ranking.classes or (np.diff(np.sort(labels)) == 0).any():
            return MetricState.of(
                Comparison(LABELS, f"does not hold distinct classes from 0 to {self.ranking.classes - 1}")
            )
        if (np.diff(actual[SCORES]) > 0).any():
            return MetricState.of(Comparison(SCORES, "is not in falling order"))
        # A class that is not listed can have scored no more than the last that is.
        completed = np.minimum(reference, np.nextafter(actual[SCORES][:, -1:], -np.inf))
        np.put_along_axis(completed, labels, actual[SCORES], axis=1)
        chances = bool(reference.min() >= 0 and reference.max() <= 1)
        whole = ClassificationMetric((SCORES,), SCORES, probabilities=chances, scale=magnitude(reference))
        return whole.count_batch({SCORES: reference}, {SCORES: completed}, feeds, tolerance)
