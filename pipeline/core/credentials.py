"""Removes the secrets that a URL can hold: `user:password@` before the host, and the query of a signed URL."""

from __future__ import annotations

import re
from typing import Any

# Group 1 is the scheme, which has one slash once a URL was mistaken for a path. Group 2 is the user and password.
# Its second form is for a password with a bare /, ? or # in it, which shows as a port that is no number.
USER_INFO = re.compile(r"(://|https?:[/\\])([^/?#\s]*|[^/?#\s:\[]*:(?!\d*[/?#\s'\"]).*?)@(?![^/?#\s]*@)", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """Returns any text with the user and password taken out of each URL in it."""
    return USER_INFO.sub(r"\1", text)


def without_secrets(value: Any) -> Any:
    """Returns plain values as they may be recorded: no URL in them has credentials or a query."""
    if isinstance(value, dict):
        return {key: without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not isinstance(value, str):
        return value
    text = without_credentials(value)
    return text.partition("?")[0] if re.match(r"\s*https?://", text, re.IGNORECASE) else text
