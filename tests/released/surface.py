"""Describes what scripts can depend on. As a script, run from a release's checkout, it prints that release's JSON."""

import contextlib
import inspect
import io
import json
import re

import yaml

import pipeline
from pipeline.cli.main import COMMANDS, main


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[item.name, item.kind.name, None if item.default is item.empty else repr(item.default)] for item in found]


def members(value):
    """The parameters of a function, or of each public method of a class; None for any other attribute."""
    if not inspect.isclass(value):
        return {"()": parameters(value)}
    names = {*dir(value), *getattr(value, "__dataclass_fields__", ())} - set(dir(Exception))
    names = {name for name in names if not name.startswith("_") or name in ("__call__", "__enter__", "__exit__")}
    found = {name: getattr(value, name, None) for name in sorted(names)}
    return {name: parameters(item) if inspect.isfunction(item) else None for name, item in found.items()}


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(words)
    return out.getvalue()


def flags(command):
    return sorted(set(re.findall(r"(?<![\w-])(?<!python )--?[a-z][\w-]*", printed(*command.split(), "--help"))))


def keys(config, prefix=""):
    for key, value in config.items():
        yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


if __name__ == "__main__":
    actions = [f"cache {name}" for name in ("list", "show", "check", "merge", "prune", "export", "import")]
    errors = [name for name in pipeline.__all__ if name.endswith("Error")]
    surface = {
        "names": {name: members(getattr(pipeline, name)) for name in pipeline.__all__},
        "exit_codes": {name: getattr(pipeline, name).exit_code for name in errors},
        "commands": {command: flags(command) for command in (*COMMANDS, *actions)},
        "models": re.search(r"conf/model/: (.*)", printed("--help"))[1].split(", "),
        "keys": list(keys(yaml.safe_load(printed("--cfg", "job")))),
    }
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface.items()) + "\n}")
