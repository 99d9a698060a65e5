"""Tunes an engine: times each change alone, then the winners together, and keeps the fastest that verifies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.core.errors import PipelineError
from pipeline.core.overrides import Overrides
from pipeline.core.process import in_background
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.tuning import Trial, TuningFacts
from pipeline.core.units import format_ms
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.tuning import past_trials, tuning_options
from pipeline.tuning.candidates import Candidate, CandidateBenchmarker, TimingComparison
from pipeline.tuning.tuning_options import TuningOption
from pipeline.verify.evaluation import Attempt, Proposal, evaluate

# A gain too small to keep alone is still worth adding to others. One more change must bring this much, too.
_WORTH_ADDING = LEAST_GAIN / 2


def tune(attempt: Attempt, built: BuildResult) -> Proposal[TuningFacts]:
    """Searches for settings that give a faster engine, and proposes them."""
    settings = attempt.settings
    if settings.engine or "build" not in settings.stages:
        return Proposal(Skip("tuning builds engines, so it needs the build stage and no engine=").step())
    if built.cannot_run:
        return Proposal(built.cannot_run.step())
    if "verify" not in settings.stages and (problem := evaluate(attempt.quiet(), settings).problem):
        return Proposal(Skip(f"the plain build does not verify: {problem}").step())
    with contextlib.closing(CandidateBenchmarker(attempt, built)) as benchmarker:
        tuner = _Tuner(attempt, benchmarker)
        fastest, speedup = tuner.run()
    if not tuner.finished:
        attempt.context.note("tuning.budget_s ran out before every candidate was tried.")
    changes, tuned = overrides_between(settings, fastest), dataclasses.replace(fastest, tune=False)
    saved = attempt.experiment("tuned", tuned)
    facts = TuningFacts(
        objective=settings.tuning.objective,
        speedup=speedup,
        changes=changes,
        command=saved.command,
        finished=tuner.finished,
        trials=tuple(tuner.trials.values()),
        profiled_by=tuner.profiled_by,
    )
    return Proposal(Step("passed", facts), tuned if changes else None, files=saved.files)


class _Tuner:
    """Runs one search, and records each trial."""

    def __init__(self, attempt: Attempt, benchmarker: CandidateBenchmarker) -> None:
        self._attempt, self._benchmarker = attempt, benchmarker
        self.trials: dict[str, Trial] = {}
        self.finished = not benchmarker.out_of_time
        self.profiled_by: str | None = None

    def run(self) -> tuple[Settings, float]:
        """Returns the fastest settings that verify, and their speedup over the user's."""
        if not self.finished:
            return self._attempt.settings, 1.0
        benchmarker = self._benchmarker
        plain = benchmarker.plain()
        # The precision is settled first, since it decides where the time goes.
        best = self._fastest(plain, self._compare(plain, tuning_options.precisions(self._attempt), plain.kernels))
        profiled = in_background(benchmarker.profile, best)
        matches = tuning_options.rewrite_matches(self._attempt)
        profile, cost_ms = profiled()
        self.profiled_by = profile.source
        best = self._improve(best, tuning_options.ranked(self._attempt, matches, profile, cost_ms), cost_ms)
        if best is plain:
            return self._attempt.settings, 1.0
        # Timed afresh in one process with nothing else running, since the best of many trials is partly luck.
        final = benchmarker.compare(plain, best, self._attempt.context.child)
        if not final.wins:
            self._conclude(best, "did not win its final race against the plain build")
        return (best.settings, final.speedup) if final.wins else (plain.settings, 1.0)

    def _improve(self, base: Candidate, options: Sequence[TuningOption], cost_ms: float) -> Candidate:
        attempt, untried, savings = dataclasses.replace(self._attempt, settings=base.settings), [], []
        for option in options:
            saved_ms = None if option.futile else past_trials.stored_saving(attempt, option)
            if option.futile:
                self._record(base, option, f"skipped: {option.futile}")
            elif saved_ms is None:
                untried.append(option)
            else:
                effect = f"saved {format_ms(saved_ms)}" if saved_ms > 0 else "saved nothing"
                self._record(base, option, f"skipped: alone it {effect} on this pattern and GPU before")
                savings.append((option, saved_ms))
        compared = self._compare(base, untried, base.kernels)
        for option, comparison in compared:
            past_trials.store_saving(attempt, option, comparison.saved_ms)
            savings += [] if self._is_over_cap(comparison) else [(option, comparison.saved_ms)]
        helpful = [option for option, ms in sorted(savings, key=lambda pair: -pair[1]) if ms > _WORTH_ADDING * cost_ms]
        together = [
            option
            for option in tuning_options.combined(helpful)
            if all(option.changes != tried.changes for tried in untried)
        ]
        # Runtime caches cannot be merged. The largest has the most that the others lack.
        caches = [
            comparison.candidate.kernels
            for option, comparison in compared
            if option in helpful and comparison.candidate.kernels
        ]
        return self._fastest(base, compared + self._compare(base, together, max(caches, key=len, default=base.kernels)))

    def _compare(
        self, base: Candidate, options: Sequence[TuningOption], kernels: bytes | None
    ) -> list[tuple[TuningOption, TimingComparison]]:
        variants = [option.changes.applied_to(base.settings) for option in options]
        results = self._benchmarker.compare_all(base, variants, kernels)
        for option, result in zip(options, results, strict=True):
            if result is None:
                self.finished = False
            elif isinstance(result, str):
                self._record(base, option, result)
            elif self._is_over_cap(result):
                self._record(base, option, "over the latency cap", result)
            else:
                outcome = "faster, but not the best" if result.wins else "not faster by more than the noise"
                self._record(base, option, outcome, result)
        return [
            (option, comparison)
            for option, comparison in zip(options, results, strict=True)
            if isinstance(comparison, TimingComparison)
        ]

    def _fastest(self, base: Candidate, compared: Sequence[tuple[TuningOption, TimingComparison]]) -> Candidate:
        """Returns the fastest of the winners that verifies, or else the base."""

        def merit(comparison: TimingComparison) -> float:
            changes = self._changes(comparison.candidate.settings).values()
            count = sum(len(value) if isinstance(value, list) else 1 for value in changes)  # each rewrite is one
            return comparison.speedup * (1 - _WORTH_ADDING) ** count

        for comparison in sorted(
            (comparison for _, comparison in compared if comparison.wins and not self._is_over_cap(comparison)),
            key=merit,
            reverse=True,
        ):
            candidate = comparison.candidate
            self._attempt.context.progress("verifying the fastest candidate", 0, None)
            try:
                self._benchmarker.load_in_main_process(candidate)
                problem = evaluate(self._attempt.quiet(), candidate.settings).problem  # the store has its engine
            except PipelineError as error:
                self._attempt.context.child.close()  # a CUDA error can spoil the whole process
                problem = error.message
            self._conclude(candidate, f"failed verification: {problem}" if problem else "kept")
            if not problem:
                return candidate
        return base

    def _is_over_cap(self, comparison: TimingComparison) -> bool:
        return comparison.latency_ms > (self._attempt.settings.tuning.latency_cap_ms or float("inf"))

    def _changes(self, settings: Settings) -> Overrides:
        """Returns how these settings differ from the user's, as the record shows it."""
        return overrides_between(self._attempt.settings, settings)

    def _record(
        self, base: Candidate, option: TuningOption, outcome: str, comparison: TimingComparison | None = None
    ) -> None:
        changes = self._changes(option.changes.applied_to(base.settings))
        earlier = self.trials.get(repr(self._changes(base.settings)))  # a trial's speedup is over the plain build
        so_far = earlier.speedup if earlier and earlier.speedup else 1.0
        speedup, latency_ms = (comparison.speedup * so_far, comparison.latency_ms) if comparison else (None, None)
        self.trials[repr(changes)] = Trial(changes, outcome, speedup, latency_ms, option.at_stake_ms)

    def _conclude(self, candidate: Candidate, outcome: str) -> None:
        key = repr(self._changes(candidate.settings))
        self.trials[key] = replace(self.trials[key], outcome=outcome)
