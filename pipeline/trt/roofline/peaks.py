"""Computes a GPU's peak rates from its architecture, size and clocks.

Real kernels reach about 70 to 90% of them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.trt.trtexec.observed import LoggedDevice


class _Cores(NamedTuple):
    """Holds the dense FLOPs for each clock and multiprocessor."""

    fp32: int
    plain_fp16: int  # without tensor cores
    tensor_fp16: int


_CORES = {
    "5.0": _Cores(256, 0, 0),
    "5.2": _Cores(256, 0, 0),
    "5.3": _Cores(256, 512, 0),
    "6.0": _Cores(128, 256, 0),
    "6.1": _Cores(256, 4, 0),
    "6.2": _Cores(256, 512, 0),
    "7.0": _Cores(128, 256, 1024),
    "7.2": _Cores(128, 256, 1024),
    "7.5": _Cores(128, 256, 1024),
    "8.0": _Cores(128, 512, 2048),
    "8.6": _Cores(256, 256, 1024),
    "8.7": _Cores(256, 512, 2048),
    "8.9": _Cores(256, 256, 1024),
    "9.0": _Cores(256, 512, 4096),
    "10.0": _Cores(256, 256, 8192),
    "10.1": _Cores(256, 256, 8192),  # Thor, before CUDA 13 renumbered it
    "10.3": _Cores(256, 256, 8192),
    "11.0": _Cores(256, 256, 8192),
    "12.0": _Cores(256, 256, 1024),
    "12.1": _Cores(256, 256, 1024),
}
# A GPU that shares the CPU's memory misreports its clock and width (Orin gives its own clock as the memory's). These
# are the data sheets' GB/s, by the fewest multiprocessors that have them; where modules look alike, the fastest one's.
_SHARED_MEMORY_GB_PER_S = {
    "5.3": {0: 25.6},
    "6.2": {0: 59.7},
    "7.2": {0: 59.7, 8: 136.5},
    "8.7": {0: 51.2, 6: 102.4, 14: 204.8},
    "10.1": {0: 273.0},
    "11.0": {0: 273.0},
    "12.1": {0: 273.0},
}
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bT(?:400|500|550|600|1000|1200|2000)\b|MX[45]")


@dataclass(frozen=True)
class PeakRates:
    """Holds the highest rates of arithmetic and memory traffic that a GPU can reach."""

    flops: dict[str, float]  # each second, by precision
    plain_flops: float  # the most that is possible without tensor cores
    bytes_per_s: float


def _cores(gpu: LoggedDevice) -> _Cores | None:
    cores = _CORES.get(gpu.compute_capability)
    return cores._replace(tensor_fp16=0) if cores and _TURING_WITHOUT_TENSOR_CORES.search(gpu.name) else cores


def has_tensor_cores(gpu: LoggedDevice) -> bool:
    """Tells whether the GPU is known to have tensor cores."""
    return bool((cores := _cores(gpu)) and cores.tensor_fp16)


def has_slower_tensor_cores(compute_capability: str, gpu: LoggedDevice) -> bool:
    """Tells whether a kernel for that earlier architecture cannot reach this GPU's tensor core rate.

    An Ampere kernel can reach it on a GeForce 50, for example.
    """
    kernel_cores, gpu_cores = _CORES.get(compute_capability), _cores(gpu)
    if not (kernel_cores and gpu_cores):
        return False
    return (
        int(float(compute_capability)) < int(float(gpu.compute_capability))
        and kernel_cores.tensor_fp16 < gpu_cores.tensor_fp16
    )


def per_clock(gpu: LoggedDevice) -> dict[str, float]:
    """Returns the FLOPs for each clock and multiprocessor by precision, or nothing for an unknown architecture."""
    if not (cores := _cores(gpu)):
        return {}
    # bf16 and tf32 always accumulate in fp32, which GeForce cards do at half the rate.
    wide = cores.tensor_fp16 / (2 if "GeForce" in gpu.name else 1) if float(gpu.compute_capability) >= 8 else 0
    eight_bit = 2 * cores.tensor_fp16 or 4 * cores.fp32
    rates = {"fp32": 0, "tf32": wide / 2, "bf16": wide, "fp16": max(cores), "int8": eight_bit, "fp8": eight_bit}
    return {name: max(rate, cores.fp32) for name, rate in rates.items()}


def has_fast_fp16(gpu: LoggedDevice) -> bool | None:
    """Tells whether fp16 is faster than fp32 on this GPU. Returns None for an unknown architecture."""
    rates = per_clock(gpu)
    return rates["fp16"] > rates["fp32"] if rates else None


def _bytes_per_s(gpu: LoggedDevice) -> float:
    if modules := _SHARED_MEMORY_GB_PER_S.get(gpu.compute_capability):
        return 1e9 * max(rate for fewest, rate in modules.items() if gpu.multiprocessors >= fewest)
    return 2e6 * gpu.memory_clock_mhz * gpu.bus_width_bits / 8


def peaks(gpu: LoggedDevice) -> PeakRates | None:
    """Returns the GPU's peak rates, or None if too little is known about it."""
    cores, clocks_per_s = _cores(gpu), gpu.multiprocessors * gpu.clock_mhz * 1e6
    if not (cores and clocks_per_s and _bytes_per_s(gpu)):
        return None
    flops = {name: rate * clocks_per_s for name, rate in per_clock(gpu).items()}
    return PeakRates(flops, max(cores.fp32, cores.plain_fp16) * clocks_per_s, _bytes_per_s(gpu))
