"""Implements the `cache` actions that export, import and merge engines and caches."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import zipfile
from collections import Counter

from pipeline.build.tensorrt_build import timing_cache_merger
from pipeline.cache import bundle, selection, timing_caches
from pipeline.cache.cache_folder import CacheOrigin
from pipeline.cache.cache_header import read_header
from pipeline.cache.maintenance import StoreLocations
from pipeline.cache.plans import EngineMetadata
from pipeline.cli.cache_contents import gpus_of
from pipeline.cli.compose.arguments import existing
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.process import ChildProcess
from pipeline.core.units import format_size
from pipeline.job_context import choose_host
from pipeline.report import terminal
from pipeline.report.terminal import say
from pipeline.sources import model_file
from pipeline.trt.library import LibrarySpec

_NOUNS = {
    "plans": "engines",
    "graphs": "graphs",
    "ranges": "calibration ranges",
    "winners": "tuning results",
    "timing": "timing caches",
    "runtime": "runtime caches",
}


def _describe_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{noun}: {counts[kind]}" for kind, noun in _NOUNS.items() if counts[kind]) or "nothing new"


def _is_for(job: Settings, plan: EngineMetadata, *, any_build: bool) -> bool:
    if model_file.model_name(job.model) != plan.about.model:
        return False
    targets = job.builder.compute_capabilities if plan.recipe.os is None else ()  # classic TensorRT has no use for them
    return any_build or (
        plan.about.precision in (job.precision, *job.tuning.precisions)
        and targets in ((), plan.recipe.compute_capabilities)
    )


def _selected(places: StoreLocations, arguments: argparse.Namespace) -> selection.Selection:
    by_jobs = arguments.keys & {"experiment", "model", "model.onnx", "model.name", "model.checkpoint"}
    by_jobs |= {key for key in arguments.keys if key.startswith("model.parts")}
    if arguments.only_winners:
        if by_jobs or arguments.model:
            raise InputError(
                "--only-winners cannot choose by model, as they are kept by layer.", "leave the model out."
            )
        if not (chosen := selection.winners_of(places.store, arguments.gpu)).entries:
            raise InputError(
                f"the store in '{places.store.root}' has no tuning results{' for that GPU' if arguments.gpu else ''}.",
                "run with tune=true on a GPU first, or give the engines_dir= that such a run used.",
            )
        return chosen
    if not (by_jobs or arguments.model or arguments.gpu):
        return selection.everything(places.store)
    any_build = not arguments.keys & {"experiment", "precision", "builder.compute_capabilities"}

    def keeps(plan: EngineMetadata) -> bool:
        return (
            (not by_jobs or any(_is_for(job, plan, any_build=any_build) for job in arguments.jobs))
            and (not arguments.model or selection.is_model(plan.about.model, arguments.model))
            and (
                not arguments.gpu
                or plan.recipe.hardware_compatibility == "ampere_plus"
                or selection.is_gpu(arguments.gpu, gpus_of(plan.recipe))
            )
        )

    return selection.select(places.store, keeps, arguments.gpu, all_timings=not (by_jobs or arguments.model))


def export_bundle(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Writes the selected engines and caches to a bundle."""
    path = files.user_path(arguments.bundle)
    if path.exists() and not bundle.is_bundle(path):
        raise InputError(f"'{path}' exists and is not a bundle.", "choose another name.")
    extra = timing_caches.read_file(places.single) if places.single else None
    counts, damaged = bundle.export(path, _selected(places, arguments), places.caches, extra)
    for problem in damaged:
        say(f"warning: left out {problem}", "yellow")
    say(f"Wrote {terminal.short(path)} ({format_size(path.stat().st_size)}): {_describe_counts(counts)}.")


def import_files(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Adds bundles and bare timing caches to this host's store and caches."""
    paths = [existing(name) for name in arguments.files]
    bare = {path: timing_caches.read_raw_cache(path) for path in paths if not zipfile.is_zipfile(path)}
    if bare and places.caches is None:
        raise InputError("timing_cache is null, so a timing cache has nowhere to go.", "set timing_cache=FOLDER.")
    counts: Counter[str] = Counter()
    with files.scratch_folder() as scratch:
        folders = {path: scratch / str(index) for index, path in enumerate(paths) if path not in bare}
        for path, folder in folders.items():  # all are checked before any is installed
            bundle.unpack(path, folder, arguments.max_size)
        for folder in folders.values():
            counts += bundle.install(folder, places.store, places.caches)
    for path, data in bare.items():
        assert places.caches
        header = read_header(data)
        origin = CacheOrigin(gpu=arguments.gpu, gpu_uuid=header.gpu_uuid if header else None)
        if (hashlib.sha256(data).hexdigest(), origin) not in (
            (cache.sha256, cache.origin) for cache in places.caches.find("timing")
        ):
            places.caches.add("timing", timing_caches.scope_of(origin), data, origin)
            counts["timing"] += 1
        if not arguments.gpu:
            say(
                f"note: '{path.name}' does not name its GPU model, so only the card that measured it will use it. "
                "--gpu NAME widens that."
            )
    say(f"Imported {_describe_counts(counts)}.")


def merge(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Merges timing caches into one through classic TensorRT."""
    location = places.settings.timing_cache
    extra = {path: timing_caches.read_raw_cache(path) for path in map(existing, arguments.files)}
    if location is None:
        raise InputError("timing_cache is null.", "set timing_cache= to the file or folder to merge into.")
    with contextlib.closing(ChildProcess("TensorRT")) as child:
        host = choose_host(places.settings, places.store, child)
        present = extra or (places.caches and places.caches.find("timing"))
        if not present:
            say("There are no timing caches to merge.")
            return
        if not host.can.uses_timing_cache or host.gpu is None:
            raise InputError(
                "only classic TensorRT, on a GPU, can merge timing caches.",
                "run this on a host that builds with it. `cache import` needs neither, and builds merge as they read.",
            )
        caches = timing_caches.TimingCaches(location, host.origin)
        offers = caches.offers() + [
            timing_caches.TimingCacheOffer(path, data, CacheOrigin(), borrowed=True) for path, data in extra.items()
        ]
        merge = timing_cache_merger(child, LibrarySpec(host.backend.name, host.gpu.index))
        data, flags = merge([offer.data for offer in offers])
        taken = [offer for offer, flag in zip(offers, flags, strict=True) if flag]
        saved = caches.save(data, None, {}, taken, merge) if taken else None
    for note in caches.notes + [
        f"TensorRT did not take '{offer.path}'; it was left as it is." for offer in offers if offer not in taken
    ]:
        say(f"warning: {note}", "yellow")
    say(
        f"Merged {len(taken)} into {terminal.short(saved)}."
        if saved
        else "No timing cache suits this GPU and TensorRT."
    )
