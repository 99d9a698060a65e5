"""Computes the geometry of charts. They are inline SVG, so that a report is one file that works offline."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """Describes a chart's axis, which is linear or logarithmic."""

    label: str
    low: float
    high: float
    log: bool = False
    shown: Callable[[float], str] = "{:.4g}".format
    marks: Sequence[float] = ()

    def share(self, value: float) -> float:
        """Returns where a value lies along the axis, from 0 to 1."""
        scale = (lambda number: math.log(max(number, self.low))) if self.log else float
        span = scale(self.high) - scale(self.low)
        return (scale(value) - scale(self.low)) / span if span else 0.5

    def ticks(self) -> Sequence[float]:
        """Returns the round values to mark on the axis."""
        if self.marks or self.high <= self.low:
            return self.marks or [self.low]
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            candidates = [
                factor * 10.0**power for power in powers for factor in ((1, 2, 5) if len(powers) < 5 else (1,))
            ]
        else:
            unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
            step = next(unit * factor for factor in (1, 2, 5, 10) if (self.high - self.low) / (unit * factor) <= 6)
            candidates = [step * index for index in range(math.floor(self.low / step), math.ceil(self.high / step) + 1)]
        return [value for value in candidates if self.low <= value <= self.high]


@dataclass(frozen=True)
class Plot:
    """Maps values on two axes to SVG coordinates."""

    x: Axis
    y: Axis
    left, right, top, bottom = 62, 500, 12, 236

    def across(self, x: float) -> float:
        """Returns the horizontal coordinate of a value."""
        return round(self.left + self.x.share(x) * (self.right - self.left), 1)

    def up(self, y: float) -> float:
        """Returns the vertical coordinate of a value."""
        return round(self.bottom - self.y.share(y) * (self.bottom - self.top), 1)
