"""Holds what a generation returns: plain token ids that also say where they belong and why they ended."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

StopReason = Literal["end_token", "max_new_tokens", "cache_full"]


class Token(int):
    """Is a token id as a stream yields it."""

    prompt_index: int = 0
    stop_reason: StopReason | None = None  # set on a prompt's last token
    text: str | None = None  # what it adds to the text; None with no tokenizer


class GeneratedTokens(list[int]):
    """Is the list of one prompt's new token ids. The end token is among them."""

    stop_reason: StopReason | None = None
    text: str | None = None  # None with no tokenizer


def collect(tokens: Iterable[Token]) -> list[GeneratedTokens]:
    """Sorts a stream's tokens by prompt."""
    results: list[GeneratedTokens] = []
    for token in tokens:
        while token.prompt_index >= len(results):
            results.append(GeneratedTokens())
        results[token.prompt_index].append(int(token))
        results[token.prompt_index].stop_reason = token.stop_reason
    return results
