"""Measures the few candidates that tuning chooses between as the run's own stages would, and records them."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.config import budget
from pipeline.config.budget import Excess
from pipeline.config.resolved import overrides_between
from pipeline.core.record.memory import GpuMemory
from pipeline.core.record.tuning import MeasuredCandidate
from pipeline.core.record.verify import Check
from pipeline.tuning.candidates import Candidate, CandidateBenchmarker
from pipeline.tuning.races import Races
from pipeline.verify.evaluation import Attempt

_RMS = "RMS error"


@dataclass(frozen=True)
class Finalist:
    """Holds a candidate with its latency, its memory and its verdict."""

    candidate: Candidate
    latency_ms: float
    memory: GpuMemory
    check: Check | None  # of the engine
    problem: str | None  # why it fails verification

    @property
    def excess(self) -> Excess:
        """Returns how far the candidate is over the limits."""
        return budget.excess(self.candidate.settings, self.latency_ms, self.memory.total)

    @property
    def fits(self) -> bool:
        """Tells whether the candidate verifies and is within the limits."""
        return self.excess.fits and not self.problem


class Finalists:
    """Measures each finalist once. All are verified on the samples of the plain build."""

    def __init__(self, attempt: Attempt, benchmarker: CandidateBenchmarker, races: Races) -> None:
        self._attempt, self._benchmarker, self._races = attempt, benchmarker, races
        self._measured: list[Finalist] = []

    def measure(self, candidate: Candidate) -> Finalist:
        """Returns a candidate's figures."""
        if known := next((other for other in self._measured if other.candidate.settings == candidate.settings), None):
            return known
        verdict = self._races.verdict(candidate)
        latency_ms, memory = self._benchmarker.measure(candidate)
        self._measured.append(Finalist(candidate, latency_ms, memory, verdict.check, verdict.problem))
        return self._measured[-1]

    def error_of(self, finalist: Finalist) -> float | None:
        """Returns a finalist's error in the measure that they all share, or None if it has none."""
        if finalist.check is None:
            return None
        if self.error_measure == _RMS:
            return finalist.check.rms_error
        return None if finalist.check.agreement is None else 1 - finalist.check.agreement

    @property
    def error_measure(self) -> str:
        """Names the measure of error. Outputs such as final detections have no RMS error, only answers to count."""
        checks = [finalist.check for finalist in self._measured if finalist.check and not finalist.problem]
        return _RMS if all(check.rms_error is not None for check in checks) else "share of answers that changed"

    def record(self, built: Candidate) -> tuple[MeasuredCandidate, ...]:
        """Returns the record of each finalist, where `built` is the one that the run goes on with."""
        verified = [finalist for finalist in self._measured if not finalist.problem]
        nearest = min(verified, key=lambda finalist: max(finalist.excess), default=None)

        def outcome(finalist: Finalist) -> str:
            if finalist.problem:
                return "failed verification"
            is_built = finalist.candidate.settings == built.settings
            return finalist.excess.outcome or ("chosen" if is_built else "within the limits")

        return tuple(
            MeasuredCandidate(
                changes=overrides_between(self._attempt.settings, finalist.candidate.settings),
                precision=finalist.candidate.settings.precision,
                latency_ms=finalist.latency_ms,
                memory=finalist.memory,
                error=self.error_of(finalist),
                outcome=outcome(finalist),
                built=finalist.candidate.settings == built.settings,
                nearest_miss=finalist is nearest and not finalist.fits,
            )
            for finalist in self._measured
        )
