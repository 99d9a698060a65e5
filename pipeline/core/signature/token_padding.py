"""Describes how a model's token inputs can be padded without changing its results, and to which sizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Axis = Literal["batch", "length", "other"]
MASK = "attention_mask"

_LEAST_LENGTH = 16
_LEAST_TOKENS = 64  # in a whole batch; fewer take no less time
_ARITHMETIC_BOUND_TOKENS = 4096  # from here on time grows with the tokens, so the steps between lengths are finer


@dataclass(frozen=True)
class TokenPadding:
    """Says that zeros may be added at the end of all inputs, which are [batch, length], and rows below them."""

    outputs: dict[str, tuple[Axis, ...]]  # what each axis of each output follows


def padded_batch(batch: int, *, usual: int, largest: int) -> int:
    """Returns the batch size that runs in place of this one: the next power of two, or the profile's opt or max."""
    return min(size for size in (1 << (batch - 1).bit_length(), usual, largest) if size >= batch)


def padded_lengths(batch: int, *, shortest: int, usual: int, longest: int) -> list[int]:
    """Returns the lengths that run at one batch size, in ascending order. The profile's opt and max are among them."""
    powers = [_LEAST_LENGTH << step for step in range(longest.bit_length())]
    lengths = [length for length in powers if batch * length >= _LEAST_TOKENS]
    lengths += [length * 3 // 2 for length in powers if batch * length >= _ARITHMETIC_BOUND_TOKENS]
    return sorted({usual, longest, *(length for length in lengths if shortest <= length <= longest)})
