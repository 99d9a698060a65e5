"""Checks language models, taggers and recognisers, which choose a class at each position of a sequence."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipeline.verify.metrics.base import Metric, OutputContext, OutputSamples
from pipeline.verify.metrics.classes import SCORING_OPS, SOFTMAXES, ClassificationMetric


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
