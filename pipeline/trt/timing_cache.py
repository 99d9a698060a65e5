"""Merges classic TensorRT's timing caches, and finds out whether TensorRT really took each one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.trt import library
from pipeline.trt.library import Library, LibrarySpec


@dataclass(frozen=True)
class CacheLoad:
    """Records the result of offering TensorRT one cache."""

    taken: bool
    entries: int | None = None  # None where this TensorRT neither logs nor lists them
    reason: str = ""


def entry_count(lib: Library, cache: Any) -> int | None:
    """Returns the number of entries in a cache, or None if this TensorRT does not say."""
    logged = re.findall(r"(?:Loaded|Serialized) (\d+) timing cache entries", "\n".join(lib.logged("info", "verbose")))
    listed = len(cache.queryKeys()) if lib.has("ITimingCache.queryKeys") else 0
    return listed or (int(logged[-1]) if logged else None)


def combine(lib: Library, config: Any, blobs: Sequence[bytes]) -> tuple[Any, list[CacheLoad]]:
    """Combines many caches into one, in which the earlier wins where two have the same key.

    Unreadable bytes silently become an empty cache, so return values are not believed on their own.
    """
    merged = config.create_timing_cache(b"")
    empty_bytes = len(bytes(merged.serialize()))
    loads = []
    for blob in blobs:
        lib.messages.clear()
        cache = config.create_timing_cache(blob)
        read = cache is not None and (len(blob) == empty_bytes or len(bytes(cache.serialize())) > empty_bytes)
        # Mismatches must be ignored even for a second card of the same model, whose UUID differs.
        combined = read and merged.combine(cache, True)
        complaints = lib.logged("error") + lib.logged("warning", containing="will not be used")
        if combined and not complaints:
            loads.append(CacheLoad(True, entry_count(lib, cache)))
        else:
            loads.append(CacheLoad(False, reason=" ".join(complaints)[:300] or "TensorRT read no entries from it"))
    lib.messages.clear()
    return merged, loads


def merge(target: LibrarySpec, blobs: Sequence[bytes]) -> tuple[bytes, list[CacheLoad]]:
    """Returns the serialized combination of these caches, and whether TensorRT took each."""
    lib = library.load(target)
    builder = lib.trt.Builder(lib.logger)
    config = builder.create_builder_config()
    merged, loads = combine(lib, config, blobs)
    return bytes(merged.serialize()), loads
