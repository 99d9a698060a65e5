"""Selects which part of a store goes into a bundle."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.cache import multiparts, plans, runtime_caches, winners
from pipeline.cache.cache_folder import CacheFile, CacheOrigin
from pipeline.cache.entries import PORTABLE_KINDS, Store, StoreEntry
from pipeline.cache.plans import EngineMetadata
from pipeline.core.record.build import EngineCacheKey


@dataclass(frozen=True)
class Selection:
    """Holds the store entries for a bundle, and a test for the caches that go with them."""

    entries: Sequence[StoreEntry]
    wants: Callable[[CacheFile], bool]


def everything(store: Store) -> Selection:
    """Selects every portable entry and every cache."""
    return Selection([entry for kind in PORTABLE_KINDS for entry in store.entries(kind)], lambda cache: True)


def is_model(name: str, patterns: Sequence[str]) -> bool:
    """Tells whether a model's name matches any of the patterns, in any letter case."""
    return any(
        name.lower() == pattern.lower() or fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns
    )


def is_gpu(gpus: Sequence[str], description: str) -> bool:
    """Tells whether a description matches any of these GPUs.

    Each is a compute capability, as 8.9 or sm89, or whole words of a GPU's name: A10 is not A100.
    """
    texts = (re.sub(r"^(?:sm_?)?(\d\d?)\.?(\d)$", r"\1.\2", gpu.strip().lower()) for gpu in gpus)
    return any(re.search(rf"(?<![\w.]){re.escape(text)}(?![\w.])", description.lower()) for text in texts)


def _gpu_of(origin: CacheOrigin) -> str:
    return f"{origin.gpu or ''} ({origin.compute_capability or ''})"


def _suits(origin: CacheOrigin, recipe: EngineCacheKey) -> bool:
    """Tells whether a timing cache belongs with an engine.

    Timings are not kept by model, so an engine takes along all that its TensorRT measured on its GPU.
    """
    any_model = recipe.hardware_compatibility is not None
    return origin.tensorrt in (None, recipe.tensorrt) and (any_model or (origin.gpu or "") in (recipe.gpu or ""))


def winners_of(store: Store, gpus: Sequence[str]) -> Selection:
    """Selects tuning's results for these GPUs, or for all. They are small, and serve models of any name."""
    timed = ((entry, winners.timed_on(entry)) for entry in store.entries(winners.KIND))
    chosen = [entry for entry, host in timed if not gpus or (host and is_gpu(gpus, host.gpu_description))]
    return Selection(chosen, lambda cache: False)


def select(
    store: Store, keeps: Callable[[EngineMetadata], bool], gpus: Sequence[str], *, all_timings: bool
) -> Selection:
    """Selects the engines that `keeps` accepts, with the graphs, ranges, caches and tuning results for them."""
    owners = multiparts.by_plan(store)
    engines, wholes = [], dict[str, StoreEntry]()
    for entry, plan in ((entry, plan) for entry in store.entries("plans") if (plan := plans.describe(entry))):
        # A part's engine is asked for by the name and the precision of the model that it belongs to.
        kept_for = {
            whole.key: whole
            for whole, summary in owners.get(plans.sha256_of(entry), ())
            if keeps(replace(plan, about=replace(plan.about, model=summary.model, precision=summary.precision)))
        }
        if kept_for or keeps(plan):
            engines.append((entry, plan))
            wholes |= kept_for
    recipes, models = [plan.recipe for _, plan in engines], {plan.about.model for _, plan in engines}
    digests = {recipe.graph for recipe in recipes}
    graphs = [entry for entry in store.entries("graphs") if entry.digest in digests]
    keys = {entry.key for entry in graphs}
    conversions = [entry for entry in store.entries("conversions") if entry.data.get("graph") in keys]
    ranges = [entry for entry in store.entries("ranges") if entry.data.get("model") in models]
    remedies = store.entries("remedies") if engines else []  # they are tiny, and do not name their model
    scopes = {runtime_caches.scope_of(plans.sha256_of(entry)) for entry, _ in engines}

    def wants(cache: CacheFile) -> bool:
        if gpus and not is_gpu(gpus, _gpu_of(cache.origin)):
            return False
        if cache.kind == "runtime":
            return cache.path.parent.name in scopes
        return all_timings or any(recipe.os and _suits(cache.origin, recipe) for recipe in recipes)

    tuned = winners_of(store, gpus).entries if engines or all_timings else []
    return Selection(
        [*(entry for entry, _ in engines), *graphs, *conversions, *ranges, *remedies, *tuned, *wholes.values()], wants
    )
