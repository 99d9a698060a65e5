"""Writes the report of a sweep, or of several runs from any hosts."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import read_run
from pipeline.report import headline, markup, summary

# These follow from the model or the host, which have columns of their own.
_IMPLIED = ("model.", "timing_cache", "engines_dir", "builder.device")
_LEAST_ERROR = 1e-8


@dataclass(frozen=True)
class _Point:
    """Holds a run whose engine was both verified and timed."""

    row: summary.SummaryRow
    rivals: tuple[str, str | None]  # the model and the GPU
    error: float
    speed: float

    def beats(self, other: _Point) -> bool:
        return self.rivals == other.rivals and self.speed > other.speed and self.error <= 1.1 * other.error


def write(path: Path, folders: Sequence[Path]) -> None:
    """Writes a page that compares the runs in these folders."""
    records = [read_run(folder) for folder in folders]
    settings = [_settings(record) for record in records]
    keys = dict.fromkeys(key for values in settings for key in values)
    differing = [
        key
        for key in keys
        if len({values[key] for values in settings if key in values}) > 1 and not _implied(key, settings)
    ]
    rows = [summary.row(record, index, _link(folders[index], path)) for index, record in enumerate(records)]
    points = [
        _Point(row, (source.sha256, row["gpu"]), max(row["rms_error"] or 0, _LEAST_ERROR), row["samples_per_s"])
        for row, source in zip(rows, (record.parse.facts for record in records), strict=True)
        if source and row["status"] == "passed" and row["samples_per_s"] and row["checked"] == "engine"
    ]
    best = {point.row["job"] for point in points if not any(other.beats(point) for other in points)}
    tally = Counter(row["outcome"] for row in rows)
    markup.write_page(
        path,
        "comparison.html",
        rows=rows,
        settings=settings,
        differing=differing,
        extras=[key for key in ("gate", "export") if any(row.get(key) for row in rows)],
        points=points,
        best=best,
        tally=tally,
    )


def _settings(record: RunRecord) -> dict[str, str]:
    values = {"model": headline.model(record), "host": headline.host(record)}
    with contextlib.suppress(AttributeError):  # a config that was refused can have any form
        for key, value in options.flatten(Settings, record.config):
            values[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return values


def _implied(key: str, settings: list[dict[str, str]]) -> bool:
    """Returns whether a setting varies only between models or hosts, as a model's own defaults do."""
    inherited = key == "workspace" and all(run.get(key) == run.get("model.workspace") for run in settings)
    cases = {(run["model"], run["host"]) for run in settings if key in run}
    values = {(run["model"], run["host"], run[key]) for run in settings if key in run}
    return (inherited or key.startswith(_IMPLIED)) and len(cases) == len(values)


def _link(folder: Path, origin: Path) -> str:
    with contextlib.suppress(ValueError):  # on another drive there is no relative path
        if (folder / "report.html").exists():
            return quote(Path(os.path.relpath(folder / "report.html", origin.parent)).as_posix())
    return ""
