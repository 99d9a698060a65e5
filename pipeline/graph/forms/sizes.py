"""Provides arithmetic on sizes that may vary, so that one formula serves fixed and dynamic shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_OPERATORS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv}


@dataclass(frozen=True, repr=False)
class Varying:
    """Stands for a size that differs among the shapes of the profiles, and says how a graph can compute it.

    It never equals a number. Divide only sizes that cannot be negative, since ONNX rounds towards zero.
    """

    samples: tuple[int, ...]  # at the timed shapes, and then at each corner of the profiles
    op: str  # "Shape", whose operands are the index of a layer's input and an axis, or an arithmetic operator
    operands: tuple[Size, Size]

    def __repr__(self) -> str:
        return f"~{self.samples[0]}"

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _combine("Add", self, other)

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else 0 if other == self else _combine("Sub", self, other)

    def __rsub__(self, other: Size) -> Size:
        return _combine("Sub", other, self)

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _combine("Mul", self, other)

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else _combine("Div", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Size = int | Varying
Shape = tuple[Size, ...]


def _combine(op: str, left: Size, right: Size) -> Varying:
    count = max(len(size.samples) for size in (left, right) if isinstance(size, Varying))
    lefts, rights = (size.samples if isinstance(size, Varying) else (size,) * count for size in (left, right))
    return Varying(tuple(map(_OPERATORS[op], lefts, rights)), op, (left, right))


def shape_of(samples: Sequence[Sequence[int]], input_index: int = 0) -> Shape:
    """Returns the shape of a layer's input, given what it is at the timed shapes and then at each corner."""
    return tuple(
        sizes[0] if len(set(sizes)) == 1 else Varying(sizes, "Shape", (input_index, axis))
        for axis, sizes in enumerate(zip(*samples, strict=True))
    )


def timed(size: Size) -> int:
    """Returns a size at the timed shapes."""
    return size.samples[0] if isinstance(size, Varying) else size


def largest(size: Size) -> int:
    """Returns the most that a size can be."""
    return max(size.samples) if isinstance(size, Varying) else size


def fixed(sizes: Sequence[Size]) -> tuple[int, ...] | None:
    """Returns the sizes as numbers, or None if any varies."""
    numbers = tuple(size for size in sizes if isinstance(size, int))
    return numbers if len(numbers) == len(sizes) else None


def product(sizes: Iterable[Size]) -> Size:
    """Multiplies sizes."""
    return math.prod(sizes)


def blocks(size: Size, block: int) -> Size:
    """Returns how many blocks it takes to cover a size."""
    return (size + (block - 1)) // block


def rounded_up(size: int, multiple: int) -> int:
    """Returns the first multiple that is at least this size."""
    return size + -size % multiple


def with_entry(values: tuple, index: int, value: object) -> tuple:
    """Returns the tuple with one entry replaced."""
    return (*values[:index], value, *values[index + 1 :])
