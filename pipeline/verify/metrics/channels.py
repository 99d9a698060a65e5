"""Measures each channel of an output against its own scale, over all samples.

A regression head may give a price in one column and a rate in the next, and an error that ruins the rate does not
show beside the price. But a channel can also be small by chance, as one logit of a thousand is, or because an
activation has switched it off. Such a channel has the same rounding error as the others, so it keeps their scale.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

# The worst of many channels errs more than their average, so its limit is this multiple of the RMS limit.
_LIMIT_FACTOR = 3.0
_FEW_CHANNELS = 32  # more than these are features, which share their units
_MOST_CHANNELS = 4096
_CHANCE = 0.02  # of taking a channel for smaller than it is
# After these, a small value means that the channel is off, and not that it has small units.
_GATING_OPS = frozenset(
    """AveragePool Clip Elu Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LogSoftmax MaxPool Mish Mul Relu
    Sigmoid Softmax Softplus""".split()  # noqa: SIM905
)


@dataclass(frozen=True, eq=False)
class ChannelSums:
    """Holds sums over the elements of each channel, which add up over cases."""

    error_squares: np.ndarray
    squares: np.ndarray
    values: np.ndarray
    gated: np.ndarray  # whether an activation can have switched the channel off
    count: int  # of elements in one channel

    def __add__(self, other: ChannelSums) -> ChannelSums:
        return ChannelSums(
            error_squares=self.error_squares + other.error_squares,
            squares=self.squares + other.squares,
            values=self.values + other.values,
            gated=self.gated | other.gated,
            count=self.count + other.count,
        )

    def problem(self, rms_limit: float) -> str | None:
        """Returns what is wrong with the worst channel, if it is over the limit."""
        errors = np.sqrt(self.error_squares / self.count) / self._scales()
        worst, limit = int(errors.argmax()), _LIMIT_FACTOR * rms_limit * (1 + 3 / math.sqrt(self.count))
        if errors[worst] <= limit:
            return None
        return f"has an RMS error of {errors[worst]:.3g} in channel {worst}, on that channel's scale, limit {limit:.3g}"

    def _scales(self) -> np.ndarray:
        """Returns each channel's RMS, raised by as much as chance can have lowered it."""
        sizes = np.sqrt(self.squares / self.count)
        if not sizes.any():
            return np.ones_like(sizes)
        spreads = np.sqrt(np.maximum(sizes**2 - (self.values / self.count) ** 2, 0))
        typical_size, typical_spread = float(np.median(sizes[sizes > 0])), float(np.median(spreads))
        odds = len(sizes) / _CHANCE
        scales = sizes * odds ** (1 / self.count)
        if self.count > 1 and typical_spread:
            # A channel that varies as much as the others has their units, even if its mean happens to be near zero.
            by_spread = typical_size * spreads / typical_spread * odds ** (1 / (self.count - 1))
            scales = np.maximum(scales, np.minimum(by_spread, typical_size))
        scales = np.minimum(scales, np.minimum(sizes * odds, sizes.max()))
        shares_units = self.gated | (len(sizes) > _FEW_CHANNELS)
        return np.where(shares_units, np.maximum(scales, typical_size), scales)


def channel_sums(expected: np.ndarray, actual: np.ndarray, last_op: str) -> dict[tuple[int, int], ChannelSums]:
    """Returns the sums along each axis that may hold channels, by that axis and its size."""
    axes = _channel_axes(expected.shape) if expected.size else []
    if not axes:
        return {}
    with np.errstate(over="ignore"):
        errors = actual - expected
    every_axis, is_zero = list(range(expected.ndim)), expected == 0
    sums = {}
    for axis in axes:
        others, size = tuple(index for index in every_axis if index != axis), expected.shape[axis]
        sums[axis, size] = ChannelSums(
            error_squares=np.einsum(errors, every_axis, errors, every_axis, [axis], dtype=np.float64),
            squares=np.einsum(expected, every_axis, expected, every_axis, [axis], dtype=np.float64),
            values=expected.sum(axis=others, dtype=np.float64),
            gated=is_zero.any(axis=others) | (last_op in _GATING_OPS),
            count=expected.size // size,
        )
    return sums


def _channel_axes(shape: tuple[int, ...]) -> list[int]:
    """Returns the second axis or the last, or both where the shape does not say which."""
    last = len(shape) - 1
    if last < 1:
        return []
    if last <= 2:
        axes = {1, last} if shape[1] <= _FEW_CHANNELS else {last}
    else:
        axes = {last if shape[last] < shape[1] and shape[last] != shape[last - 1] else 1}
    return [axis for axis in sorted(axes) if 1 < shape[axis] <= _MOST_CHANNELS]
