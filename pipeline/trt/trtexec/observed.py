"""Holds what trtexec's logs and exports can tell about one engine. Anything may be missing."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from pipeline.core.signature.shapes import Point

# TensorRT's messages that rules care about, in the spellings of versions 7 to 11.
MESSAGES = {
    "workspace": r"tactics do not have sufficient workspace|scratch requested: \d+, available|Scratch requested",
    "device_memory": r"Skipping tactic \S+ due to (?:insuff?icient memory|oom)|Cuda Runtime \(out of memory",
    "no_implementation": r"Could not find any implementation",
    "local_cache": r"Local timing cache in use|Detected invalid timing cache",
    "library": r"was linked against .* but loaded",
    "int64": r"has been generated with INT64 weights",
    "clamped": r"outside the range of INT32 was clamped",
    "slow_fp16": r"requested on hardware without native FP16|FP16 support requested on hardware",
}
_MESSAGE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in MESSAGES.items()))
_MOST_EXAMPLES = 8
_P90_IN_DEVIATIONS = 1.28


@dataclass
class LoggedDevice:
    """Describes a GPU, as far as it is known."""

    name: str = ""
    compute_capability: str = ""
    multiprocessors: float = 0
    clock_mhz: float = 0
    memory_clock_mhz: float = 0
    bus_width_bits: float = 0
    wddm: bool | None = None


@dataclass(frozen=True)
class LayerInfo:
    """Holds what TensorRT's inspector says of a layer."""

    kind: str = ""
    tactic: str = ""
    nodes: tuple[str, ...] = ()
    precision: str | None = None
    flops: int = 0
    traffic_bytes: int = 0
    channels: tuple[int, int] | None = None


@dataclass(frozen=True)
class LoggedFailure:
    """Describes one error that stopped a run, and the node that it names."""

    step: str  # parse, build, load or inference; in a run of ours, any stage
    message: str
    node: str = ""  # as it reads after the word "node"
    op: str = ""
    fix: str = ""
    from_pipeline: bool = False  # the message is the pipeline's, not TensorRT's


@dataclass
class TrtexecResults:
    """Collects the settings, times, layers and messages that the readers find about one engine."""

    model: str | None = None
    backend: str = "tensorrt"
    tensorrt: str | None = None
    os: str | None = None
    gpu: LoggedDevice = field(default_factory=LoggedDevice)
    precision: str | None = None
    workspace_bytes: int | None = None
    optimization_level: int | None = None
    build_s: float | None = None
    timing_cache: bool | None = None
    times_ms: dict[str, float] = field(default_factory=dict)  # medians: latency, compute, copy_in, copy_out, enqueue
    variation: float | None = None  # of the compute time, as a share of it
    cuda_graph: bool | None = None
    batch: int | None = None
    shapes: Point = field(default_factory=dict)
    opt_shapes: Point = field(default_factory=dict)
    layer_ms: dict[str, float] = field(default_factory=dict)
    layer_info: dict[str, LayerInfo] = field(default_factory=dict)
    failures: list[LoggedFailure] = field(default_factory=list)
    messages: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def count_message(self, line: str) -> None:
        """Counts one of TensorRT's messages, if it is of a known kind, and keeps the first few as examples."""
        if (match := _MESSAGE.search(line)) and match.lastgroup:
            self.messages[match.lastgroup] += 1
            kept = self.examples.setdefault(match.lastgroup, [])
            if len(kept) < _MOST_EXAMPLES and (text := line[match.start() :].strip()[:200]) not in kept:
                kept.append(text)


def steady_variation(median_ms: float, p90_ms: float) -> float:
    """Returns the standard deviation that the 90th percentile implies, as a share of the median.

    One stalled query in thousands can make the real standard deviation larger than the mean.
    """
    return (p90_ms / median_ms - 1) / _P90_IN_DEVIATIONS if median_ms else 0.0
