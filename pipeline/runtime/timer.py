"""Times an engine by trtexec's method: separate streams for copy in, compute and copy out, two iterations in flight."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.config.speed import BenchmarkSettings
from pipeline.runtime.engine import Engine
from pipeline.runtime.inference_stream import InferenceStream
from pipeline.runtime.input_arrays import read_inputs

_IN_FLIGHT = 2
COLUMNS = ("start_ms", "copy_in_ms", "compute_ms", "copy_out_ms", "enqueue_ms", "end_ms")


@dataclass(frozen=True)
class TimingSamples:
    """Holds the times of each iteration of a benchmark."""

    samples: np.ndarray  # a row an iteration, in the order of COLUMNS
    cuda_graph: bool
    profile: int
    memory_bytes: dict[str, int]
    clocks: dict[str, Any] = field(default_factory=dict)

    def column(self, name: str) -> np.ndarray:
        return self.samples[:, COLUMNS.index(name)]

    @property
    def latency_ms(self) -> np.ndarray:
        return self.column("copy_in_ms") + self.column("compute_ms") + self.column("copy_out_ms")

    @property
    def queries_per_s(self) -> float:
        return 1000 * len(self.samples) / float(self.column("end_ms").max() - self.column("start_ms").min())


class _Pipe:
    """One lane with its two copy streams. Like trtexec it keeps one set of buffers, as the data never changes."""

    def __init__(
        self,
        engine: Engine,
        lane: InferenceStream,
        feeds: Mapping[str, np.ndarray],
        options: BenchmarkSettings,
        stack: contextlib.ExitStack,
    ) -> None:
        self.cuda = cuda = engine.session.cuda
        arrays, point = read_inputs(engine.inputs, feeds)
        for _ in range(2):  # fills the device buffers, and captures the graph
            lane.submit(arrays, point)
            results = lane.finish()
        self.context, self.compute = lane.context(point), lane.stream
        self.copy_in, self.copy_out = cuda.create_stream(), cuda.create_stream()
        self.free = deque([cuda.create_event() for _ in range(6)] for _ in range(_IN_FLIGHT))
        self.busy: deque[tuple[list[int], float]] = deque()
        for event in (event for events in self.free for event in events):
            stack.callback(cuda.destroy_event, event)
        for stream in (self.copy_in, self.copy_out):
            stack.callback(cuda.destroy_stream, stream)
            stack.callback(cuda.sync_stream, stream)
        self._pinned: list[np.ndarray] = []
        self.uploads = self._copies(engine, feeds) if options.transfers else []
        self.downloads = self._copies(engine, results) if options.transfers else []
        self.graph = self.context.graph if options.cuda_graph else None
        self.copying = True  # turned off for a round that times the computation alone

    def _copies(self, engine: Engine, arrays: Mapping[str, np.ndarray]) -> list[tuple[int, int, int]]:
        copies = []
        for name, array in arrays.items():
            if array.size and name not in self.context.host:
                pinned = engine.pool.empty(array.shape, {**engine.inputs, **engine.outputs}[name].dtype)
                pinned[...] = array
                self._pinned.append(pinned)
                copies.append((pinned.ctypes.data, self.context.buffers[name].pointer, pinned.nbytes))
        return copies

    def start(self, engine: Engine) -> None:
        cuda, events = self.cuda, self.free.popleft()
        if self.copying and self.uploads:
            cuda.record(events[0], self.copy_in)
            for host, device, size_bytes in self.uploads:
                cuda.copy_in(device, host, size_bytes, self.copy_in)
            cuda.record(events[1], self.copy_in)
            cuda.wait(self.compute, events[1])
        cuda.record(events[2], self.compute)
        started = time.perf_counter()
        if self.graph is not None:
            cuda.launch(self.graph, self.compute)
        elif not self.context.native.execute_async_v3(self.compute):
            raise engine.session.failure("run the engine")
        enqueue_ms = (time.perf_counter() - started) * 1000
        cuda.record(events[3], self.compute)
        if self.copying and self.downloads:
            cuda.wait(self.copy_out, events[3])
            cuda.record(events[4], self.copy_out)
            for host, device, size_bytes in self.downloads:
                cuda.copy_out(host, device, size_bytes, self.copy_out)
            cuda.record(events[5], self.copy_out)
        self.busy.append((events, enqueue_ms))

    def collect(self, origin: int) -> tuple[float, ...]:
        events, enqueue_ms = self.busy.popleft()
        self.free.append(events)
        elapsed = self.cuda.elapsed_ms
        uploaded, downloaded = self.copying and self.uploads, self.copying and self.downloads
        first, last = events[0 if uploaded else 2], events[5 if downloaded else 3]
        self.cuda.sync_event(last)
        copy_in = elapsed(events[0], events[1]) if uploaded else 0.0
        copy_out = elapsed(events[4], events[5]) if downloaded else 0.0
        return (
            elapsed(origin, first),
            copy_in,
            elapsed(events[2], events[3]),
            copy_out,
            enqueue_ms,
            elapsed(origin, last),
        )


@dataclass(frozen=True)
class Contender:
    """Holds an engine, its inputs and how it is to be timed."""

    engine: Engine
    feeds: Mapping[str, np.ndarray]
    options: BenchmarkSettings


@dataclass(frozen=True)
class TimedRounds:
    """Holds one engine's times from rounds in which it took turns with others."""

    rounds: list[TimingSamples]
    as_asked: TimingSamples  # one more round, which has the copies that its options ask for


