"""Copies inputs into pinned memory.

While streaming, one core's copy is the bottleneck, so a second helps. More threads, or any in a single call, cost more
in waking up than they save.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.core import system

_LEAST_SHARED_BYTES = 512 << 10
_SECOND_THREAD_SHARE = 0.4  # under a half, since it has to wake up first
_ALIGNMENT_ELEMENTS = 256


@functools.cache
def _helper() -> ThreadPoolExecutor | None:
    return ThreadPoolExecutor(1, "staging") if system.usable_cores() > 1 else None


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    if target.dtype == source.dtype:
        np.copyto(target, source)
        return
    with np.errstate(over="raise"):
        np.copyto(target, source, casting="unsafe")


def second_thread_elements(source: np.ndarray) -> int:
    """Returns how many leading elements to leave to the second thread; 0 if that would not pay."""
    if source.nbytes < _LEAST_SHARED_BYTES or not source.flags.c_contiguous or _helper() is None:
        return 0
    return int(source.size * _SECOND_THREAD_SHARE) // _ALIGNMENT_ELEMENTS * _ALIGNMENT_ELEMENTS


@contextlib.contextmanager
def copying(target: np.ndarray, source: np.ndarray) -> Iterator[None]:
    """Copies an array on a second thread while the block runs."""
    helper = _helper()
    assert helper
    done = helper.submit(_copy, target, source)
    try:
        yield
    finally:
        done.result()


def copy_into(target: np.ndarray, source: np.ndarray, *, shared: bool) -> None:
    """Copies an array, on two threads if `shared` is set and that pays.

    Raises FloatingPointError where a value does not fit the target's type.
    """
    if not (shared and (cut := second_thread_elements(source))):
        _copy(target, source)
        return
    target, source = target.reshape(-1), source.reshape(-1)
    with copying(target[:cut], source[:cut]):
        _copy(target[cut:], source[cut:])
