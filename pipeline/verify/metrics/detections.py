"""Checks a detector by decoding its outputs into objects. Each side must have the other's, in any order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision.boxes import Boxes, overlap
from pipeline.verify.metrics.base import LEAST_ANSWERS, Metric, MetricState, OutputContext, OutputSamples
from pipeline.verify.metrics.detector_heads import BoxesAndScoresHead, DetectorHead, NmsOutputHead, YoloHead, find_head
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import SquaredErrors, Tolerance, difference, magnitude, sum_of_squares

CONFIDENT = 0.35  # a detection this sure is an object
_SURE_QUERY = 0.6
_SAME_OBJECT_IOU = 0.5
_LEAST_PIXELS = 16  # boxes with a larger coordinate are in pixels, and not in fractions of the image
_MOST_OBJECTS = 100  # in one image


@dataclass(frozen=True)
class DetectionMetric(Metric):
    """Compares a detector's outputs as objects, and element by element where their order is fixed."""

    head: DetectorHead
    ending: OutputOrigin
    confident: float
    scales: Mapping[str, float]  # of each part that has units of its own

    task = "detections"
    limits = ("min_agreement", "labels")

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        if (head := find_head(output, context)) is None:
            return None
        group = [member for member in (output, *context.others) if member.name in head.outputs]
        cases = [{member.name: member.values[index] for member in group} for index in range(len(output.values))]
        ending = max((member.ending for member in group), key=lambda member: (member.sorted, member.min_score))
        confident, scales = CONFIDENT, {member.name: magnitude(*member.values) for member in group}
        if isinstance(head, YoloHead):
            rows = [head.rows(case) for case in cases]
            scales = {
                part: magnitude(*(table[..., at] for table in rows))
                for part, at in head.parts(rows[0].shape[2]).items()
            }
        if isinstance(head, NmsOutputHead) or ending.sorted:
            # Rows in an order of their own can only be compared as objects, so faint ones must do if none is sure.
            best = max(
                (float(boxes.scores[0]) for case in cases for boxes in head.decode(case, 1e-6) if len(boxes)),
                default=1.0,
            )
            confident = CONFIDENT if best >= CONFIDENT else best / 2
        return cls(head.outputs, head, ending, confident, scales, guessed=not _is_clearly_a_head(head, group, scales))

    @property
    def compares_every_element(self) -> bool:
        return self._in_order

    @property
    def any_length(self) -> bool:
        return isinstance(self.head, NmsOutputHead)

    @property
    def _in_order(self) -> bool:
        return not self.any_length and not self.ending.sorted

    @property
    def _has_queries(self) -> bool:
        """Returns whether the head has object queries, as DETR has.

        They compete for the objects, so rounding can change an unsure one altogether.
        """
        return isinstance(self.head, BoxesAndScoresHead) and self.head.activation != "none"

    def objects(self, candidates: Boxes, least: float) -> Boxes:
        """Returns the objects among the candidates that score `least` or more."""
        sure = candidates.take(candidates.scores >= least)
        return sure if self.any_length else sure.suppressed(_SAME_OBJECT_IOU, _MOST_OBJECTS)

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        state = self._errors(expected, actual) if self._in_order else MetricState()
        least, pairs = self.confident * tolerance.score_kept, list[np.ndarray]()
        try:
            images = list(zip(self.head.decode(expected, least), self.head.decode(actual, least), strict=True))
        except (ValueError, IndexError):  # lists may have any length, but the outputs of one list must agree on it
            state.answer("found", 0, 1)
            return state
        for expected_boxes, actual_boxes in images:
            for kind, boxes, other_boxes in (
                ("found", expected_boxes, actual_boxes),
                ("real", actual_boxes, expected_boxes),
            ):
                objects = self.objects(boxes, self.confident)
                matches = list(self.matches(objects, other_boxes, tolerance))
                state.answer(kind, sum(outcome != "lost" for outcome, _ in matches), len(objects))
                template = "class {}" if kind == "found" else "its reports of class {}"
                state.count_groups(
                    template, objects.labels, np.array([outcome != "lost" for outcome, _ in matches], bool)
                )
                state.counts["rivals"] += sum(outcome == "rival" for outcome, _ in matches)
                pairs += [pair for _, pair in matches if pair is not None and kind == "found"]
        if not self._in_order and pairs:
            state.add(self._errors_of_pairs(np.array(pairs)))
        return state

    def matches(self, objects: Boxes, others: Boxes, tolerance: Tolerance) -> Iterator[tuple[str, np.ndarray | None]]:
        """Yields what became of each object on the other side, with both sides' box and score if it is there."""
        cut = max(others.cut, self.ending.min_score)
        near_cut = cut * (1 + tolerance.score_tie)
        for box, score, label in zip(objects.corners, objects.scores, objects.labels, strict=True):
            alike = others.take((others.labels == label) & (others.scores >= score * tolerance.score_kept))
            overlaps = overlap(box, alike.corners, tolerance.corner_rounding * float(np.abs(box).max()))
            if (close := np.flatnonzero(overlaps >= tolerance.box_iou)).size:
                best = close[np.argmin(1 - overlaps[close] + np.abs(alike.scores[close] - score))]
                yield "same", np.array([[*box, score], [*alike.corners[best], alike.scores[best]]])
            elif score <= near_cut:
                yield "cut", None
            elif (self.any_length or self._has_queries) and overlaps.max(initial=0) >= self.ending.max_overlap - 0.05:
                yield "rival", None  # the other of two boxes for one object has won
            elif self._has_queries and score < _SURE_QUERY:
                yield "rival", None
            else:
                yield "lost", None

    def _errors(self, expected: Arrays, actual: Arrays) -> MetricState:
        head = self.head
        if isinstance(head, BoxesAndScoresHead):
            state = MetricState.of(
                *(difference(output, expected[output], actual[output], self.scales[output]) for output in self.outputs)
            )
            if head.activation == "none":  # beside a background of nearly 1, the classes would not show
                state.squares[self.outputs[1], "scores"] = _squares(head.scores(expected), head.scores(actual))
            else:
                state.squares = {
                    (output, ""): _squares(*_without_outlier_queries(expected[output], actual[output]))
                    for output in self.outputs
                }
            return state
        assert isinstance(head, YoloHead)
        (name,), expected_rows, actual_rows = self.outputs, head.rows(expected), head.rows(actual)
        parts, scale = head.parts(expected_rows.shape[2]), np.ones(expected_rows.shape[2], np.float32)
        for part, columns in parts.items():
            scale[columns] = self.scales[part]
        whole = difference(name, expected[name], actual[name], scale if head.in_rows else scale[:, None])
        return MetricState(
            [whole],
            {
                (name, part): _squares(expected_rows[..., columns], actual_rows[..., columns])
                for part, columns in parts.items()
            },
        )

    def _errors_of_pairs(self, pairs: np.ndarray) -> MetricState:
        name, boxes = self.outputs[0], magnitude(pairs[:, 0, :4])
        scale = np.array([*[boxes] * 4, magnitude(pairs[:, 0, 4])], np.float32)
        return MetricState.of(difference(name, pairs[:, 0], pairs[:, 1], scale))

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        rivals, total = state.counts["rivals"], sum(total for _, total in state.answers.values())
        may_change = total * (1 - (tolerance.min_agreement or 0))
        if rivals > max(min(2 + 0.1 * total, total - 1), may_change):
            return f"moves its boxes: {rivals:.0f} of {total:.0f} have no counterpart at IoU {tolerance.box_iou:g}"
        return super().problem(state, tolerance)

    def slack(self, tolerance: Tolerance) -> float:
        return tolerance.detector_slack

    def max_limit(self, tolerance: Tolerance) -> float:
        """Returns the limit on the error of any one element.

        A query that finds no object may put its box anywhere, so no single element of such a head is bounded.
        """
        free = (self._has_queries or not self._in_order) and "max_error" not in tolerance.asked
        return math.inf if free else super().max_limit(tolerance)

    def pools_errors(self, tolerance: Tolerance) -> bool:
        return True  # in an image without objects, all scores are noise

    def summary(self, state: MetricState) -> str:
        (found_count, expected_count), (real_count, actual_count) = (
            state.answers.get(kind, (0, 0)) for kind in ("found", "real")
        )
        noun = "objects" if self.confident == CONFIDENT else "faint candidates"
        extra = (
            f", and {actual_count - real_count:.0f} that the source model does not see"
            if actual_count > real_count
            else ""
        )
        return (
            f"{found_count:.0f} of {expected_count:.0f} {noun}"
            if expected_count
            else "no object in the source model's outputs"
        ) + extra

    def figures(self, state: MetricState) -> Mapping[str, float]:
        (found_count, expected_count), (real_count, actual_count) = (
            state.answers.get(kind, (0, 0)) for kind in ("found", "real")
        )
        count = {"detections": int(expected_count) if self.confident == CONFIDENT else 0}
        return count | (
            {"detections_matched": (found_count + real_count) / (expected_count + actual_count)}
            if expected_count + actual_count
            else {}
        )

    def caveat(self, state: MetricState) -> str | None:
        return None if self.figures(state)["detections"] else "the source model finds no object in these inputs"

    def shortfall(self, state: MetricState) -> str | None:
        objects = int(self.figures(state)["detections"])
        if objects >= LEAST_ANSWERS:
            return None
        return f"the check saw only {objects} of the {LEAST_ANSWERS} objects that it needs"


def _is_clearly_a_head(head: DetectorHead, outputs: Sequence[OutputSamples], scales: Mapping[str, float]) -> bool:
    """Returns whether more than shapes says so: a list of objects, boxes in pixels beside scores, or their name."""
    if isinstance(head, NmsOutputHead) or any(output.ending.sorted or output.named("box") for output in outputs):
        return True
    return isinstance(head, YoloHead) and scales["boxes"] >= _LEAST_PIXELS


def _squares(expected: np.ndarray, actual: np.ndarray) -> SquaredErrors:
    return SquaredErrors(sum_of_squares(actual - expected), sum_of_squares(expected), expected.size)


def _without_outlier_queries(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both sides without the tenth of the queries that moved most.

    Queries compete, so rounding sends a few far away.
    """
    expected, actual = (side.reshape(-1, side.shape[-1]) for side in (expected, actual))
    kept = np.argsort(np.abs(actual - expected).max(axis=1))[: len(expected) - len(expected) // 10]
    return expected[kept], actual[kept]
