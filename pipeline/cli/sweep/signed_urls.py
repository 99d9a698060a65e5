"""Keeps a URL's credentials and a signed URL's query out of all that Hydra and its launchers write.

They save configs and overrides as YAML and as pickles, and name folders after them. So they get a token in the place
of each secret. The secret itself travels to the jobs in an environment variable.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import secrets
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import Container, DictConfig

from pipeline.core.credentials import USER_INFO

_TOKEN = re.compile(r"hidden-([0-9a-f]{12})")
_QUERY = re.compile(r"(https?://[^'\"?]*)\?(?!hidden-[0-9a-f]{12})([^'\"\s]+)", re.IGNORECASE)
_NOT_SECRET = re.compile(r"(\$\{.*\}|hidden-[0-9a-f]{12})")  # an interpolation is saved unresolved
_VARIABLE = "PIPELINE_QUERY_"


def conceal(text: str) -> str:
    """Returns the text with a token in the place of each secret in its URLs."""
    return _QUERY.sub(_conceal_query, USER_INFO.sub(_conceal_credentials, text))


def _conceal_query(match: re.Match[str]) -> str:
    literal, mark, interpolated = match[2].partition("${")
    name = hashlib.sha256(literal.encode("utf-8", "replace")).hexdigest()[:12]
    return f"{match[1]}?{_token(name, literal)}{mark}{interpolated}"


def _conceal_credentials(match: re.Match[str]) -> str:
    pieces = _NOT_SECRET.split(match[2])
    pieces[::2] = [literal and _token(_random_name(literal), literal) for literal in pieces[::2]]
    return f"{match[1]}{''.join(pieces)}@"


@functools.cache
def _random_name(secret: str) -> str:
    """Names a password at random, since a short one could be found again from its hash."""
    return secrets.token_hex(6)


def _token(name: str, secret: str) -> str:
    os.environ[_VARIABLE + name.upper()] = secret
    return f"hidden-{name}"


def reveal(value: Any) -> Any:
    """Returns plain values with their secrets back."""
    if isinstance(value, dict):
        return {key: reveal(inner) for key, inner in value.items()}
    if isinstance(value, str):
        return _TOKEN.sub(lambda match: os.environ.get(_VARIABLE + match[1].upper(), match[0]), value)
    return value


class ConcealingLoader(ConfigLoaderImpl):
    """Composes configs with a token in the place of each secret.

    A launcher's workers compose each job again, with a copy of this loader.
    """

    def load_configuration(self, *arguments: Any, **options: Any) -> DictConfig:
        config = super().load_configuration(*arguments, **options)
        _conceal_all(config)
        return config


def _conceal_all(node: Any) -> None:
    content = node._value() if not isinstance(node, Container) else node._content
    if isinstance(content, dict | list):
        for child in content.values() if isinstance(content, dict) else content:
            _conceal_all(child)
    elif isinstance(content, str) and (concealed := conceal(content)) != content:
        node._set_value(concealed)
