"""Measures the GPU memory that TensorRT keeps for each execution context, which it does not report."""

from __future__ import annotations

import statistics

from pipeline.core.units import MIB
from pipeline.trt.session import LoadedEngine

_MOST_READINGS = 7
_SAME_READING_BYTES = 8 * MIB


def measure(session: LoadedEngine, profile: int, stream: int) -> int:
    """Returns the bytes that one more context takes, once it has selected this profile.

    Other processes change the GPU's free memory too, so contexts are added until two in a row take the same.
    """
    contexts, readings = [], list[int]()
    while len(readings) < _MOST_READINGS:
        before = session.cuda.free_bytes()
        contexts.append(session.create_context(specialize=True))
        if profile:
            contexts[-1].set_optimization_profile_async(profile, stream)
            session.cuda.sync_stream(stream)
        readings.append(before - session.cuda.free_bytes())
        if len(readings) > 1 and min(readings[-2:]) >= max(0, max(readings[-2:]) - _SAME_READING_BYTES):
            return max(readings[-2:])
    return max(0, statistics.median_low(readings))
