"""Stores what a rewrite saved on a pattern, so that a retrained or related model need not try it alone again."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import msgspec

from pipeline.cache import keys
from pipeline.core.overrides import Overrides
from pipeline.trt.environment import Backend
from pipeline.tuning.tuning_options import TuningOption
from pipeline.verify.evaluation import Attempt

_KIND = "trials"


@dataclass(frozen=True)
class _TrialSpec:
    changes: Overrides
    pattern: tuple[str, ...]
    timed: list[tuple[int, ...]]  # the inputs' shapes
    precision: str
    objective: str
    backend: Backend
    gpu: tuple[str, int]


@dataclass(frozen=True)
class _Saving:
    saved_ms: float


def _spec(attempt: Attempt, option: TuningOption) -> _TrialSpec:
    settings, host = attempt.settings, attempt.context.host
    assert host.gpu
    point = attempt.samples.source.point_to_time(settings.benchmark.shapes)
    return _TrialSpec(
        changes={"tuning.rewrites": list(option.changes.rewrites)},
        pattern=option.pattern,
        timed=list(point.values()),
        precision=settings.precision,
        objective=settings.tuning.objective,
        backend=host.backend,
        gpu=(host.gpu.name, host.gpu.multiprocessors),
    )


def stored_saving(attempt: Attempt, option: TuningOption) -> float | None:
    """Returns the milliseconds that this option saved before, negative for a loss, or None if it is untried."""
    entry = attempt.context.store.get(_KIND, keys.key_of(_spec(attempt, option))) if option.pattern else None
    return msgspec.convert(entry.data, _Saving).saved_ms if entry else None


def store_saving(attempt: Attempt, option: TuningOption, saved_ms: float) -> None:
    """Stores what this option saved, if it matched a pattern."""
    if option.pattern:
        with contextlib.suppress(OSError):  # it only saves time
            keys.get_or_create(
                attempt.context.store, _KIND, _spec(attempt, option), _Saving, lambda folder: _Saving(saved_ms)
            )
