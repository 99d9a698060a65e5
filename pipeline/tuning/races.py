"""Races changes to the whole model against a base, verifies the winners, and records each as a trial."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.config.budget import Excess
from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.core.errors import PipelineError
from pipeline.core.overrides import Overrides
from pipeline.core.record.tuning import Trial
from pipeline.core.record.verify import Check
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.tuning import limits
from pipeline.tuning.candidates import Candidate, CandidateBenchmarker, TimingComparison
from pipeline.tuning.tuning_options import TuningOption
from pipeline.tuning.workers import OutOfTimeError, WorkerPool
from pipeline.verify.evaluation import Attempt, evaluate

# A gain too small to keep alone is still worth adding to others. One more change must bring this much, too.
WORTH_ADDING = LEAST_GAIN / 2


@dataclass(frozen=True)
class RaceResult:
    """Holds a change that was built and timed, and how it did."""

    option: TuningOption
    comparison: TimingComparison


@dataclass(frozen=True)
class CandidateVerdict:
    """Holds the check of a candidate's engine, if it ran, and why the candidate fails verification, if it does."""

    check: Check | None
    problem: str | None


class Races:
    """Runs the races of one search, and keeps their record."""

    def __init__(self, attempt: Attempt, benchmarker: CandidateBenchmarker, pool: WorkerPool) -> None:
        self._attempt, self._benchmarker, self._pool = attempt, benchmarker, pool
        self.deadline = time.monotonic() + attempt.settings.tuning.budget_s
        self.trials: dict[str, Trial] = {}
        self.finished = True  # no race was left out for want of time
        self.refused_a_winner = False  # for its errors or for a limit, which another run may judge differently
        self.doubts_a_loser = False  # its race was too noisy to tell
        self._verdicts: dict[str, CandidateVerdict] = {}

    def start(
        self, base: Candidate, options: Sequence[TuningOption], kernels: bytes | None, deadline: float
    ) -> Callable[[], list[RaceResult]]:
        """Queues a race for each option, and returns a function that waits for those that could be built and timed."""
        race = functools.partial(self._benchmarker.build_and_compare, base)
        outcomes = [
            self._pool.submit(functools.partial(race, option.changes.applied_to(base.settings), kernels), deadline)
            for option in options
        ]

        def wait() -> list[RaceResult]:
            results = []
            for option, outcome in zip(options, outcomes, strict=True):
                try:
                    comparison = self._pool.result(outcome)
                except OutOfTimeError:
                    self.finished = False
                except PipelineError as error:
                    self.record(base, option, f"failed: {error.message}")
                else:
                    results.append(RaceResult(option, comparison))
                    excess = limits.excess_of(comparison)
                    verdict = "faster, but not the best" if comparison.wins else "not faster by more than the noise"
                    self.record(base, option, excess.outcome or verdict, comparison)
                    self.refused_a_winner |= not (excess.fits and limits.excess_of_base(comparison).fits)
                    self.doubts_a_loser |= comparison.is_disturbed and not comparison.wins
            return results

        return wait

    def run(self, base: Candidate, options: Sequence[TuningOption], kernels: bytes | None) -> list[RaceResult]:
        """Races each option, and returns those that could be built and timed."""
        return self.start(base, options, kernels, self.deadline)()

    def winners(self, results: Iterable[RaceResult]) -> list[RaceResult]:
        """Returns the results that beat their base: the nearest to the limits first, then the fastest and simplest."""

        def rank(result: RaceResult) -> tuple[Excess, float]:
            gain = result.comparison.speedup * (1 - WORTH_ADDING) ** result.option.changes.count
            return limits.excess_of(result.comparison), -gain

        return sorted((result for result in results if limits.improves(result.comparison)), key=rank)

    def verifies(self, result: RaceResult) -> bool:
        """Tells whether a winner passes verification, and marks its trial as kept if so."""
        candidate = result.comparison.candidate
        if self.verdict(candidate).problem:
            self.refused_a_winner = True
            return False
        self.conclude(candidate, limits.excess_of(result.comparison).outcome or "kept")
        return True

    def verdict(self, candidate: Candidate) -> CandidateVerdict:
        """Verifies a candidate as the user's own settings are verified, unless that was done before."""
        context = self._attempt.context
        if (key := self._key(candidate.settings)) not in self._verdicts:
            context.progress("verifying a candidate", 0, None)
            try:
                self._benchmarker.load_in_main_process(candidate)
                evaluation = evaluate(self._attempt.quiet(), candidate.settings)  # the store has its engine
                facts = evaluation.verified.step.facts if evaluation.verified else None
                self._verdicts[key] = CandidateVerdict(facts.engine if facts else None, evaluation.problem)
            except PipelineError as error:
                context.child.close()  # a CUDA error can spoil the whole process
                self._verdicts[key] = CandidateVerdict(None, error.message)
            if problem := self._verdicts[key].problem:
                self.conclude(candidate, f"failed verification: {problem}")
        return self._verdicts[key]

    def record(
        self, base: Candidate, option: TuningOption, outcome: str, comparison: TimingComparison | None = None
    ) -> None:
        """Adds a trial to the record. Its speedup is over the plain build, whatever its base."""
        changes = self._changes(option.changes.applied_to(base.settings))
        earlier = self.trials.get(self._key(base.settings))
        so_far = earlier.speedup if earlier and earlier.speedup else 1.0
        speedup, latency_ms = (comparison.speedup * so_far, comparison.latency_ms) if comparison else (None, None)
        self.trials[repr(changes)] = Trial(changes, outcome, speedup, latency_ms, option.at_stake_ms)

    def conclude(self, candidate: Candidate, outcome: str) -> None:
        """Changes the outcome of a candidate's trial. The plain build and a repaired one have none."""
        if (key := self._key(candidate.settings)) in self.trials:
            self.trials[key] = replace(self.trials[key], outcome=outcome)

    def _changes(self, settings: Settings) -> Overrides:
        return overrides_between(self._attempt.settings, settings)

    def _key(self, settings: Settings) -> str:
        return repr(self._changes(settings))
