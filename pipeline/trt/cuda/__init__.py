"""Puts the few CUDA calls that running an engine needs behind one protocol.

Pointers and handles are plain ints.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

from pipeline.core.errors import InputError, choices

LAYERS = ("cuda-bindings", "pycuda")


class LayerMissingError(InputError):
    """The package behind a CUDA layer is not installed, whatever the GPU."""


class Cuda(Protocol):
    """A CUDA layer provides these calls for one device: memory, asynchronous copies, streams, events and graphs."""

    def activate(self) -> None:
        """Makes the device's primary context, which TensorRT and PyTorch use too, current on this thread."""

    def malloc(self, size_bytes: int) -> int: ...
    def free(self, pointer: int) -> None: ...
    def malloc_pinned(self, size_bytes: int) -> int: ...
    def free_pinned(self, pointer: int) -> None: ...
    def free_bytes(self) -> int: ...
    def copy_in(self, device: int, host: int, size_bytes: int, stream: int) -> None: ...
    def copy_out(self, host: int, device: int, size_bytes: int, stream: int) -> None: ...
    def copy_on_device(self, target: int, source: int, size_bytes: int, stream: int) -> None: ...
    def fill_zeros(self, device: int, size_bytes: int, stream: int) -> None: ...
    def create_stream(self) -> int: ...
    def sync_stream(self, stream: int) -> None: ...
    def destroy_stream(self, stream: int) -> None: ...
    def create_event(self) -> int: ...
    def record(self, event: int, stream: int) -> None: ...
    def wait(self, stream: int, event: int) -> None: ...
    def sync_event(self, event: int) -> None: ...
    def elapsed_ms(self, start: int, end: int) -> float: ...
    def destroy_event(self, event: int) -> None: ...

    def wait_for_external_stream(self, stream: int, other: int, event: int) -> None:
        """Makes `stream` wait for the work that is queued on a stream of another library."""

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        """Returns a CUDA graph of what `enqueue` launches, or None if it cannot be captured."""

    def launch(self, graph: int, stream: int) -> None: ...
    def destroy_graph(self, graph: int) -> None: ...


def out_of_memory() -> InputError:
    """Returns the error to raise when a CUDA allocation fails."""
    return InputError("CUDA ran out of memory.", "use smaller shapes or fewer streams, or free the GPU's memory.")


@functools.cache
def open_cuda(layer: str, device: int) -> Cuda:
    """Returns the CUDA layer of this name for a device. Each is opened once in a process."""
    if layer not in LAYERS:
        raise InputError(f"there is no CUDA layer '{layer}'.", choices(layer, LAYERS))
    try:
        if layer == "pycuda":
            from pipeline.trt.cuda.pycuda_layer import PyCuda

            return PyCuda(device)
        from pipeline.trt.cuda.bindings_layer import CudaBindings

        return CudaBindings(device)
    except ImportError as error:
        raise LayerMissingError(f"{layer} cannot be loaded: {error}.", f"pip install {layer}") from error
