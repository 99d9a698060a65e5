"""Reads the command line, and quotes paths so that Hydra's grammar leaves them as they were typed."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from pipeline.config import options
from pipeline.config.parts import in_long_form
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.credentials import USER_INFO
from pipeline.core.errors import InputError
from pipeline.core.overrides import override as as_override
from pipeline.core.overrides import quoted
from pipeline.core.system import shell_quote

MAX_NESTING = 32
MAX_OVERRIDE_CHARACTERS = 100_000
_TEXT_KEYS = {
    *(f"model.{name}" for name in ("onnx", "checkpoint", "module", "processor", "name", "sha256")),
    "hydra.run.dir",
    "hydra.sweep.dir",
    *(
        key
        for key, field in options.walk(Settings)
        if field.metadata["reader"] in (options.path, options.existing_path)
    ),
}


class ArgumentParser(argparse.ArgumentParser):
    """Parses arguments, and raises an InputError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.", f"see `{self.prog} --help`.")


def existing(text: str) -> Path:
    """Returns the path that a user typed, or raises an error if it does not exist."""
    path = files.match_case(files.user_path(text))
    if not path.exists():
        raise InputError(f"'{path}' does not exist.", "check the path.")
    return path


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of the main command, which takes Hydra's flags."""
    parser = ArgumentParser(prog="python -m pipeline", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-r", "--run", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-cn", "--config-name", default="config")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"],
    )
    parsed = parser.parse_intermixed_args(arguments)
    parsed.overrides = clean_overrides(parsed.overrides, sweep=parsed.multirun)
    return parsed


def clean_overrides(overrides: Sequence[str], *, sweep: bool) -> list[str]:
    """Checks the overrides, and quotes their paths and shapes for Hydra's grammar."""
    return [_clean(override, sweep) for override in overrides]


def _percent_encoded(text: str) -> str:
    return re.sub(r"[,'\"\\]", lambda match: quote(match[0]), text)


def _with_onnx_spelled_out(name: str, value: str) -> tuple[str, str]:
    """Writes a part that is only a file's name as `{onnx: FILE}`, so that a later override adds to it."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    if name.count(".") == 2 and not value.startswith(("{", "${")) and value.lower() != "null":
        return f"{name}.onnx", value
    if name == "model.parts" and "${" not in value:
        with contextlib.suppress(HydraException):  # composing the config reports it
            parsed = OverridesParser.create().parse_override(f"{name}={value}")
            if not parsed.is_sweep_override() and isinstance(entries := parsed.value(), dict):
                return name, as_override(name, in_long_form(entries)).partition("=")[2]
    return name, value


def _clean(override: str, sweep: bool) -> str:
    key, equals, value = override.partition("=")
    depth = max(itertools.accumulate((char in "[{(") - (char in "]})") for char in value), default=0)
    if len(override) > MAX_OVERRIDE_CHARACTERS or depth > MAX_NESTING:
        raise InputError(
            f"the value of '{key[:60]}' is over {MAX_OVERRIDE_CHARACTERS} characters or {MAX_NESTING} levels deep.",
            "simplify it.",
        )
    if not equals and not key.startswith("~"):
        raise InputError(f"'{override}' is not key=value.", "put quotes around an override that holds a space.")
    name = key.lstrip("+")
    if f"{name}.".startswith("model.parts."):  # the schema cannot list these keys, so Hydra would want a + for them
        name, value = _with_onnx_spelled_out(name, value)
        key, override = f"++{name}", f"++{name}={value}"
        name = re.sub(r"^model\.parts\.[^.]+\.(?=(onnx|sha256)$)", "model.", name)
    if name == "model.onnx":  # a comma or a quote in a password must not end the value
        value = USER_INFO.sub(lambda match: match[0] if "${" in match[0] else _percent_encoded(match[0]), value)
        override = key + equals + value
    if name in ("experiment", "launcher"):  # optional groups, which Hydra would want a + for
        return f"+{name}={value}"
    if name in ("shapes", "benchmark.shapes") and not value.startswith(("[", "{", "'", '"')):
        parts = value.split(",")
        if len({part.rpartition(":")[0] for part in parts}) > 1 and all(":" in part for part in parts):
            raise InputError(
                f"the comma in {override} would start a sweep, with one input in each job.",
                f"write a list: {shell_quote(f'{key}=[{value}]')}",
            )
    elif name not in _TEXT_KEYS:
        return override
    if not value or value.startswith(("'", '"', "choice(", "${")) or (name.endswith("shapes") and value[0] in "[{"):
        return override
    return f"{key}=" + ",".join(
        part if part.lower() == "null" else quoted(part) for part in (value.split(",") if sweep else [value])
    )
