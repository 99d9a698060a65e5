"""Implements the CUDA protocol on pycuda, which has no graph capture."""

from __future__ import annotations

import atexit
import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from pycuda import driver

from pipeline.trt.cuda import out_of_memory

_NON_BLOCKING = 1


def _host(pointer: int, size_bytes: int) -> Any:
    return (ctypes.c_char * size_bytes).from_address(pointer)


class PyCuda:
    """Makes the calls of the `Cuda` protocol through pycuda.

    pycuda frees by reference count, so each object is held here under its handle until it is destroyed.
    """

    def __init__(self, device: int) -> None:
        driver.init()
        self._context = driver.Device(device).retain_primary_context()
        self._held: dict[int, Any] = {}
        self._event_numbers = itertools.count(1)
        self.activate()
        atexit.register(driver.Context.pop)  # pycuda aborts at exit if a context is still pushed

    def _hold(self, handle: int, resource: Any) -> int:
        self._held[handle] = resource
        return handle

    def _drop(self, handle: int) -> None:
        del self._held[handle]

    free = free_pinned = destroy_stream = destroy_event = _drop

    def activate(self) -> None:
        if driver.Context.get_current() != self._context:
            self._context.push()

    def malloc(self, size_bytes: int) -> int:
        try:
            memory = driver.mem_alloc(size_bytes)
        except driver.MemoryError as error:
            raise out_of_memory() from error
        return self._hold(int(memory), memory)

    def malloc_pinned(self, size_bytes: int) -> int:
        try:
            memory = driver.pagelocked_empty(size_bytes, np.uint8)
        except driver.MemoryError as error:
            raise out_of_memory() from error
        return self._hold(memory.ctypes.data, memory)

    def free_bytes(self) -> int:
        return driver.mem_get_info()[0]

    def copy_in(self, device: int, host: int, size_bytes: int, stream: int) -> None:
        driver.memcpy_htod_async(device, _host(host, size_bytes), self._held[stream])

    def copy_out(self, host: int, device: int, size_bytes: int, stream: int) -> None:
        driver.memcpy_dtoh_async(_host(host, size_bytes), device, self._held[stream])

    def copy_on_device(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        driver.memcpy_dtod_async(target, source, size_bytes, self._held[stream])

    def fill_zeros(self, device: int, size_bytes: int, stream: int) -> None:
        driver.memset_d8_async(device, 0, size_bytes, self._held[stream])

    def create_stream(self) -> int:
        stream = driver.Stream(_NON_BLOCKING)
        return self._hold(stream.handle, stream)

    def sync_stream(self, stream: int) -> None:
        self._held[stream].synchronize()

    def create_event(self) -> int:
        return self._hold(-next(self._event_numbers), driver.Event())

    def record(self, event: int, stream: int) -> None:
        self._held[event].record(self._held[stream])

    def wait(self, stream: int, event: int) -> None:
        self._held[stream].wait_for_event(self._held[event])

    def sync_event(self, event: int) -> None:
        self._held[event].synchronize()

    def elapsed_ms(self, start: int, end: int) -> float:
        return self._held[end].time_since(self._held[start])

    def wait_for_external_stream(self, stream: int, other: int, event: int) -> None:
        driver.Context.synchronize()  # pycuda cannot wrap a stream that it did not make

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        return None

    def launch(self, graph: int, stream: int) -> None:
        raise AssertionError("capture() never returns a graph")

    def destroy_graph(self, graph: int) -> None:
        raise AssertionError("capture() never returns a graph")
