"""Compiles, checks and times the tiny engines of one layer's forms. This runs in a worker's process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.core.errors import BuildError
from pipeline.core.record.gpu import Gpu
from pipeline.core.time_limits import limited
from pipeline.job_context import gpu_lock
from pipeline.runtime.engine import Engine
from pipeline.runtime.inference_stream import InferenceStream
from pipeline.runtime.remote import RUN_LIMIT_S
from pipeline.trt.library import LibrarySpec
from pipeline.trt.session import LoadedEngine

_ROUNDS = 7
_BURST_MS = 0.25  # long enough to hide the launch of a CUDA graph, which takes as long as a small layer
_MOST_REPEATS = 25
_HOPELESS = 3  # times the plain form's time, at which two rounds settle it

_limited = limited("running a tiny engine", lambda *arguments: RUN_LIMIT_S, "a kernel may hang.")


@dataclass(frozen=True)
class TinyEngine:
    """Names a tiny engine's plan, and the file for its compiled kernels."""

    plan: Path
    kernels: Path


@dataclass(frozen=True)
class FormTiming:
    """Holds a form's errors against the plain layer, and the times of both in alternating rounds."""

    max_error: float  # as a share of the largest plain value
    rms_error: float  # as a share of the plain values' RMS
    plain_ms: list[float]
    form_ms: list[float]


@_limited
def compile_kernels(target: LibrarySpec, engine: TinyEngine, start_from: Path) -> None:
    """Compiles an engine's kernels and saves them. Those in the file `start_from`, if it exists, are reused."""
    with _opened(target, TinyEngine(engine.plan, start_from)) as runner:
        if kernels := runner.engine.session.runtime_cache():
            engine.kernels.write_bytes(kernels)


@_limited
def time_form(target: LibrarySpec, gpu: Gpu, plain: TinyEngine, form: TinyEngine) -> FormTiming:
    """Compiles a form, runs it and the plain layer on the same random inputs, and times both with the GPU to itself."""
    with _opened(target, TinyEngine(form.plan, plain.kernels)) as new, _opened(target, plain) as old:
        feeds = _random_feeds(old.engine)
        with gpu_lock(gpu):
            expected, actual = old.prepare(feeds), new.prepare(feeds)
            plain_ms, form_ms = list[float](), list[float]()
            sides = [(old, plain_ms), (new, form_ms)]
            for turn in range(_ROUNDS):
                for runner, times in reversed(sides) if turn % 2 else sides:
                    times.append(runner.time_ms())
                if turn and min(form_ms) > _HOPELESS * max(plain_ms):
                    break
        errors = [relative_errors(values, actual[name]) for name, values in expected.items()]
        max_error, rms_error = np.max(errors, axis=0).tolist()
        return FormTiming(max_error, rms_error, plain_ms, form_ms)


class _Runner:
    """Runs one engine of fixed shapes, and times bursts of runs in one CUDA graph."""

    def __init__(self, engine: Engine, stream: InferenceStream, stack: contextlib.ExitStack) -> None:
        self.engine, self._stream, self._stack, self._cuda = engine, stream, stack, engine.session.cuda
        self._point = {name: tensor.shape for name, tensor in engine.inputs.items()}
        self._context = stream.context(self._point)  # TensorRT-RTX compiles here
        self._events = [self._cuda.create_event() for _ in range(2)]
        for event in self._events:
            stack.callback(self._cuda.destroy_event, event)
        self._graph: int | None = None
        self._repeats = 1

    def prepare(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Runs the engine and captures a burst, and returns the outputs."""
        self._stream.submit({name: feeds[name] for name in self._point}, self._point)
        outputs = self._stream.finish()
        self._capture()
        if (repeats := min(_MOST_REPEATS, math.ceil(_BURST_MS / max(self.time_ms(), 1e-6)))) > 1:
            self._repeats = repeats
            self._capture()
        return outputs

    def time_ms(self) -> float:
        """Returns the time of one run. An untimed burst goes first, so that the GPU never waits for the host."""
        for event in self._events:
            if self._graph is not None:
                self._cuda.launch(self._graph, self._stream.stream)
            elif not self._enqueue():
                raise self.engine.session.failure("run the engine")
            self._cuda.record(event, self._stream.stream)
        self._cuda.sync_stream(self._stream.stream)
        return self._cuda.elapsed_ms(*self._events) / self._repeats

    def _enqueue(self) -> bool:
        return all(self._context.native.execute_async_v3(self._stream.stream) for _ in range(self._repeats))

    def _capture(self) -> None:
        self._graph = self._cuda.capture(self._stream.stream, self._enqueue)
        if self._graph is not None:
            self._stack.callback(self._cuda.destroy_graph, self._graph)


@contextlib.contextmanager
def _opened(target: LibrarySpec, files: TinyEngine) -> Iterator[_Runner]:
    kernels = files.kernels.read_bytes() if files.kernels.exists() else None
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(Engine(LoadedEngine(target, files.plan, kernels), cuda_graphs=False))
        (stream,) = stack.enter_context(engine.lane_pool.reserve(1))
        yield _Runner(engine, stream, stack)


def _random_feeds(engine: Engine) -> dict[str, np.ndarray]:
    """Returns normal floats, true masks, and zeros for integers, which may be indices."""
    generator, feeds = np.random.default_rng(0), {}
    for name, tensor in engine.inputs.items():
        if tensor.dtype.kind in "iub":
            feeds[name] = np.full(tensor.shape, tensor.dtype.kind == "b", tensor.dtype)
        else:  # a prime number of values is repeated, since drawing and rounding millions takes longer than the timing
            feeds[name] = np.resize(generator.standard_normal(65_521).astype(tensor.dtype), tensor.shape)
    return feeds


def relative_errors(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """Returns the largest error and the RMS error, over the places where the plain layer's values are finite."""
    if expected.shape != actual.shape:
        return math.inf, math.inf
    expected, actual = expected.astype(np.float32).ravel(), actual.astype(np.float32).ravel()
    if not (finite := np.isfinite(expected)).all():
        expected, actual = expected[finite], actual[finite]
    if not expected.size:
        raise BuildError("the plain layer gives no finite value for random inputs.")
    difference, tiny = actual - expected, np.finfo(np.float32).tiny
    largest = np.abs(difference).max() / max(np.abs(expected).max(), tiny)
    rms = np.sqrt(np.square(difference).mean() / max(np.square(expected).mean(), tiny))
    return (float(largest), float(rms)) if np.isfinite(largest) else (math.inf, math.inf)
