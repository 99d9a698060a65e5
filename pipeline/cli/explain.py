"""python -m pipeline explain FILE...: why a run failed or is slow, from its folder or trtexec's logs and exports."""

from __future__ import annotations

import json
from collections.abc import Sequence

from pipeline.cli.compose.arguments import ArgumentParser, existing
from pipeline.core import files
from pipeline.report import summary, terminal
from pipeline.report.advice import layers, rules
from pipeline.report.advice.from_files import gather


def main(words: Sequence[str]) -> int:
    """Runs the `explain` command, and returns the exit code."""
    parser = ArgumentParser(
        prog="python -m pipeline explain", description=__doc__, epilog="A JSON export goes with the log before it."
    )
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    arguments = parser.parse_intermixed_args(words)
    paths = [path for place in map(existing, arguments.files) for path in summary.job_folders(place) or [place]]
    explanations = [(evidence, rules.explain(evidence)) for evidence in gather(paths)]
    if arguments.json:
        rows = [
            {
                "source": evidence.label,
                "times_ms": evidence.times_ms,
                "profile": layers.overview(evidence),
                "advice": advice,
            }
            for evidence, advice in explanations
        ]
        print(json.dumps(files.plain(rows), indent=1))
    else:
        for evidence, advice in explanations:
            terminal.show_explanation(evidence, advice)
    return 0
