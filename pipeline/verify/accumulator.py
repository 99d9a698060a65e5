"""Adds up one metric's results over all cases, and holds them to the limits."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from pipeline.core.record.verify import OutputCheck
from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import Metric, MetricState, ignored_key
from pipeline.verify.metrics.groups import worst_group
from pipeline.verify.metrics.tensor_errors import Tolerance, comparison_problem, shared_gaps

# One case's outputs, from each of an engine's profiles that ran it. ~N is profile N of the engine for uncrowded frames.
ByProfile = Mapping[int, Arrays]
_LEAST_SPARE_ANSWERS = 8
# A fault that depends on the shape, such as a size that was fixed by mistake, errs far more than rounding does.
_SHAPE_FAULT_FACTOR, _SHAPE_FAULT_CEILING = 10.0, 0.5


class SampleGroup(enum.Enum):
    """Says what a sample is evidence of. Each pool is added up and judged by itself."""

    COUNTED = enum.auto()  # decides the answers; each sample is in it once
    SPARE = enum.auto()  # repeats a sample, to fill a batch or to reach a corner of a profile
    STRETCHED = enum.auto()  # a real image, with its contrast stretched over the declared pixel range
    INVENTED = enum.auto()  # synthetic, at a shape that the real data does not have; it only looks for shape faults


@dataclass(frozen=True)
class LimitViolation:
    """Describes a limit that an output failed in one case."""

    output: str
    text: str
    case: int
    limit: str | None = None  # the key of `verify` that could accept it

    @property
    def reason(self) -> str:
        """Returns the failure as a clause that names the output."""
        return f"output '{self.output}' {self.text}" if self.output else self.text


@dataclass
class MetricAccumulator:
    """Adds up one metric's results over all cases."""

    metric: Metric
    tolerance: Tolerance
    pools: dict[SampleGroup, MetricState] = field(default_factory=lambda: defaultdict(MetricState))
    failure: LimitViolation | None = None
    broken: bool = False  # an output could not be compared at all
    worst: dict[SampleGroup, tuple[tuple[float, float], int]] = field(
        default_factory=dict
    )  # its standing, and its case
    standings: dict[int, tuple[float, float]] = field(default_factory=dict)  # of each counted case
    first_loss: dict[str, int] = field(default_factory=dict)  # the first case in which each group lost an answer
    with_gaps: set[str] = field(default_factory=set)  # outputs in which the source model gave NaN or infinity
    with_numbers: set[str] = field(default_factory=set)  # outputs in which it gave a finite value

    @property
    def counted(self) -> MetricState:
        """Returns the totals of the samples that decide the answers."""
        return self.pools[SampleGroup.COUNTED]

    def add_case(self, index: int, case: Case, source: Arrays, by_profile: ByProfile, rest: SampleGroup) -> None:
        """Adds one case. Its fresh samples are counted, and the others go to the pool `rest`."""
        pieces: list[tuple[SampleGroup, MetricState]] = []
        for profile, result in by_profile.items():
            outputs = self._with_gaps_of(source, result) if rest is SampleGroup.INVENTED else result
            label = case.label + _where_run(profile, by_profile)
            if rest is SampleGroup.INVENTED:
                label += ", on inputs that were invented because the data does not have this shape"
            if (sides := self._comparable(source, outputs, case, index, label)) is None:
                self.broken = True
                return
            parts = zip(
                (SampleGroup.COUNTED, rest), *(split_fresh(case, side) for side in (*sides, case.feeds)), strict=True
            )
            for pool, expected, actual, feeds in parts:
                if expected and actual and any(array.size for array in (*expected.values(), *actual.values())):
                    state = self.metric.count_batch(expected, actual, feeds, self._limits_of(pool))
                    self._check_case(pool, state, index, label)
                    pieces.append((pool, state))
        # Where several profiles ran the case, the worst one's results are the ones that count.
        pieces.sort(key=lambda piece: (piece[0] is not SampleGroup.COUNTED, _severity_key(piece[1])))
        for place, (pool, state) in enumerate(pieces):
            self._add(rest if place else pool, state, index)

    def _with_gaps_of(self, source: Arrays, outputs: Arrays) -> Arrays:
        """Copies in the source model's NaN and infinity, where an invented input was one that it cannot take."""
        names = [
            name
            for name in self.metric.outputs
            if name in outputs and shared_gaps(source[name], outputs[name]) is not None
        ]
        return outputs | {name: np.where(np.isfinite(source[name]), outputs[name], source[name]) for name in names}

    def _add(self, pool: SampleGroup, state: MetricState, index: int) -> None:
        self.pools[pool].add(state)
        standing = _severity_key(state), index
        self.worst[pool] = min(self.worst.get(pool, standing), standing)
        if pool is not SampleGroup.COUNTED:
            return
        # A scene without objects is all noise, so its large relative error does not make it one of the worst.
        agreement, error = standing[0]
        self.standings[index] = (math.inf if state.agreement is None else agreement), error
        for group, (kept, total) in state.groups.items():
            if kept < total:
                self.first_loss.setdefault(group, index)

    def _comparable(
        self, source: Arrays, outputs: Arrays, case: Case, index: int, label: str
    ) -> tuple[Arrays, Arrays] | None:
        """Returns both sides with zeros for padding and for shared NaN or infinity; None after a failure."""
        metric = self.metric
        expected, actual = {name: source[name] for name in metric.evidence}, {}
        for name in metric.outputs:
            if name not in outputs:
                self._fail(LimitViolation(name, "is missing", index), label)
                return None
            pair = source[name], outputs[name]
            ignored = shared_gaps(*pair)
            if ignored is not None:
                self.with_gaps.add(name)
                pair = _zeroed(pair, ignored)
            if source[name].size and (ignored is None or not ignored.all()):
                self.with_numbers.add(name)
            # NaN in padding fails too, since it spreads through a masked mean.
            if problem := comparison_problem(*pair, any_length=metric.any_length):
                self._fail(LimitViolation(name, problem, index), label)
                return None
            if (padded := metric.padded_elements(name, pair[0], case.feeds)) is not None:
                pair, ignored = _zeroed(pair, padded), padded if ignored is None else padded | ignored
            expected[name], actual[name] = pair
            if ignored is not None:
                expected[ignored_key(name)] = ignored
        return expected, actual

    def _limits_of(self, pool: SampleGroup) -> Tolerance:
        if pool is not SampleGroup.INVENTED:
            return self.tolerance
        rms_error, mismatches = (
            max(limit, min(_SHAPE_FAULT_FACTOR * limit, _SHAPE_FAULT_CEILING))
            for limit in (self.tolerance.rms_error, self.tolerance.mismatches)
        )
        return dataclasses.replace(self.tolerance, rms_error=rms_error, mismatches=mismatches)

    def _fail(self, failure: LimitViolation, label: str = "") -> None:
        if not self.failure:
            self.failure = dataclasses.replace(failure, text=f"{failure.text} ({label})") if label else failure

    def _check_case(self, pool: SampleGroup, state: MetricState, index: int, label: str) -> None:
        """Holds one case to the limits that each case must meet by itself."""
        metric, tolerance = self.metric, self._limits_of(pool)
        if pool is SampleGroup.INVENTED:
            self._check_shape_faults(state, index, label)
            return
        # A limit on the worst image or vector is no budget, so it holds for every case in every precision.
        if not (is_budget(tolerance) and state.answers):
            self._check_answers(state, tolerance, index, label)
        for difference in state.differences:
            if difference.problem:
                self._fail(LimitViolation(difference.output, difference.problem, index, difference.limit), label)
            elif problem := difference.peak_problem(metric.max_limit(tolerance)):
                self._fail(LimitViolation(difference.output, problem, index, "max_error"), label)
        if not metric.pools_errors(tolerance):
            self._check_errors(state, metric.rms_limit(tolerance), index, label)

    def _check_shape_faults(self, state: MetricState, index: int, label: str) -> None:
        tolerance = self._limits_of(SampleGroup.INVENTED)
        for difference in state.differences:
            if difference.problem:
                self._fail(LimitViolation(difference.output, difference.problem, index, difference.limit), label)
        self._check_errors(self._at_usual_scale(state), tolerance.rms_error, index, label)
        if not (state.squares and self.metric.compares_every_element):
            self._check_half_agreement(state, index, label)

    def _check_answers(self, state: MetricState, tolerance: Tolerance, index: int, label: str = "") -> None:
        if not self.failure and (problem := self.metric.problem(state, tolerance)):
            self._fail(LimitViolation(self.metric.outputs[0], problem, index, self.metric.limits[0]), label)

    def _check_half_agreement(self, state: MetricState, index: int, label: str) -> None:
        """Holds samples that are no fair evidence to half the usual agreement, which only a broken engine misses."""
        least, answers = self.tolerance.min_agreement, max((total for _, total in state.answers.values()), default=0)
        if least and answers >= _LEAST_SPARE_ANSWERS:
            self._check_answers(state, dataclasses.replace(self.tolerance, min_agreement=least / 2), index, label)

    def _check_errors(self, state: MetricState, limit: float, index: int, label: str = "") -> None:
        for (output, part), squares in state.squares.items():
            if problem := squares.problem(limit, part):
                self._fail(LimitViolation(output, problem, index, "rms_error"), label)

    def _at_usual_scale(self, state: MetricState) -> MetricState:
        """Scales errors by the counted samples, since a corner's inputs may leave the model idle."""
        rescaled = {}
        for part, squares in state.squares.items():
            usual = self.counted.squares.get(part, squares)
            least = usual.reference * squares.count / usual.count
            rescaled[part] = dataclasses.replace(squares, reference=max(squares.reference, least))
        return dataclasses.replace(state, squares=rescaled)

    def close(self) -> None:
        """Holds the totals to the limits that are for all cases together."""
        if self.broken:
            return
        for name in sorted(self.with_gaps - self.with_numbers):
            self._fail(LimitViolation(name, "has only NaN or infinite values in the source model itself", 0))
            self.broken = True
            return
        if SampleGroup.COUNTED in self.worst:
            self.metric.count_across_batches(self.counted, self.tolerance)
            self._check_answers(self.counted, self.tolerance, self.worst[SampleGroup.COUNTED][1])
            self._check_groups()
            self._check_total_errors(SampleGroup.COUNTED)
        for pool, label in (
            (SampleGroup.SPARE, "at the profile's other shapes"),
            (SampleGroup.STRETCHED, "on images that were stretched over the declared pixel range"),
        ):
            if pool in self.worst:
                self.pools[pool] = state = self._at_usual_scale(self.pools[pool])
                self._check_total_errors(pool, label)
                if pool is SampleGroup.STRETCHED and self.metric.answers_are_areas:
                    self._check_answers(state, self.tolerance, self.worst[pool][1], label)
                else:
                    self._check_half_agreement(state, self.worst[pool][1], label)

    def _check_total_errors(self, pool: SampleGroup, label: str = "") -> None:
        state, index, limit = self.pools[pool], self.worst[pool][1], self.metric.rms_limit(self.tolerance)
        if self.metric.pools_errors(self.tolerance):
            self._check_errors(state, limit, index, label)
        for (output, *_), sums in state.channels.items():
            if problem := sums.problem(limit):
                self._fail(LimitViolation(output, problem, index, "rms_error"), label)

    def _check_groups(self) -> None:
        metric, groups = self.metric, self.counted.groups
        if group := worst_group(groups, metric.group_loss_limit(self.tolerance)):
            kept, total = groups[group]
            text = f"changes the answer for {group}: only {kept} of {total} match"
            self._fail(LimitViolation(metric.outputs[0], text, self.first_loss[group], next(iter(metric.limits), None)))

    @property
    def judged(self) -> list[MetricState]:
        """Returns the pools whose errors were held to the usual limits."""
        return [state for pool, state in self.pools.items() if pool is not SampleGroup.INVENTED]

    def rows(self) -> Iterator[OutputCheck]:
        """Yields each output's row of the run's record."""
        metric = self.metric
        for name in metric.outputs:
            differences = [
                comparison for state in self.judged for comparison in state.differences if comparison.output == name
            ]
            figures: dict[str, Any] = {
                key: worst(
                    (value for comparison in differences if (value := getattr(comparison, key)) is not None),
                    default=None,
                )
                for key, worst in (("max_error", max), ("rms_error", max), ("max_abs_error", max), ("cosine", min))
            }
            pooled = [squares.rms for state in self.judged for key, squares in state.squares.items() if key[0] == name]
            if pooled and metric.pools_errors(self.tolerance):
                figures["rms_error"] = max(pooled)
            if name == metric.outputs[0] and not self.broken:
                figures |= metric.figures(self.counted)
            row = OutputCheck(name, "passed", task=metric.task, guessed=metric.guessed, **figures)
            yield row if self.broken else msgspec.structs.replace(row, summary=metric.summary(self.counted))


