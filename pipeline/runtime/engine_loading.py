"""Loads an engine in the child process, with its runtime cache. Importing this loads numpy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pipeline.cache.plans import PlanFile
from pipeline.cache.runtime_caches import RuntimeCache
from pipeline.core import files
from pipeline.core.record.build import RuntimeCacheUse
from pipeline.core.signature.shapes import Profile
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.runtime import remote
from pipeline.runtime.uncrowded import is_crowded


@contextlib.contextmanager
def loaded(plan: PlanFile, context: JobContext) -> Iterator[None]:
    """Keeps an engine loaded for the length of a block.

    The caller holds the GPU. Once the block ends, `context.first_loads` says what the runtime cache did.
    """
    location = context.caches if context.host.can.compiles_at_run_time and plan.sha256 else None
    cache = RuntimeCache(location, plan.sha256, context.host.origin) if location else None
    context.progress("loading the engine", 0, None)
    taken = context.child.call(remote.load, context.target(gpu=True), plan.path, cache.data if cache else None)
    if plan.uncrowded:
        context.child.call(remote.load_uncrowded, context.target(gpu=True), plan.uncrowded.path, plan.path)
    yield
    if cache:
        context.first_loads.setdefault(plan.path, _keep_kernels(plan, cache, taken, context))


def _keep_kernels(plan: PlanFile, cache: RuntimeCache, taken: bool, context: JobContext) -> RuntimeCacheUse:
    data, context_s = context.child.call(remote.runtime_cache, plan.path)
    saved = None
    try:
        saved = files.plain(cache.save(data, taken=taken, context_s=context_s) if data else None)
    except OSError as error:
        context.warn(f"the runtime cache could not be saved: {error}.")
    for note in cache.folder.damaged:
        context.warn(note)
    against = f", against {cache.cold_s:.2f} s cold" if taken and cache.cold_s else ""
    timing = f"first context in {context_s or 0:.2f} s{against}"
    if (offer := cache.offered) is None:
        return RuntimeCacheUse(f"none for this engine and GPU yet; {timing}", taken, context_s, saved)
    summary = f"{'taken' if taken else 'refused by TensorRT'}, from {offer.origin}; {timing}"
    return RuntimeCacheUse(summary, taken, context_s, saved, str(offer.path), files.plain(offer.origin), cache.cold_s)


def uncrowded_results(plan: PlanFile, feeds: Arrays, context: JobContext) -> dict[int, Arrays]:
    """Returns by profile what a loaded detector's engine for uncrowded frames gives; nothing if these are crowded."""
    by_profile = context.child.call(remote.run, plan.uncrowded.path, feeds) if plan.uncrowded else {}
    return {profile: results for profile, results in by_profile.items() if not is_crowded(results)}


def profiles_of(plan: PlanFile, context: JobContext) -> list[Profile]:
    """Reads the optimization profiles out of a built engine."""
    with context.gpu_alone(), loaded(plan, context):
        profiles = context.child.call(remote.profiles, plan.path)
        context.child.call(remote.unload, plan.path)
    return profiles
