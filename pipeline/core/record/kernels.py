"""Defines kernels.json, which holds what ran on the GPU in one inference, as CUPTI traced it."""

from __future__ import annotations

from msgspec import Struct

FORMAT = 1


class Kernel(Struct, frozen=True):
    """Records one kernel's launch.

    Times are medians over the runs. A copy or a fill is named `memcpy` or `memset`.
    """

    name: str
    start_ms: float
    ms: float  # from its start to its end
    share_ms: float  # the same, with each moment divided among the kernels that ran in it, so that these add up
    stream: int  # numbered from 0 in order of first use
    blocks: int
    layer: str | None  # its name in layers.json; None where the evidence does not tell


class KernelProfile(Struct, frozen=True):
    """Holds the content of kernels.json."""

    format: int
    runs: int
    cuda_graph: bool
    span_ms: float  # from the first start to the last end
    kernels: tuple[Kernel, ...]  # in the order of launch
