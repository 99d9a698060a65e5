"""Matches the names of nodes and tensors against a user's pattern."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Returns the names that match. Only `*` and `?` are wildcards, since brackets are common in names."""
    glob = pattern.replace("[", "[[]")
    return [name for name in names if fnmatch.fnmatchcase(name, glob)]
