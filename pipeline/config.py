"""Every setting, with its type, default and meaning. Hydra's schema and docs/config.md follow from this file."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.graph.shapes import Profile, read_batch, read_profile, read_shapes
from pipeline.options import existing_path, flag, group, many, number, one_of, option, path, text, whole
from pipeline.units import parse_size

STAGES = ("parse", "build", "verify", "benchmark")
PRECISIONS = ("native", "fp32", "tf32", "fp16", "bf16", "int8", "fp8")
QUANTIZED = ("int8", "fp8")


def _sha256(value: Any) -> str:
    digest = str(value).strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("64 hexadecimal characters, in quotes if they are all digits")
    return digest


def _compute_capability(value: Any) -> str:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(value).strip().lower())
    if not match:
        raise ValueError("compute capabilities such as [8.6,8.9]")
    return f"{match[1]}.{match[2]}"


def _stages(value: Any) -> tuple[str, ...]:
    chosen = many(one_of(*STAGES))(value)
    if not chosen:
        raise ValueError(f"at least one of: {', '.join(STAGES)}")
    return chosen


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes the model's input: (pixel * scale - mean) / std."""

    resize: str = option("stretch", one_of("stretch", "letterbox"), "`stretch`, or `letterbox` with grey padding")
    layout: str = option("auto", one_of("auto", "nchw", "nhwc"), "`nchw`, `nhwc`, or `auto` from the input's shape")
    channels: str = option("rgb", one_of("rgb", "bgr"), "Channel order: `rgb` or `bgr`")
    scale: float | None = option(None, number(1e-9), "Factor on pixels of 0 to 255; 1/255 if null")
    mean: tuple[float, ...] = option((0.0,), many(number(-1e6, 1e6)), "Subtracted after scaling; one, or one a channel")
    std: tuple[float, ...] = option((1.0,), many(number(1e-9)), "Divides last; one, or one a channel")


@dataclass(frozen=True)
class Model:
    name: str | None = option(None, text, "Shown in reports; the generator's or the file's name if null")
    onnx: str | None = option(None, text, "A path, `hf://owner/repo/file`, or an https URL")
    sha256: str | None = option(None, _sha256, "The file's checksum; required for a URL")
    generator: str | None = option(None, text, "The untrained built-in graph to use when `model.onnx` is null")
    width: float = option(1.0, number(0.001, 16), "Scales a built-in graph's channels")
    variant: str | None = option(None, text, "For `dual_input`: `single`, `dual`, `shared` or `concat`")
    profiles: tuple[Profile, ...] = option((), many(read_profile), "Optimization profiles, all in one engine")
    outputs: tuple[str, ...] = option((), many(text), "Keep only these outputs; all if empty")
    precision: str = option("native", one_of(*PRECISIONS), "This model's default for `precision`")
    workspace: int | None = option(None, parse_size, "This model's default for `workspace`")
    timing_cache: Path | None = option(
        None, path, "This model's default for `timing_cache`", inherit="${engines_dir}/caches"
    )
    preprocess: Preprocess = group(Preprocess)


@dataclass(frozen=True)
class Builder:
    optimization_level: int | None = option(None, whole(0, 5), "0 to 5; higher searches longer. TensorRT's own if null")
    aux_streams: int | None = option(None, whole(0, 64), "Most extra streams inside one inference")
    opt_profile: bool = option(False, flag, "Add a fixed profile at the opt of each range, which can run faster")
    sparsity: bool = option(False, flag, "Use 2:4 sparse kernels where the weights allow")
    hardware_compatibility: str | None = option(
        None, one_of("ampere_plus", "same_compute_capability"), "`ampere_plus` or `same_compute_capability` (classic)"
    )
    version_compatible: bool = option(False, flag, "Let later TensorRT releases load the engine")
    compute_capabilities: tuple[str, ...] = option((), many(_compute_capability), "Targets, such as `[8.6,8.9]` (RTX)")
    platform: str | None = option(None, one_of("windows"), "`windows` builds on Linux for Windows (classic)")
    plugins: tuple[Path, ...] = option((), many(existing_path), "Plugin libraries to load")
    device: int | None = option(None, whole(0), "CUDA device index. If null 0, and a sweep spreads over all")
    timeout_s: float | None = option(None, number(0.001), "Stop a build that takes longer")
    verbose: bool = option(False, flag, "Put TensorRT's verbose messages in the log")


@dataclass(frozen=True)
class Casting:
    protect: bool = option(True, flag, "Keep in fp32 what would overflow, underflow, or decide a shape or index")
    headroom: float = option(4.0, number(1), "Measured ranges must fit fp16 with this factor to spare")
    keep_nodes: tuple[str, ...] = option((), many(text), "Node names to keep in fp32; `*` and `?` are wildcards")
    keep_ops: tuple[str, ...] = option((), many(text), "Operators to keep in fp32")
    io: str | None = option(None, one_of("fp16", "fp32"), "Give float inputs and outputs this type: `fp16` or `fp32`")
    uint8_inputs: tuple[str, ...] = option(
        (), many(text), "Image inputs to take as uint8 NHWC, with `model.preprocess` normalization in the graph"
    )


