"""Detects changes to a user's files during a run, so that no result of the new files is stored under the old key."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.core.errors import InputError

_CLOCK_TICK_NS = 2 * 10**9  # FAT's, the coarsest. A second write within one tick may leave a file's times as they were
_Stamp = tuple[int, int, int, int]


class FileChangeGuard:
    """Remembers the digest of some files, and checks cheaply that they still have it."""

    def __init__(self, place: Path, members: Sequence[Path], read: Callable[[], str], known: str | None = None) -> None:
        """Takes the digest of the files, unless it is `known`.

        `read` gives the digest of the files. It is called again only after one of them was touched, and once more if
        they had just been written, or if their digest is `known` from before they were stamped.
        """
        self._place, self._members, self._read = place, members, read
        self._stamps = None if known else self._settled_stamps()
        self.digest = known or read()

    def confirm(self) -> None:
        """Raises an error if the content of the files has changed."""
        with contextlib.suppress(FileNotFoundError):
            stamps = self._read_stamps()
            if stamps == self._stamps or self._read() == self.digest:
                self._stamps = stamps
                return
        raise InputError(f"'{self._place}' changed during the run.", "run again once it is no longer being written.")

    def _settled_stamps(self) -> list[_Stamp] | None:
        """Returns the files' times and sizes, or None if a file is so new that another write might not change them."""
        now_ns, stamps = time.time_ns(), self._read_stamps()
        return stamps if all(abs(now_ns - modified_ns) > _CLOCK_TICK_NS for modified_ns, *_ in stamps) else None

    def _read_stamps(self) -> list[_Stamp]:
        return [
            (stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino) for stat in map(Path.stat, self._members)
        ]