def is_budget(tolerance: Tolerance) -> bool:
    """Returns whether some answers may change, so that their limit is for all samples together."""
    return tolerance.budget or "min_agreement" in tolerance.asked


def split_fresh(case: Case, arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Returns the case's fresh samples, and its repeats; either may be empty."""
    if not case.fresh:
        return {}, arrays
    if case.fresh == case.samples or any(array.shape[:1] != (case.samples,) for array in arrays.values()):
        return arrays, {}
    return {name: array[: case.fresh] for name, array in arrays.items()}, {
        name: array[case.fresh :] for name, array in arrays.items()
    }


def _zeroed(pair: tuple[np.ndarray, np.ndarray], where: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    expected, actual = (np.where(where, array.dtype.type(0), array) for array in pair)
    return expected, actual


def _severity_key(state: MetricState) -> tuple[float, float]:
    """Returns a key by which the worst state sorts first."""
    agreement = state.agreement
    return 1.0 if agreement is None else agreement, -max(
        (squares.rms for squares in state.squares.values()), default=0.0
    )


def _where_run(profile: int, by_profile: ByProfile) -> str:
    if profile < 0:
        return ", run on the engine for uncrowded frames (model.postprocess.uncrowded_engine)"
    return f", run on profile {profile}" if sum(other >= 0 for other in by_profile) > 1 else ""
