"""Shows tables and progress in the terminal."""

from __future__ import annotations

import contextlib
import itertools
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.record.advice import Finding
from pipeline.core.record.run import RunRecord
from pipeline.core.units import format_ms, format_size
from pipeline.report import conclusion, headline, notes, steps, text
from pipeline.report.advice import layers
from pipeline.report.advice.evidence import Evidence
from pipeline.report.summary import SummaryRow
from pipeline.report.text import printable
from pipeline.trt.roofline.engine_layers import EngineLayer, slowest_first
from pipeline.trt.roofline.kernel_names import shortened

if TYPE_CHECKING:  # rich is loaded only for a terminal
    from rich.console import Console
    from rich.table import Table

_STYLES = {"passed": "green", "ok": "green", "failed": "bold red", "problem": "bold red"} | dict.fromkeys(
    ("skipped", "incomplete", "unverified", "interrupted", "warning"), "yellow"
)
_MOST_ADVICE = 3
_LONGEST_CELL = 70
_ENDED = ("passed", "incomplete", "failed", "interrupted")
short = text.short


def _cells(row: Sequence[object]) -> list[str]:
    return [printable("" if value is None else value) for value in row]


def _rich_table(rows: Sequence[Sequence[object]], headings: Sequence[str]) -> Table:
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=bool(headings), pad_edge=False)
    for heading in headings or [""] * len(rows[0]):
        table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in _cells(row)))
    return table


