"""Opens a built engine for inference."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import entries, plans
from pipeline.cache.runtime_caches import RuntimeCache
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.export_manifest import MANIFEST, read_manifest
from pipeline.core.record.run import RuntimeOptions
from pipeline.core.record.stored import RECORD, engine_of, read_run
from pipeline.core.units import GIB
from pipeline.runtime.engine import Engine
from pipeline.trt.environment import find_host
from pipeline.trt.library import LibrarySpec
from pipeline.trt.session import LoadedEngine


@dataclass(frozen=True)
class _LocatedPlan:
    """Holds a plan's path, and what the folder that it came in says of it."""

    plan: Path
    sha256: str | None = None
    backend: str | None = None
    runtime: RuntimeOptions | None = None
    folder: Path = Path()  # what the runtime's paths are relative to


def open_engine(
    location: str | os.PathLike[str],
    *,
    device: int = 0,
    backend: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    streams: int | None = None,
    cuda_graphs: bool | None = None,
    max_graphs: int = 8,
    pinned_bytes: int = 2 * GIB,
    cuda: str = "cuda-bindings",
) -> Engine:
    """Open a run folder, an exported folder, or a plan file. Options left as None follow what the run found.

    `cache` is the folder for TensorRT-RTX's runtime cache. `max_graphs` bounds the shapes that get a CUDA graph on
    each stream. Once returned arrays hold more than `pinned_bytes`, later ones are copied to ordinary memory.
    """
    located = _find(files.match_case(files.user_path(os.fspath(location))))
    runtime = located.runtime or RuntimeOptions(cache=None, plugins=(), cuda_graphs=True, streams=1)
    sha256 = files.sha256_of(located.plan)
    if located.sha256 not in (None, sha256):
        raise InputError(f"'{located.plan}' does not match its checksum.", "copy or build it again.")
    host = find_host(backend or located.backend or "auto", device, probe=None)
    if host.gpu is None:
        raise InputError(f"cannot run an engine: {host.no_gpu}.", "run `python -m pipeline doctor`.")
    place = cache or (runtime.cache and located.folder / runtime.cache)
    stored = RuntimeCache(Path(place), sha256, host.origin) if place and host.can.compiles_at_run_time else None

    def keep_kernels(session: LoadedEngine) -> None:
        if stored and session.first_context_s and (data := session.runtime_cache()):
            with contextlib.suppress(OSError):  # a deployment's folder is often read-only
                stored.save(data, taken=session.cache_taken, context_s=session.first_context_s)

    target = LibrarySpec(
        host.backend.name, device, tuple(located.folder / plugin for plugin in runtime.plugins), cuda=cuda
    )
    return Engine(
        LoadedEngine(target, located.plan, stored.data if stored else None),
        max_graphs=max_graphs,
        cuda_graphs=runtime.cuda_graphs if cuda_graphs is None else cuda_graphs,
        streams=streams or max(runtime.streams, 4),
        pinned_bytes=pinned_bytes,
        on_close=keep_kernels,
    )


def _find(location: Path) -> _LocatedPlan:
    if (location / RECORD).is_file():
        record = read_run(location)
        plan, built = engine_of(location, record), record.build.facts
        return _LocatedPlan(
            plan, built.engine_sha256 if built else None, record.environment.backend, record.runtime, location
        )
    plan = location / plans.PLAN if location.is_dir() else location
    if not plan.is_file():
        raise InputError(
            f"there is no engine at '{location}'.", "give a run folder, an exported folder or a plan file."
        )
    if plan.name == plans.PLAN and (plan.parent / MANIFEST).exists():
        loading = read_manifest(plan.parent).runtime
        return _LocatedPlan(plan, loading.sha256, loading.backend, loading, plan.parent)
    if plan.name == plans.PLAN and (entry := entries.read_entry(plan.parent)):
        return _LocatedPlan(plan, entry.manifest["files"][plan.name]["sha256"], entry.data["recipe"]["backend"])
    return _LocatedPlan(plan)
