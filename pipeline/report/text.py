"""Makes text safe to print. `--help` loads this module, so it imports no other of the pipeline's."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Spells out control characters, so that a name cannot move the cursor, change colours or reverse the line."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def print_error(message: str, fix: str) -> None:
    """Prints an error and its fix to standard error."""
    print(printable(f"error: {message}" + (f"\n  fix: {fix}" if fix else "")), file=sys.stderr)


def short(path: str | Path) -> str:
    """Makes a path relative to the working folder, if it is inside."""
    with contextlib.suppress(ValueError):
        return str(Path(path).relative_to(os.getcwd()))
    return str(path)


def listed(parts: Sequence[str]) -> str:
    """Joins words as in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def count(value: float) -> str:
    """Returns a number with a metric suffix, as in 25.6M."""
    for suffix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"
