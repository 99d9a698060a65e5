"""Collects cUPTI's activity records, through the optional cupti-python."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import BuildError

_BUFFER_BYTES = 8 << 20


@dataclass(frozen=True)
class Launch:
    """Records one kernel, copy or fill that ran on the GPU."""

    name: str
    start_ns: int
    end_ns: int
    stream: int
    call: int  # the API call that launched it: one for each kernel, or one for a whole CUDA graph
    graph_node: int  # numbered in the order of capture; 0 outside a CUDA graph
    blocks: int  # 0 for a copy or a fill


def is_installed() -> bool:
    """Returns whether cupti-python can be imported."""
    return importlib.util.find_spec("cupti") is not None


@contextlib.contextmanager
def tracing() -> Iterator[list[Launch]]:
    """Yields a list that holds, once the block ends, what finished on the GPU in it.

    CUPTI stays attached to the process, so nothing should be timed there afterwards.
    """
    launches: list[Launch] = []
    with contextlib.ExitStack() as stack:
        try:
            # cupti-python 13.0 does not look for the library in NVIDIA's wheel.
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cupti")
            cupti = importlib.import_module("cupti.cupti")
            cupti.activity_register_callbacks(
                lambda: (_BUFFER_BYTES, 0), lambda records: launches.extend(map(_launch, records))
            )
            for kind in (cupti.ActivityKind.CONCURRENT_KERNEL, cupti.ActivityKind.MEMCPY, cupti.ActivityKind.MEMSET):
                cupti.activity_enable(kind)
                stack.callback(cupti.activity_disable, kind)
        except Exception as error:  # its errors share no base class
            raise BuildError(f"CUPTI does not load: {error}") from error
        stack.callback(cupti.activity_flush_all, 1)
        yield launches


def _launch(record: Any) -> Launch:
    is_kernel = hasattr(record, "grid_x")
    return Launch(
        name=record.name if is_kernel else "memset" if hasattr(record, "value") else "memcpy",
        start_ns=int(record.start),
        end_ns=int(record.end),
        stream=int(record.stream_id),
        call=int(record.correlation_id),
        graph_node=int(record.graph_node_id),
        blocks=int(record.grid_x) * int(record.grid_y) * int(record.grid_z) if is_kernel else 0,
    )
