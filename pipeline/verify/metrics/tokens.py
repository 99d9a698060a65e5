"""Checks language models, taggers and recognisers, which choose a class at each position of a sequence."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import padding
from pipeline.verify.metrics.base import Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.classes import SCORING_OPS, SOFTMAXES, ClassificationMetric
from pipeline.verify.metrics.tensor_errors import Tolerance, difference


@dataclass(frozen=True)
class TokenMetric(ClassificationMetric):
    """Compares the best token at each position."""

    task = "tokens"
    answer = "same token at {same} of {total} positions"

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        return None if output.ending.op == "TopK" and not context.declared else super().find(output, context)

    @staticmethod
    def _are_scores(output: OutputSamples, context: OutputContext) -> bool:
        if len(output.shape) not in (2, 3) or output.shape[-1] < 2 or not output.values[0].size:
            return False
        if context.declared or len(output.shape) == 2:
            return context.declared
        reads_tokens = any(array.dtype.kind in "iu" and array.ndim == 2 for array in context.feeds.values())
        is_cache = output.named("present|past|cache|state|key|value")
        scored = output.ending.op in SCORING_OPS and reads_tokens and not is_cache
        return scored or output.ending.op in SOFTMAXES or output.named("logit")

    @staticmethod
    def _are_labels(output: OutputSamples, context: OutputContext) -> bool:
        return len(output.shape) == 2 and (context.declared or (output.ending.op == "ArgMax" and output.shape[1] > 1))

    @classmethod
    def _sum_to_one(cls, scores: OutputSamples) -> bool:
        return scores.sums_to_one(-1)

    def rows(self, scores: np.ndarray) -> np.ndarray:
        return scores.reshape(-1, scores.shape[-1])


@dataclass(frozen=True)
class PositionLabels:
    """Holds the best label at each position of a batch, as [samples, positions] arrays."""

    best: np.ndarray  # the source model's
    picked: np.ndarray  # the checked side's
    untied: np.ndarray  # the checked side's, with the source model's wherever the two are a near tie
    counted: np.ndarray  # false for padding


@dataclass(frozen=True)
class SequenceMetric(TokenMetric):
    """Reads [N, T, C] scores for the tasks whose answers are decoded from the labels of a whole sequence."""

    inferred = False

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        batch_sizes = {len(array) for array in context.feeds.values() if array.ndim}
        if not output.is_float or len(output.shape) != 3 or (batch_sizes and output.shape[0] not in batch_sizes):
            return None
        if not cls._are_scores(output, context):
            return None
        return replace(cls._of_scores(output, None, context), sequence_axes={output.name: 1})

    def compare_positions(
        self, expected: Arrays, actual: Arrays, tolerance: Tolerance
    ) -> tuple[MetricState, PositionLabels]:
        """Returns the errors of one batch's scores, and the labels that they give."""
        (name,) = self.outputs
        state = MetricState.of(difference(name, expected[name], actual[name], self.scale))
        ignored = expected.get(ignored_key(name), np.zeros(expected[name].shape, bool))
        expected_scores, actual_scores = (np.where(ignored, -np.inf, side[name]) for side in (expected, actual))
        best, picked = expected_scores.argmax(axis=-1), actual_scores.argmax(axis=-1)
        changed, untied = best != picked, picked.copy()
        tied = self._tied(expected_scores[changed], picked[changed], tolerance)
        untied[changed] = np.where(tied, best[changed], picked[changed])
        return state, PositionLabels(best, picked, untied, np.logical_not(ignored.all(axis=-1)))


def commonest_label(scores: OutputSamples, first_feeds: Arrays) -> int:
    """Returns the label that wins most often, which is a tagger's "outside" and a CTC model's blank."""
    labels = [array.argmax(axis=-1) for array in scores.values]
    if (padded := padding.padded_elements(labels[0], 1, first_feeds)) is not None:
        labels = [labels[0][~padded]]  # the other cases' padding is not known
    return int(np.bincount(np.concatenate([array.reshape(-1) for array in labels])).argmax())
