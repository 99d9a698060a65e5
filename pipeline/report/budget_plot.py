"""Lays out the chart of the tuning candidates' latency against their error."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from pipeline.core.record.tuning import MeasuredCandidate, TuningFacts
from pipeline.report.charts import Axis, Plot

_LEAST_ERROR = 1e-8  # where an error of zero goes on the logarithmic axis
_LABEL_WIDTH, _LABEL_HEIGHT, _LETTER_HEIGHT, _GAP = 120, 13, 8, 10  # in the chart's units


@dataclass(frozen=True)
class CandidateMark:
    """Holds a candidate's place in the chart, and that of its label."""

    candidate: MeasuredCandidate
    error: float
    style: str  # a class of the page's style sheet
    label: str
    label_x: float
    label_y: float
    anchor: str


def _name_of(candidate: MeasuredCandidate) -> str:
    """Returns a candidate's precision, and says whether it has other changes."""
    return candidate.precision + (", tuned" if candidate.changes.keys() - {"precision"} else "")


def layout(tuning: TuningFacts) -> tuple[Plot, list[CandidateMark]] | None:
    """Returns the axes and the marks, or None if no candidate has an error to plot."""
    points = [
        (candidate, max(candidate.error, _LEAST_ERROR))
        for candidate in tuning.candidates
        if candidate.error is not None
    ]
    if not points:
        return None
    errors, slowest_ms = [error for _, error in points], max(candidate.latency_ms for candidate, _ in points)
    plot = Plot(
        Axis("median latency (ms)", 0, 1.1 * max(slowest_ms, min(tuning.max_latency_ms or 0, 3 * slowest_ms))),
        Axis(tuning.error_measure or "error", min(errors) / 3, max(errors) * 3, log=True, shown="{:.0e}".format),
    )
    marks: list[CandidateMark] = []
    for candidate, error in points:
        marks.append(_mark(plot, candidate, error, marks))
    return plot, marks


def _mark(plot: Plot, candidate: MeasuredCandidate, error: float, earlier: list[CandidateMark]) -> CandidateMark:
    """Puts the label above its point, or where another label is in the way, in the nearest free line."""
    x, y = plot.across(candidate.latency_ms), plot.up(error)
    taken = [mark.label_y for mark in earlier if abs(mark.label_x - x) < _LABEL_WIDTH]
    above, below = y - _GAP, y + _GAP + _LETTER_HEIGHT
    lines = (line for step in itertools.count(0, _LABEL_HEIGHT) for line in (above - step, below + step))
    y = next(line for line in lines if all(abs(line - other) >= _LABEL_HEIGHT for other in taken))
    anchor = "end" if x > plot.right - _LABEL_WIDTH / 2 else "start" if x < plot.left + _LABEL_WIDTH / 2 else "middle"
    is_chosen = candidate.outcome == "chosen"
    style = "best" if is_chosen else "compute" if candidate.outcome == "within the limits" else "over"
    remark = " (chosen)" if is_chosen else " (nearest miss)" if candidate.nearest_miss else ""
    return CandidateMark(candidate, error, style, _name_of(candidate) + remark, x, y, anchor)
