"""What is known about one engine. Anything may be missing, and a rule says nothing without what it needs."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# TensorRT's messages that rules care about, in the spellings of versions 7 to 11.
MESSAGES = {
    "workspace": r"tactics do not have sufficient workspace|scratch requested: \d+, available|Scratch requested",
    "device_memory": r"Skipping tactic \S+ due to (?:insuff?icient memory|oom)",
    "no_implementation": r"Could not find any implementation",
    "local_cache": r"Local timing cache in use|Detected invalid timing cache",
    "library": r"was linked against .* but loaded",
    "int64": r"has been generated with INT64 weights",
    "clamped": r"outside the range of INT32 was clamped",
    "slow_fp16": r"requested on hardware without native FP16|FP16 support requested on hardware",
}
_MESSAGE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in MESSAGES.items()))
_MOST_EXAMPLES = 8


@dataclass
class Layer:
    name: str
    ms: float | None = None
    kind: str = ""
    precision: str | None = None
    nodes: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    flops: int = 0
    traffic_bytes: int = 0
    channels: tuple[int, int] | None = None
    tensor_cores: bool | None = None
    inferred: bool = False  # tensor_cores comes from the rate achieved, not from the tactic's name
    reformat: bool = False
    roof_ms: float | None = None  # the least time that the GPU's peak rates allow
    bound: str | None = None  # compute, memory or launch


@dataclass
class Evidence:
    label: str
    model: str | None = None
    tensorrt: str | None = None
    is_rtx: bool = False
    os: str | None = None
    gpu: dict[str, Any] = field(default_factory=dict)  # the fields of cuda.devices.Gpu, as far as known
    precision: str | None = None
    workspace_bytes: int | None = None
    build_s: float | None = None
    timing_cache: bool | None = None
    times_ms: dict[str, float] = field(default_factory=dict)  # medians: latency, compute, copy_in, copy_out, enqueue
    variation: float | None = None
    cuda_graph: bool | None = None
    batch: int | None = None
    batch_curve: list[dict[str, Any]] = field(default_factory=list)
    ranged_profiles: list[int] = field(default_factory=list)  # those that take more than one shape
    shapes: dict[str, list[int]] = field(default_factory=dict)
    opt_shapes: dict[str, list[int]] = field(default_factory=dict)
    clocks: dict[str, Any] = field(default_factory=dict)
    interface: list[str] = field(default_factory=list)  # the types of the inputs and outputs
    rewrites: list[str] = field(default_factory=list)
    nodes: list[dict[str, Any]] = field(default_factory=list)  # graph.cost.NodeCost
    layer_ms: dict[str, float] = field(default_factory=dict)
    layer_info: list[dict[str, Any]] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # the three above, joined by `layers.join`
    messages: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def hear(self, line: str) -> None:
        """Take note of one of TensorRT's messages, if it is of a known kind."""
        if (match := _MESSAGE.search(line)) and match.lastgroup:
            self.messages[match.lastgroup] += 1
            kept = self.examples.setdefault(match.lastgroup, [])
            if len(kept) < _MOST_EXAMPLES and (text := line[match.start() :].strip()[:200]) not in kept:
                kept.append(text)

    @property
    def compute_ms(self) -> float | None:
        return self.times_ms.get("compute") or sum(layer.ms or 0 for layer in self.layers) or None

    def share(self, layers: list[Layer]) -> float:
        """These layers' share of the time of all."""
        total = sum(layer.ms or 0 for layer in self.layers)
        return sum(layer.ms or 0 for layer in layers) / total if total else 0.0
