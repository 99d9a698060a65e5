"""Implements the CUDA protocol on cuda-bindings' driver API, which needs no toolkit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from pipeline.core.errors import BuildError, InputError
from pipeline.trt.cuda import out_of_memory

_KERNEL_FAULTS = {
    f"CUDA_ERROR_{name}" for name in ("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "LAUNCH_FAILED")
}


def checked(result: tuple[Any, ...]) -> Any:
    """Returns the values of a driver call's result, or raises an error if its status is not success."""
    if result[0]:
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise out_of_memory()
        if result[0].name in _KERNEL_FAULTS:
            raise BuildError(
                f"a kernel crashed on the GPU ({result[0].name}).",
                "try another precision, or another release of TensorRT. If there are plugins, or GPU arrays of your "
                "own, check those first.",
            )
        raise BuildError(f"CUDA failed with {result[0].name}.", "run `python -m pipeline doctor`.")
    return result[1] if len(result) == 2 else result[1:]


class CudaBindings:
    """Makes the calls of the `Cuda` protocol through cuda-bindings."""

    def __init__(self, device: int) -> None:
        checked(driver.cuInit(0))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        self.activate()

    def activate(self) -> None:
        checked(driver.cuCtxSetCurrent(self._context))

    def malloc(self, size_bytes: int) -> int:
        return int(checked(driver.cuMemAlloc(size_bytes)))

    def free(self, pointer: int) -> None:
        checked(driver.cuMemFree(pointer))

    def malloc_pinned(self, size_bytes: int) -> int:
        return int(checked(driver.cuMemHostAlloc(size_bytes, 0)))

    def free_pinned(self, pointer: int) -> None:
        checked(driver.cuMemFreeHost(pointer))

    def free_bytes(self) -> int:
        return checked(driver.cuMemGetInfo())[0]

    def copy_in(self, device: int, host: int, size_bytes: int, stream: int) -> None:
        checked(driver.cuMemcpyHtoDAsync(device, host, size_bytes, stream))

    def copy_out(self, host: int, device: int, size_bytes: int, stream: int) -> None:
        checked(driver.cuMemcpyDtoHAsync(host, device, size_bytes, stream))

    def copy_on_device(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        checked(driver.cuMemcpyDtoDAsync(target, source, size_bytes, stream))

    def fill_zeros(self, device: int, size_bytes: int, stream: int) -> None:
        checked(driver.cuMemsetD8Async(device, 0, size_bytes, stream))

    def create_stream(self) -> int:
        return int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def sync_stream(self, stream: int) -> None:
        checked(driver.cuStreamSynchronize(stream))

    def destroy_stream(self, stream: int) -> None:
        checked(driver.cuStreamDestroy(stream))

    def create_event(self) -> int:
        return int(checked(driver.cuEventCreate(0)))

    def record(self, event: int, stream: int) -> None:
        checked(driver.cuEventRecord(event, stream))

    def wait(self, stream: int, event: int) -> None:
        checked(driver.cuStreamWaitEvent(stream, event, 0))

    def sync_event(self, event: int) -> None:
        checked(driver.cuEventSynchronize(event))

    def elapsed_ms(self, start: int, end: int) -> float:
        try:
            return checked(driver.cuEventElapsedTime(start, end))
        except RuntimeError as error:  # from 13 on, the bindings know only the form that came with CUDA 12.8
            raise InputError(
                f"this driver is too old for the installed cuda-bindings to time anything: {error}.",
                "pip install 'cuda-bindings<13', or update the driver to one for CUDA 12.8 or later.",
            ) from error

    def destroy_event(self, event: int) -> None:
        checked(driver.cuEventDestroy(event))

    def wait_for_external_stream(self, stream: int, other: int, event: int) -> None:
        self.record(event, other)
        self.wait(stream, event)

    def capture(self, stream: int, enqueue: Callable[[], bool]) -> int | None:
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            launched = enqueue()
        finally:
            failed, graph = driver.cuStreamEndCapture(stream)
        if failed:
            return None
        try:
            return int(checked(driver.cuGraphInstantiate(graph, 0))) if launched else None
        finally:
            driver.cuGraphDestroy(graph)

    def launch(self, graph: int, stream: int) -> None:
        checked(driver.cuGraphLaunch(graph, stream))

    def destroy_graph(self, graph: int) -> None:
        checked(driver.cuGraphExecDestroy(graph))
