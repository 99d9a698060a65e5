"""Chooses the timing caches for a build, and stores its measurements in a shared folder or one trtexec file."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.cache import cache_folder
from pipeline.cache.cache_folder import CacheFile, CacheFolder, CacheOrigin
from pipeline.cache.cache_header import read_header
from pipeline.core import files, system
from pipeline.core.errors import InputError
from pipeline.core.units import GIB

# Combines caches through TensorRT; returns the result and whether each was taken.
Merge = Callable[[Sequence[bytes]], tuple[bytes, Sequence[bool]]]


@dataclass(frozen=True)
class TimingCacheOffer:
    """Holds a timing cache that a build may use. It is `borrowed` unless it was measured on this very setup."""

    path: Path
    data: bytes
    origin: CacheOrigin
    borrowed: bool
    cold_s: dict[str, float] = field(default_factory=dict)
    stored: CacheFile | None = None  # None for the single file


def is_file(location: Path) -> bool:
    """Tells whether `timing_cache` names a single file, and not a folder."""
    return location.is_file() or (not location.exists() and bool(location.suffix))


def folder_of(location: Path) -> CacheFolder:
    """Returns the cache folder for a `timing_cache` setting.

    A single file has a folder beside it, for runtime caches and for timings that may not go into the file.
    """
    return CacheFolder(location.with_name(f"{location.name}.d") if is_file(location) else location)


def scope_of(origin: CacheOrigin) -> str:
    """Returns the name of the folder for the timing caches of one TensorRT version and compute capability."""
    return files.slug(f"{origin.tensorrt}-sm{origin.compute_capability}") if origin.tensorrt else "imported"


def read_file(path: Path) -> TimingCacheOffer | None:
    """Reads a single cache file, with its origin if the record beside it is about these very bytes."""
    data = path.read_bytes() if path.exists() else b""
    record, header = cache_folder.read_record(Path(f"{path.resolve()}.json"), path), read_header(data)
    if record and record.sha256 == hashlib.sha256(data).hexdigest():
        return TimingCacheOffer(path, data, record.origin, borrowed=True, cold_s=record.cold_s)
    return (
        TimingCacheOffer(path, data, CacheOrigin(gpu_uuid=header.gpu_uuid if header else None), borrowed=True)
        if data
        else None
    )


def read_raw_cache(path: Path) -> bytes:
    """Reads a file that the user says is a timing cache, and refuses it if it is not."""
    data = path.read_bytes() if path.stat().st_size <= GIB else b""
    if read_header(data) is None:
        raise InputError(f"'{path}' is neither a whole bundle nor a whole timing cache.", "export or copy it again.")
    return data


class TimingCaches:
    """Reads and saves the timing caches at one location, for builds on this host."""

    def __init__(self, location: Path, here: CacheOrigin) -> None:
        self._file = location if is_file(location) else None
        self._here = here
        self.folder = folder_of(location)
        self.notes = self.folder.damaged

    def offers(self) -> list[TimingCacheOffer]:
        """Returns the caches that suit this host, best first."""
        offers = [
            TimingCacheOffer(
                cache.path,
                data,
                cache.origin,
                borrowed=not cache.origin.is_exact(self._here),
                cold_s=cache.cold_s,
                stored=cache,
            )
            for scope in (scope_of(self._here), scope_of(CacheOrigin()))
            for cache, data in self.folder.usable("timing", scope, self._here)
        ]
        if self._file and self._file.exists():
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(PermissionError):  # where we cannot make a lock file, we can still read
                    stack.enter_context(self._lock())
                offer = self._read_file()
            if offer and (offer.origin.tensorrt is None or offer.origin.distance(self._here) is not None):
                offers.append(offer)
        return sorted(offers, key=lambda offer: offer.borrowed)

    def save(
        self,
        data: bytes,
        entries: int | None,
        cold_s: dict[str, float],
        taken: Sequence[TimingCacheOffer],
        merge: Merge,
    ) -> Path:
        """Stores a build's cache, which holds all of `taken`, and returns where it went."""
        cold_s = {key: seconds for offer in taken for key, seconds in offer.cold_s.items()} | cold_s
        if self._file and self._save_to_file(data, entries, cold_s, merge):
            saved = self._file
        else:
            saved = self.folder.add("timing", scope_of(self._here), data, self._here, entries=entries, cold_s=cold_s)
        for offer in taken:
            if offer.stored and not offer.borrowed:
                self.folder.remove(offer.stored)
        return saved

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return system.file_lock(Path(f"{self._file}.lock"))

    def _read_file(self) -> TimingCacheOffer | None:
        assert self._file
        offer = read_file(self._file)
        if offer is None:
            return None
        unknown = offer.origin.tensorrt is None
        borrowed = offer.origin.distance(self._here) is None if unknown else not offer.origin.is_exact(self._here)
        return dataclasses.replace(offer, borrowed=borrowed)

    def _save_to_file(self, data: bytes, entries: int | None, cold_s: dict[str, float], merge: Merge) -> bool:
        """Merges a cache into the single file. Returns False if that file is of another TensorRT or GPU.

        The lock is held from reading to replacing, so what another writer added during our build is kept.
        """
        assert self._file
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._lock():
            if current := self._read_file():
                merged, (_, readable) = merge([data, current.data])
                if not readable and read_header(current.data) is None:
                    self.notes.append(
                        f"'{self._file}' could not be read, and is now '{files.set_aside(self._file).name}'."
                    )
                elif not readable or current.origin.distance(self._here) is None:
                    self.notes.append(
                        f"'{self._file}' is from another TensorRT build or GPU, so it was left as it is; "
                        f"this build's timings are in '{self.folder.root}'."
                    )
                    return False
                else:
                    data, cold_s = merged, current.cold_s | cold_s
            files.write_bytes(self._file.resolve(), data)
            files.write_json(
                Path(f"{self._file.resolve()}.json"), cache_folder.describe(data, self._here, entries, cold_s)
            )
        return True
