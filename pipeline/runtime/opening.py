"""Opens a built model for inference."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from pipeline.cache.runtime_caches import RuntimeCache
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.run import RuntimeOptions
from pipeline.core.units import GIB
from pipeline.runtime import multipart
from pipeline.runtime.engine import Engine
from pipeline.runtime.located import LocatedPlan, locate
from pipeline.trt.environment import find_host
from pipeline.trt.library import LibrarySpec
from pipeline.trt.session import LoadedEngine


def open_engine(
    location: str | os.PathLike[str],
    *,
    device: int = 0,
    backend: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    streams: int | None = None,
    cuda_graphs: bool | None = None,
    max_graphs: int = 8,
    pad_tokens: bool = True,
    pinned_bytes: int = 2 * GIB,
    cuda: str = "cuda-bindings",
) -> Engine | Any:
    """Opens a run folder, an exported folder, or a plan file. Options left as None follow what the run found.

    The result is an `Engine`, or for a model in several parts the object that runs them together.

    `cache` is the folder for TensorRT-RTX's runtime cache. `max_graphs` bounds the shapes that get a CUDA graph on
    each stream. Once returned arrays hold more than `pinned_bytes`, later ones are copied to ordinary memory.
    With `pad_tokens`, a text model runs at a few prepared shapes, if its run saw that padding changes no result.
    """
    located = locate(files.match_case(files.user_path(os.fspath(location))))
    open_plan = functools.partial(
        _open_plan,
        device=device,
        backend=backend,
        cache=cache,
        streams=streams,
        cuda_graphs=cuda_graphs,
        max_graphs=max_graphs,
        pad_tokens=pad_tokens,
        pinned_bytes=pinned_bytes,
        cuda=cuda,
    )
    if isinstance(located, LocatedPlan):
        return open_plan(located)
    with contextlib.ExitStack() as on_error:
        engines = {name: on_error.enter_context(open_plan(plan)) for name, plan in located.plans.items()}
        model = multipart.assemble(located, engines)
        on_error.pop_all()
    return model


def _open_plan(
    located: LocatedPlan,
    *,
    device: int,
    backend: str | None,
    cache: str | os.PathLike[str] | None,
    streams: int | None,
    cuda_graphs: bool | None,
    max_graphs: int,
    pad_tokens: bool,
    pinned_bytes: int,
    cuda: str,
) -> Engine:
    runtime = located.runtime or RuntimeOptions(cache=None, plugins=(), cuda_graphs=True, streams=1)
    sha256, second = _checksum(located.plan, located.sha256), located.uncrowded
    if second:
        _checksum(second.path, second.sha256)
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
    session = LoadedEngine(target, located.plan, stored.data if stored else None)
    return Engine(
        session,
        max_graphs=max_graphs,
        cuda_graphs=runtime.cuda_graphs if cuda_graphs is None else cuda_graphs,
        streams=streams or max(runtime.streams, 4),
        pinned_bytes=pinned_bytes,
        padding=located.padding if pad_tokens else None,
        uncrowded=LoadedEngine(target, second.path, like=session) if second else None,
        on_close=keep_kernels,
    )


def _checksum(plan: Path, recorded: str | None) -> str:
    """Returns a plan's sha256, and refuses a plan that is missing or is not the recorded one."""
    if not plan.is_file() or recorded not in (None, sha256 := files.sha256_of(plan)):
        raise InputError(f"'{plan}' does not match its checksum.", "copy or build it again.")
    return sha256
