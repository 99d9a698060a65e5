"""python -m pipeline cache: look after the engine store and the caches, and carry them between hosts."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.cache import bundle
from pipeline.cache.maintenance import StoreLocations
from pipeline.cli import cache_contents, cache_transfer
from pipeline.cli.compose.arguments import ArgumentParser, clean_overrides
from pipeline.cli.sweep import plan
from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core.units import parse_size


def _age_s(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([smhdw]?)", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError("use an age such as 30d, 12h or 2w")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2] or "d"]


def _size_bytes(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"use {error}") from None


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m pipeline cache",
        description=__doc__,
        epilog="Each takes engines_dir= and timing_cache=, as a run does.",
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, function: object, description: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=description, description=description)
        subparser.add_argument("--config-dir", help="your own configs")
        subparser.set_defaults(action=function)
        return subparser

    action("list", cache_contents.list_items, "list engines, calibration ranges and caches")
    action("show", cache_contents.show, "show one in full").add_argument(
        "item", nargs="?", help="an id from `list`, or a timing-cache file"
    )
    action("check", cache_contents.check, "check every checksum")
    action("merge", cache_transfer.merge, "fold timing caches into one (classic TensorRT)").add_argument(
        "files", nargs="*", help="further cache files"
    )
    prune = action("prune", cache_contents.prune, "remove what was used least recently")
    prune.add_argument("--older-than", type=_age_s, metavar="30d", help="remove what was last used longer ago")
    prune.add_argument("--max-size", type=_size_bytes, metavar="10GiB", help="remove until the rest fits")
    prune.add_argument("--dry-run", action="store_true", help="only list what would go")
    exporting = action(
        "export", cache_transfer.export_bundle, "write a bundle; model= and experiment= choose what goes in"
    )
    exporting.add_argument("bundle", metavar="BUNDLE.zip")
    exporting.add_argument("--model", action="append", default=[], help="only this model, by name; * is a wildcard")
    exporting.add_argument(
        "--gpu", action="append", default=[], help="only this GPU: words of its name, or a compute capability"
    )
    exporting.add_argument("--only-winners", action="store_true", help="only what tuning has measured, and no engines")
    importing = action("import", cache_transfer.import_files, "read bundles, or bare timing caches from trtexec")
    importing.add_argument("files", nargs="+", metavar="FILE")
    importing.add_argument(
        "--max-size", type=_size_bytes, default=bundle.MAX_BYTES, metavar="32GiB", help="refuse larger bundles"
    )
    importing.add_argument("--gpu", help="the GPU model that a bare cache was measured on, as `doctor` names it")
    return parser


def main(words: Sequence[str]) -> int:
    """Runs one action of the `cache` command, and returns the exit code."""
    overrides = [word for word in words if re.match(r"\+*[\w./]+=", word) and not Path(word).exists()]
    arguments = _parser().parse_args([word for word in words if word not in overrides])
    arguments.jobs = [
        options.read(Settings, job)
        for job in plan.all_jobs(clean_overrides(overrides, sweep=False), arguments.config_dir)
    ]
    arguments.keys = {word.lstrip("+").partition("=")[0] for word in overrides}
    settings = arguments.jobs[0]
    arguments.action(StoreLocations(settings), arguments)
    return 0
