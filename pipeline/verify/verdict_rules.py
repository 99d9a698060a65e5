"""Turns the outputs of all cases into one verdict. The graph check, the engine check and every search use it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.verify import Check, OutputCheck, Score
from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.accumulator import (
    ByProfile,
    LimitViolation,
    MetricAccumulator,
    SampleGroup,
    is_budget,
    split_fresh,
)
from pipeline.verify.ground_truth.scorers import Scorer
from pipeline.verify.metrics import METRICS, assign_metrics, describe, padding
from pipeline.verify.metrics.base import Metric, MetricState, OutputSamples
from pipeline.verify.metrics.classes import ClassificationMetric
from pipeline.verify.metrics.embeddings import EmbeddingMetric
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.tensor_errors import Tolerance, is_discrete, widen_floats
from pipeline.verify.metrics.tensors import TensorMetric

# Small outputs are read for more cases, since a few numbers say little of their usual size.
_LEAST_CASES_TO_INFER_FROM, _MOST_CASES_TO_INFER_FROM, _ELEMENTS_TO_INFER_FROM = 4, 32, 1024
_FEW_ANSWERS = 32  # with fewer, a budget of a few in a hundred cannot be told from twice that
_MOST_SUMMARIES = 3
_WORST_CASES = 3


def choose_metrics(
    cases: Sequence[Case],
    expected: Iterable[Arrays],
    endings: Mapping[str, OutputOrigin],
    task: str | Mapping[str, str] | None = None,
    asked: Collection[str] = (),
    *,
    known: Metric | None = None,
    processor_folder: Path | None = None,
) -> tuple[Metric, ...]:
    """Chooses the metrics for a model, from what is declared, how its graph ends, and what it gave on the first cases.

    `asked` are the keys of `verify` that the user set, each of which some metric must honour. `known` is the metric
    for outputs that the pipeline itself added. `processor_folder` has the model's class names and vocabulary.
    """
    if known:
        _refuse_unused_limits(asked, [known])
        return (known,)
    seen, feeds = _first_cases(cases, expected)
    outputs = {
        name: OutputSamples(name, [arrays[name] for arrays in seen], endings.get(name, OutputOrigin()))
        for name in seen[0]
    }
    chosen = assign_metrics(list(outputs.values()), feeds[0], task, processor_folder)
    tables = [
        name
        for name, output in outputs.items()
        if output.is_float and len(output.shape) == 2 and output.shape[1] > 1 and output.shape[0]
    ]
    if tables and not task and set(_unused_limits(asked, chosen)) & set(ClassificationMetric.limits):
        # Whoever sets such a limit on a table of numbers says that they are class scores.
        chosen = assign_metrics(list(outputs.values()), feeds[0], dict.fromkeys(tables, ClassificationMetric.task))
    _refuse_unused_limits(asked, chosen)
    if any("min_agreement" in metric.limits and not isinstance(metric, EmbeddingMetric) for metric in chosen):
        chosen = [
            dataclasses.replace(metric, reads_min_agreement=False) if isinstance(metric, EmbeddingMetric) else metric
            for metric in chosen
        ]
    return tuple(_completed(metric, outputs, feeds) for metric in chosen)


def _first_cases(cases: Sequence[Case], expected: Iterable[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    """Returns the outputs and the inputs of the first cases that are not invented, with every output finite."""
    seen, elements = list[tuple[Arrays, Arrays]](), 0
    for case, pool, outputs in zip(cases, _pools_of_repeats(cases), expected, strict=False):
        if pool is SampleGroup.INVENTED and seen:
            continue
        seen.append(({name: _finite(array) for name, array in widen_floats(outputs).items()}, case.feeds))
        elements += sum(array.size for array in outputs.values())
        if len(seen) >= (
            _LEAST_CASES_TO_INFER_FROM if elements > _ELEMENTS_TO_INFER_FROM else _MOST_CASES_TO_INFER_FROM
        ):
            break
    seen = [pair for pair in seen if all(array.size for array in pair[0].values())] or seen[:1]
    return [outputs for outputs, _ in seen], [feeds for _, feeds in seen]


def _finite(array: np.ndarray) -> np.ndarray:
    if is_discrete(array) or (finite := np.isfinite(array)).all():
        return array
    return np.where(finite, array, array[finite].min() if finite.any() else array.dtype.type(0))


def _unused_limits(asked: Collection[str], chosen: Sequence[Metric]) -> list[str]:
    by_task = {key for kind in METRICS.values() for key in kind.limits}
    return [key for key in asked if key in by_task and not any(key in metric.limits for metric in chosen)]


def _refuse_unused_limits(asked: Collection[str], chosen: Sequence[Metric]) -> None:
    for key in _unused_limits(asked, chosen):
        takers = [name for name, kind in METRICS.items() if key in kind.limits]
        raise InputError(
            f"verify.{key} cannot apply: it is for {', '.join(takers)}, and this model is judged as "
            f"{describe((metric.task, name) for metric in chosen for name in metric.outputs)}.",
            f"leave verify.{key} out, or say what the outputs are for with verify.task=.",
        )


def _completed(metric: Metric, outputs: Mapping[str, OutputSamples], feeds: Sequence[Arrays]) -> Metric:
    """Tells the metric where padding is. If its task is a guess, its outputs are held as plain tensors as well."""
    candidates = {name: padding.sequence_axis(name, outputs[name].values, feeds) for name in metric.outputs}
    axes = {name: axis for name, axis in candidates.items() if axis and not metric.any_length}
    axes |= metric.sequence_axes
    plain = [TensorMetric.of(outputs[name]) for name in metric.outputs if metric.guessed and metric.replaces_limits]
    backstops = tuple(dataclasses.replace(backstop, sequence_axes=axes) for backstop in plain)
    return dataclasses.replace(metric, sequence_axes=axes, backstops=backstops)


def _pools_of_repeats(cases: Sequence[Case]) -> list[SampleGroup]:
    """Returns, for each case, the pool of the samples in it that are not fresh."""
    has_data = any(case.real for case in cases)

    def pool_of(case: Case) -> SampleGroup:
        if case.stretched:
            return SampleGroup.STRETCHED
        return SampleGroup.INVENTED if has_data and not case.real and not case.fresh else SampleGroup.SPARE

    return [pool_of(case) for case in cases]


@dataclass(frozen=True)
class VerdictRules:
    """Holds the metrics, limits and scorers that together give a verdict."""

    metrics: tuple[Metric, ...]
    tolerance: Tolerance
    scorers: tuple[Scorer, ...] = ()

    def check(
        self,
        cases: Sequence[Case],
        expected: Iterable[Arrays],
        results: Iterable[ByProfile],
        *,
        stop_early: bool = False,
    ) -> Check:
        """Compares each case's results with its expected outputs, and returns the verdict."""
        accumulators = [MetricAccumulator(metric, self.tolerance) for metric in self.metrics]
        backstops = [
            MetricAccumulator(backstop, self.tolerance) for metric in self.metrics for backstop in metric.backstops
        ]
        every_ledger, pools = accumulators + backstops, _pools_of_repeats(cases)
        marks: list[list[tuple[Any, Any]]] = [[] for _ in self.scorers]
        for index, (case, reference, result) in enumerate(
            zip(cases, map(widen_floats, expected), results, strict=True)
        ):
            by_profile = {profile: widen_floats(outputs) for profile, outputs in result.items()}
            for accumulator in every_ledger:
                accumulator.add_case(index, case, reference, by_profile, pools[index])
            if stop_early and any(accumulator.failure for accumulator in every_ledger):
                break
            # Samples that were picked as extreme or rare would bias an accuracy.
            if case.fresh and not case.picked and not any(accumulator.broken for accumulator in accumulators):
                sides = [split_fresh(case, side)[0] for side in (reference, next(iter(by_profile.values())))]
                for scorer, marked in zip(self.scorers, marks, strict=True):
                    marked.append((scorer.mark(case, sides[0], sides[0]), scorer.mark(case, *sides)))
        else:
            for accumulator in every_ledger:
                accumulator.close()
        scores = [scorer.score(marked) for scorer, marked in zip(self.scorers, marks, strict=True) if marked]
        return self._verdict(cases, accumulators, backstops, scores)

    def _verdict(
        self,
        cases: Sequence[Case],
        accumulators: Sequence[MetricAccumulator],
        backstops: Sequence[MetricAccumulator],
        scores: Sequence[Score],
    ) -> Check:
        failures = [accumulator.failure for accumulator in accumulators if accumulator.failure]
        explained = {failure.output for failure in failures}
        failures += [
            backstop.failure for backstop in backstops if backstop.failure and backstop.failure.output not in explained
        ]
        rows = tuple(_rows(accumulators, {failure.output for failure in failures}))
        first = min(failures, key=lambda failure: failure.case, default=None) or self._too_large_drop(scores)
        agreements = [share for accumulator in accumulators if (share := accumulator.counted.agreement) is not None]
        sound = [accumulator for accumulator in accumulators if not accumulator.broken]
        return Check(
            "failed" if first else "passed",
            reason=first.reason if first else None,
            limit=first.limit if first else None,
            failing_case=first.case if first else None,
            worst_cases=_worst_cases(accumulators, first),
            summary="; ".join([*_summaries(accumulators), *map(_sentence, scores)]) or None,
            caveats=tuple(dict.fromkeys(self._caveats(cases, sound, scores))),
            shortfalls=tuple(dict.fromkeys(self._shortfalls(sound))),
            agreement=min(agreements, default=None),
            max_error=max((row.max_error for row in rows if row.max_error is not None), default=None),
            rms_error=max((row.rms_error for row in rows if row.rms_error is not None), default=None),
            outputs=rows,
            scores=tuple(scores),
        )

    def _too_large_drop(self, scores: Sequence[Score]) -> LimitViolation | None:
        most = self.tolerance.max_drop
        for score in scores:
            if most is not None and not score.drop <= most + 1e-12:
                return LimitViolation(
                    "", f"it has {_sentence(score)}, a drop of {score.drop:.3g}, limit {most:g}", 0, "max_drop"
                )
        return None

    def _shortfalls(self, accumulators: Sequence[MetricAccumulator]) -> Iterator[str]:
        if self.tolerance.budget:
            yield from filter(None, (accumulator.metric.shortfall(accumulator.counted) for accumulator in accumulators))

    def _caveats(
        self, cases: Sequence[Case], accumulators: Sequence[MetricAccumulator], scores: Sequence[Score]
    ) -> Iterator[str]:
        judged = [accumulator for accumulator in accumulators if accumulator.metric.limits]
        samples = sum(case.fresh for case in cases)
        if not any(case.real for case in cases):
            if judged or self.tolerance.budget:
                yield "the inputs are synthetic"
            for name in sorted({name for accumulator in accumulators for name in accumulator.with_gaps})[:1]:
                yield f"the source model itself gives NaN or infinity in '{name}' on synthetic inputs"
        elif samples < _FEW_ANSWERS and (scores or (judged and is_budget(self.tolerance))):
            yield f"{samples} {'sample is' if samples == 1 else 'samples are'} too few to measure a small loss"
        yield from filter(None, (accumulator.metric.caveat(accumulator.counted) for accumulator in judged))
        yield from (
            f"the source model's own {score.name} is 0"
            for score in scores
            if score.name != "metric" and score.source == 0
        )


