"""Reads profiles that give sizes by the names of dimensions, so that one line covers any number of inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.info import UNNAMED, Shape, TensorInfo

_FORM = "a size, [min, opt, max], or a sum of other names for each name under dims"


@dataclass(frozen=True)
class Dims:
    """Holds the sizes that a profile gives under `dims`."""

    sizes: dict[str, Shape | str]  # min, opt and max; or a sum of names and numbers

    @staticmethod
    def read(value: Mapping[object, object]) -> Dims:
        """Reads the `dims` of a profile. A bad size raises ValueError."""
        return Dims({str(name): _read_size(size) for name, size in value.items()})

    def for_inputs(self, inputs: Sequence[TensorInfo]) -> dict[str, Shape]:
        """Returns min, opt and max of each named dimension that has a size, or whose name is a sum of such."""
        names = list(
            dict.fromkeys(
                label for tensor in inputs for label in tensor.shape if isinstance(label, str) and label != UNNAMED
            )
        )
        terms = {term for text in (*names, *self.sizes.values()) if isinstance(text, str) for term in _terms(text)}
        for name in self.sizes.keys() - {*names, *terms}:
            fix = choices(name, names) if names else "its inputs name none, so give their shapes instead."
            raise InputError(f"dims: the model has no dimension '{name}'.", fix)
        known = (
            name
            for name in names
            if name in self.sizes or all(term in self.sizes or term.isdecimal() for term in _terms(name))
        )
        return {name: self._size(name, ()) if name in self.sizes else self._sum(name, ()) for name in known}

    def _size(self, name: str, path: tuple[str, ...]) -> Shape:
        if name in path:
            raise InputError(f"dims: '{name}' is a sum of itself.", "give one of its terms a size.")
        if name.isdecimal():
            return (int(name),) * 3
        if name not in self.sizes:
            raise InputError(f"dims: '{path[-1]}' adds '{name}', which has no size.", choices(name, self.sizes))
        size = self.sizes[name]
        return self._sum(size, (*path, name)) if isinstance(size, str) else size

    def _sum(self, text: str, path: tuple[str, ...]) -> Shape:
        terms = [text] if text in self.sizes and text not in path else _terms(text)
        return tuple(map(sum, zip(*(self._size(term, path) for term in terms), strict=True)))


def _terms(text: str) -> list[str]:
    return [term.strip() for term in text.split("+")]


def _read_size(value: object) -> Shape | str:
    if isinstance(value, Mapping) and set(value) == {"min", "opt", "max"}:
        value = [value["min"], value["opt"], value["max"]]
    parts = [str(entry).strip() for entry in (value if isinstance(value, list | tuple) else [value])]
    if len(parts) in (1, 3) and all(re.fullmatch(r"\d{1,18}", part) for part in parts):
        return tuple(map(int, parts * (3 // len(parts))))
    if isinstance(value, str) and all(_terms(value)) and not value.lstrip().startswith("-"):
        return value.strip()
    raise ValueError(_FORM)
