"""Keeps an entry for each model in several parts that was built: its engines, and the verdicts on the whole."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec import Struct

from pipeline.cache.entries import Store, StoreEntry
from pipeline.core import files
from pipeline.core.record.run import RunRecord

KIND = "multiparts"


class MultipartSummary(Struct, frozen=True):
    """Names a model in several parts, and the engines that it was built as."""

    model: str
    precision: str  # as it was asked of the whole model
    plans: dict[str, str]  # the sha256 of each part's plan


def _plans(record: RunRecord) -> dict[str, str]:
    builds = {name: part.build.facts for name, part in record.parts.items()}
    return {name: build.engine_sha256 for name, build in builds.items() if build and build.engine_sha256}


def key_of(record: RunRecord) -> str:
    """Returns the key of a run's entry, which follows from its model, its engines and how they run together."""
    parsed = record.parse.facts
    assert parsed
    return files.fingerprint(files.plain([parsed.sha256, parsed.weights_sha256, record.layout, _plans(record)]))


def get_or_create(store: Store, record: RunRecord, precision: str) -> StoreEntry:
    """Returns the entry of a run that has built all its parts."""
    assert record.parse.facts
    summary = MultipartSummary(record.parse.facts.model, precision, _plans(record))
    return store.get_or_create(KIND, key_of(record), lambda folder: files.plain(summary))[0]


def by_plan(store: Store) -> dict[str, list[tuple[StoreEntry, MultipartSummary]]]:
    """Returns the models that each engine is a part of, by its plan's sha256."""
    owners: dict[str, list[tuple[StoreEntry, MultipartSummary]]] = {}
    for entry in store.entries(KIND):
        with contextlib.suppress(msgspec.ValidationError):
            summary = msgspec.convert(entry.data, MultipartSummary)
            for sha256 in summary.plans.values():
                owners.setdefault(sha256, []).append((entry, summary))
    return owners
