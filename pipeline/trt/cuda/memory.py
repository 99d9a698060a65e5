"""Manages device buffers that grow, and pinned host memory that is handed out as numpy arrays."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import defaultdict, deque

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.trt.cuda import Cuda


class DeviceBuffer:
    """Owns one allocation of GPU memory, which is replaced when more is needed."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self.pointer, self.size_bytes = cuda, 0, 0

    def reserve(self, size_bytes: int) -> int:
        """Returns a pointer to at least this many bytes.

        It is never null, which TensorRT refuses even for an empty tensor.
        """
        if size_bytes > self.size_bytes or not self.pointer:
            self.close()
            self.pointer, self.size_bytes = self._cuda.malloc(max(size_bytes, 1)), size_bytes
        return self.pointer

    def close(self) -> None:
        """Frees the memory."""
        if self.pointer:
            self._cuda.free(self.pointer)
        self.pointer = self.size_bytes = 0


class _PinnedBlock:
    """Holds a block of the pool for an array, and returns it when the last view of that array is collected."""

    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, pool: PinnedPool, pointer: int, capacity: int, size_bytes: int) -> None:
        self._pool, self._block = pool, (pointer, capacity)
        self.__array_interface__ = {"data": (pointer, False), "shape": (size_bytes,), "typestr": "|u1", "version": 3}

    def __del__(self) -> None:
        self._pool.release_block(self._block)


def is_pinned(array: np.ndarray) -> bool:
    """Tells whether an array's memory comes from a `PinnedPool`."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, _PinnedBlock)


class PinnedPool:
    """Allocates numpy arrays in pinned host memory.

    Pinning memory takes milliseconds, so blocks are kept for reuse, up to a budget.
    """

    def __init__(self, cuda: Cuda, budget_bytes: int) -> None:
        self._cuda, self._budget_bytes = cuda, budget_bytes
        self._idle: dict[int, list[int]] = defaultdict(list)
        self._returned: deque[tuple[int, int]] = deque()  # the collector can run at any point, so it takes no lock
        self._lock = threading.Lock()
        self._closed = False
        self.held_bytes = 0

    @property
    def over_budget(self) -> bool:
        return self.held_bytes > self._budget_bytes

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialized array in pinned memory."""
        size_bytes = math.prod(shape) * dtype.itemsize
        step = max(4096, (1 << size_bytes.bit_length()) >> 3)  # four sizes to each doubling
        capacity = max(1, -(-size_bytes // step)) * step
        with self._lock:
            self._collect()
            if self._idle[capacity]:
                pointer = self._idle[capacity].pop()
            else:
                if self.held_bytes + capacity > self._budget_bytes:
                    self._free_idle()
                pointer = self._cuda.malloc_pinned(capacity)
                self.held_bytes += capacity
        return np.asarray(_PinnedBlock(self, pointer, capacity, size_bytes)).view(dtype).reshape(shape)

    def release_block(self, block: tuple[int, int]) -> None:
        """Takes back the block of an array that was collected, or frees it if the pool is closed."""
        if not self._closed:
            self._returned.append(block)
            return
        with contextlib.suppress(PipelineError, TypeError):  # at exit, CUDA or its bindings may be gone already
            self._cuda.free_pinned(block[0])
            self.held_bytes -= block[1]

    def close(self) -> None:
        """Frees the idle blocks. Arrays that are still in use stay valid, and are freed when they are collected."""
        with self._lock:
            self._closed = True
            self._collect()
            self._free_idle()

    def _collect(self) -> None:
        while self._returned:
            pointer, capacity = self._returned.popleft()
            self._idle[capacity].append(pointer)

    def _free_idle(self) -> None:
        for capacity, pointers in self._idle.items():
            while pointers:
                self._cuda.free_pinned(pointers.pop())
                self.held_bytes -= capacity