def _worst_cases(accumulators: Sequence[MetricAccumulator], failure: LimitViolation | None) -> tuple[int, ...]:
    by_task = [accumulator for accumulator in accumulators if accumulator.metric.limits] or accumulators
    ranked = sorted((standing, index) for accumulator in by_task for index, standing in accumulator.standings.items())
    failed = [failure.case] if failure and failure.output else []
    return tuple(dict.fromkeys([*failed, *(index for _, index in ranked)]))[:_WORST_CASES]


def _rows(accumulators: Sequence[MetricAccumulator], failed: Collection[str]) -> Iterator[OutputCheck]:
    for accumulator in accumulators:
        for row in accumulator.rows():
            yield msgspec.structs.replace(row, status="failed") if row.name in failed else row


def _summaries(accumulators: Sequence[MetricAccumulator]) -> list[str]:
    """Returns a sentence for each task. Plain tensors are mentioned only where there is nothing else to say."""
    sound = [accumulator for accumulator in accumulators if not accumulator.broken]
    if tasks := [accumulator for accumulator in sound if accumulator.metric.limits]:
        tasks.sort(key=lambda accumulator: accumulator.failure is None)
        sentences = [accumulator.metric.summary(accumulator.counted) for accumulator in tasks[:_MOST_SUMMARIES]]
        if len({accumulator.metric.task for accumulator in tasks}) < len(tasks):
            sentences = [
                f"{accumulator.metric.outputs[0]}: {text}" for accumulator, text in zip(tasks, sentences, strict=False)
            ]
        if len(tasks) > _MOST_SUMMARIES:
            sentences.append(f"and {len(tasks) - _MOST_SUMMARIES} more outputs")
        return sentences
    if len(sound) < len(accumulators):
        return []
    total = MetricState()
    for accumulator in sound:
        for state in accumulator.judged:
            total.add(state)
    return [accumulator.metric.summary(total) for accumulator in sound[:1]]


def _sentence(score: Score) -> str:
    figure = "not finite" if score.found is None else f"{score.found:.4g}"
    return f"{score.name} {figure} against the source model's {score.source:.4g}"
