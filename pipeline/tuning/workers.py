"""Runs tuning's builds and timings in TensorRT processes of their own, so that a crash costs one candidate."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from pipeline.core import system
from pipeline.core.errors import GraphRefusedError, PipelineError, UnbuildableError
from pipeline.core.process import ChildProcess, in_background
from pipeline.core.units import GIB
from pipeline.job_context import JobContext
from pipeline.trt import library

T = TypeVar("T")
_MOST_WORKERS = 8
_PROCESS_BYTES = GIB  # of TensorRT and a CUDA context, on the host and on the GPU
_COPIES = 12  # of the plan, in a worker's graphs, onnxruntime's session and TensorRT's builder
_POLL_S = 0.1


class OutOfTimeError(Exception):
    """A task was not started, because its deadline had passed."""


@dataclass(frozen=True)
class _Task:
    work: Callable[[ChildProcess], Any]
    deadline: float
    outcome: Future[Any]


class WorkerPool:
    """Hands tasks to worker processes in the order in which they were submitted."""

    def __init__(self, count: int, context: JobContext) -> None:
        self._context, self._workers = context, [ChildProcess("TensorRT") for _ in range(count)]
        self._tasks: queue.Queue[_Task | None] = queue.Queue()
        self._outcomes: list[Future[Any]] = []
        self._started = 0
        self._closed = False

    @property
    def size(self) -> int:
        """Returns the number of workers."""
        return len(self._workers)

    def submit(self, work: Callable[[ChildProcess], T], deadline: float) -> Future[T]:
        """Queues a task, which is given a worker's process. `deadline` is the latest start, on `time.monotonic`."""
        outcome: Future[T] = Future()
        self._outcomes.append(outcome)
        self._tasks.put(_Task(work, deadline, outcome))
        self.start_workers(sum(not other.done() for other in self._outcomes))
        return outcome

    def start_workers(self, count: int | None) -> None:
        """Makes sure that this many workers run, or with None all of them. Each takes a second or two to start."""
        for worker in self._workers[self._started : count]:
            self._started += 1
            in_background(self._serve, worker)

    def result(self, outcome: Future[T]) -> T:
        """Waits for a task, in a way that Ctrl-C can end, and shows the progress of them all meanwhile."""
        while not futures.wait([outcome], _POLL_S).done:
            self._context.progress("tuning", sum(other.done() for other in self._outcomes), len(self._outcomes))
        return outcome.result()

    def close(self) -> None:
        """Drops the waiting tasks, and ends the processes."""
        self._closed = True
        for worker in self._workers:
            self._tasks.put(None)
            worker.retire()

    def _serve(self, worker: ChildProcess) -> None:
        worker.post(library.load, self._context.target(gpu=True))  # it starts while the first graph is prepared
        while task := self._tasks.get():
            try:
                if self._closed or time.monotonic() >= task.deadline:
                    raise OutOfTimeError
                task.outcome.set_result(task.work(worker))
            except Exception as error:
                if isinstance(error, PipelineError) and not isinstance(error, UnbuildableError | GraphRefusedError):
                    worker.close()  # a CUDA error can spoil the whole process
                task.outcome.set_exception(error)


def worker_count(plan_bytes: int, context: JobContext) -> int:
    """Chooses the number of workers from the cores and the memory.

    Classic TensorRT builds on the GPU, one at a time, so there a second worker only prepares the next graph.
    """
    assert context.host.gpu
    limits = (
        _MOST_WORKERS if context.host.can.builds_without_gpu else 2,
        system.usable_cores() // 2,
        psutil.virtual_memory().available // (_PROCESS_BYTES + _COPIES * plan_bytes),
        context.host.gpu.memory_bytes // 2 // (_PROCESS_BYTES + 3 * plan_bytes),
    )
    return max(1, min(limits))
