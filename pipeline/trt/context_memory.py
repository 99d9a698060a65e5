"""Measures the GPU memory that TensorRT keeps for each execution context, which it does not report."""

from __future__ import annotations

import statistics

from pipeline.core.units import MIB
from pipeline.trt.session import LoadedEngine

_MOST_READINGS = 7
_SAME_READING_BYTES = 8 * MIB
_measured: dict[tuple[object, bool], int] = {}  # by library, and by whether a further profile is selected


def bytes_for_each(session: LoadedEngine, profile: int, stream: int) -> int:
    """Returns the bytes that a context of this profile takes. That hardly depends on the engine, so it is read once."""
    if (key := (session.lib, profile > 0)) not in _measured:
        _measured[key] = _measure(session, profile, stream)
    return _measured[key]


def _measure(session: LoadedEngine, profile: int, stream: int) -> int:
    """Adds contexts until two in a row take as much of the GPU's free memory, which other processes change too.

    TensorRT-RTX keeps the memory of destroyed contexts for later ones, which then seem to take none. A context takes
    twice its share if it selects a further profile, which bounds how many can be served that way.
    """
    contexts, readings, most_reused = [], list[int](), 2 * LoadedEngine.contexts_created
    while len(readings) < _MOST_READINGS:
        before = session.cuda.free_bytes()
        contexts.append(session.create_context(specialize=True))
        if profile:
            contexts[-1].set_optimization_profile_async(profile, stream)
            session.cuda.sync_stream(stream)
        if (taken := before - session.cuda.free_bytes()) or len(contexts) > most_reused:
            readings.append(taken)
        if len(readings) > 1 and min(readings[-2:]) >= max(0, max(readings[-2:]) - _SAME_READING_BYTES):
            return max(readings[-2:])
    return max(0, statistics.median_low(readings))
