"""Tests a raced candidate against the limits that the user has set."""

from __future__ import annotations

from pipeline.config import budget
from pipeline.config.budget import Excess
from pipeline.tuning.candidates import TimingComparison


def excess_of(comparison: TimingComparison) -> Excess:
    """Returns how far the candidate is over the limits."""
    return budget.excess(comparison.candidate.settings, comparison.latency_ms, comparison.memory_bytes)


def excess_of_base(comparison: TimingComparison) -> Excess:
    """Returns how far the engine that the candidate raced against is over the limits."""
    return budget.excess(comparison.candidate.settings, comparison.base_latency_ms, comparison.base_memory_bytes)


def improves(comparison: TimingComparison) -> bool:
    """Tells whether a candidate is better than its base: nearer to the limits, or as near and faster."""
    new, old = excess_of(comparison), excess_of_base(comparison)
    if new.memory != old.memory:
        return new.memory < old.memory
    if new.latency == 1:
        return comparison.wins or old.latency > 1
    return comparison.wins and new.latency < old.latency


def may_be_combined(comparison: TimingComparison) -> bool:
    """Tells whether a change may be tried with others. One that is over a limit may, if its base is no nearer."""
    return excess_of(comparison) <= excess_of_base(comparison)
