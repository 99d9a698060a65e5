"""Reads the sentences, or pairs of sentences, in a .txt, .csv, .tsv or .jsonl file."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from pipeline.core import files
from pipeline.core.errors import InputError

# The names that data sets give their columns, with those of a pair in the order in which models take them.
_COLUMNS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("question", "passage"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "text"),
    ("text",),
    ("sentence",),
    ("prompt",),
    ("query",),
    ("question",),
)
_DELIMITERS = ",;\t"  # Excel uses the semicolon where the comma is the decimal mark
_JSON_FORM = 'write {"text": "..."} on each line, or {"text": "...", "text_pair": "..."} for pairs.'


class TextSample(NamedTuple):
    """Holds a text or a pair of texts, and the line on which it starts."""

    text: str
    pair: str | None
    line: int


def read_texts(path: Path) -> list[TextSample]:
    """Returns a file's samples, of which there is at least one. Blank lines are passed over."""
    reader = {".csv": _table, ".tsv": _table, ".jsonl": _json_lines}.get(path.suffix.lower(), _plain_lines)
    with files.open_text(path) as stream:
        samples = list(reader(stream, path))
    if not samples:
        raise InputError(f"'{path}' holds no text.", "write a sentence on each line.")
    return samples


def is_text_record(record: object, input_names: Sequence[str], *, has_tokenizer: bool) -> bool:
    """Tells whether a line of a .jsonl holds text, and not the values of a model's inputs."""
    if not isinstance(record, dict):
        return isinstance(record, str) or (isinstance(record, list) and any(isinstance(part, str) for part in record))
    keys = [key for key, value in record.items() if isinstance(value, str)]
    if any(name in record and name not in keys for name in input_names):
        return False
    return bool(_text_columns(keys) or (keys and has_tokenizer))


def _text_columns(names: Iterable[str]) -> list[str]:
    """Returns the one or two of these names that are known to hold text, or none."""
    spellings = {name.strip().lower(): name for name in names}
    known = next((columns for columns in _COLUMNS if spellings.keys() >= set(columns)), ())
    return [spellings[column] for column in known]


def _sample(texts: Sequence[str], line: int) -> TextSample:
    return TextSample(texts[0], texts[1] if len(texts) > 1 else None, line)


def _numbered(stream: TextIO) -> list[tuple[int, str]]:
    """Returns the lines that are not blank. Files that were joined have a byte order mark in the middle."""
    lines = ((number, line.removeprefix("\ufeff").strip()) for number, line in enumerate(stream, 1))
    return [(number, line) for number, line in lines if line]


def _plain_lines(stream: TextIO, path: Path) -> Iterator[TextSample]:
    """Reads a text from each line, or a pair if most lines have a single tab."""
    lines = _numbered(stream)
    has_pairs = 2 * sum(line.count("\t") == 1 for _, line in lines) > len(lines)
    for number, line in lines:
        if "\0" in line:
            raise InputError(f"line {number} of '{path}' is not text.", "save the file as UTF-8.")
        if has_pairs and line.count("\t") != 1:
            raise InputError(
                f"line {number} of '{path}' is not a pair of texts, as most lines are.",
                "put a single tab between the two texts of each line.",
            )
        yield _sample(line.split("\t") if has_pairs else [line], number)


def _table(stream: TextIO, path: Path) -> Iterator[TextSample]:
    first = re.sub(r'"[^"]*"', "", next((line for line in stream if line.strip()), ""))
    stream.seek(0)
    is_tsv = path.suffix.lower() == ".tsv"
    rows = _rows(stream, path, "\t" if is_tsv else max(_DELIMITERS, key=first.count), quoted=not is_tsv)
    header_line, header = next(rows, (0, []))
    places = [header.index(name) for name in _text_columns(header)]
    if len(header) > 1 and not places:
        raise InputError(
            f"line {header_line} of '{path}' names no column of text: it has {', '.join(map(repr, header[:6]))}.",
            "start with a header that calls the column text, or the two of a pair text and text_pair.",
        )
    if header and not places:  # a single column needs no header
        places = [0]
        yield _sample(header, header_line)
    for number, row in rows:
        if len(row) != len(header):
            raise InputError(
                f"line {number} of '{path}' has {len(row)} columns, but the first line has {len(header)}.",
                "give each line the same columns, and put text that holds the separator in double quotes.",
            )
        yield _sample([row[place] for place in places], number)


def _rows(stream: TextIO, path: Path, delimiter: str, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        stream,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    start = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield start, row
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {start} of '{path}' is not valid CSV: {error}.",
            "close each quoted text, and double the quotes inside it; or save the texts as .jsonl.",
        ) from error


def _json_lines(stream: TextIO, path: Path) -> Iterator[TextSample]:
    keys: list[str] = []  # the first object decides them, so that a misspelt key is not read as another kind of sample
    for number, line in _numbered(stream):
        try:
            record = json.loads(line, strict=False)
            if isinstance(record, dict):
                keys = keys or _text_keys(record)
            yield _sample(_texts_of(record, keys), number)
        except (ValueError, RecursionError) as error:
            reason = f"it is not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"line {number} of '{path}' is not a sample: {reason}.", _JSON_FORM) from error


def _text_keys(record: dict[str, object]) -> list[str]:
    strings = [key for key, value in record.items() if isinstance(value, str)]
    if keys := _text_columns(strings) or (strings if len(strings) == 1 else []):
        return keys
    raise ValueError(f"none of its keys ({', '.join(record)}) is known to hold the text")


def _texts_of(record: object, keys: Sequence[str]) -> list[str]:
    if isinstance(record, dict):
        if missing := [key for key in keys if not isinstance(record.get(key), str)]:
            raise ValueError(f"it has no text under the key '{missing[0]}'")
        record = [record[key] for key in keys]
    texts = record if isinstance(record, list) else [record]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise ValueError("it is neither a text nor a pair of texts")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [str(text).encode("utf-8", "replace").decode("utf-8") for text in texts]
