"""Stores what each part is fed while the whole model's reference runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cache import keys
from pipeline.job_context import JobContext

if TYPE_CHECKING:
    from pipeline.data.recorded_calls import RecordedCall


@dataclass(frozen=True)
class _RecordedParts:
    names: tuple[str, ...]


def record(
    spec: object, calls: Callable[[], Iterable[tuple[str, RecordedCall]]], context: JobContext
) -> dict[str, Path]:
    """Returns a folder of calls for each part that was called, by the part's name.

    `spec` is a dataclass of all that decides the calls. Only if the store lacks them is `calls` run, to yield each
    with its part's name. Every call must fit one of the part's profiles, and one should be at the first opt.
    """

    def make(folder: Path) -> _RecordedParts:
        from pipeline.data.recorded_calls import CallWriter

        writers: dict[str, CallWriter] = {}
        for name, call in calls():
            if name not in writers:
                writers[name] = CallWriter(folder / name)
            writers[name].add(call)
        for writer in writers.values():
            writer.finish()
        return _RecordedParts(tuple(writers))

    stored = keys.get_or_create(context.store, "recordings", spec, _RecordedParts, make)
    return {name: stored.entry.folder / name for name in stored.value.names}
