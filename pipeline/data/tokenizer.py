"""Gives one interface to the `tokenizers` library, whose API changed with version 1.0.

Both are in use, since transformers needs the older one.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError


class TextTokenizer:
    """Encodes text with a tokenizer.json. As in transformers, the file's own padding and truncation are not used."""

    def __init__(self, file: Path, truncation_side: str = "right") -> None:
        import tokenizers

        self._truncation_side = truncation_side
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
            self._is_compiled = hasattr(loaded, "compile")
            self._tokenizer: Any = loaded.compile() if self._is_compiled else loaded
        except Exception as error:  # older versions raise Exception itself
            raise InputError(
                f"'{file}' is not a tokenizer that can be loaded: {str(error).rstrip('.')}.",
                "copy or save the file again, or upgrade the tokenizers package.",
            ) from error
        if not self._is_compiled:
            self._tokenizer.no_padding()

    def encode(self, text: str, pair: str | None = None, max_length: int | None = None) -> dict[str, np.ndarray]:
        """Returns a batch of one, with the special tokens. Truncation shortens the longer text of a pair first."""
        encoding = self._encode(text, pair, max_length)
        ids = np.array([encoding.ids], np.int64)
        types = np.array([encoding.type_ids], np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}

    def _encode(self, text: str, pair: str | None, max_length: int | None, *, add_special_tokens: bool = True) -> Any:
        import tokenizers

        if self._is_compiled:
            library: Any = tokenizers
            truncation = library.Truncation(max_length, direction=self._truncation_side) if max_length else None
            texts = text if pair is None else (text, pair)
            return self._tokenizer.encode(
                texts, add_special_tokens=add_special_tokens, padding=None, truncation=truncation
            )
        if max_length:
            self._tokenizer.enable_truncation(max_length, direction=self._truncation_side)
        else:
            self._tokenizer.no_truncation()
        return self._tokenizer.encode(text, pair, add_special_tokens=add_special_tokens)

    def token_ids(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the tokens of a whole text."""
        return list(self._encode(text, None, None, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Returns the text of some tokens."""
        return str(self._tokenizer.decode([int(number) for number in ids], skip_special_tokens=skip_special_tokens))

    def id_to_token(self, number: int) -> str | None:
        """Returns a token as the vocabulary spells it."""
        token: str | None = self._tokenizer.id_to_token(int(number))
        return token

    def token_to_id(self, token: str) -> int | None:
        """Returns a token's number, or None if the vocabulary lacks it."""
        number: int | None = self._tokenizer.token_to_id(token)
        return number
