"""Finds the files of a run that go into an export, and copies those that every layout has."""

from __future__ import annotations

import shutil
from pathlib import Path

from pipeline.cache.cache_folder import CacheFolder
from pipeline.cache.runtime_caches import scope_of
from pipeline.cache.timing_caches import folder_of
from pipeline.core.errors import InputError
from pipeline.core.record.export_manifest import CACHE
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import engine_of
from pipeline.deploy.moved_files import find_moved_file


def find_plan(run_folder: Path, record: RunRecord) -> Path:
    """Returns the plan of a run, or of one of its parts."""
    build = record.build.facts
    if build and build.engine and (plan := find_moved_file(build.engine, run_folder, build.engine_sha256)):
        return plan
    raise InputError(f"'{engine_of(run_folder, record)}' has changed since the run.", "run the pipeline again.")


def find_plugins(run_folder: Path, record: RunRecord) -> list[Path]:
    """Returns the plugin libraries that an engine was built with."""
    assert record.runtime and record.build.facts
    recorded, recipe = record.runtime.plugins, record.build.facts.recipe
    plugins = []
    for path, sha256 in zip(recorded, (recipe and recipe.plugins) or [None] * len(recorded), strict=True):
        if (plugin := find_moved_file(path, run_folder, sha256)) is None:
            raise InputError(f"the plugin '{path}' is gone, or has changed since the run.", "run the pipeline again.")
        plugins.append(plugin)
    return plugins


def copy_runtime_caches(run_folder: Path, record: RunRecord, export: Path) -> None:
    """Copies the runtime caches of a run's engine into an export."""
    if not (record.runtime and (location := record.runtime.cache)):
        return
    assert record.build.facts and record.build.facts.engine_sha256
    stored = folder_of(find_moved_file(location, run_folder) or Path(location))
    scope = scope_of(record.build.facts.engine_sha256)
    for cache in stored.find("runtime", scope):
        if data := stored.read(cache):
            CacheFolder(export / CACHE).add("runtime", scope, data, cache.origin, cold_s=cache.cold_s)


def copy_into(export: Path, sources: dict[str, Path]) -> None:
    """Copies each file to its name within an export."""
    for name, source in sources.items():
        (export / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, export / name)
