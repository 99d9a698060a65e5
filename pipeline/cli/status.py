"""python -m pipeline status [overrides]: whether each export that the config asks for is current."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TypedDict

from pipeline.cli.compose.arguments import ArgumentParser, clean_overrides
from pipeline.cli.sweep import plan
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.overrides import override
from pipeline.core.system import shell_quote
from pipeline.deploy.staleness import ExportPaths, StalenessChecker
from pipeline.report import terminal
from pipeline.sources.model_file import model_name

FORMAT = 1
EXIT_NOT_CURRENT = 6


class StatusRow(TypedDict):
    """Holds the state of one job's export, as `status --json` prints it."""

    job: int
    model: str
    target: str
    state: str
    reasons: tuple[str, ...]
    verified: str | None


def _parser() -> ArgumentParser:
    epilog = f"Exits with 0 when all are current, and {EXIT_NOT_CURRENT} otherwise. Builds and writes nothing."
    parser = ArgumentParser(prog="python -m pipeline status", description=__doc__, epilog=epilog)
    parser.add_argument("overrides", nargs="*", help="as for a run or a sweep")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("-cd", "--config-dir", help="your own configs")
    parser.add_argument("-cn", "--config-name", default="config", help="your own main config")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _refuse_folders(overrides: Sequence[str]) -> None:
    """Refuses a bare path, since an export is current or stale only against the settings that ask for it."""
    for word in overrides:
        if "=" not in word and (not word.startswith("~") or word.startswith("~/")):
            raise InputError(
                f"status takes the settings that make an export, and '{word}' is not one.",
                "repeat the arguments of the command that made it, as in `python -m pipeline status model.onnx=FILE "
                f"precision=fp16 {shell_quote(override('export.to', word))}`.",
            )


def main(words: Sequence[str]) -> int:
    """Runs the `status` command, and returns the exit code."""
    arguments = _parser().parse_intermixed_args(words)
    _refuse_folders(arguments.overrides)
    jobs = plan.all_jobs(
        clean_overrides(arguments.overrides, sweep=arguments.multirun), arguments.config_dir, arguments.config_name
    )
    checker, export_paths = StalenessChecker(), ExportPaths()
    rows: list[StatusRow] = []
    for number, values in enumerate(jobs):
        settings = options.read(Settings, values)
        if target := checker.target(settings):
            export_paths.add(number, target.folder)
            verified = target.manifest.verified.status if target.manifest else None
            rows.append(
                StatusRow(
                    job=number,
                    model=model_name(settings.model),
                    target=terminal.short(target.folder),
                    state=target.state,
                    reasons=target.reasons,
                    verified=verified,
                )
            )
    if not rows:
        raise InputError(
            "export.to is not set, so there is no export to look at.", "add export.to=FOLDER, or name your experiment=."
        )
    outdated = sum(row["state"] != "current" for row in rows)
    if arguments.json:
        print(json.dumps({"format": FORMAT, "current": not outdated, "targets": rows}, indent=1))
    else:
        terminal.show_table(
            [(row["target"], row["model"], row["state"], "; ".join(row["reasons"])) for row in rows],
            ["target", "model", "state", "reason"],
        )
        terminal.say(f"{outdated} of {len(rows)} must be made again." if outdated else "Every export is up to date.")
    return EXIT_NOT_CURRENT if outdated else 0
