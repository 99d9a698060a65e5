"""Stores what cured a failure, so that a rerun or another host does not search for it again."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec

from pipeline.cache import keys
from pipeline.cache.entries import Store


@dataclass(frozen=True)
class PrecisionFix:
    """Names the nodes to add to a setting, and the failure that they cure."""

    setting: str
    nodes: tuple[str, ...]
    failure: str
    node: str = ""  # where it first showed
    op: str = ""


def recall(store: Store, failure: object) -> PrecisionFix | None:
    """Returns the stored fix, if any. `failure` is a spec of everything that decided the failure."""
    entry = store.get("remedies", keys.key_of(failure))
    return msgspec.convert(entry.data, PrecisionFix) if entry else None


def remember(store: Store, failure: object, fix: PrecisionFix) -> PrecisionFix:
    """Stores a fix, and returns the one that the store then holds."""
    return keys.get_or_create(store, "remedies", failure, PrecisionFix, lambda folder: fix).value
