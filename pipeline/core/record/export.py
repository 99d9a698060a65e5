"""Defines what a job records of its `export.to`."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.record.gate import GateFigures


class ExportFacts(Struct, frozen=True, omit_defaults=True):
    """Holds where a job exported to, and the state in which it found that folder."""

    folder: str
    layout: str
    was: str  # current, missing or stale
    why: tuple[str, ...] = ()  # it was stale
    figures: GateFigures | None = None  # of a current export, since the job then measures nothing itself
