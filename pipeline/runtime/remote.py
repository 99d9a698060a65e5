"""Runs engines inside the TensorRT process. They stay loaded from one call to the next."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.config.speed import BenchmarkSettings
from pipeline.core.errors import InputError
from pipeline.core.record import gpu
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.signature.shapes import Profile, all_corners, corner
from pipeline.core.time_limits import HOUR_S, MINUTE_S, limited
from pipeline.runtime import inspector, kernels, timer
from pipeline.runtime.engine import Engine
from pipeline.runtime.input_arrays import read_inputs
from pipeline.trt import context_memory
from pipeline.trt.cuda import devices
from pipeline.trt.library import LibrarySpec
from pipeline.trt.session import LoadedEngine

_engines: dict[Path, Engine] = {}
RUN_LIMIT_S = 10 * MINUTE_S  # for a few inferences, with the kernels that TensorRT-RTX compiles for their shapes
# On TensorRT-RTX, a shape's own kernels take seconds to compile, and memory on the host and the GPU.
_MOST_CHECKED_GRAPHS = 16
_HANGS = "look for a Loop that never ends, or else try another precision or TensorRT release, as a kernel may hang."


def _timing_limit_s(plan: Path, feeds: object, options: BenchmarkSettings, gpu: object) -> float:
    return RUN_LIMIT_S + 2 * (options.warmup_ms / 1000 + options.duration_s) + MINUTE_S * options.iterations


_loads = limited("loading the engine", lambda *arguments: HOUR_S, "check that the GPU responds, with nvidia-smi.")
_runs = limited("running the engine", lambda *arguments: RUN_LIMIT_S, _HANGS)
_profiles_layers = limited("timing the engine's layers", lambda *arguments: HOUR_S, _HANGS)


@_loads
def load(target: LibrarySpec, plan: Path, runtime_cache: bytes | None) -> bool:
    """Loads an engine, and returns whether the runtime cache was taken."""
    if plan in _engines:
        return runtime_cache is not None  # it is the one that was taken or written when the engine was loaded
    # With no limit on graphs, every shape is timed as it runs at its best.
    _engines[plan] = Engine(LoadedEngine(target, plan, runtime_cache), max_graphs=1000)
    return _engines[plan].session.cache_taken


@_loads
def load_uncrowded(target: LibrarySpec, plan: Path, full: Path) -> None:
    """Loads a detector's engine for uncrowded frames. It shares the kernels of the full one, which is loaded."""
    if plan not in _engines:
        _engines[plan] = Engine(LoadedEngine(target, plan, like=_engines[full].session), max_graphs=1000)


def unload(plan: Path) -> None:
    """Frees an engine, if it is loaded."""
    if plan in _engines:
        _engines.pop(plan).close()


def loaded_engine(plan: Path) -> Engine:
    """Returns an engine that is loaded, for code that runs several together."""
    return _engines[plan]


def profiles(plan: Path) -> list[Profile]:
    """Returns a loaded engine's optimization profiles."""
    return list(_engines[plan].profiles)


