"""Holds what a job works with: the store, the host, a TensorRT process, and ways to tell the user things."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pipeline.cache import keys
from pipeline.cache.entries import Store
from pipeline.config.settings import Settings
from pipeline.core import system, time_limits
from pipeline.core.errors import BuildError, InputError
from pipeline.core.process import ChildProcess, Progress, in_background
from pipeline.core.record.build import RuntimeCacheUse
from pipeline.core.record.gpu import Gpu
from pipeline.core.record.step import Note
from pipeline.data.user_data import UserData
from pipeline.trt import builder
from pipeline.trt.cuda import LayerMissingError
from pipeline.trt.cuda.devices import find_driver
from pipeline.trt.environment import Backend, Host, find_host
from pipeline.trt.library import LibrarySpec
from pipeline.trt.library import load as load_library

if TYPE_CHECKING:
    from pipeline.graph.precision.block_rounding import RoundedMatrix

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobContext:
    """Carries a job's resources. It holds no setting that changes a result."""

    store: Store
    host: Host
    child: ChildProcess
    progress: Progress
    library: LibrarySpec  # with no device
    caches: Path | None  # of timings or of kernels
    notes: list[Note] = field(default_factory=list)
    first_loads: dict[Path, RuntimeCacheUse] = field(default_factory=dict)  # by plan
    measured_ranges: dict[str, dict[str, float]] = field(default_factory=dict)  # by the key of a graph and its inputs
    rounded_weights: dict[str, dict[str, RoundedMatrix]] = field(default_factory=dict)  # likewise, and then by node
    data_at: Callable[[Path, Path | None], UserData] = field(default_factory=lambda: functools.cache(UserData.at))

    @staticmethod
    def start(settings: Settings, child: ChildProcess, progress: Progress) -> JobContext:
        """Chooses the back end and the GPU, and opens the store."""
        time_limits.use_job_limit(settings.job_timeout_s)
        store, options = Store(settings.engines_dir), settings.builder
        host = choose_host(settings, store, child)
        library = LibrarySpec(host.backend.name, None, options.plugins, options.verbose, settings.benchmark.cuda)
        context = JobContext(store, host, child, progress=progress, library=library, caches=settings.timing_cache)
        if host.gpu and {"verify", "benchmark"} & set(settings.stages):
            child.post(load_library, context.target(gpu=True))  # a CUDA context takes a while to make
        return context

    def note(self, text: str, level: Literal["note", "warning"] = "note") -> None:
        """Records a message for the user, once."""
        if (note := Note(level, text)) not in self.notes:
            log.info("%s: %s", level, text)
            self.notes.append(note)

    def warn(self, text: str) -> None:
        """Records a warning for the user, once."""
        self.note(text, "warning")

    def quiet(self) -> JobContext:
        """Returns a context for a trial, whose notes are not the run's."""
        return dataclasses.replace(self, notes=[])

    def target(self, *, gpu: bool) -> LibrarySpec:
        """Returns the library to load. Classic TensorRT needs the GPU even to parse."""
        needed = gpu or not self.host.can.builds_without_gpu
        return dataclasses.replace(self.library, device=self.host.gpu.index if self.host.gpu and needed else None)

    def gpu_alone(self) -> contextlib.AbstractContextManager[None]:
        """Returns a lock that keeps this user's other jobs off the GPU."""
        assert self.host.gpu
        return gpu_lock(self.host.gpu)


def gpu_lock(gpu: Gpu) -> contextlib.AbstractContextManager[None]:
    """Returns the lock of one GPU.

    Any other work on a GPU spoils what is being timed on it, so all work there takes turns.
    """
    return system.host_lock(f"gpu {gpu.uuid}")


@dataclass(frozen=True)
class _ProbeSpec:
    backend: Backend
    gpu_uuid: str
    driver: str | None


def choose_host(settings: Settings, store: Store, child: ChildProcess) -> Host:
    """Picks a back end and a GPU that work together. The store remembers the pairs that did."""

    def probe(backend: Backend, gpu: Gpu) -> str | None:
        spec = _ProbeSpec(backend, gpu.uuid, find_driver().version)

        def make(folder: Path) -> _ProbeSpec:
            target = LibrarySpec(backend.name, gpu.index, cuda=settings.benchmark.cuda)
            with gpu_lock(gpu):
                answer = in_background(lambda: child.call(builder.probe, target, timeout_s=300))
                importlib.import_module("pipeline.graph.files.normalize")  # a new store will need onnx next
                if problem := answer():
                    raise BuildError(problem)
            return spec

        try:  # only success is remembered: a failure may pass, as when the GPU's memory was full
            keys.get_or_create(store, "probes", spec, _ProbeSpec, make)
        except LayerMissingError:
            raise
        except (BuildError, InputError) as error:
            child.close()
            return error.message
        return None

    if system.has_cuda_driver() and {"verify", "benchmark"} & set(settings.stages):
        child.post(find_driver)  # starting CUDA takes a second, in each process
    return find_host(settings.backend, settings.builder.device, probe)
