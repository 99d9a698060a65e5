"""Defines a metric: it recognises a task's outputs, counts how two sets of them agree, and reports the result."""

from __future__ import annotations

import abc
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import padding
from pipeline.verify.metrics.channels import ChannelSums, channel_sums
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import Comparison, SquaredErrors, Tolerance

DECIDING_OPS = frozenset({"ArgMax", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
LEAST_ANSWERS = 20  # with fewer, one lost answer is more than the whole budget of a quantized model
LEAST_SIGNALS = 8  # depth maps or clips, each of which holds thousands of values
# Some classes are harder than others, so one class may lose this multiple of what all together may.
_GROUP_LOSS_FACTOR = 3.0


def ignored_key(output: str) -> str:
    """Returns the key, among the expected arrays, that marks this output's padding and its shared NaN or infinity.

    Both sides hold zeros there, so only a metric that ranks or counts elements needs to read it.
    """
    return f"{output}\0ignored"


@dataclass(frozen=True, eq=False)
class OutputSamples:
    """Holds one output of the source model, as it was on the first few cases."""

    name: str
    values: Sequence[np.ndarray]
    ending: OutputOrigin = field(default_factory=OutputOrigin)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the output's shape in the first case."""
        return self.values[0].shape

    @functools.cached_property
    def is_float(self) -> bool:
        """Returns whether the output holds real numbers. Decisions do not count, even if cast to a float type."""
        decided = self.ending.op in DECIDING_OPS and all((array % 1 == 0).all() for array in self.values)
        return self.values[0].dtype.kind not in "biu" and not decided

    def named(self, pattern: str) -> bool:
        """Returns whether the output's name matches this regular expression, in any letter case."""
        return re.search(pattern, self.name, re.IGNORECASE) is not None

    def within(self, low: float, high: float) -> bool:
        """Returns whether every value lies between these bounds."""
        return all(low <= array.min() and array.max() <= high for array in self.values if array.size)

    def sums_to_one(self, axis: int) -> bool:
        """Returns whether the values are probabilities that sum to one along this axis."""
        return self.within(0, 1) and all(np.allclose(array.sum(axis), 1, atol=0.01) for array in self.values)


@dataclass(frozen=True)
class OutputContext:
    """Holds what a metric may look at, besides the output itself, to recognise its task."""

    others: Sequence[OutputSamples]  # the outputs that no metric has taken yet
    feeds: Arrays  # of the first case
    declared: bool = False  # the user named this task, so any shape that can be read that way will do
    processor_folder: Path | None = None  # has the model's class names and vocabulary


@dataclass
class MetricState:
    """Holds what a metric counted on some samples. These counts add up over cases."""

    differences: list[Comparison] = field(default_factory=list)
    # By output and by the part of it that has units of its own; "" is all of it.
    squares: dict[tuple[str, str], SquaredErrors] = field(default_factory=dict)
    answers: dict[str, tuple[float, float]] = field(default_factory=dict)  # how many agree, of how many, by kind
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    lowest: dict[str, float] = field(default_factory=dict)
    groups: dict[str, tuple[int, int]] = field(default_factory=dict)  # answers kept, of how many, by class or flag
    channels: dict[tuple[str, int, int], ChannelSums] = field(default_factory=dict)  # by output, axis and its size
    sample_scores: list[np.ndarray] = field(default_factory=list)  # each batch's [2, samples]: expected, then actual

    @staticmethod
    def of(*differences: Comparison) -> MetricState:
        """Returns counts that hold only these comparisons."""
        return MetricState(
            list(differences),
            {(comparison.output, ""): comparison.squares for comparison in differences if comparison.squares},
        )

    def add(self, other: MetricState) -> None:
        """Adds the other counts to these."""
        self.differences += other.differences
        self.sample_scores += other.sample_scores
        for part, squares in other.squares.items():
            self.squares[part] = self.squares.get(part, SquaredErrors()) + squares
        for kind, (agreed, total) in other.answers.items():
            self.answer(kind, agreed, total)
        for name, count in other.counts.items():
            self.counts[name] += count
        for name, value in other.lowest.items():
            self.lowest[name] = min(value, self.lowest.get(name, value))
        for group, (kept, examples) in other.groups.items():
            self.count_group(group, kept, examples)
        for key, sums in other.channels.items():
            self.channels[key] = self.channels[key] + sums if key in self.channels else sums

    def count_group(self, group: str, kept: int, total: int) -> None:
        """Counts answers of one class or flag: how many were kept, of how many."""
        before = self.groups.get(group, (0, 0))
        self.groups[group] = before[0] + kept, before[1] + total

    def count_groups(self, template: str, labels: np.ndarray, kept: np.ndarray) -> None:
        """Counts each answer in the group of its label, which `template` names."""
        distinct, places, totals = np.unique(labels.astype(np.int64), return_inverse=True, return_counts=True)
        kept_by_label = np.bincount(places[kept], minlength=len(distinct))
        for label, kept_count, total in zip(distinct.tolist(), kept_by_label.tolist(), totals.tolist(), strict=True):
            self.count_group(template.format(label), kept_count, total)

    def count_flags(self, expected: np.ndarray, actual: np.ndarray, kept: np.ndarray) -> None:
        """Counts each column of two boolean tables: where the source model sets it, and where the other side does."""
        for template, is_set in (("flag {}", expected), ("its reports of flag {}", actual)):
            self.count_groups(template, np.nonzero(is_set)[1], kept[is_set])

    def count_channels(self, output: str, expected: np.ndarray, actual: np.ndarray, last_op: str) -> None:
        """Counts an output's errors for each of its channels."""
        self.channels |= {(output, *key): sums for key, sums in channel_sums(expected, actual, last_op).items()}

    def answer(self, kind: str, agreed: float, total: float) -> None:
        """Counts answers of one kind: how many agreed, of how many."""
        before = self.answers.get(kind, (0, 0))
        self.answers[kind] = before[0] + agreed, before[1] + total

    @property
    def max_error(self) -> float:
        """Returns the largest error of any element."""
        return max((comparison.max_error or 0.0 for comparison in self.differences), default=0.0)

    @property
    def agreement(self) -> float | None:
        """Returns the lowest share of agreeing answers over all kinds, or None if there are no answers."""
        return min((agreed / total for agreed, total in self.answers.values() if total), default=None)


@dataclass(frozen=True)
class Metric(abc.ABC):
    """Compares the outputs of one task with the reference, in that task's own terms."""

    outputs: tuple[str, ...]
    # Whether the task rests on shapes and values, and not on a declaration, the last operator or an unambiguous name.
    guessed: bool = field(default=False, kw_only=True)
    backstops: tuple[Metric, ...] = field(default=(), kw_only=True)  # further metrics, in case the guess is wrong
    sequence_axes: Mapping[str, int] = field(default_factory=dict, kw_only=True)  # of outputs that may hold padding

    task: ClassVar[str]
    inferred: ClassVar[bool] = True  # whether it may take an output when no task is declared
    replaces_limits: ClassVar[bool] = True  # whether any of its error limits can be looser than a plain tensor's
    answers_are_areas: ClassVar[bool] = False  # each answer is a share of many pixels, so a few of them are evidence
    limits: ClassVar[tuple[str, ...]] = ()  # the keys of `verify` that it honours, besides the two error limits
    evidence: ClassVar[tuple[str, ...]] = ()  # further arrays of the reference that it reads

    @classmethod
    @abc.abstractmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        """Returns the metric for this output and any that belong with it, or None if it is of another task."""

    @abc.abstractmethod
    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        """Counts one batch, whose outputs are finite and of the right shapes."""

    def count_across_batches(self, state: MetricState, tolerance: Tolerance) -> None:  # noqa: B027
        """Adds to the totals the answers that only all samples together give, such as their order."""

    def padded_elements(self, name: str, output: np.ndarray, feeds: Arrays) -> np.ndarray | None:
        """Returns which elements of an output belong to padding, or None if none do."""
        axis = self.sequence_axes.get(name)
        return padding.padded_elements(output, axis, feeds) if axis else None

    @abc.abstractmethod
    def summary(self, state: MetricState) -> str:
        """Returns the result in the task's own terms."""

    def figures(self, state: MetricState) -> Mapping[str, float]:
        """Returns figures for the run's record."""
        return {}

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        """Returns why these answers are not good enough."""
        least, agreement = self.least_agreement(tolerance), state.agreement
        if least is None or agreement is None or agreement >= least - 1e-9:
            return None
        return f"changes the answer: {self.summary(state)}" + (f", limit {least:g}" if least < 1 else "")

    def least_agreement(self, tolerance: Tolerance) -> float | None:
        """Returns the lowest share of answers that must agree."""
        return tolerance.min_agreement

    def group_loss_limit(self, tolerance: Tolerance) -> float:
        """Returns the share of its own answers that one class may lose."""
        least = self.least_agreement(tolerance)
        return 0.5 if least is None else _GROUP_LOSS_FACTOR * (1 - least)

    def slack(self, tolerance: Tolerance) -> float:
        """Returns the factor that widens the two error limits, where the answers are checked more closely instead."""
        return 1.0

    def max_limit(self, tolerance: Tolerance) -> float:
        """Returns the limit on the error of any one element."""
        return tolerance.max_error * (1 if "max_error" in tolerance.asked else self.slack(tolerance))

    def rms_limit(self, tolerance: Tolerance) -> float:
        """Returns the limit on the RMS error."""
        return tolerance.rms_error * (1 if "rms_error" in tolerance.asked else self.slack(tolerance))

    def pools_errors(self, tolerance: Tolerance) -> bool:
        """Returns whether the RMS limit is for all cases together, and not for each."""
        return tolerance.budget and "min_agreement" in self.limits

    def caveat(self, state: MetricState) -> str | None:
        """Returns why a pass proves little."""
        return None

    def shortfall(self, state: MetricState) -> str | None:
        """Returns what the inputs had too few of to show that quantization keeps the answers, as a clause."""
        return None

    @property
    def compares_every_element(self) -> bool:
        """Returns whether its errors cover the whole output, and not only the objects that both sides have."""
        return not self.any_length

    @property
    def any_length(self) -> bool:
        """Returns whether the outputs' sizes may depend on their values."""
        return False