@contextlib.contextmanager
def _open_pipes(contender: Contender) -> Iterator[list[_Pipe]]:
    engine, options = contender.engine, contender.options
    with engine.lane_pool.reserve(options.streams) as lanes, contextlib.ExitStack() as stack:
        yield [_Pipe(engine, lane, contender.feeds, options, stack) for lane in lanes]


def _time_round(
    engine: Engine, pipes: Sequence[_Pipe], options: BenchmarkSettings, read_clocks: Callable[[], dict[str, Any]] = dict
) -> TimingSamples:
    """Keeps the pipes busy for as long as the options ask, and leaves them idle."""
    cuda = engine.session.cuda
    with contextlib.ExitStack() as stack:
        origin = cuda.create_event()
        stack.callback(cuda.destroy_event, origin)
        cuda.record(origin, pipes[0].compute)
        cuda.sync_event(origin)
        for pipe in pipes:
            pipe.copying = options.transfers
        rows: list[tuple[float, ...]] = []
        while len(rows) < options.iterations or rows[-1][-1] - rows[0][0] < options.duration_s * 1000:
            for pipe in pipes:
                if not pipe.free and (row := pipe.collect(origin))[0] >= options.warmup_ms:
                    rows.append(row)
                pipe.start(engine)
        clocks = read_clocks()  # while work is still queued; an idle GPU drops its clocks
        for pipe in pipes:
            while pipe.busy:
                pipe.collect(origin)
    context = pipes[0].context
    memory = {
        "scratch": engine.session.scratch_bytes * len(pipes),
        "buffers": sum(buffer.size_bytes for buffer in set(context.buffers.values())) * len(pipes),
    }
    return TimingSamples(np.array(rows), pipes[0].graph is not None, context.profile, memory, clocks)


def measure(
    engine: Engine,
    feeds: Mapping[str, np.ndarray],
    options: BenchmarkSettings,
    read_clocks: Callable[[], dict[str, Any]] = dict,
) -> TimingSamples:
    """Times an engine on these inputs, by trtexec's method."""
    with _open_pipes(Contender(engine, feeds, options)) as pipes:
        return _time_round(engine, pipes, options, read_clocks)


def measure_in_turns(contenders: Sequence[Contender], rounds: int, *, compute_only: bool) -> list[TimedRounds]:
    """Times engines in short alternating rounds, so that heat and clocks treat them alike.

    With `compute_only` the rounds leave out the copies, which would only add noise and time.
    """
    with contextlib.ExitStack() as stack:
        sides = [
            (contender, stack.enter_context(_open_pipes(contender)), list[TimingSamples]()) for contender in contenders
        ]
        for turn in range(rounds):
            for contender, pipes, timings in reversed(sides) if turn % 2 else sides:
                options = replace(contender.options, transfers=False) if compute_only else contender.options
                timings.append(_time_round(contender.engine, pipes, options))
        return [
            TimedRounds(timings, _time_round(contender.engine, pipes, contender.options))
            for contender, pipes, timings in sides
        ]
