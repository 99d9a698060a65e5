"""Shortens a run's notes for reading: those that differ in one name are joined, and the terminal shows few."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pipeline.core.record.run import RunRecord
from pipeline.core.record.step import Note
from pipeline.report import headline
from pipeline.report.text import listed

_QUOTED_NAME = re.compile(r"(?<!\w)'[^']*'(?!\w)")
_MOST_NAMES = 3
_MOST_IN_TERMINAL = 3  # plain notes; every warning is shown


def joined(notes: Iterable[Note], most_names: int | None = None) -> list[Note]:
    """Joins notes that differ only in their first quoted name, and puts warnings first."""
    groups: dict[tuple[str, str], list[Note]] = {}
    for note in dict.fromkeys(notes):
        groups.setdefault((note.level, _QUOTED_NAME.sub("'", note.text, count=1)), []).append(note)
    merged = []
    for first, *others in groups.values():
        names = [match[0] for note in others if (match := _QUOTED_NAME.search(note.text))]
        if most_names and len(names) > most_names:
            names[most_names:] = [f"{len(names) - most_names} more"]
        merged.append(Note(first.level, f"{first.text} The same goes for {listed(names)}.") if names else first)
    return sorted(merged, key=lambda note: note.level != "warning")


def for_terminal(record: RunRecord) -> list[Note]:
    """Chooses the notes to print. The report has them all."""
    notes = joined(record.notes, _MOST_NAMES)
    warnings = [note for note in notes if note.level == "warning"]
    if record.error:
        return warnings
    deciding = headline.deciding_check(record)
    caveats = deciding[1].caveats if deciding else ()  # the run's last sentence gives these
    plain = [note for note in notes[len(warnings) :] if not any(caveat in note.text for caveat in caveats)]
    # The later a note was made, the nearer it is to the result: a repair, a workaround, an export.
    return warnings + plain[-_MOST_IN_TERMINAL:]
