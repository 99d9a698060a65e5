"""Lists the ways in which people number class folders and order data files.

The source model shows which one was used.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_NAME_KEYS = ("names", "id2label", "class_names", "classes", "labels")
_MOST_METADATA_CHARACTERS = 1 << 21


def natural_key(name: str) -> list[Any]:
    """Sorts as a person counts: img2 before img10, in any letter case."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"([0-9]+)", name))]


# Python's sorted(), which torchvision and Keras use; counting order; and Windows' listing.
SORT_KEYS: tuple[Callable[[str], Any], ...] = (str, natural_key, str.casefold)


def class_names(metadata: Mapping[str, str]) -> dict[int, str]:
    """Reads the classes' names from a model's metadata, where they are a list or a mapping from numbers."""
    for key in _NAME_KEYS:
        try:
            names = ast.literal_eval(metadata.get(key, "")[:_MOST_METADATA_CHARACTERS])
            pairs = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ()
            if by_number := {int(number): str(name) for number, name in pairs}:
                return by_number
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return {}


def match_names(names: Sequence[str], classes: Mapping[int, str]) -> dict[str, int]:
    """Returns the class of each name that exactly one class has, whatever its letter case and punctuation."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]+", "", name.casefold())

    numbers: dict[str, list[int]] = {}
    for number, name in classes.items():
        numbers.setdefault(plain(name), []).append(number)
    return {name: numbers[plain(name)][0] for name in names if len(numbers.get(plain(name), ())) == 1}


def folder_numberings(folders: Sequence[str], count: int | None, classes: Mapping[int, str]) -> list[dict[str, int]]:
    """Returns the ways to number class folders for a model of `count` classes, the most usual first."""
    numeric = all(name.isdecimal() for name in folders)
    by_name = match_names(folders, classes)
    named = [by_name] if len(by_name) == len(folders) else []
    if named and not numeric:  # numbers as names are often placeholders, which declare nothing
        return named
    by_place = [
        {name: place for place, name in enumerate(sorted(folders, key=key))}
        for key in SORT_KEYS
        if count in (None, len(folders))
    ]
    digits = {name: re.findall(r"[0-9]+", name) for name in folders}
    by_number = [
        {name: int(numbers[0]) - first for name, numbers in digits.items()}
        for first in (0, 1)
        if all(len(numbers) == 1 and int(numbers[0]) >= first for numbers in digits.values())
    ]
    ways = named + by_number + by_place if numeric else by_place + by_number
    valid = [way for way in ways if len(set(way.values())) == len(way) and (not count or max(way.values()) < count)]
    # Folders that are numbered beyond the model's classes are kept, so that the error can name the number.
    return valid or (by_number[:1] if numeric else [])