@dataclass(frozen=True)
class Calibration:
    data: Path | None = option(None, existing_path, "Real inputs: .npy, .npz, or a folder of those or of images")
    method: str = option("percentile", one_of("minmax", "entropy", "percentile"), "`minmax`, `entropy` or `percentile`")
    percentile: float = option(99.999, number(50, 100), "Share of values that `percentile` keeps unclipped")
    batches: int = option(512, whole(1), "Most batches to read")
    ranges: Path | None = option(None, existing_path, "A `ranges.json` from an earlier run, in place of data")
    skip_nodes: tuple[str, ...] = option((), many(text), "Node names to leave unquantized, in fp16; with wildcards")


@dataclass(frozen=True)
class Cache:
    strict: bool = option(False, flag, "Fail on any timing-cache miss, for repeatable builds (classic)")


@dataclass(frozen=True)
class Verify:
    data: Path | None = option(None, existing_path, "Real inputs, as for `calibration.data`; synthetic if null")
    batches: int = option(8, whole(1), "Most batches of `verify.data` to compare")
    seed: int = option(0, whole(0), "Seed of the synthetic inputs")
    max_error: float | None = option(None, number(0), "Largest error allowed, relative to scale; by precision if null")
    rms_error: float | None = option(None, number(0), "The same for the root mean square error")
    min_agreement: float | None = option(None, number(0, 1), "Least top-k agreement, detection match or IoU")
    batch_check: str = option(
        "auto", one_of("auto", "fail", "warn"), "When samples mix: `fail`, `warn`, or `auto` (fail if `batch` is set)"
    )
    repair_budget_s: float = option(60.0, number(0), "Time to locate and repair a failure; 0 turns that off")


@dataclass(frozen=True)
class Benchmark:
    warmup_ms: float = option(200.0, number(0), "Untimed running before the measurement")
    duration_s: float = option(3.0, number(0, 3600), "Least time to measure")
    iterations: int = option(10, whole(1, 10**7), "Least iterations to measure")
    cuda_graph: bool = option(True, flag, "Replay a captured CUDA graph")
    transfers: bool = option(True, flag, "Copy inputs in and outputs out on each iteration")
    streams: int = option(1, whole(1, 16), "Execution contexts that run at once")
    shapes: Profile | None = option(None, read_shapes, "Shapes to time, written as `shapes`; the first opt if null")
    cuda: str = option("cuda-bindings", one_of("cuda-bindings", "pycuda"), "CUDA layer: `cuda-bindings` or `pycuda`")
    export_times: bool = option(False, flag, "Also write the samples as `times.json`, in trtexec's format")
    layers: bool = option(True, flag, "Time each layer in a separate pass")
    batch_curve: bool = option(True, flag, "Also time other batch sizes that the profiles allow")


@dataclass(frozen=True)
class Tuning:
    rewrites: tuple[str, ...] = option((), many(text), "Graph rewrites to apply; `tune=true` finds them")
    objective: str = option("latency", one_of("latency", "throughput"), "`latency` or `throughput`")
    latency_cap_ms: float | None = option(None, number(0.001), "Most latency that a winner may have")
    precisions: tuple[str, ...] = option((), many(one_of(*PRECISIONS)), "Other precisions that the search may use")
    budget_s: float = option(300.0, number(0), "No new candidate starts after this time")


@dataclass(frozen=True)
class Gate:
    latency_margin: float = option(0.05, number(0), "Share by which times may grow, on top of measured noise")
    error_margin: float = option(0.5, number(0), "Share by which the error may grow")
    size_margin: float = option(0.05, number(0), "Share by which the engine may grow")


@dataclass(frozen=True)
class Settings:
    shapes: Profile | None = option(None, read_shapes, "`name:1x3x8x8` or a list of them; replaces `model.profiles`")
    batch: tuple[int, int, int] | None = option(None, read_batch, "`8` or `[min,opt,max]`; applied last")
    precision: str = option(
        "native", one_of(*PRECISIONS), ", ".join(f"`{name}`" for name in PRECISIONS), inherit="${model.precision}"
    )
    workspace: int | None = option(
        None, parse_size, "`3GiB`, `512MiB`, `3G`; a bare number is MiB. No limit if null", inherit="${model.workspace}"
    )
    timing_cache: Path | None = option(
        None, path, "A trtexec cache file, a folder that hosts share, or null", inherit="${model.timing_cache}"
    )
    backend: str = option("auto", one_of("auto", "tensorrt", "tensorrt_rtx"), "`auto`, `tensorrt` or `tensorrt_rtx`")
    engines_dir: Path = option("engines", path, "The engine store")
    stages: tuple[str, ...] = option(STAGES, _stages, "Which stages to run; parse always does")
    require_gpu: bool = option(False, flag, "Exit 2 where a stage would be skipped for want of a GPU")
    engine: Path | None = option(None, existing_path, "Verify and benchmark this plan instead of building one")
    tune: bool = option(False, flag, "Search for a faster engine that still verifies")
    baseline: Path | None = option(None, existing_path, "A run folder; exit 5 if this run is worse")
    job_timeout_s: float | None = option(None, number(0.001), "Stop a sweep's job that takes longer")
    model: Model = group(Model)
    builder: Builder = group(Builder)
    casting: Casting = group(Casting)
    calibration: Calibration = group(Calibration)
    cache: Cache = group(Cache)
    verify: Verify = group(Verify)
    benchmark: Benchmark = group(Benchmark)
    tuning: Tuning = group(Tuning)
    gate: Gate = group(Gate)
