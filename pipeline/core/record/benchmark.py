"""Defines what the benchmark stage records."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.record.build import RuntimeCacheUse
from pipeline.core.record.memory import GpuMemory
from pipeline.core.signature.shapes import Point


class LatencyStats(Struct, frozen=True):
    """Holds the statistics of a series of times."""

    min: float
    mean: float
    median: float
    p90: float
    p95: float
    p99: float
    max: float


class TimingMethod(Struct, frozen=True):
    """Records how an engine was timed."""

    warmup_ms: float
    duration_s: float
    transfers: bool
    streams: int
    cuda: str
    cuda_graph: bool


class Noise(Struct, frozen=True):
    """Records how far each median moved while it was measured, as a share of itself."""

    latency_ms: float
    compute_ms: float


class Histogram(Struct, frozen=True):
    """Counts times in bins of equal width."""

    from_ms: float
    to_ms: float
    counts: tuple[int, ...]


class Clocks(Struct, frozen=True, omit_defaults=True):
    """Records the GPU's clocks and temperature during a measurement."""

    sm_mhz: int | None = None
    max_sm_mhz: int | None = None
    memory_mhz: int | None = None
    throttled_by: tuple[str, ...] | None = None
    temperature_c: int | None = None


class CurvePoint(Struct, frozen=True):
    """Records the speed at one batch size."""

    batch: int
    compute_ms: float
    samples_per_s: float
    profile: int | None = None


class SlowLayer(Struct, frozen=True):
    """Records a layer that takes longer than its limit, together with the other layers that are like it."""

    name: str  # of the first one's main ONNX node, or else TensorRT's name for it
    ops: tuple[str, ...]
    count: int
    ms: float  # of them all, as is the limit
    limit_ms: float
    bound: str | None  # compute, memory or launch


class DistanceFromLimit(Struct, frozen=True):
    """Compares an engine's compute time with what the GPU's peak arithmetic and bandwidth allow for its layers."""

    compute_ms: float
    limit_ms: float
    launch_ms: float  # what launching the smallest layers adds to the limit
    layers: tuple[SlowLayer, ...]  # those with the most time above their limits, the worst first
    estimated: bool  # the layers' times are those of TensorRT's profiler, less its overhead


class GenerationSpeed(Struct, frozen=True):
    """Records how fast a generative model answers one prompt, and the GPU memory that it allocates."""

    prompt_tokens: int  # for a model of audio or images, the decoder's start tokens
    new_tokens: int
    sampled: bool
    first_token_ms: LatencyStats  # with the encoder and the prompt
    tokens_per_s: float | None  # after the first token; None if that was the only one
    memory_bytes: int  # the engines, the cache, other tensors, scratch and the execution contexts
    engine_bytes: int
    cache_bytes: int


class BenchmarkFacts(Struct, frozen=True, omit_defaults=True):
    """Holds the results of the benchmark stage."""

    shapes: Point
    batch: int
    profile: int
    method: TimingMethod
    iterations: int
    latency_ms: LatencyStats
    copy_in_ms: LatencyStats
    compute_ms: LatencyStats
    copy_out_ms: LatencyStats
    enqueue_ms: LatencyStats
    queries_per_s: float
    samples_per_s: float
    variation: float
    noise: Noise
    histogram: Histogram
    memory_bytes: dict[str, int]
    clocks: Clocks
    batch_curve: tuple[CurvePoint, ...]
    samples: str
    runtime_cache: RuntimeCacheUse | None = None
    limit: DistanceFromLimit | None = None  # None unless the layers were timed and the GPU's peak rates are known
    parts_ms: dict[str, float] | None = None  # of a chain: each part's median time, with the copies that it needs
    generation: GenerationSpeed | None = None  # the latency is then that of a whole generation
    gpu_memory: GpuMemory | None = None  # of a single engine, at its largest shapes
