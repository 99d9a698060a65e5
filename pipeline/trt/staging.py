"""Copies inputs into pinned memory.

While streaming, one core's copy is the bottleneck, so a second helps. More threads, or any in a single call, cost more
in waking up than they save.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline import system

_LEAST_SHARED_BYTES = 512 << 10


@functools.cache
def _helper() -> ThreadPoolExecutor | None:
    return ThreadPoolExecutor(1, "staging") if system.usable_cores() > 1 else None


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    if target.dtype == source.dtype:
        np.copyto(target, source)
        return
    with np.errstate(over="raise"):
        np.copyto(target, source, casting="unsafe")


def copy_into(target: np.ndarray, source: np.ndarray, *, shared: bool) -> None:
    """Raises FloatingPointError where a value does not fit the target's type."""
    helper = _helper() if shared and target.nbytes >= _LEAST_SHARED_BYTES and source.flags.c_contiguous else None
    if helper is None:
        _copy(target, source)
        return
    target, source, half = target.reshape(-1), source.reshape(-1), target.size // 2
    other = helper.submit(_copy, target[half:], source[half:])
    try:
        _copy(target[:half], source[:half])
    finally:
        other.result()
