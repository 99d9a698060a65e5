"""python -m pipeline import-trtexec "COMMAND": print the config that does what a trtexec command does."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.config import options
from pipeline.core import files
from pipeline.core.overrides import Values, override
from pipeline.core.system import shell_quote
from pipeline.report.text import printable
from pipeline.trt.trtexec.command import split, translate


def main(words: Sequence[str]) -> int:
    """Runs the `import-trtexec` command, and returns the exit code."""
    if list(words) in (["-h"], ["--help"]):
        print(
            f"{__doc__}\n\nSave it as conf/experiment/NAME.yaml and run with experiment=NAME, or use the command "
            "in its heading."
        )
        return 0
    translation = translate(split(words[0]) if len(words) == 1 else list(words))
    config: Values = {}
    for key, value in translation.settings.items():
        options.put(config, key, value)
    command = " ".join(shell_quote(override(key, value)) for key, value in translation.settings.items())
    comments = [
        "Save as conf/experiment/NAME.yaml and run with experiment=NAME, or run:",
        f"  python -m pipeline {command}",
        *(f"note: {note}" for note in translation.notes),
        *(f"not carried over: {flag}" for flag in translation.not_carried),
    ]
    print("# @package _global_")
    for comment in comments:
        print("#", printable(comment).replace("\n", " "))
    print(files.as_yaml(config), end="")
    return 0
