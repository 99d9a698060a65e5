"""Checks that a question-answering model picks the same span of the context."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import padding
from pipeline.verify.metrics.base import LEAST_ANSWERS, Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.classes import near_ties_note, tie_widths
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, magnitude
from pipeline.verify.metrics.vocabulary import TaskVocabulary

MOST_TOKENS = 30  # of an answer, as in the usual scoring of SQuAD


class Span(NamedTuple):
    """Holds an answer's first and last token, and the sum of their logits."""

    start: int
    end: int
    score: float


def best_span(start_logits: np.ndarray, end_logits: np.ndarray, allowed: np.ndarray | None = None) -> Span:
    """Returns one sample's best span that starts and ends on allowed tokens, in that order, and is not too long."""
    starts, ends = (
        np.where(True if allowed is None else allowed, logits.astype(np.float64), -np.inf)
        for logits in (start_logits, end_logits)
    )
    ends = np.concatenate([ends, np.full(MOST_TOKENS - 1, -np.inf)])
    scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, MOST_TOKENS)
    start, further_tokens = divmod(int(scores.argmax()), MOST_TOKENS)
    return Span(start, start + further_tokens, float(scores[start, further_tokens]))


def answer_positions(feeds: Arrays, shape: tuple[int, ...], separator: int | None = None) -> np.ndarray:
    """Returns which tokens of a batch can be in an answer: those of the context, or all but padding if that is unknown.

    The context is the second text of a pair. Token types show where it starts, or else the first separator does.
    """
    padded = padding.padded_elements(np.empty(shape, bool), 1, feeds)
    text = np.ones(shape, bool) if padded is None else ~padded
    types, tokens = (padding.token_table(feeds, names, shape) for names in ("token_type|segment", "input_ids"))
    context = np.zeros(shape, bool) if types is None else text & (types == 1)
    if tokens is not None and separator is not None:
        follows_question = text & np.logical_or.accumulate(tokens == separator, axis=1)
        context = np.where(context.any(axis=1, keepdims=True), context, follows_question) & (tokens != separator)
    return np.where(context.any(axis=1, keepdims=True), context, text)


@dataclass(frozen=True)
class SpanMetric(Metric):
    """Compares the best span that the start logits and the end logits give together."""

    scale: float = 1.0
    separator: int | None = None

    task = "spans"
    inferred = False
    limits = ("min_agreement",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        if not output.is_float or len(output.shape) != 2 or not output.values[0].size:
            return None
        partners = [other for other in context.others if other.is_float and other.shape == output.shape]
        if output.named("start"):
            partners = [other for other in partners if other.named("end")] or partners
        elif not context.declared:
            return None
        if not partners:
            return None
        starts, ends = (partners[0], output) if partners[0].named("start") else (output, partners[0])
        return cls(
            (starts.name, ends.name),
            scale=magnitude(*starts.values, *ends.values),
            separator=TaskVocabulary.load(context.processor_folder).separator,
            sequence_axes={starts.name: 1, ends.name: 1},
        )

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        state = MetricState.of(*(difference(name, expected[name], actual[name], self.scale) for name in self.outputs))
        allowed = answer_positions(feeds, expected[self.outputs[0]].shape, self.separator)
        for name in self.outputs:
            if (ignored := expected.get(ignored_key(name))) is not None:
                allowed = allowed & ~ignored
        expected_logits, actual_logits = (
            np.stack([side[name] for name in self.outputs], axis=1) for side in (expected, actual)
        )
        for row in np.flatnonzero(allowed.any(axis=1)):
            same, kept = _compare(expected_logits[row], actual_logits[row], allowed[row], tolerance)
            state.counts["same"] += same
            state.answer("spans", kept, 1)
        return state

    def summary(self, state: MetricState) -> str:
        (kept, total), same = state.answers.get("spans", (0, 0)), state.counts["same"]
        return f"same answer span on {same:.0f} of {total:.0f}{near_ties_note(kept - same)}"

    def shortfall(self, state: MetricState) -> str | None:
        total = state.answers.get("spans", (0, 0))[1]
        if total >= LEAST_ANSWERS:
            return None
        return f"the check saw only {total:.0f} of the {LEAST_ANSWERS} questions that it needs for '{self.outputs[0]}'"

    def figures(self, state: MetricState) -> Mapping[str, float]:
        total = state.answers.get("spans", (0, 0))[1]
        return {"span_agreement": state.counts["same"] / total} if total else {}


def _compare(expected: np.ndarray, actual: np.ndarray, allowed: np.ndarray, tolerance: Tolerance) -> tuple[bool, bool]:
    """Returns whether one sample's answer is the same, and whether it is that or a near tie. Logits are [2, tokens]."""
    best, picked = best_span(expected[0], expected[1], allowed), best_span(actual[0], actual[1], allowed)
    width = float(tie_widths(expected[:, allowed], tolerance).sum())
    same = best[:2] == picked[:2]
    kept = same or best.score - float(expected[0, picked.start] + expected[1, picked.end]) <= width
    if not allowed[0]:  # a model says that the context has no answer by scoring the first token higher
        margin = best.score - float(expected[:, 0].sum())
        if (margin > 0) != (picked.score > float(actual[:, 0].sum())):
            return False, kept and abs(margin) <= width
    return same, kept
