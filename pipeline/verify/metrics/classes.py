"""Checks that a classifier picks the same class, unless the source model itself can barely tell the two apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import LEAST_ANSWERS, Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.groups import LEAST_EXAMPLES
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, magnitude, mismatches

SCORING_OPS = frozenset({"Gemm", "MatMul", "FusedGemm", "Einsum", "Conv"})
SOFTMAXES = frozenset({"Softmax", "LogSoftmax"})
_SCORE_NAMES = "logit|prob|class|score"
_FEW_CLASSES = 16  # so few that one sample's scores say little of how far apart scores usually are
_ROUNDING = 1 / 8  # of a tie's width, for the score's own size: a few units in its last place
_LEAST_PROBABILITY = 1e-7
_MOST_REGRESSED = 32  # exporters name a regression head's output "logits" too, but it has few columns
_ENOUGH_CLASSES = 10
_OFF_CENTRE = 0.25  # the mean of a row, in standard deviations of its columns


@dataclass(frozen=True)
class ClassificationMetric(Metric):
    """Reads scores, labels, both, or the values and indices of a TopK."""

    scores: str | None = None
    labels: str | None = None
    ranked: bool = False
    probabilities: bool = False
    scale: float = 1.0
    usual_lead: float = 0.0
    flags: bool = False  # each score comes from a Sigmoid, so it is also a yes or a no of its own
    like_regression: bool = False  # the columns look more like quantities than like the scores of classes
    lone_number: bool = False  # there is one column, and it is no probability

    task = "classes"
    limits: ClassVar[tuple[str, ...]] = ("min_agreement", "labels")
    answer: ClassVar[str] = "same top-1 on {same} of {total}"

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        for other in context.others:
            values, indices = (output, other) if output.is_float else (other, output)
            if output.ending.op == "TopK" and other.ending == output.ending and _is_ranking(values, indices):
                scale = magnitude(*values.values)
                return cls((values.name, indices.name), values.name, indices.name, ranked=True, scale=scale)
        if output.is_float:
            labels = next((other for other in context.others if _is_argmax(other, output)), None)
            return cls._of_scores(output, labels, context) if cls._are_scores(output, context) else None
        for other in context.others:
            if other.is_float and _is_argmax(output, other) and cls._are_scores(other, context):
                return cls._of_scores(other, output, context)
        return cls((output.name,), labels=output.name) if cls._are_labels(output, context) else None

    @staticmethod
    def _are_scores(output: OutputSamples, context: OutputContext) -> bool:
        shape, ending = output.shape, output.ending
        if not shape or any(size != 1 for size in shape[2:]) or not output.values[0].size:
            return False
        if context.declared:
            return True
        if len(shape) == 1 or shape[1] == 1:
            return len(shape) == 2 and (ending.op == "Sigmoid" or output.named("logit"))
        scored = ending.op in SCORING_OPS | SOFTMAXES | {"Sigmoid"} or ending.pooled == "Conv"
        return scored or output.named(_SCORE_NAMES) or output.sums_to_one(1)

    @staticmethod
    def _are_labels(output: OutputSamples, context: OutputContext) -> bool:
        return all(size == 1 for size in output.shape[1:]) and (context.declared or output.ending.op == "ArgMax")

    @classmethod
    def _of_scores(cls, scores: OutputSamples, labels: OutputSamples | None, context: OutputContext) -> Metric:
        names = (scores.name, labels.name) if labels else (scores.name,)
        chances = scores.within(0, 1) and (scores.ending.op in ("Softmax", "Sigmoid") or cls._sum_to_one(scores))
        metric = cls(names, scores.name, labels.name if labels else None, probabilities=chances)
        width, op = metric.rows(scores.values[0]).shape[1], scores.ending.op
        is_known = labels or op in SOFTMAXES | {"Sigmoid"} or (scores.named("logit") and width > _MOST_REGRESSED)
        flags = chances and op == "Sigmoid" and max(scores.shape[1:], default=1) > 1
        metric = replace(metric, scale=magnitude(*scores.values), flags=flags, guessed=not is_known)
        metric = replace(metric, like_regression=not chances and _is_like_regression(scores, context))
        metric = replace(metric, lone_number=not chances and scores.shape[1:] == (1,))
        if width > _FEW_CLASSES:
            return metric
        leads = np.concatenate([_lead(metric._logits(metric.rows(array))) for array in scores.values])
        return replace(metric, usual_lead=float(np.median(leads)))

    @classmethod
    def _sum_to_one(cls, scores: OutputSamples) -> bool:
        return scores.sums_to_one(min(1, len(scores.shape) - 1))

    def rows(self, scores: np.ndarray) -> np.ndarray:
        """Returns the scores with a row for each answer.

        A lone score is for the second of two classes.
        """
        rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
        return rows if rows.shape[1] > 1 else np.hstack([(1 if self.probabilities else 0) - rows, rows])

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(rows, _LEAST_PROBABILITY)) if self.probabilities else rows

    def predictions(self, outputs: Arrays) -> np.ndarray:
        """Returns the best class of each answer."""
        if self.labels:
            labels = outputs[self.labels].astype(np.int64)
            return (labels[..., 0] if self.ranked else labels).reshape(-1)
        return self.rows(outputs[self.outputs[0]]).argmax(axis=1)

    def class_count(self, outputs: Arrays) -> int | None:
        """Returns the number of classes, or None if the outputs do not show it."""
        return self.rows(outputs[self.scores]).shape[1] if self.scores and not self.ranked else None

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        name = self.outputs[0]
        pair, ignored = (expected[name], actual[name]), expected.get(ignored_key(name))
        state = MetricState.of(difference(name, *pair, self.scale) if self.scores else mismatches(name, *pair, 1.0))
        if ignored is not None and self.scores and not self.ranked:  # what is ignored must not win
            expected, actual = (side | {name: np.where(ignored, -np.inf, side[name])} for side in (expected, actual))
        best, picked = self.predictions(expected), self.predictions(actual)
        same = best == picked
        counted = np.ones_like(same) if ignored is None else ~ignored.reshape(len(same), -1).all(axis=1)
        if self.ranked:
            close = self._ranks_hold(expected, actual, tolerance)
        elif self.scores:
            expected_rows, actual_rows = self.rows(expected[name]), self.rows(actual[name])
            close, changed = (
                same.copy(),
                np.flatnonzero(counted & ~same & (picked >= 0) & (picked < expected_rows.shape[1])),
            )
            close[changed] = self._tied(expected_rows[changed], picked[changed], tolerance)
            rank = (actual_rows > np.take_along_axis(actual_rows, expected_rows.argmax(axis=1)[:, None], axis=1)).sum(
                axis=1
            )
            state.counts["top5"] = int((rank < 5)[counted].sum())
            state.lowest["classes"] = expected_rows.shape[1]
            if self.flags:
                _count_flags(state, expected_rows[counted], actual_rows[counted], tolerance)
        else:
            close = same
        state.counts["same"] = int((same & close)[counted].sum())
        state.answer("top-1", int(close[counted].sum()), int(counted.sum()))
        state.count_groups("class {}", best[counted], close[counted])
        if state.lowest.get("classes", 0) <= _FEW_CLASSES:  # false alarms of a rare class are few among all answers
            state.count_groups("its reports of class {}", picked[counted], close[counted])
        return state

    def _tied(self, rows: np.ndarray, picked: np.ndarray, tolerance: Tolerance) -> np.ndarray:
        logits = self._logits(rows)
        widths = tie_widths(logits, tolerance, self.usual_lead, of_probabilities=self.probabilities)
        return logits.max(axis=1, initial=-np.inf) - logits[np.arange(len(rows)), picked] <= widths

    def _ranks_hold(self, expected: Arrays, actual: Arrays, tolerance: Tolerance) -> np.ndarray:
        """Returns whether each row of a TopK keeps its ranking.

        Each index must have had its place's score in the source too, or be one that just missed the list.
        """
        values, expected_indices, actual_indices = (
            array.reshape(-1, array.shape[-1])
            for array in (expected[self.outputs[0]], expected[self.outputs[1]], actual[self.outputs[1]])
        )
        holds = (expected_indices == actual_indices).all(axis=1)
        for row in np.flatnonzero(~holds):
            source_scores = dict(zip(expected_indices[row].tolist(), values[row].tolist(), strict=True))
            gaps = np.abs(
                [source_scores.get(index, values[row, -1]) for index in actual_indices[row].tolist()] - values[row]
            )
            new_entries = sum(index not in source_scores for index in actual_indices[row].tolist())
            holds[row] = gaps.max() <= tolerance.tie * magnitude(values[row]) and new_entries <= len(source_scores) // 2
        return holds

    def least_agreement(self, tolerance: Tolerance) -> float | None:
        least = tolerance.min_agreement
        if self.scores or least is None or "min_agreement" in tolerance.asked:
            return least
        return min(least, 1 - tolerance.mismatches)  # labels alone do not show which changes are ties

    def slack(self, tolerance: Tolerance) -> float:
        return tolerance.detector_slack if self.probabilities else 1.0

    def summary(self, state: MetricState) -> str:
        (agreed, total), same = state.answers.get("top-1", (0, 0)), state.counts["same"]
        if self.guessed and (self.like_regression or self.lone_number):
            # These may well be quantities, which have no top-1. It is only mentioned where it can fail the check.
            change = f", and another {'sign' if self.lone_number else 'largest column'} on {total - agreed:.0f}"
            return f"max error {state.max_error:.2g} on {total:.0f} rows{change if agreed < total else ''}"
        text = self.answer.format(same=int(same), total=int(total)) + near_ties_note(agreed - same)
        kept, flags = state.answers.get("flags", (0, 0))
        return f"{text}, and {kept:.0f} of {flags:.0f} flags" if kept < flags else text

    def shortfall(self, state: MetricState) -> str | None:
        """Asks for every class of a model that has two or three, and otherwise for half of them, up to ten."""
        name, answers = self.outputs[0], int(state.answers.get("top-1", (0, 0))[1])
        if answers < LEAST_ANSWERS:
            return f"the check saw only {answers} of the {LEAST_ANSWERS} answers that it needs in '{name}'"
        if self.guessed and self.like_regression:  # one quantity may be the largest in every row
            return None
        classes = int(state.lowest.get("classes", 2))  # labels alone do not show how many there are
        needed = max(min(classes, 3), min((classes + 1) // 2, _ENOUGH_CLASSES))
        least, prefix = LEAST_EXAMPLES if classes <= _FEW_CLASSES else 1, "flag " if self.flags else "class "
        seen = sum(group.startswith(prefix) and total >= least for group, (_, total) in state.groups.items())
        if seen >= needed:
            return None
        often = f" at least {least} times" if least > 1 else ""
        return f"the check saw only {seen} of the classes of '{name}'{often}, and needs {needed}"

    def figures(self, state: MetricState) -> Mapping[str, float]:
        total = state.answers.get("top-1", (0, 0))[1]
        count_names = {"top1_agreement": "same"} | ({"top5_agreement": "top5"} if "top5" in state.counts else {})
        return {name: state.counts[count] / total for name, count in count_names.items() if total}


def tie_widths(
    logits: np.ndarray, tolerance: Tolerance, usual_lead: float = 0.0, *, of_probabilities: bool = False
) -> np.ndarray:
    """Returns how far under each row's best logit another may be, and still be a near tie."""
    size = np.abs(logits.max(axis=1, initial=-np.inf)) + of_probabilities
    return tolerance.tie * (np.maximum(_lead(logits), usual_lead) + _ROUNDING * size)


