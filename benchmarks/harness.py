"""Provides what the benchmarks share: interleaved timing, running commands, and the JSON and table that they write."""

from __future__ import annotations

import argparse
import compileall
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from pipeline.core import files
from pipeline.core.units import MIB
from pipeline.trt import environment
from pipeline.trt.capabilities import RTX


@dataclass(frozen=True)
class Row:
    """Holds one figure of the pipeline's beside the figure that it is compared with."""

    work: str
    against: str
    ours: float
    peer: float
    unit: str = "ms"
    details: Any = field(default=None)


Section = Callable[[Path, argparse.Namespace], Iterable[Row]]


def interleave(contenders: Mapping[str, Callable[[], object]], calls: int, rounds: int = 7) -> dict[str, float]:
    """Returns the median milliseconds per call, where each contender makes `calls` calls in a turn.

    The first round warms up.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, turn in contenders.items():
            started = time.perf_counter()
            turn()
            times[name].append(1000 * (time.perf_counter() - started) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def repeat(function: Callable[[], object], calls: int) -> Callable[[], None]:
    """Returns a function that calls `function` this many times."""

    def turn() -> None:
        for _ in range(calls):
            function()

    return turn


def python(*arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Runs Python with these arguments, and captures its output."""
    variables = dict(os.environ)
    if environment.find_host("auto", None, None).backend.name == RTX:
        variables["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=variables, capture_output=True, encoding="utf-8", errors="replace"
    )
    if check and done.returncode:
        raise RuntimeError(f"{arguments} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done


def polygraphy(*arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Runs Polygraphy's command line."""
    return python(
        "-c", "import sys; from polygraphy.tools._main import main; sys.exit(main())", *arguments, check=check
    )


def seconds(action: Callable[[], object]) -> float:
    """Returns how long an action takes."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def footprint(*arguments: object) -> tuple[float, float]:
    """Returns the seconds and the peak MiB of a Python command together with its children."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - started, peak / MIB


def main(sections: Sequence[Section], parser: argparse.ArgumentParser, name: str) -> None:
    """Runs the chosen sections, and writes their rows as JSON and as a table."""
    by_name = {section.__name__: section for section in sections}
    parser.add_argument("--only", nargs="+", choices=list(by_name), default=list(by_name))
    parser.add_argument("--out", type=Path, default=Path("outputs") / f"benchmark-{name}", help="for results and runs")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(files.__file__).parent, quiet=1)  # as pip has done for the peers
    host, rows = environment.find_host("auto", None, None).describe(), []
    stem = "results" if len(arguments.only) == len(by_name) else "-".join(arguments.only)
    for chosen in arguments.only:
        with files.scratch_folder() as scratch:
            for row in by_name[chosen](scratch, arguments):
                print(_line(row), flush=True)
                rows.append(row)
                files.write_json(arguments.out / f"{stem}.json", {"format": 1, "environment": host, "rows": rows})
    table = ["| Work | Against | Ours | Theirs | Theirs / ours |", "|---|---|---|---|---|", *map(_line, rows)]
    files.write_text(arguments.out / f"{stem}.md", "\n".join(table) + "\n")


def _line(row: Row) -> str:
    ratio = f"{row.peer / row.ours:.2f}" if row.ours > 0 else "none"  # memory need not grow at all
    figures = f"{row.ours:.4g} {row.unit} | {row.peer:.4g} {row.unit} | {ratio}"
    return f"| {row.work} | {row.against} | {figures} |"
