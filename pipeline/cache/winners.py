"""Stores what tuning measured, by its subject and GPU, so that another model or another host need not time it again.

A subject is a layer's signature, a rewrite's pattern or a whole architecture. Entries are only ever added, and those of
one subject are merged on reading, so hosts can share a store or exchange bundles.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from pipeline.cache.entries import Store, StoreEntry, read_entry
from pipeline.core import files

KIND = "winners"
# Raise it when stored results would mislead, as when they were timed by a method that has been given up.
FORMAT = 1
_GPU_DIGITS = 8  # of a key; the subject's digest follows


class TimedOn(Struct, frozen=True):
    """Names the GPU and the TensorRT for which a result holds."""

    gpu: str
    compute_capability: str
    backend: str
    tensorrt: str

    @property
    def gpu_description(self) -> str:
        """Returns the GPU as `cache list` and `--gpu` spell it."""
        return f"{self.gpu} ({self.compute_capability})"


class Measured(Struct, frozen=True, omit_defaults=True):
    """Holds what is known about one subject."""

    saved_ms: dict[str, float | None] = {}  # by form or rewrite; None for one that did not build or gave wrong values
    kept: tuple[str, ...] = ()  # those that were in a whole engine which won its race and verified
    changes: dict[str, Any] | None = None  # for an architecture, what its search ended with


class _Record(Struct, frozen=True):
    format: int
    timed_on: TimedOn
    measured: Measured


def _record_in(entry: StoreEntry | None) -> _Record | None:
    """Reads an entry. One in another format counts as absent, since its subject can be timed again."""
    with contextlib.suppress(msgspec.ValidationError):
        if entry and entry.data.get("format") == FORMAT:
            return msgspec.convert(entry.data, _Record)
    return None


def timed_on(entry: StoreEntry) -> TimedOn | None:
    """Returns where an entry was timed, or None if this release cannot read it."""
    record = _record_in(entry)
    return record.timed_on if record else None


def hosts(store: Store) -> list[TimedOn]:
    """Lists the pairs of a GPU and a TensorRT that the store has results for."""
    by_prefix: dict[str, TimedOn] = {}
    for folder in store.folders(KIND):
        if folder.name[:_GPU_DIGITS] not in by_prefix and (record := _record_in(read_entry(folder))):
            by_prefix[folder.name[:_GPU_DIGITS]] = record.timed_on
    return list(by_prefix.values())


class WinnerStore:
    """Reads and adds the results for one GPU and TensorRT."""

    def __init__(self, store: Store, host: TimedOn) -> None:
        self._store, self._host = store, host
        self._prefix = files.fingerprint([FORMAT, files.plain(host)])[:_GPU_DIGITS]
        self._keys: dict[str, list[str]] = defaultdict(list)  # listed once, since a model asks about many layers
        for folder in store.folders(KIND, self._prefix):
            self._keys[folder.name.partition("-")[0]].append(folder.name)

    def read(self, subject: object) -> Measured:
        """Returns all that is known about a subject. Where entries disagree, the newest holds."""
        entries = filter(None, (self._store.get(KIND, key) for key in self._keys[self._family(subject)]))
        records = map(_record_in, sorted(entries, key=lambda entry: entry.manifest["created"]))
        merged = Measured()
        for measured in (record.measured for record in records if record and record.timed_on == self._host):
            merged = Measured(
                saved_ms=merged.saved_ms | measured.saved_ms,
                kept=tuple(dict.fromkeys(merged.kept + measured.kept)),
                changes=merged.changes if measured.changes is None else measured.changes,
            )
        return merged

    def add(self, subject: object, measured: Measured) -> None:
        """Stores a result. A store that cannot be written to only costs the next search some time."""
        data, family = files.plain(_Record(FORMAT, self._host, measured)), self._family(subject)
        key = f"{family}-{files.fingerprint(data)}"
        with contextlib.suppress(OSError):
            self._store.get_or_create(KIND, key, lambda folder: data)
            self._keys[family].append(key)

    def _family(self, subject: object) -> str:
        return self._prefix + files.fingerprint(subject)
