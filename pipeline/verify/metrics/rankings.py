"""Checks that a reranker's scores put the samples in the same order, whichever batch each was in."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import LEAST_ANSWERS, Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.classes import SOFTMAXES, near_ties_note
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, magnitude

_LEAST_CLEAR_PAIRS = 100
_FAR = 1 / 3  # of the range of all scores; in a crowd of like scores, a small error passes many samples
_PROBABILITY_RANGE = (1e-6, 1 - 2e-3)  # fp16 tells no probabilities apart that are nearer to 0 or 1


@dataclass(frozen=True)
class RankingMetric(Metric):
    """Compares the order of every pair of samples."""

    scale: float = 1.0
    probabilities: bool = False

    task = "rankings"
    inferred = False
    limits = ("min_agreement",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        if not output.is_float or not output.values[0].size or not output.shape:
            return None
        if output.shape[1:] not in ((), (1,), (2,)) or not (context.declared or output.named("logit|score")):
            return None
        probabilities = output.ending.op in SOFTMAXES | {"Sigmoid"} and output.within(0, 1)
        return cls((output.name,), magnitude(*output.values), probabilities)

    def _relevance(self, output: np.ndarray) -> np.ndarray:
        """Returns a logit for each sample. Of two columns, the second stands for relevant."""
        rows = output.reshape(len(output), -1).astype(np.float64)
        if self.probabilities:
            chances = rows[:, -1].clip(*_PROBABILITY_RANGE)
            return np.log(chances / (1 - chances))
        return rows[:, 0] if rows.shape[1] == 1 else rows[:, 1] - rows[:, 0]

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        state = MetricState.of(difference(name, expected[name], actual[name], self.scale))
        scores = np.stack([self._relevance(expected[name]), self._relevance(actual[name])])
        ignored = expected.get(ignored_key(name))
        state.sample_scores.append(scores if ignored is None else scores[:, ~ignored.reshape(len(ignored), -1).any(1)])
        return state

    def count_across_batches(self, state: MetricState, tolerance: Tolerance) -> None:
        expected, actual = np.concatenate(state.sample_scores, axis=1)
        if len(expected) < 2:
            return
        spread, pairs = float(np.ptp(expected)), len(expected) * (len(expected) - 1) // 2
        width = tolerance.tie * (spread / 2 + magnitude(expected) / 4)
        clear_pairs, overtaken = _pairs_with_lower_samples(expected, actual, width)
        state.counts["clear_pairs"] = clear_pairs
        state.counts["same"] = pairs - int(_pairs_with_lower_samples(expected, actual, 0)[1].sum())
        state.answer("pairs", pairs - int(overtaken.sum()), pairs)
        swaps = overtaken + _pairs_with_lower_samples(-expected, -actual, width)[1]
        state.counts["most_places"] = int(swaps[np.abs(actual - expected) > _FAR * spread].max(initial=0))

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        if problem := super().problem(state, tolerance):
            return problem
        places, samples = state.counts["most_places"], _samples(state)
        if not places or places <= self.group_loss_limit(tolerance) * (samples - 1):
            return None
        return f"changes the answer: one sample moves {places:.0f} places among {samples}"

    def pools_errors(self, tolerance: Tolerance) -> bool:
        return True  # a batch may hold one score, which may be near zero

    def summary(self, state: MetricState) -> str:
        (kept, pairs), same = state.answers.get("pairs", (0, 0)), state.counts["same"]
        if not pairs:
            return f"max error {state.max_error:.2g}"
        return (
            f"same order for {same:.0f} of {pairs:.0f} pairs of {_samples(state)} samples{near_ties_note(kept - same)}"
        )

    def caveat(self, state: MetricState) -> str | None:
        return None if state.counts["clear_pairs"] else "the source model scores no two samples clearly apart"

    def shortfall(self, state: MetricState) -> str | None:
        name, samples, pairs = self.outputs[0], _samples(state), state.counts["clear_pairs"]
        if samples < LEAST_ANSWERS:
            return f"the check saw only {samples} of the {LEAST_ANSWERS} scores that it needs in '{name}'"
        if pairs < _LEAST_CLEAR_PAIRS:
            return (
                f"the check saw only {pairs:.0f} of the {_LEAST_CLEAR_PAIRS} pairs of clearly different scores that it "
                f"needs in '{name}'"
            )
        return None

    def figures(self, state: MetricState) -> Mapping[str, float]:
        pairs = state.answers.get("pairs", (0, 0))[1]
        return {"pair_agreement": state.counts["same"] / pairs} if pairs else {}


def _samples(state: MetricState) -> int:
    return sum(scores.shape[1] for scores in state.sample_scores)


def _pairs_with_lower_samples(expected: np.ndarray, actual: np.ndarray, width: float) -> tuple[int, np.ndarray]:
    """Counts the pairs that the source model scores over `width` apart, and each sample's lower ones that catch up.

    Sorting spares a comparison of every pair.
    """
    order = np.argsort(expected)
    lower_counts = np.searchsorted(expected[order], expected[order] - width)
    overtaken, lower_scores = np.zeros(len(order), np.int64), list[float]()
    for sample, count in zip(order, lower_counts, strict=True):
        for score in actual[order[len(lower_scores) : count]].tolist():
            bisect.insort(lower_scores, score)
        overtaken[sample] = count - bisect.bisect_left(lower_scores, float(actual[sample]))
    return int(lower_counts.sum()), overtaken
