"""Finds the words of a user's text that some tokens stand for.

Not every version of `tokenizers` gives character offsets, so the decoded tokens are looked for in the text.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from pipeline.core.overrides import Values
from pipeline.data.tokenizer import TextTokenizer


def quote(text: str, tokenizer: TextTokenizer, ids: Sequence[int], first: int, last: int) -> Values:
    """Returns the text from token `first` to token `last` as the user wrote it, with its place in characters.

    Where the tokenizer has changed it too much to be found, this gives the decoded tokens and no place.
    """
    before = len(_folded(tokenizer.decode(ids[:first])))
    sought = _folded(tokenizer.decode(ids[: last + 1]))[before:]
    characters = [(place, folded) for place, character in enumerate(text) for folded in _folded(character)]
    searched = "".join(folded for _, folded in characters)
    starts = [match.start() for match in re.finditer(f"(?={re.escape(sought)})", searched)] if sought else []
    if not starts:
        decoded = tokenizer.decode(ids[first : last + 1], skip_special_tokens=False)
        return {"text": decoded.strip(), "start": None, "end": None}
    nearest = min(starts, key=lambda start: abs(start - before))
    start, end = characters[nearest][0], characters[nearest + len(sought) - 1][0] + 1
    while end < len(text) and unicodedata.category(text[end]) == "Mn":
        end += 1
    return {"text": text[start:end], "start": start, "end": end}


def words(tokenizer: TextTokenizer, ids: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the first and the last token of each word, without the tokens that the tokenizer adds at the ends."""
    spoken = [index for index, token in enumerate(ids) if tokenizer.decode([token])]
    spans: list[tuple[int, int]] = []
    for index in range(spoken[0], spoken[-1] + 1) if spoken else ():
        if spans and _continues_a_word(tokenizer, ids[index - 1], ids[index]):
            spans[-1] = spans[-1][0], index
        else:
            spans.append((index, index))
    return spans


def _continues_a_word(tokenizer: TextTokenizer, previous: int, token: int) -> bool:
    """Tells whether two tokens meet in letters or digits, of a script that puts spaces between its words."""
    cut = len(tokenizer.decode([previous]))
    joint = tokenizer.decode([previous, token])[cut - 1 : cut + 1] if cut else ""
    return len(joint) == 2 and joint.isalnum() and unicodedata.east_asian_width(joint[1]) != "W"


def _folded(text: str) -> str:
    """Drops what tokenizers commonly drop: letter case, accents, spaces and control characters."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(
        character
        for character in decomposed
        if not character.isspace() and unicodedata.category(character) not in ("Mn", "Cc", "Cf")
    )
