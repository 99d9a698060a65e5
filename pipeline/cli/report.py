"""Makes a run's or a sweep's report.html again, or compares several in one: python -m pipeline report DIR..."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pipeline.cli.compose.arguments import ArgumentParser, existing
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.folder import REPORT
from pipeline.core.record.stored import part_folders, read_run
from pipeline.report import comparison_page, markup, run_page, summary, terminal


def main(words: Sequence[str]) -> int:
    """Writes the report of the folders on the command line, and returns the exit code."""
    parser = ArgumentParser(prog="python -m pipeline report", description=__doc__)
    parser.add_argument("folders", nargs="+", metavar="DIR", help="folders of runs or sweeps, from any host")
    parser.add_argument(
        "-o", "--output", help="the file to write; by default DIR/report.html, or comparison.html for several"
    )
    arguments = parser.parse_intermixed_args(words)
    folders = [path if path.is_dir() else path.parent for path in map(existing, arguments.folders)]
    runs = [run for folder in folders for run in summary.job_folders(folder) or [folder]]
    default = folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html").absolute()
    target = files.user_path(arguments.output) if arguments.output else default
    is_named = bool(arguments.output) and not target.is_dir()
    target = target / "report.html" if target.is_dir() else target
    if not is_named and target.exists() and not markup.is_report(target):
        raise InputError(f"'{target}' is not one of the pipeline's reports.", "move it, or name another file with -o.")
    if runs == folders[:1]:
        record = read_run(runs[0])
        for name, folder in part_folders(runs[0], record).items():
            record.parts[name], evidence = run_page.with_advice(folder, record.parts[name])
            if not arguments.output and (not (folder / REPORT).exists() or markup.is_report(folder / REPORT)):
                run_page.write(folder / REPORT, folder, record.parts[name], evidence)
        run_page.write(target, runs[0], *run_page.with_advice(runs[0], record))
    else:
        comparison_page.write(target, runs)
    terminal.say(f"Wrote {terminal.short(target)}")
    return 0
