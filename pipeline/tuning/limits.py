"""Tests a tuning candidate against the limits that the user has set."""

from __future__ import annotations

from pipeline.tuning.candidates import TimingComparison


def exceeded(comparison: TimingComparison) -> str | None:
    """Says which limit a candidate is over, in the words of its trial's outcome. Returns None if it is within all."""
    cap_ms = comparison.candidate.settings.tuning.latency_cap_ms
    return "over the latency cap" if cap_ms and comparison.latency_ms > cap_ms else None


def may_be_combined(comparison: TimingComparison) -> bool:
    """Tells whether a change may be tried with others. One that is over a limit may, if it comes closer to it."""
    return not exceeded(comparison) or comparison.latency_ms < comparison.base_latency_ms
