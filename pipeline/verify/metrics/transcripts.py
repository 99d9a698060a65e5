"""Checks a CTC recogniser by its word error rate against the source model's transcripts."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import padding
from pipeline.verify.metrics.base import Metric, MetricState, OutputContext, OutputSamples
from pipeline.verify.metrics.tensor_errors import Tolerance
from pipeline.verify.metrics.tokens import SequenceMetric, commonest_label
from pipeline.verify.metrics.vocabulary import TaskVocabulary

_WORD_START = "\u2581"  # how SentencePiece writes a space
_LEAST_WORDS = 50  # a misheard word can cost two or three errors, and a quantized model's budget must hold those


def ctc_labels(logits: np.ndarray, blank: int | None) -> list[int]:
    """Decodes one sample's [frames, labels] scores greedily: repeats are merged, and then blanks are dropped."""
    return _collapse(logits.argmax(axis=-1).tolist(), blank)


def ctc_text(logits: np.ndarray, vocabulary: TaskVocabulary) -> str:
    """Returns one sample's transcript, from its [frames, labels] scores."""
    return _spell(ctc_labels(logits, vocabulary.blank), vocabulary)


def _collapse(frame_labels: Iterable[int], blank: int | None) -> list[int]:
    return [label for label, _ in itertools.groupby(frame_labels) if label != blank]


def _spell(labels: Iterable[int], vocabulary: TaskVocabulary) -> str:
    tokens = (vocabulary.tokens.get(label, f"<{label}>") for label in labels)
    text = "".join(" " if token == vocabulary.word_delimiter else token for token in tokens)
    text = " ".join(text.replace(_WORD_START, " ").split())
    return text.lower() if vocabulary.lower_case else text


def _has_words(vocabulary: TaskVocabulary) -> bool:
    delimiters = (vocabulary.word_delimiter, " ")
    return any(token in delimiters or token.startswith(_WORD_START) for token in vocabulary.tokens.values())


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Returns the fewest words to replace, delete and insert that make one transcript the other."""
    if reference == hypothesis:
        return 0
    if not reference or not hypothesis:
        return len(reference) + len(hypothesis)
    import jiwer

    alignment = jiwer.process_words(" ".join(reference), " ".join(hypothesis))
    return int(alignment.substitutions + alignment.deletions + alignment.insertions)


@dataclass(frozen=True)
class TranscriptMetric(SequenceMetric):
    """Compares transcripts word by word, or label by label where no vocabulary says what a word is."""

    vocabulary: TaskVocabulary = field(default_factory=TaskVocabulary)
    unit: str = "label"

    task = "transcripts"
    limits = ("min_agreement",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        if not isinstance(metric := super().find(output, context), cls):
            return None
        vocabulary = TaskVocabulary.load(context.processor_folder)
        if vocabulary.blank is None:
            vocabulary = replace(vocabulary, blank=commonest_label(output, context.feeds))
        return replace(metric, vocabulary=vocabulary, unit="word" if _has_words(vocabulary) else "label")

    def padded_elements(self, name: str, output: np.ndarray, feeds: Arrays) -> np.ndarray | None:
        return padding.padded_frames(output, 1, feeds)

    def _words(self, frame_labels: np.ndarray) -> list[str]:
        labels = _collapse(frame_labels.tolist(), self.vocabulary.blank)
        return _spell(labels, self.vocabulary).split() if self.unit == "word" else [str(label) for label in labels]

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        state, labels = self.compare_positions(expected, actual, tolerance)
        for row, counted in enumerate(labels.counted):
            source, reported, untied = (
                self._words(side[row, counted]) for side in (labels.best, labels.picked, labels.untied)
            )
            errors = word_errors(source, reported)
            # A letter may move to another frame and leave the text as it was, which undoing only its ties would spoil.
            clear_errors = min(errors, word_errors(source, untied))
            total = max(len(source), clear_errors)
            state.counts["words"] += len(source)
            state.counts["errors"] += errors
            state.counts["tied_errors"] += errors - clear_errors
            state.answer("words", total - clear_errors, total)
            opening = textwrap.shorten(" ".join(source), 60, placeholder=" ...")
            state.count_group(f'the {self.unit}s of "{opening}"', total - clear_errors, total)
        return state

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        least = tolerance.min_agreement
        if least is None or not super().problem(state, tolerance):
            return None
        return f"changes the answer: {self.summary(state)}" + (f", limit {1 - least:.1%}" if least < 1 else "")

    def summary(self, state: MetricState) -> str:
        words, errors, tied = (int(state.counts[name]) for name in ("words", "errors", "tied_errors"))
        if not words:
            return f"{errors or 'no'} {self.unit}{'' if errors == 1 else 's'} where the source model has none"
        ties = f" ({tied} of {errors} errors from near ties)" if tied else ""
        return f"{self.unit} error rate {errors / words:.1%} on {words} {self.unit}{'' if words == 1 else 's'}{ties}"

    def caveat(self, state: MetricState) -> str | None:
        return None if state.counts["words"] else "the source model's transcripts are empty"

    def shortfall(self, state: MetricState) -> str | None:
        words = state.counts["words"]
        if words >= _LEAST_WORDS:
            return None
        return f"the check saw only {words:.0f} of the {_LEAST_WORDS} {self.unit}s that it needs in '{self.outputs[0]}'"

    def figures(self, state: MetricState) -> Mapping[str, float]:
        words = state.counts["words"]
        return {f"{self.unit}_error_rate": state.counts["errors"] / words} if words else {}
