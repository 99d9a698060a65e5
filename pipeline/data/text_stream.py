"""Decodes tokens to text as they arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Returns the text that each token adds, so that the pieces together are the text of all the tokens.

    A token alone may be part of a character, and loses the space before it. So each is decoded behind the last tokens
    that gave text, and the work for one token does not grow with their number.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._shown: list[int] = []
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """Returns the new text, which is empty while a character is incomplete."""
        self._waiting.append(token)
        text = self._waiting_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def finish(self) -> str:
        """Returns whatever was held back."""
        text, self._waiting = self._waiting_text(), []
        return text

    def _waiting_text(self) -> str:
        return self._decode([*self._shown, *self._waiting])[len(self._decode(self._shown)) :]
