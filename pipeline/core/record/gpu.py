"""Describes a GPU, as the driver reports it and as runs record it."""

from __future__ import annotations

from dataclasses import dataclass

_JETSONS = ("7.2", "8.7", "10.1", "11.0")  # Xavier, Orin, and Thor under CUDA 12 and 13


@dataclass(frozen=True)
class Gpu:
    """Describes one GPU as the driver reports it."""

    index: int
    name: str
    uuid: str
    compute_capability: str
    memory_bytes: int
    multiprocessors: int
    clock_mhz: float
    memory_clock_mhz: float
    bus_width_bits: int
    wddm: bool = False

    @property
    def is_jetson(self) -> bool:
        return self.compute_capability in _JETSONS

    @property
    def model(self) -> str:
        """Returns the GPU model that engines and timings are tied to.

        Jetson modules of different sizes all go by their chip's name.
        """
        return f"{self.name} with {self.multiprocessors} SMs" if self.is_jetson else self.name
