"""Reads the texts that a generative model should produce, and says what counts as a word."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.verify.generation.reference import ReferenceIndex

_FILE_KEYS = ("file", "file_name", "filename", "path", "audio", "audio_filepath", "image")
_TEXT_KEYS = ("label", "transcript", "transcription", "target", "answer", "completion", "text", "sentence")
_FORM = "write each sample's text on a line, in the data's order, or a file's name and its text on each line of a .csv."
_Row = tuple[str | None, str]  # a file's name if there is one, and the text


def plain_words(text: str) -> list[str]:
    """Returns a text's words in lower case and without punctuation, in which labels seldom follow a model."""
    return re.findall(r"\w+(?:'\w+)*", text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def labels_for(path: Path, index: ReferenceIndex) -> list[str]:
    """Returns the label of each sample that is compared: by its file's name, or else by its place in the data."""
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".csv", ".tsv", ".jsonl") or not path.is_file():
        raise InputError(f"verify.labels='{path}' is not a .txt, .csv, .tsv or .jsonl file of texts.", _FORM)
    with files.open_text(path) as stream:
        lines = [line for line in stream if line.strip()]
    try:
        rows = _json_rows(lines) if suffix == ".jsonl" else _text_rows(lines, suffix)
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"verify.labels='{path}' cannot be read: {error}.", _FORM) from error
    by_name = {_name_key(name): text for name, text in rows if name}
    if by_name and all(sample.file for sample in index.samples):
        return [_by_name(by_name, str(sample.file), path) for sample in index.samples]
    if len(rows) != index.total:
        raise InputError(f"verify.labels='{path}' has {len(rows)} texts for {index.total} samples.", _FORM)
    return [rows[sample.index][1] for sample in index.samples]


def _name_key(name: str) -> str:
    """Returns a path in one spelling, without the suffix of a recording or an image."""
    return re.sub(r"\.[a-z]\w{2,3}$", "", str(PurePosixPath(name.strip().replace("\\", "/").lower())))


def _by_name(labels: dict[str, str], file: str, path: Path) -> str:
    """Returns a file's label. Either of the two paths may have more folders before the other."""
    if (key := _name_key(file)) in labels:
        return labels[key]
    matches = [text for name, text in labels.items() if name.endswith(f"/{key}") or key.endswith(f"/{name}")]
    if len(matches) != 1:
        raise InputError(f"verify.labels='{path}' has {len(matches) or 'no'} texts for '{file}'.", _FORM)
    return matches[0]


def _text_rows(lines: Sequence[str], suffix: str) -> list[_Row]:
    if suffix == ".txt" or not lines:
        return [(None, line.strip()) for line in lines]
    if suffix == ".tsv":
        table = [line.rstrip("\r\n").split("\t") for line in lines]
    else:
        delimiter = re.search(r"[,;|\t]|$", re.sub(r'"[^"]*"', "", lines[0]))
        table = list(csv.reader(lines, delimiter=(delimiter and delimiter[0]) or ",", skipinitialspace=True))
    header = [cell.strip().lower() for cell in table[0]]
    if set(header) & set(_TEXT_KEYS):
        return [_row(dict(zip(header, cells, strict=False))) for cells in table[1:]]
    return [(cells[0], ", ".join(cells[1:])) if cells[1:] else (None, cells[0]) for cells in table]


def _json_rows(lines: Sequence[str]) -> list[_Row]:
    records = [json.loads(line.removeprefix("\ufeff"), strict=False) for line in lines]
    return [_row(record if isinstance(record, dict) else {"text": record}) for record in records]


def _row(record: dict[str, object]) -> _Row:
    name, text = (
        next((value for key in keys if isinstance(value := record.get(key), str)), None)
        for keys in (_FILE_KEYS, _TEXT_KEYS)
    )
    if text is None:
        raise ValueError(f"a line has no text under any of {', '.join(_TEXT_KEYS)}")
    return name, text
