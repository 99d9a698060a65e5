"""Inline SVG charts, so that a report is one file that works offline."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.report.markup import Html, tag

_WIDTH, _HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 500, 12, 236


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    log: bool = False
    shown: Callable[[float], str] = "{:.4g}".format
    marks: Sequence[float] = ()

    def share(self, value: float) -> float:
        scale = (lambda item: math.log(max(item, self.low))) if self.log else float
        span = scale(self.high) - scale(self.low)
        return (scale(value) - scale(self.low)) / span if span else 0.5

    def ticks(self) -> Sequence[float]:
        if self.marks or self.high <= self.low:
            return self.marks or [self.low]
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            found = [factor * 10.0**power for power in powers for factor in ((1, 2, 5) if len(powers) < 5 else (1,))]
        else:
            unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
            step = next(unit * factor for factor in (1, 2, 5, 10) if (self.high - self.low) / (unit * factor) <= 6)
            found = [step * index for index in range(math.floor(self.low / step), math.ceil(self.high / step) + 1)]
        return [value for value in found if self.low <= value <= self.high]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis

    def at(self, x: float, y: float) -> tuple[float, float]:
        return round(_LEFT + self.x.share(x) * (_RIGHT - _LEFT), 1), round(
            _BOTTOM - self.y.share(y) * (_BOTTOM - _TOP), 1
        )

    def dot(self, x: float, y: float, hint: str, kind: str = "compute", radius: float = 4) -> Html:
        left, top = self.at(x, y)
        return tag("circle", tag("title", hint), cx=left, cy=top, r=round(radius, 1), class_=kind)

    def label(self, x: float, y: float, words: object) -> Html:
        left, top = self.at(x, y)
        return tag("text", words, x=left + 8, y=top + 4)

    def line(self, points: Sequence[tuple[float, float]]) -> Html:
        return tag("polyline", points=" ".join("{},{}".format(*self.at(*point)) for point in points), class_="line")

    def bar(self, start: float, end: float, height: float) -> Html:
        (left, top), (right, _) = self.at(start, height), self.at(end, height)
        return tag(
            "rect",
            x=left,
            y=top,
            width=round(max(right - left - 1, 1), 1),
            height=round(_BOTTOM - top, 1),
            class_="compute",
        )

    def draw(self, caption: str, *marks: object) -> Html:
        frame = []
        for value in self.x.ticks():
            frame.append(
                tag("text", self.x.shown(value), x=self.at(value, self.y.low)[0], y=_BOTTOM + 16, text_anchor="middle")
            )
        for value in self.y.ticks():
            top = self.at(self.x.low, value)[1]
            frame.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=top, y2=top, class_="grid"))
            frame.append(tag("text", self.y.shown(value), x=_LEFT - 6, y=top + 4, text_anchor="end"))
        frame.append(tag("text", self.x.label, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 6, text_anchor="middle"))
        frame.append(
            tag(
                "text",
                self.y.label,
                transform=f"translate(12 {(_TOP + _BOTTOM) // 2}) rotate(-90)",
                text_anchor="middle",
            )
        )
        picture = tag("svg", frame, marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=caption)
        return tag("figure", picture, tag("figcaption", caption))


def split_bar(parts: Sequence[tuple[str, float, str]]) -> Html:
    """Labelled shares of a whole, each with a colour class."""
    total = sum(size for _, size, _ in parts) or 1
    pieces = (tag("span", class_=kind, style=f"width:{100 * size / total:.2f}%") for _, size, kind in parts)
    legend = (tag("span", tag("i", class_=kind), words) for words, _, kind in parts)
    return tag("div", tag("div", pieces, class_="split"), tag("p", legend, class_="legend"))
