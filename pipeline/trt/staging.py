"""Copies inputs into pinned memory. One core copies more slowly than the bus, so large arrays are shared out."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline import system

THREADS = 4
_LEAST_SHARE_BYTES = 256 << 10


@functools.cache
def _helpers() -> tuple[ThreadPoolExecutor, int]:
    return ThreadPoolExecutor(THREADS, "staging"), min(THREADS, system.usable_cores())


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    if target.dtype == source.dtype:
        np.copyto(target, source)
        return
    with np.errstate(over="raise"):
        np.copyto(target, source, casting="unsafe")


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Raises FloatingPointError where a value does not fit the target's type."""
    helpers, threads = _helpers()
    parts = min(threads, target.nbytes // _LEAST_SHARE_BYTES)
    if parts < 2 or not source.flags.c_contiguous:
        _copy(target, source)
        return
    target, source, size = target.reshape(-1), source.reshape(-1), -(-target.size // parts)
    others = [
        helpers.submit(_copy, target[at : at + size], source[at : at + size]) for at in range(size, target.size, size)
    ]
    _copy(target[:size], source[:size])
    for other in others:
        other.result()
