"""Tables and progress in the terminal."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.report import text
from pipeline.report.text import printable
from pipeline.sources import Progress
from pipeline.store.runs import pick
from pipeline.units import format_size

_STYLES = {"passed": "green", "ok": "green", "failed": "bold red", "problem": "bold red"} | dict.fromkeys(
    ("skipped", "incomplete", "interrupted", "warning"), "yellow"
)
_ENDED = ("passed", "incomplete", "failed", "interrupted")


def _console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 400)  # a log file keeps its lines whole


def _cell(value: object) -> Text:
    return Text(printable("" if value is None else value), style=_STYLES.get(str(value), ""))


def _table(rows: Sequence[Sequence[object]], headings: Sequence[str] = ()) -> Table:
    table = Table(box=None, show_header=bool(headings), pad_edge=False)
    for heading in headings or [""] * len(rows[0]):
        table.add_column(_cell(heading), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def show_table(rows: Sequence[Sequence[object]], headings: Sequence[str] = ()) -> None:
    console = _console()
    with console.capture() as capture:
        console.print(_table(rows, headings))
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def say(line: str, style: str = "") -> None:
    _console().print(Text(printable(line), style=style), soft_wrap=True)


def short(path: str | Path) -> str:
    """Relative to the working folder, if it is inside."""
    with contextlib.suppress(ValueError):
        return str(Path(path).relative_to(os.getcwd()))
    return str(path)


def show_run(record: dict[str, Any], folder: Path) -> None:
    if pick(record, "stages.parse.status") == "passed":
        host = record["environment"]
        say(f"{text.title(record)}, {host['backend']} {host['tensorrt']}, {pick(host, 'gpu.name', 'no GPU')}", "bold")
        show_table([(name, status, "\n".join(lines)) for name, status, lines in text.stage_rows(record)])
    for note in record["notes"]:
        say(f"{note['level']}: {note['text']}", "yellow" if note["level"] == "warning" else "")
    say(f"status: {record['status']}", _STYLES[record["status"]])
    if engine := pick(record, "stages.build.engine"):
        say(f"engine: {short(engine)}")
    say(f"run:    {short(folder)}")
    if error := record.get("error"):
        sys.stdout.flush()
        text.print_error(error["message"], error["fix"])


def show_sweep(rows: list[dict[str, Any]], folder: Path) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        size = row["engine_bytes"] and format_size(row["engine_bytes"]) + (" reused" if row["reused"] else "")
        error = row["max_error"] if row["max_error"] is None else f"{row['max_error']:.2g} ({row['checked']})"
        return [
            row["job"],
            row["settings"],
            row["status"],
            size,
            error,
            row["latency_ms"] and text.milliseconds(row["latency_ms"]),
        ]

    show_table([cells(row) for row in rows], ["job", "settings", "status", "engine", "max error", "latency"])
    say(f"summary: {short(folder / 'summary.csv')}")
    sys.stdout.flush()
    for row in rows:
        if row["status"] == "failed":
            text.print_error(f"job {row['job']}: {row['error']}", row["fix"])


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda *update: None
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def update(words: str, done: float, total: float | None) -> None:
            bar.tasks[0].total = total  # update() takes None to mean "unchanged"
            bar.update(task, description=printable(words)[:70], completed=min(done, 0.999 * total) if total else 0)

        yield update


@contextlib.contextmanager
def sweep_view(states: Callable[[], list[tuple[int, list[str], str]]]) -> Iterator[None]:
    """The stage of each running job, and a count of the others."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.live import Live

    def render() -> Table:
        jobs = states()
        tally = ", ".join(f"{number} {state}" for state, number in Counter(state for _, _, state in jobs).items())
        running = [
            (number, state, " ".join(overrides))
            for number, overrides, state in jobs
            if state not in (*_ENDED, "waiting")
        ]
        return _table([*running, ("", "", tally)], ["job", "stage", "settings"])

    with Live(get_renderable=render, console=Console(stderr=True), transient=True, refresh_per_second=2):
        yield
