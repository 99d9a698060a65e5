"""Keeps timing and runtime caches in a folder that many hosts share, with no locks.

`<kind>/<scope>/<id>.cache` is TensorRT's own bytes, and `<id>.json` beside it says where they came from. A cache exists
once both are there and agree. Writers only add; a cache is removed only after one that holds all of it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pipeline.core import files
from pipeline.core.errors import InputError

FORMAT = 1
CACHE_KINDS = ("timing", "runtime")
# A synced drive may deliver a file slowly, so one that is short is not yet called damaged.
_SYNC_GRACE_S = 3600


@dataclass(frozen=True)
class CacheOrigin:
    """Says where a cache was measured. None is unknown, as for a bare file from trtexec."""

    tensorrt: str | None = None
    cuda: str | None = None
    gpu: str | None = None
    compute_capability: str | None = None
    gpu_uuid: str | None = None
    os: str | None = None
    host: str | None = None

    def distance(self, here: CacheOrigin) -> tuple[bool, ...] | None:
        """Returns the ways in which a cache of this origin differs from `here`, or None if it must not be used.

        The results sort best first, and all False is an exact match.
        """
        if self.tensorrt not in (None, here.tensorrt) or self.compute_capability not in (None, here.compute_capability):
            return None
        same_card = self.gpu_uuid is not None and self.gpu_uuid == here.gpu_uuid
        if not same_card and (self.gpu is None or self.gpu != here.gpu):
            return None
        return self.tensorrt is None, self.cuda != here.cuda, self.os != here.os, not same_card

    def is_exact(self, here: CacheOrigin) -> bool:
        """Tells whether a cache of this origin was measured on this very card, with the same software."""
        distance = self.distance(here)
        return distance is not None and not any(distance)

    def __str__(self) -> str:
        known = [self.os, self.gpu, self.tensorrt and f"TensorRT {self.tensorrt}"]
        return f"{self.host or 'an unknown host'} ({', '.join(detail for detail in known if detail) or 'no details'})"


@dataclass(frozen=True)
class CacheRecord:
    """Holds the content of the JSON file beside a cache."""

    format: int
    origin: CacheOrigin
    sha256: str
    size_bytes: int
    created: str
    entries: int | None = None
    cold_s: dict[str, float] = field(default_factory=dict)  # time without any cache, by what was built or loaded


@dataclass(frozen=True)
class CacheFile(CacheRecord):
    """Holds a cache's record and the path of its bytes."""

    path: Path = field(kw_only=True)

    @property
    def kind(self) -> str:
        return self.path.parent.parent.name

    @property
    def record_path(self) -> Path:
        return self.path.with_suffix(".json")


def describe(data: bytes, origin: CacheOrigin, entries: int | None, cold_s: dict[str, float]) -> CacheRecord:
    """Returns the record to store beside a new cache."""
    return CacheRecord(
        format=FORMAT,
        origin=origin,
        sha256=hashlib.sha256(data).hexdigest(),
        size_bytes=len(data),
        created=files.now(),
        entries=entries,
        cold_s=cold_s,
    )


def read_record(record_path: Path, path: Path) -> CacheFile | None:
    """Reads a cache's record. Returns None if it is gone, half synced, not the pipeline's, or from a later release."""
    try:
        record = msgspec.convert(files.read_json(record_path), CacheRecord)
    except (OSError, InputError, msgspec.ValidationError):
        return None
    return CacheFile(**vars(record), path=path) if record.format <= FORMAT else None


def is_damaged(record_path: Path) -> bool:
    """Tells whether a record is missing or unreadable, rather than whole or from a later release."""
    with contextlib.suppress(OSError, InputError, KeyError, TypeError):
        if files.read_json(record_path)["format"] > FORMAT:
            return False
    return read_record(record_path, record_path) is None


class CacheFolder:
    """Finds, reads, adds and removes the caches under one root folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.damaged: list[str] = []

    def find(self, kind: str = "*", scope: str = "*") -> list[CacheFile]:
        """Lists the caches that have a readable record, without reading their bytes."""
        records = (path for path in sorted(self.root.glob(f"{kind}/{scope}/*.json")) if path.parts[-3] in CACHE_KINDS)
        return [cache for path in records if (cache := read_record(path, path.with_suffix(".cache")))]

    def read(self, cache: CacheFile) -> bytes | None:
        """Returns a cache's bytes if their checksum holds. A damaged cache is set aside."""
        try:
            data, age_s = cache.path.read_bytes(), time.time() - cache.path.stat().st_mtime
        except (FileNotFoundError, PermissionError):  # Windows denies access to a file that is being deleted
            return None
        if hashlib.sha256(data).hexdigest() == cache.sha256:
            with contextlib.suppress(OSError):
                os.utime(cache.record_path)  # pruning goes by last use
            return data
        if len(data) >= cache.size_bytes or age_s > _SYNC_GRACE_S:
            self.set_aside(cache)
        return None

    def set_aside(self, cache: CacheFile) -> None:
        """Renames a damaged cache and its record out of the way, and notes that in `damaged`."""
        with contextlib.suppress(OSError):
            self.damaged.append(f"'{cache.path}' could not be read, and is now '{files.set_aside(cache.path).name}'.")
            files.set_aside(cache.record_path)

    def usable(self, kind: str, scope: str, here: CacheOrigin) -> list[tuple[CacheFile, bytes]]:
        """Returns the caches that suit this host, best first."""
        seen: dict[Path, tuple[CacheFile, bytes | None]] = {}
        for _ in range(20):  # one that vanishes as we read has a successor, which the next listing shows
            fresh = [cache for cache in self.find(kind, scope) if cache.path not in seen]
            seen |= {
                cache.path: (cache, None if cache.origin.distance(here) is None else self.read(cache))
                for cache in fresh
            }
            if not fresh:
                break
        usable = [(cache, data) for cache, data in seen.values() if data is not None]
        return sorted(usable, key=lambda pair: (pair[0].origin.distance(here), -pair[0].size_bytes))

    def add(
        self,
        kind: str,
        scope: str,
        data: bytes,
        origin: CacheOrigin,
        *,
        entries: int | None = None,
        cold_s: dict[str, float] | None = None,
    ) -> Path:
        """Stores a new cache with its record, and returns its path."""
        record = describe(data, origin, entries, cold_s or {})
        # The name covers the time too. Named by bytes alone, two hosts could each remove the other's successor.
        path = self.root / kind / scope / f"{files.fingerprint(record)}.cache"
        files.write_bytes(path, data)
        files.write_json(path.with_suffix(".json"), record)
        return path

    def remove(self, cache: CacheFile) -> None:
        """Deletes a cache and its record, unless another host is in the way."""
        with contextlib.suppress(OSError):  # another host got there first, or still has it open
            cache.record_path.unlink()
            cache.path.unlink()
