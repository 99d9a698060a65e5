"""Records what a timing cache did for a build, and a runtime cache for a load."""

from __future__ import annotations

from msgspec import Struct


class OfferedCache(Struct, frozen=True):
    """Records a timing cache that was offered to a build, and whether TensorRT took it."""

    path: str
    origin: dict[str, str | None]
    borrowed: bool
    taken: bool
    entries: int | None
    reason: str


class TimingCacheUse(Struct, frozen=True):
    """Records how a build used timing caches."""

    summary: str
    enabled: bool
    offered: tuple[OfferedCache, ...] | None = None  # None where no timing cache is used
    entries: int | None = None
    cold_s: float | None = None
    saved: str | None = None


class RuntimeCacheUse(Struct, frozen=True, omit_defaults=True):
    """Records how a load used a runtime cache."""

    summary: str
    taken: bool
    context_s: float | None
    saved: str | None
    offered: str | None = None
    origin: dict[str, str | None] | None = None
    cold_s: float | None = None
