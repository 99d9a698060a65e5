"""Finds this host's GPUs through the driver, and reads their current state through NVML."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.core import system
from pipeline.core.record.gpu import Gpu

_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "temperature", 0x40: "temperature", 0x80: "power brake"}


@dataclass(frozen=True)
class Driver:
    """Describes the NVIDIA driver and its GPUs, or says why there are none."""

    gpus: tuple[Gpu, ...] = ()
    cuda: str | None = None  # the newest CUDA that the driver supports
    version: str | None = None
    problem: str | None = None


_other_sources: list[Callable[[], Driver | None]] = []


def ask_first(source: Callable[[], Driver | None]) -> None:
    """Names a process that has started CUDA already, for `find_driver` to ask before it starts CUDA in this one."""
    _other_sources.append(source)


@functools.cache
def find_driver() -> Driver:
    """Asks the NVIDIA driver for its version and its GPUs."""
    if _other_sources and (described := _other_sources.pop()()):
        return described
    if not system.has_cuda_driver():
        return Driver(problem="no NVIDIA driver is installed")
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        return Driver(problem=f"the NVIDIA driver does not load ({error})")
    if status:
        return Driver(problem=f"the NVIDIA driver finds no usable device ({status.name})")
    cuda = driver.cuDriverGetVersion()[1]
    gpus = tuple(_describe(driver, index) for index in range(driver.cuDeviceGetCount()[1]))
    version = None
    with contextlib.suppress(Exception):  # Jetson and some containers have no NVML
        version = _nvml().nvmlSystemGetDriverVersion()
    return Driver(gpus, f"{cuda // 1000}.{cuda % 1000 // 10}", version, None if gpus else "no GPU is visible")


def _describe(driver: Any, index: int) -> Gpu:
    device = driver.cuDeviceGet(index)[1]

    def read(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return driver.cuDeviceGetAttribute(attribute, device)[1] or 0

    return Gpu(
        index=index,
        name=driver.cuDeviceGetName(128, device)[1].split(b"\0")[0].decode().strip(),
        uuid=str(uuid.UUID(bytes=bytes(driver.cuDeviceGetUuid(device)[1].bytes))),
        compute_capability=f"{read('COMPUTE_CAPABILITY_MAJOR')}.{read('COMPUTE_CAPABILITY_MINOR')}",
        memory_bytes=driver.cuDeviceTotalMem(device)[1],
        multiprocessors=read("MULTIPROCESSOR_COUNT"),
        clock_mhz=read("CLOCK_RATE") / 1000,
        memory_clock_mhz=read("MEMORY_CLOCK_RATE") / 1000,
        bus_width_bits=read("GLOBAL_MEMORY_BUS_WIDTH"),
        wddm=system.WINDOWS and not read("TCC_DRIVER"),
    )


@functools.cache
def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def clocks(gpu: Gpu) -> dict[str, int | list[str]]:
    """Returns a GPU's clocks, temperature and reasons for throttling, as far as NVML tells them."""
    state: dict[str, int | list[str]] = {}
    with contextlib.suppress(Exception):
        nvml = _nvml()
        handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")
        state["sm_mhz"] = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
        state["max_sm_mhz"] = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
        state["memory_mhz"] = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM)
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        state["throttled_by"] = sorted({name for bit, name in _THROTTLES.items() if reasons & bit})
        state["temperature_c"] = nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)
    return state
