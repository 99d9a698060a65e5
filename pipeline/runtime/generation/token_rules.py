"""Decides which tokens may come next in one sequence, as the logits processors of transformers do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.runtime.generation.options import GenerationOptions


class Constraint(NamedTuple):
    """Holds what applies to one choice, beside the tokens that are always suppressed."""

    forced: tuple[int, ...] = ()  # if there are any, nothing else is allowed
    banned: frozenset[int] = frozenset()


class TokenRules:
    """Follows one sequence as it grows, and gives the constraint on each new token."""

    def __init__(self, options: GenerationOptions, prompt: Sequence[int]) -> None:
        self._options = options
        self.max_new_tokens = options.max_new_tokens
        if self.max_new_tokens is None and options.max_length:
            self.max_new_tokens = options.max_length - len(prompt)
        shortest = options.min_new_tokens
        self._min_new_tokens = options.min_length - len(prompt) if shortest is None else shortest
        # Whisper's forced tokens are among its start tokens already.
        pairs = options.forced_decoder_ids if options.no_timestamps_token_id is None else ()
        self._forced: dict[int, tuple[int, ...]] = {
            position - len(prompt): (token,)
            for position, token in ((1, options.forced_bos_token_id), *pairs)
            if token is not None
        }
        self._first_free = next(index for index in range(len(self._forced) + 1) if index not in self._forced)
        if options.forced_eos_token_id and self.max_new_tokens:
            self._forced[self.max_new_tokens - 1] = options.forced_eos_token_id
        words = [word for word in options.bad_words_ids if word]
        single = [word[0] for word in words if len(word) == 1 and word[0] not in options.eos_token_id]
        self._always = [*options.suppress_tokens, *single]
        self._banned_after: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in (word for word in words if len(word) > 1):
            self._banned_after[word[:-1]].add(word[-1])
        self._context_lengths = {len(context) for context in self._banned_after}
        if options.no_repeat_ngram_size:
            self._context_lengths.add(options.no_repeat_ngram_size - 1)
        self._tokens: list[int] = []
        for token in prompt:
            self.add(token)

    @property
    def need_last_token(self) -> bool:
        """Tells whether a constraint is known only once every token before it has been added."""
        return bool(self._context_lengths)

    def add(self, token: int) -> None:
        """Appends a token to the sequence."""
        self._tokens.append(token)
        if 0 < (size := self._options.no_repeat_ngram_size) <= len(self._tokens):
            self._banned_after[tuple(self._tokens[-size:-1])].add(token)

    def constraint(self, index: int) -> Constraint:
        """Returns the constraint on the new token with this index, counted from the prompt's end."""
        if index in self._forced:
            return Constraint(forced=self._forced[index])
        banned: set[int] = set()
        if index < self._min_new_tokens:
            banned.update(self._options.eos_token_id)
        if index == self._first_free:
            banned.update(self._options.begin_suppress_tokens)
        for length in (length for length in self._context_lengths if length <= len(self._tokens)):
            banned.update(self._banned_after.get(tuple(self._tokens[len(self._tokens) - length :]), ()))
        return Constraint(banned=frozenset(banned))

    def suppressed(self, constraint: Constraint, vocabulary_size: int) -> np.ndarray:
        """Returns the tokens that may not be chosen under a constraint, as bool [vocabulary]."""
        mask = np.full(vocabulary_size, bool(constraint.forced))
        listed = constraint.forced or (*self._always, *constraint.banned)
        mask[[token for token in listed if token < vocabulary_size]] = not constraint.forced
        return mask