def near_ties_note(count: float) -> str:
    """Returns the end of a summary that says how many changed answers were excused, or nothing if none were."""
    return f" ({count:.0f} more {'is a near tie' if count == 1 else 'are near ties'})" if count > 0 else ""


def _is_like_regression(scores: OutputSamples, context: OutputContext) -> bool:
    """Tells whether an output is a few quantities predicted from a table, to judge by its name and its values.

    Training through a softmax lowers the other logits as it raises one, so a row of logits has a mean near or under 0.
    """
    if len(scores.shape) != 2 or scores.shape[1] > _MOST_REGRESSED or scores.named(_SCORE_NAMES):
        return False
    if any(array.ndim > 3 for array in context.feeds.values()) or len({array.shape[1] for array in scores.values}) > 1:
        return False
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in scores.values]).astype(np.float64)
    rows = rows[np.isfinite(rows).all(axis=1)]
    return bool(len(rows) and np.median(rows.mean(axis=1) - _OFF_CENTRE * rows.std(axis=1)) > 0)


def _lead(logits: np.ndarray) -> np.ndarray:
    """Returns how far each row's winner is ahead of a typical score, among the classes that are not masked out."""
    if not len(logits):
        return np.zeros(0)
    if np.isfinite(logits).all():
        return logits.max(axis=1) - np.median(logits, axis=1)
    return logits.max(axis=1) - np.nanmedian(np.where(np.isfinite(logits), logits, np.nan), axis=1)


def _count_flags(state: MetricState, expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> None:
    """Counts each probability as a yes or a no. One that the source model puts nearly at a half may go either way."""
    expected_flags, actual_flags = expected > 0.5, actual > 0.5
    kept = (expected_flags == actual_flags) | (np.abs(expected - 0.5) <= tolerance.tie)
    state.answer("flags", int(kept.sum()), kept.size)
    state.count_flags(expected_flags, actual_flags, kept)


def _is_ranking(values: OutputSamples, indices: OutputSamples) -> bool:
    if (
        not values.is_float
        or indices.is_float
        or values.shape != indices.shape
        or not (values.shape and values.values[0].size)
    ):
        return False
    steps = np.diff(values.values[0])
    return bool((steps <= 0).all() or (steps >= 0).all())  # else the TopK ran along another axis


def _is_argmax(labels: OutputSamples, scores: OutputSamples) -> bool:
    if labels.is_float or labels.ending.op != "ArgMax" or len(scores.shape) < 2 or not scores.values[0].size:
        return False
    pairs = zip(labels.values, scores.values, strict=True)
    return all(np.array_equal(indices.reshape(-1), array.argmax(axis=-1).reshape(-1)) for indices, array in pairs)
