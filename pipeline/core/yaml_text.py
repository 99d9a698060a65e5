"""Reads and writes YAML so that the backslashes of a Windows path in double quotes are not taken for escapes."""

from __future__ import annotations

import re
import sys
from typing import ClassVar

import yaml

from pipeline.core.overrides import Values, uninterpolated

_DELIBERATE_ESCAPE = re.compile(r"\\(?:\\|x[0-9A-F]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")


def keep_backslashes(text: str) -> str:
    r"""Doubles the backslashes in double-quoted YAML strings, unless all of them are deliberate escapes.

    In "C:\new\test.onnx" YAML would see a newline and a tab. Only numbered escapes are taken to be meant.
    """
    if "\\" not in text:
        return text
    pieces, done = [], 0
    for token in yaml.scan(text.replace("\\", "/"), Loader=yaml.SafeLoader):
        start, end = token.start_mark.index, token.end_mark.index
        if getattr(token, "style", None) == '"' and "\\" in _DELIBERATE_ESCAPE.sub("", text[start:end]):
            pieces += [text[done:start], text[start:end].replace("\\", "\\\\")]
            done = end
    return "".join([*pieces, text[done:]])


class _Dumper(yaml.SafeDumper):
    ESCAPE_REPLACEMENTS: ClassVar = {"\\": "\\"}  # type: ignore[misc]  # all others are then numbered

    def represent_text(self, text: str) -> yaml.Node:
        # OmegaConf reads more things as numbers than PyYAML does, such as 1e3.
        style = '"' if not text.isprintable() else "'" if re.match(r"[-+.\d]", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(values: Values) -> str:
    """Returns YAML that reads back as these plain values, with nothing taken for an interpolation."""
    return yaml.dump(_escaped(values), Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=sys.maxsize)


def _escaped(value: object) -> object:
    if isinstance(value, dict):
        return {key: _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(inner) for inner in value]
    return uninterpolated(value) if isinstance(value, str) else value