def _typed(plan: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Casts the feeds to the engine's types, since TensorRT changes some, such as float64."""
    if missing := [name for name in _engines[plan].inputs if name not in feeds]:
        raise InputError(
            f"the engine has inputs that the model lacks: {', '.join(missing)}.",
            "give the model that it was built from.",
        )
    return {name: feeds[name].astype(tensor.dtype, copy=False) for name, tensor in _engines[plan].inputs.items()}


@contextlib.contextmanager
def checking(engine: Engine) -> Iterator[None]:
    """Runs the shapes of data that has very many on the generic kernels, as a deployed engine would.

    The first few, and each profile's min, opt and max, still get kernels and a CUDA graph of their own.
    """
    with engine.lane_pool.reserve(1) as (lane,):  # the lane that the next call takes
        usual, lane.max_inner_graphs = lane.max_inner_graphs, _MOST_CHECKED_GRAPHS
    try:
        yield
    finally:
        lane.max_inner_graphs = usual


@_runs
def run(plan: Path, feeds: Mapping[str, np.ndarray]) -> dict[int, dict[str, np.ndarray]]:
    """Returns outputs by profile: from the one that a call picks, and from each whose min, opt or max this is.

    Each is the second run's result, since from then on a CUDA graph is what runs.
    """
    engine = _engines[plan]
    arrays, point = read_inputs(engine.inputs, _typed(plan, feeds))
    picked, results = engine.session.pick_profile(point), {}
    with checking(engine), engine.lane_pool.reserve(1) as (lane,):
        for index, profile in enumerate(engine.profiles):
            if index == picked or point in all_corners([profile]):
                for _ in range(2):
                    lane.submit(arrays, point, profile=None if index == picked else index)
                    results[index] = lane.finish()
    return results


@limited("timing the engine", _timing_limit_s, _HANGS)
def measure(
    plan: Path, feeds: Mapping[str, np.ndarray], options: BenchmarkSettings, gpu: gpu.Gpu | None
) -> timer.TimingSamples:
    """Times the engine. With `gpu`, its clocks and memory use are read too."""
    engine = _engines[plan]
    if gpu is None:
        return timer.measure(engine, _typed(plan, feeds), options)
    timing = timer.measure(engine, _typed(plan, feeds), options, lambda: devices.clocks(gpu))
    in_use = gpu.memory_bytes - engine.session.cuda.free_bytes()
    return dataclasses.replace(timing, memory_bytes=timing.memory_bytes | {"device_in_use": in_use})


@limited("timing the engines", lambda *arguments: HOUR_S, _HANGS)
def measure_in_turns(
    plans: Sequence[tuple[Path, BenchmarkSettings]], feeds: Mapping[str, np.ndarray], rounds: int, compute_only: bool
) -> list[timer.TimedRounds]:
    """Times several loaded engines against each other on the same inputs, each with its own options."""
    contenders = [timer.Contender(_engines[plan], _typed(plan, feeds), options) for plan, options in plans]
    return timer.measure_in_turns(contenders, rounds, compute_only=compute_only)


@_profiles_layers
def layers(plan: Path, feeds: Mapping[str, np.ndarray]) -> inspector.LayerProfile:
    """Times each layer of the engine."""
    return inspector.profile_layers(_engines[plan], _typed(plan, feeds))


@_profiles_layers
def trace(plan: Path, feeds: Mapping[str, np.ndarray], tactics: Mapping[str, str], cuda_graph: bool) -> KernelProfile:
    """Times each kernel of the engine with CUPTI."""
    return kernels.trace(_engines[plan], _typed(plan, feeds), tactics, cuda_graph)


@_loads
def compile_kernels(plan: Path, feeds: Mapping[str, np.ndarray]) -> None:
    """Make the context for these shapes, which is when TensorRT-RTX compiles. Nothing runs on the GPU."""
    engine = _engines[plan]
    with engine.lane_pool.reserve(1) as (lane,):
        lane.context(read_inputs(engine.inputs, _typed(plan, feeds))[1])


@_loads
def stream_memory(plan: Path) -> tuple[int, int, int]:
    """Returns the bytes of one stream's scratch memory, of its buffers at its largest shapes, and of its context.

    The context is that of the last profile, since selecting any but the first takes more.
    """
    engine, largest = _engines[plan], 0
    with engine.lane_pool.reserve(1) as (lane,):
        for profile in engine.profiles:
            for which in ("max", "opt"):
                with contextlib.suppress(InputError):  # the inputs' largest sizes may not go together
                    buffers = set(lane.context(corner(profile, which)).buffers.values())
                    largest = max(largest, sum(buffer.size_bytes for buffer in buffers))
                    break
        context = context_memory.bytes_for_each(engine.session, len(engine.profiles) - 1, lane.stream)
    return engine.session.scratch_bytes, largest, context


def runtime_cache(plan: Path) -> tuple[bytes | None, float | None]:
    """Returns the cache as it is now, and how long the first context took to create."""
    session = _engines[plan].session
    return session.runtime_cache(), session.first_context_s
