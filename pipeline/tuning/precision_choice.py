"""Chooses the precision, and has the graph searched in it. The precision comes first, as it decides where time goes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.config import budget
from pipeline.core.errors import PipelineError
from pipeline.tuning.candidates import Candidate
from pipeline.tuning.finalists import Finalist, Finalists
from pipeline.tuning.races import RaceResult, Races
from pipeline.tuning.tuning_options import SettingChanges, TuningOption
from pipeline.verify.evaluation import Attempt, evaluate
from pipeline.verify.repair import mismatches

_MOST_REPAIRS = 3  # of one precision
_BITS = {"fp16": 16, "bf16": 16, "int8": 8, "fp8": 8, "int4": 4}


@dataclass(frozen=True)
class PrecisionChoice:
    """Holds the parts of a search that choosing the precision needs."""

    attempt: Attempt
    races: Races
    finalists: Finalists
    search_graph: Callable[[Candidate], Candidate]  # returns the best candidate in the precision of that one

    def fastest(self, plain: Candidate) -> Candidate:
        """Searches the graph in the fastest precision that verifies, of those that are nearest to the limits."""
        results = self._race_precisions(plain)
        fastest = next((result for result in self.races.winners(results) if self.races.verifies(result)), None)
        best = self.search_graph(fastest.comparison.candidate if fastest else plain)
        for candidate in (plain, *(result.comparison.candidate for result in results)) if results else ():
            self._measured(candidate)
        return best

    def most_accurate(self, plain: Candidate) -> Candidate:
        """Returns the tuned candidate of the most accurate precision that is within the limits, or else the plain one.

        A precision that misses a limit as it is may meet it once tuned, so each is searched before the next is taken.
        """
        ranked = sorted(self._verified_precisions(plain), key=self._by_accuracy)
        hopeful = [finalist for finalist in ranked if _may_fit_once_tuned(finalist)]
        # No precision after the first that fits as it is can be chosen, so those up to it share the time.
        searches = next((place + 1 for place, finalist in enumerate(hopeful) if finalist.fits), len(hopeful))
        end = self.races.deadline
        for place, finalist in enumerate(hopeful[:searches]):
            now = time.monotonic()
            self.races.deadline = now + (end - now) / (searches - place)
            tuned = self._measured(self.search_graph(finalist.candidate))
            if chosen := next((option for option in (tuned, finalist) if option and option.fits), None):
                return chosen.candidate
        return plain

    def _race_precisions(self, plain: Candidate) -> list[RaceResult]:
        names = budget.searched_precisions(plain.settings)
        if plain.settings.precision == "native" and not plain.settings.tuning.precisions:
            own = self.attempt.samples.source.info.precision
            names = tuple(name for name in names if name != ("tf32" if own == "fp32" else own))  # that is the plain one
        return self.races.run(plain, [TuningOption(SettingChanges(precision=name)) for name in names], plain.kernels)

    def _verified_precisions(self, plain: Candidate) -> list[Finalist]:
        """Measures each precision. One that fails verification is repaired as in a run of its own, if it may win."""
        candidates = [plain, *(result.comparison.candidate for result in self._race_precisions(plain))]
        measured = list(filter(None, map(self._measured, candidates)))
        verified = [finalist for finalist in measured if not finalist.problem]
        for failed in (finalist for finalist in measured if finalist.problem and _may_fit_once_tuned(finalist)):
            if not any(other.fits and _bits(other) > _bits(failed) for other in verified):
                verified += filter(None, [self._repaired(failed.candidate)])
        return verified

    def _repaired(self, candidate: Candidate) -> Finalist | None:
        settings = candidate.settings
        for _ in range(_MOST_REPAIRS + 1):
            if time.monotonic() >= self.races.deadline:
                self.races.finished = False
                break
            try:
                evaluation = evaluate(self.attempt.quiet(), settings)
                if not evaluation.problem:
                    return self._measured(Candidate(settings, evaluation.built))
                if evaluation.verified is None:
                    break
                proposed = mismatches.search(evaluation.attempt, evaluation.built, evaluation.verified).settings
            except PipelineError:  # its trial says already that it failed
                self.attempt.context.child.close()
                break
            if proposed is None:
                break
            settings = proposed
        return None

    def _measured(self, candidate: Candidate) -> Finalist | None:
        try:
            return self.finalists.measure(candidate)
        except PipelineError as error:
            self.attempt.context.child.close()  # a CUDA error can spoil the whole process
            self.races.conclude(candidate, f"failed: {error.message}")
            return None

    def _by_accuracy(self, finalist: Finalist) -> tuple[float, float]:
        error = self.finalists.error_of(finalist)
        return math.inf if error is None else error, finalist.latency_ms


def _bits(finalist: Finalist) -> int:
    return _BITS.get(finalist.candidate.settings.precision, 32)


def _may_fit_once_tuned(finalist: Finalist) -> bool:
    """Tells whether a search could bring a candidate within the limits. Of its memory, only the scratch can shrink."""
    most_bytes = budget.tightest(finalist.candidate.settings, "memory") or math.inf
    return finalist.memory.total - finalist.memory.scratch <= most_bytes
