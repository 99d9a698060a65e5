"""Writes values in the grammar of command-line overrides, for users to paste."""

from __future__ import annotations

import re
from typing import Any

Values = dict[str, Any]  # a whole config, nested, in plain types
Overrides = dict[str, Any]  # new values, by dotted key
_WORDS = ("null", "true", "false", "inf", "nan")


def quoted(text: str) -> str:
    """Quotes text for an override.

    In Hydra's grammar a backslash is itself, except before a quote.
    """
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"


def uninterpolated(text: str) -> str:
    """Escapes text so that OmegaConf takes none of it for an interpolation.

    For OmegaConf a backslash is itself, except before an interpolation.
    """
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        keys = (re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", key) for key in value)
        return "{" + ",".join(f"{key}:{_value(inner)}" for key, inner in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_value, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    plain = re.fullmatch(r"[\w/.:@*-]+", value, re.ASCII) and not re.fullmatch(r"[\d._eE-]+", value)
    return value if plain and value.lower() not in _WORDS else quoted(uninterpolated(value))


def override(key: str, value: Any) -> str:
    """Returns the `key=value` override that sets a key to this value."""
    return f"{key}={_value(value)}"
