"""Compares a generative model's logits and tokens with the reference, and gives the verdict.

Both sides are first fed the source model's tokens, so that one near tie changes nothing after it. The free run then
shows the texts, and fails only where it leaves them for a token that its own logits did not favour.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.core.record.verify import Check, GeneratedText, GenerationCheck, OutputCheck, Score
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.token_rules import TokenRules
from pipeline.verify.generation.labels import plain_words
from pipeline.verify.generation.reference import GenerationReference, ReferenceSequence, choice_scores
from pipeline.verify.metrics.base import LEAST_ANSWERS
from pipeline.verify.metrics.classes import near_ties_note, tie_widths
from pipeline.verify.metrics.tensor_errors import TOLERANCES, Tolerance
from pipeline.verify.metrics.transcripts import word_errors

TASK = "generation"
# Adding one number to every logit changes no choice, so errors are measured against their spread. That number still
# costs precision, as for GPT-2, whose logits lie around -100, so this share of it counts as spread.
_OFFSET_SHARE = 1 / 16
_ONE_STEP_SLACK = 3  # a single step may have this many times the RMS error that a whole sequence may
_MASKED_LOGIT = -1e4  # some graphs rule tokens out themselves
log = logging.getLogger(__name__)


class CheckedModel(Protocol):
    """Runs the graphs or the engines that are checked, through the loop that `generate` uses."""

    def teacher_force(self, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Returns the logits before each token of each continuation."""

    def generate(self, prompts: Sequence[Prompt], options: GenerationOptions) -> Sequence[Sequence[int]]:
        """Returns the new tokens of each prompt."""


class _Failure(NamedTuple):
    reason: str
    limit: str | None  # the key of `verify` that could accept it
    sequence: int | None = None


@dataclass
class _Totals:
    """Adds up the comparisons of all sequences. Only the samples' own steps count as choices."""

    max_error: float = 0.0
    rms_error: float = 0.0  # of the worst sequence
    max_abs_error: float = 0.0
    steps: int = 0
    same: int = 0
    near_ties: int = 0
    changes: list[_Failure] = field(default_factory=list)
    failures: list[_Failure] = field(default_factory=list)