def show_table(rows: Sequence[Sequence[object]], headings: Sequence[str] = ()) -> None:
    """Prints a table, which is coloured and folded on a terminal.

    In a log, lines stay whole.
    """
    if not rows and not headings:
        return
    if sys.stdout.isatty():
        _console().print(_rich_table(rows, headings))
        return
    split = ([cell.split("\n") for cell in _cells(row)] for row in (headings, *rows))
    lines = [line for row in split for line in itertools.zip_longest(*row, fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def say(line: str, style: str = "") -> None:
    """Prints one line, with its control characters spelled out."""
    if sys.stdout.isatty():
        _console().print(printable(line), style=style or None, soft_wrap=True)
    else:
        print(printable(line))


def _console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def show_run(record: RunRecord, folder: Path) -> None:
    """Prints any error, then the steps, the notes that matter most, and one sentence that sums up the run."""
    if record.error:
        text.print_error(record.error.message, record.error.fix)
        sys.stderr.flush()
    if record.parse.status == "passed" or headline.export_state(record) == "current":
        say(f"{headline.title(record)} ({headline.host(record)})", "bold")
        show_table([(name, status, "\n".join(lines)) for name, status, lines in _rows_beside_error(record)])
    shown = notes.for_terminal(record)
    for note in shown:
        say(f"{note.level}: {note.text}", "yellow" if note.level == "warning" else "")
    advice = [finding for finding in record.advice or () if finding.level != "harmless"]
    for finding in [] if record.error else advice[:_MOST_ADVICE]:
        say(f"advice: {finding.title}. {finding.action}")
    if record.build.facts and record.build.facts.engine:
        say(f"engine: {short(record.build.facts.engine)}")
    unshown = len(notes.joined(record.notes)) - len(shown)
    more = f" (with {unshown} more {'note' if unshown == 1 else 'notes'})" if unshown else ""
    say(f"report: {short(folder / 'report.html')}{more}")
    say(conclusion.sentence(record), _STYLES.get(headline.outcome(record), ""))


def _rows_beside_error(record: RunRecord) -> list[steps.StepRow]:
    """Returns the steps without what the error says already: its message, and that later steps did not run."""
    rows = steps.stage_rows(record)
    last_failed = max((index for index, row in enumerate(rows) if row.status == "failed"), default=None)
    if record.error is None or last_failed is None:
        return rows
    return [
        row._replace(lines=row.lines[1:])
        if row.status == "failed" and row.lines and row.lines[0] in record.error.message
        else row
        for index, row in enumerate(rows)
        if index <= last_failed or row.status != "skipped"
    ]


def _show_slowest(evidence: Evidence) -> None:
    def cells(layer: EngineLayer) -> dict[str, object]:
        return {
            "share": f"{evidence.share([layer]):.0%}",
            "time": format_ms(layer.ms),
            "type": layer.precision,
            "bound by": layer.bound,
            "of limit": f"{layer.of_limit:.0%}" if layer.of_limit else None,
            "layer": layer.main_node[:_LONGEST_CELL],
            "kernel": shortened(layer.kernels[0].name)[:_LONGEST_CELL] if layer.kernels else None,
        }

    _show_filled([cells(layer) for layer in slowest_first(evidence.layers)[:5]])


def _show_filled(table: Sequence[dict[str, object]]) -> None:
    """Prints a table without its empty columns."""
    filled = [key for key in next(iter(table), ()) if any(row[key] is not None for row in table)]
    show_table([[row[key] for key in filled] for row in table], filled)


def show_explanation(evidence: Evidence, findings: list[Finding]) -> None:
    """Prints what `explain` found: any failure, the times, the slowest layers and the advice."""
    product = "TensorRT-RTX" if evidence.backend == "tensorrt_rtx" else "TensorRT"
    facts = (evidence.gpu.name, evidence.tensorrt and f"{product} {evidence.tensorrt}", evidence.precision, evidence.os)
    say(f"{short(evidence.label)}: {', '.join(filter(None, facts))}".removesuffix(": "), "bold")
    failure = next((finding for finding in findings if finding.level == "failed"), None)
    if failure:
        say(f"\n{failure.title}", "bold red")
        say(f"   {failure.numbers}\n   fix: {failure.action}")
    if evidence.times_ms:
        say(", ".join(f"{name.replace('_', ' ')} {format_ms(value)}" for name, value in evidence.times_ms.items()))
    if overview := layers.overview(evidence):
        say(steps.profile_line(overview))
        _show_slowest(evidence)
    for number, finding in enumerate((finding for finding in findings if finding is not failure), 1):
        stake = f" (about {format_ms(finding.at_stake_ms)} at stake)" if finding.at_stake_ms else ""
        say(
            f"\n{number}. {finding.title}{stake}" + (f" [{finding.level}]" if finding.level != "advice" else ""), "bold"
        )
        say(f"   {finding.numbers}\n   {finding.action}")
    say("" if findings else "Nothing here calls for advice.")


def show_sweep(rows: Sequence[SummaryRow], folder: Path) -> None:
    """Prints the jobs' errors, a row for each job, and one sentence that sums up the sweep."""

    def cells(row: SummaryRow) -> dict[str, object]:
        size = row["engine_bytes"] and format_size(row["engine_bytes"]) + (" reused" if row["reused"] else "")
        doubt = " (proves little)" if row["caveats"] and row["verify"] != "failed" else ""
        return {
            "job": row["job"],
            "settings": row["settings"],
            "status": row["outcome"],
            "engine": size,
            "latency": row["latency_ms"] and format_ms(row["latency_ms"]),
            "gate": row["gate"],
            "export": row["export"],
            "check": row["result"] and f"{row['checked']}: {textwrap.shorten(row['result'], _LONGEST_CELL)}{doubt}",
        }

    for row in rows:
        if row["status"] == "failed":
            text.print_error(f"job {row['job']}: {row['error']}", row["fix"] or "")
    sys.stderr.flush()
    _show_filled([cells(row) for row in rows])
    say(f"summary: {short(folder / 'summary.csv')}")
    say(f"report:  {short(folder / 'report.html')}")
    say(conclusion.of_sweep([row["outcome"] for row in rows]))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float | None], None]]:
    """Yields a function that updates a progress bar, which is shown only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda *update: None
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=_console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def update(words: str, done: float, total: float | None) -> None:
            bar.tasks[0].total = total  # update() takes None to mean "unchanged"
            bar.update(task, description=printable(words)[:70], completed=min(done, 0.999 * total) if total else 0)

        yield update


@contextlib.contextmanager
def sweep_view(states: Callable[[], list[tuple[int, list[str], str]]]) -> Iterator[None]:
    """Shows the stage of each running job, and a count of the others."""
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
        return _rich_table([*running, ("", "", tally)], ["job", "stage", "settings"])

    with Live(get_renderable=render, console=_console(stderr=True), transient=True, refresh_per_second=2):
        yield
