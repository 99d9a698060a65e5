"""Declares the settings for timing an engine, and for searching for a faster one."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.config.options import flag, many, number, one_of, option, text, whole
from pipeline.config.precision import PRECISIONS
from pipeline.core.signature.shapes import ProfileSetting, read_shapes


@dataclass(frozen=True)
class BenchmarkSettings:
    """Holds how an engine is timed."""

    warmup_ms: float = option(200.0, number(0), "Untimed running before the measurement")
    duration_s: float = option(3.0, number(0, 3600), "Least time to measure")
    iterations: int = option(10, whole(1, 10**7), "Least iterations to measure")
    cuda_graph: bool = option(True, flag, "Replay a captured CUDA graph")
    transfers: bool = option(True, flag, "Copy inputs in and outputs out on each iteration")
    streams: int = option(1, whole(1, 16), "Execution contexts that run at once")
    shapes: ProfileSetting | None = option(
        None, read_shapes, "Shapes to time, written as `shapes`; the first opt if null"
    )
    cuda: str = option("cuda-bindings", one_of("cuda-bindings", "pycuda"), "CUDA layer: `cuda-bindings` or `pycuda`")
    export_times: bool = option(False, flag, "Also write the samples as `times.json`, in trtexec's format")
    layers: bool = option(True, flag, "Time each layer, and with CUPTI each kernel, in a separate pass")
    batch_curve: bool = option(True, flag, "Also time other batch sizes that the profiles allow")


def _read_forms(value: object) -> tuple[str, ...]:
    """Reads a list of `SITE:FORM`."""
    entries = many(text)(value)
    if not all(all(entry.rpartition(":")) for entry in entries):
        raise ValueError("a list of SITE:FORM, as tune=true prints it, such as [/stem/Conv:fold_space_2x2]")
    return entries


@dataclass(frozen=True)
class TuningSettings:
    """Holds how a faster engine is searched for."""

    rewrites: tuple[str, ...] = option((), many(text), "Graph rewrites to apply; `tune=true` finds them")
    forms: tuple[str, ...] = option(
        (), _read_forms, "Equal forms to give layers, each as `SITE:FORM`; `tune=true` finds them"
    )
    objective: str = option(
        "latency", one_of("latency", "throughput", "accuracy"), "`latency`, `throughput`, or `accuracy` within limits"
    )
    latency_cap_ms: float | None = option(
        None, number(0.001), "As `gate.max_latency_ms`, but only a warning in a sweep that exports nothing"
    )
    precisions: tuple[str, ...] = option((), many(one_of(*PRECISIONS)), "Other precisions that the search may use")
    budget_s: float = option(300.0, number(0), "No new candidate starts after this time")
    workers: int | None = option(None, whole(1, 64), "Candidates to build at once; by cores and memory if null")
    gpu: str | None = option(None, text, "With no GPU, whose stored winners to use: words of its name, or `8.9`")