@dataclass(frozen=True)
class GenerationComparator:
    """Holds all that decides a verdict on what is generated, beside the model that is checked."""

    reference: GenerationReference
    tolerance: Tolerance
    labels: tuple[str, ...] | None = None  # for each of the reference's samples

    def check(self, model: CheckedModel) -> Check:
        """Runs the model on each batch of the reference's sequences, and returns the verdict."""
        reference, totals, outputs = self.reference, _Totals(), list[Sequence[int]]()
        sequences = reference.index.sequences
        for _, group in itertools.groupby(range(len(sequences)), lambda number: sequences[number].batch):
            numbers = list(group)
            forced = model.teacher_force([*map(reference.prompt, numbers)], [sequences[n].tokens for n in numbers])
            are_finite = [self._compare_logits(*pair, totals) for pair in zip(numbers, forced, strict=True)]
            if sequences[numbers[0]].sample is not None:
                free = model.generate([*map(reference.prompt_as_given, numbers)], reference.spec.options)
                outputs += free
                for number, logits, tokens in itertools.compress(zip(numbers, forced, free, strict=True), are_finite):
                    self._compare_choices(number, logits, tokens, totals)
        return self._verdict(totals, outputs)

    def _compare_logits(self, number: int, actual: np.ndarray, totals: _Totals) -> bool:
        """Adds a sequence's errors to the totals, and returns whether its logits could be compared at all."""
        sequence, expected = self.reference.index.sequences[number], self.reference.logits(number)
        scored = ~(expected <= _MASKED_LOGIT).any(axis=0)
        expected, actual = expected[:, scored], actual[:, scored]
        for logits, whose in ((actual, "the"), (expected, "the source model's own")):
            if (broken := np.flatnonzero(~np.isfinite(logits).all(axis=1))).size:
                reason = f"{whose} logits are NaN or infinite {_where(sequence, broken[0])}"
                totals.failures.append(_Failure(reason, None, number))
                return False
        offset = expected.mean(axis=1, keepdims=True)
        errors = actual - expected
        totals.max_abs_error = max(totals.max_abs_error, float(np.abs(errors).max()))
        errors -= errors.mean(axis=1, keepdims=True)
        spread = np.hypot(expected.std(axis=1), _OFFSET_SHARE * offset[:, 0]) + np.finfo(np.float32).tiny
        step_rms = errors.std(axis=1) / spread
        step_max = np.abs(errors).max(axis=1) / np.maximum(np.abs(expected - offset).max(axis=1), spread)
        rms, tolerance = float(np.sqrt(np.mean(np.square(step_rms)))), self.tolerance
        totals.rms_error, totals.max_error = max(totals.rms_error, rms), max(totals.max_error, float(step_max.max()))
        log.info(
            "%s: RMS error %.3g, at worst %.3g in a step; max error %.3g",
            sequence.place,
            rms,
            step_rms.max(),
            step_max.max(),
        )
        for values, limit, name, key in (
            (step_max, tolerance.max_error, "an error", "max_error"),
            (step_rms, _ONE_STEP_SLACK * tolerance.rms_error, "an RMS error", "rms_error"),
        ):
            if (over := np.flatnonzero(values > limit)).size:
                reason = f"the logits have {name} of {values[over[0]]:.3g} {_where(sequence, over[0])}"
                totals.failures.append(_Failure(f"{reason}, limit {limit:.3g}", key, number))
        if rms > tolerance.rms_error:
            reason = f"the logits have an RMS error of {rms:.3g} for {sequence.place}, limit {tolerance.rms_error:.3g}"
            totals.failures.append(_Failure(reason, "rms_error", number))
        return True

    def _compare_choices(self, number: int, actual: np.ndarray, free: Sequence[int], totals: _Totals) -> None:
        """Counts the steps at which the same token wins, and examines the free run where it first differs."""
        sequence, options = self.reference.index.sequences[number], self.reference.spec.options
        rules, on_course = TokenRules(options, sequence.prompt), True
        for step, (token, *logits) in enumerate(
            zip(sequence.tokens, self.reference.logits(number), actual, strict=True)
        ):
            seen = [*sequence.prompt, *sequence.tokens[:step]]
            expected, own = (choice_scores(side, rules, step, seen, options.repetition_penalty) for side in logits)
            rules.add(token)
            totals.steps += 1
            if (picked := int(own.argmax())) == token:
                totals.same += 1
            elif _is_near_tie(expected, picked, self.tolerance):
                totals.near_ties += 1
            else:
                reason = f"it chooses {self._spelled(picked)} for {self._spelled(token)} {_where(sequence, step)}"
                totals.changes.append(_Failure(reason, "min_agreement", number))
            if on_course and free[step : step + 1] != [token]:
                on_course = False
                if step >= len(free) or not _is_near_tie(own, free[step], TOLERANCES["fp16"]):
                    reason = f"generating freely, it leaves its own best token {_where(sequence, step)}"
                    totals.failures.append(_Failure(reason, None, number))
        if on_course and len(free) > len(sequence.tokens):
            totals.failures.append(_Failure(f"it generates past the end of {sequence.place}", None, number))

    def _spelled(self, token: int) -> str:
        processor = self.reference.spec.source.processor
        text = processor.decode([token]) if processor and processor.has_tokenizer else ""
        return repr(text) if text else f"token {token}"

    def _texts(self, outputs: Sequence[Sequence[int]]) -> Iterator[GeneratedText]:
        """Yields the texts of each sample, whose windows are joined."""
        processor, pairs = self.reference.spec.source.processor, zip(self.reference.generated, outputs, strict=True)
        for number, (_, group) in enumerate(itertools.groupby(pairs, lambda pair: pair[0].sample)):
            windows = [(list(sequence.tokens), list(tokens)) for sequence, tokens in group]
            sides = ([token for window in side for token in window] for side in zip(*windows, strict=True))
            source_text, text = (
                processor.decode(tokens) if processor and processor.has_tokenizer else " ".join(map(str, tokens))
                for tokens in sides
            )
            yield GeneratedText(
                sample=self.reference.index.samples[number].title,
                reference=source_text,
                generated=text,
                identical=all(expected == actual for expected, actual in windows),
                label=self.labels[number] if self.labels else None,
            )

    def _verdict(self, totals: _Totals, outputs: Sequence[Sequence[int]]) -> Check:
        texts, tolerance = tuple(self._texts(outputs)), self.tolerance
        error_rate = _word_error_rate([(text.reference.split(), text.generated.split()) for text in texts])
        agreement = (totals.same + totals.near_ties) / (totals.steps or 1)
        summary = (
            f"same token at {totals.same} of {totals.steps} steps{near_ties_note(totals.near_ties)}; "
            f"{sum(text.identical for text in texts)} of {len(texts)} outputs identical, "
            f"word error rate {error_rate:.1%}"
        )
        failures, scores = list(totals.failures), _label_scores(texts)
        if totals.changes and agreement < (least := tolerance.min_agreement or 0):
            share = f"it keeps {agreement:.1%} of the tokens, limit {least:.1%}: " if least < 1 else ""
            failures.append(totals.changes[0]._replace(reason=share + totals.changes[0].reason))
        for score in scores:
            against = f"{1 - (score.found or 0):.1%} against the labels, and the source model's {1 - score.source:.1%}"
            summary += f" ({against})"
            if tolerance.max_drop is not None and score.drop > tolerance.max_drop + 1e-12:
                reason = f"its word error rate is {against}, limit {tolerance.max_drop:.1%} more"
                failures.append(_Failure(reason, "max_drop"))
        first = failures[0] if failures else None
        row = OutputCheck(
            "logits",
            "failed" if first else "passed",
            max_error=totals.max_error,
            rms_error=totals.rms_error,
            max_abs_error=totals.max_abs_error,
            top1_agreement=totals.same / (totals.steps or 1),
            word_error_rate=error_rate,
            task=TASK,
            summary=summary,
        )
        too_few = f"the check saw only {totals.steps} of the {LEAST_ANSWERS} generated tokens that it needs"
        return Check(
            row.status,
            reason=first.reason if first else None,
            limit=first.limit if first else None,
            failing_case=first.sequence if first else None,
            summary=summary,
            caveats=() if self.reference.spec.data else ("the inputs are synthetic",),
            shortfalls=(too_few,) if tolerance.budget and totals.steps < LEAST_ANSWERS else (),
            agreement=agreement,
            scores=scores,
            max_error=totals.max_error,
            rms_error=totals.rms_error,
            outputs=(row,),
            generation=GenerationCheck(totals.steps, totals.same, totals.near_ties, error_rate, texts),
        )


def _where(sequence: ReferenceSequence, step: int) -> str:
    return f"at new token {step + 1} (position {len(sequence.prompt) + step}) of {sequence.place}"


def _is_near_tie(scores: np.ndarray, token: int, tolerance: Tolerance) -> bool:
    return 0 <= token < len(scores) and bool(scores.max() - scores[token] <= tie_widths(scores[None], tolerance)[0])


def _word_error_rate(pairs: Sequence[tuple[list[str], list[str]]]) -> float:
    """Returns the word errors over all pairs of expected and actual words, as a share of the expected ones."""
    return sum(word_errors(*pair) for pair in pairs) / (sum(len(expected) for expected, _ in pairs) or 1)


def _label_scores(texts: Sequence[GeneratedText]) -> tuple[Score, ...]:
    """Returns both sides' word accuracy, which is one less the word error rate, if there are labels."""
    if texts[0].label is None:
        return ()
    source, checked = (
        1 - _word_error_rate([(plain_words(text.label or ""), plain_words(getattr(text, side))) for text in texts])
        for side in ("reference", "generated")
    )
    return (Score("word accuracy", source, checked, len(texts)),)
