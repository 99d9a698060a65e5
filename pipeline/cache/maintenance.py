"""Checks and prunes what is stored.

Only what the pipeline can be shown to have written is ever removed.
"""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.cache import leases, timing_caches
from pipeline.cache.cache_folder import CACHE_KINDS, CacheFolder, is_damaged
from pipeline.cache.entries import ENTRY_NAME, MANIFEST, SET_ASIDE, Store, read_entry
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError

_TEMPORARY = re.compile(re.escape(files.TEMPORARY_PREFIX) + "[0-9a-f]{12}")
_CACHE = re.compile(rf"[0-9a-f]{{20}}\.(cache|json)({SET_ASIDE})?")
_BESIDE_AN_ENTRY = re.compile(rf"{re.escape(MANIFEST)}|verdict-[0-9a-f]{{20}}\.json|{_TEMPORARY.pattern}")


@dataclass(frozen=True)
class StoredItem:
    """Describes an entry, a cache or a leftover file that pruning may remove."""

    path: Path
    size_bytes: int
    last_used: float
    remove: Callable[[], None]
    useless: bool = False  # unreadable, or left by a writer that was killed
    stamp: Path | None = None  # what a job touches when it takes the item

    def was_used_since(self) -> bool:
        """Tells whether a job has used it since it was listed."""
        with contextlib.suppress(FileNotFoundError):
            return self.stamp is not None and self.stamp.stat().st_mtime != self.last_used
        return False


@dataclass
class Pruning:
    """Holds what pruning would remove, and the reasons why other things have to stay."""

    to_remove: list[StoredItem] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # why something that the limits would take has to stay


def _files_in(path: Path) -> list[Path]:
    return [file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]


def _size_bytes(*paths: Path) -> int:
    return sum(file.stat().st_size for path in paths for file in _files_in(path))


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def _useless(path: Path) -> StoredItem:
    return StoredItem(path, _size_bytes(path), path.stat().st_mtime, functools.partial(_delete, path), useless=True)


def _entry_item(store: Store, folder: Path, pruning: Pruning) -> StoredItem | None:
    try:
        entry = read_entry(folder)
    except InputError as error:  # from a later release
        pruning.kept.append(error.message.rstrip("."))
        return None
    if entry is None:
        return _useless(folder) if folder.is_dir() and ENTRY_NAME.fullmatch(folder.name) else None
    if "." in folder.name and not ENTRY_NAME.fullmatch(folder.name):  # a user's copy, such as KEY.bak
        return None
    for name in (file.relative_to(folder).as_posix() for file in _files_in(folder)):
        if not (name in entry.manifest["files"] or _BESIDE_AN_ENTRY.fullmatch(name) or files.is_system_metadata(name)):
            pruning.kept.append(f"'{folder}' holds '{name}', which the pipeline did not write")
            return None
    remove = functools.partial(store.remove, folder)
    return StoredItem(
        folder, _size_bytes(folder), entry.last_used, remove, useless="." in folder.name, stamp=folder / MANIFEST
    )


def _cache_item(path: Path) -> StoredItem | None:
    """Describes a file of the cache folder that is no part of a whole cache, if the pipeline wrote it."""
    record = path.with_suffix(".json")
    if _TEMPORARY.fullmatch(path.name) or ((match := _CACHE.fullmatch(path.name)) and (match[2] or is_damaged(record))):
        return _useless(path)
    return None


def _items(store: Store, caches: CacheFolder | None, pruning: Pruning) -> Iterator[StoredItem | None]:
    """Yields all that could be pruned. A running job may rename any of it meanwhile."""
    for path in (child for kind in store.kinds() for child in store.root.glob(f"{kind}/*") if not child.is_symlink()):
        with contextlib.suppress(FileNotFoundError):
            yield _useless(path) if _TEMPORARY.fullmatch(path.name) else _entry_item(store, path, pruning)
    if caches is None:
        return
    for path in (child for kind in CACHE_KINDS for child in caches.root.glob(f"{kind}/*/*")):
        with contextlib.suppress(FileNotFoundError):
            yield _cache_item(path)
    for cache in caches.find():
        with contextlib.suppress(FileNotFoundError):
            used = cache.record_path.stat().st_mtime
            yield StoredItem(cache.path, cache.size_bytes, used, functools.partial(caches.remove, cache))


def to_prune(store: Store, caches: CacheFolder | None, older_than_s: float | None, max_bytes: int | None) -> Pruning:
    """Chooses what to remove, without removing it.

    That is what has long been useless and what was last used too long ago, and then the least recently used until the
    rest fits.
    """
    now, pruning, in_use = time.time(), Pruning(), 0
    busy_since, ended = leases.running_jobs(store.root)
    candidates = sorted(
        filter(None, _items(store, caches, pruning)), key=lambda candidate: (not candidate.useless, candidate.last_used)
    )
    total_bytes = sum(candidate.size_bytes for candidate in candidates)
    for candidate in candidates:
        age_s = now - candidate.last_used
        abandoned = candidate.useless and age_s > leases.ABANDONED_AFTER_S
        being_written = _TEMPORARY.fullmatch(candidate.path.name) or (
            candidate.useless and candidate.path.suffix == ".cache"
        )
        too_old = older_than_s is not None and age_s >= older_than_s
        if not (abandoned or (not being_written and (too_old or (max_bytes is not None and total_bytes > max_bytes)))):
            continue
        if busy_since is not None and candidate.last_used >= busy_since:
            in_use += 1
        else:
            pruning.to_remove.append(candidate)
            total_bytes -= candidate.size_bytes
    pruning.to_remove += map(_useless, ended)
    if in_use:
        pruning.kept.append(f"{in_use} that a running job may be using")
    return pruning


def check(store: Store, caches: CacheFolder | None) -> tuple[int, list[str]]:
    """Returns how many things were checked, and what is wrong. Nothing is changed."""
    folders = [folder for kind in store.kinds() for folder in store.folders(kind)]
    problems = []
    for folder in folders:
        entry = read_entry(folder)
        if problem := entry.damage() if entry else ENTRY_NAME.fullmatch(folder.name) and "its manifest is unreadable":
            problems.append(f"{folder}: {problem}")
    cache_files = caches.find() if caches else []
    for cache in cache_files:
        if not cache.path.is_file() or files.sha256_of(cache.path) != cache.sha256:
            problems.append(f"{cache.path}: it is missing or does not match its checksum")
    return len(folders) + len(cache_files), problems


class StoreLocations:
    """Holds the store, the cache folder and the single timing-cache file that the settings name."""

    def __init__(self, settings: Settings) -> None:
        location = settings.timing_cache
        self.settings = settings
        self.store = Store(settings.engines_dir)
        self.caches = timing_caches.folder_of(location) if location else None
        self.single = location if location and location.is_file() else None  # a timing_cache=FILE that exists
