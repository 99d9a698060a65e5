"""Reads the prompts, recordings or images that a generative model is checked on."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data import data_files, text_files
from pipeline.graph.vision import images
from pipeline.runtime.generation.inputs import PromptReader
from pipeline.runtime.generation.prompts import Prompt, check_fits
from pipeline.verify.generation import builtin_samples
from pipeline.verify.generation.source import ReferenceSpec

_JSON_FORM = 'write {"prompt": "..."}, {"messages": [...]} or {"input_ids": [...]} on each line.'


@dataclass(frozen=True)
class Entry:
    """Holds one sample as `generate` takes it."""

    content: Any  # a text, a conversation, a file, token ids or an array
    place: str  # for messages, as in "line 3 of 'prompts.txt'"
    file: str | None = None  # its path inside the data, where it is a file of its own


@dataclass(frozen=True)
class Sample:
    """Holds an entry as the engines take it."""

    entry: Entry
    index: int  # among all of the data's entries
    prompts: Sequence[Prompt]  # one for each window of a recording, and otherwise one


def draw(spec: ReferenceSpec) -> tuple[list[Sample], int]:
    """Returns the samples to compare, in the data's order, and how many the data has.

    Each window of a recording counts as a sample, but a recording is never cut.
    """
    source = spec.source
    entries = list(entries_of(spec.data.listing)) if spec.data else []
    if spec.data and not entries:
        raise InputError(f"'{spec.data.listing.path}' holds no sample.", "give at least one.")
    entries = entries or [Entry(content, name) for name, content in builtin_samples.suited_to(source, spec.seed)]
    shapes = {
        tensor.name: tuple(-1 if isinstance(size, str) else size for size in tensor.shape)
        for tensor in source.encoder_inputs
    }
    reader = PromptReader(source.layout, shapes, source.processor)
    order = np.argsort(data_files.random_keys(spec.seed, len(entries))).tolist()
    if spec.half is not None and order[1:]:
        order = order[spec.half :: 2]
    samples, windows = [], 0
    for index in order:
        if windows >= spec.count:
            break
        try:
            prompts = reader.read([entries[index].content], spec.options)
            for prompt in prompts:
                check_fits(prompt, source.layout)
        except InputError as error:
            raise InputError(f"{entries[index].place}: {error.message}", error.fix) from error
        samples.append(Sample(entries[index], index, prompts))
        windows += len(prompts)
    return sorted(samples, key=lambda sample: sample.index), len(entries)


def entries_of(listing: data_files.DataListing) -> Iterator[Entry]:
    """Yields each sample of the files in a listing."""
    for name, path in zip(listing.names, listing.files, strict=True):
        suffix = path.suffix.lower()
        if suffix in (*data_files.AUDIO, *images.SUFFIXES):
            yield Entry(path, f"'{path}'", path.name if name == "." else name)
        elif suffix in data_files.ARRAYS:
            yield from _array_entries(path)
        elif suffix == data_files.LINES and (entries := _structured_lines(path)):
            yield from entries
        else:
            for text in text_files.read_texts(path):
                # A tab inside a prompt looks like a pair of texts, which a generative model does not take.
                yield Entry("\t".join(filter(None, (text.text, text.pair))), f"line {text.line} of '{path}'")


def _array_entries(path: Path) -> Iterator[Entry]:
    """Yields each row of token ids, without what its mask hides, or each spectrogram or image of a batch."""
    arrays = data_files.load_arrays(path)
    mask = arrays.pop("attention_mask", None)
    values = arrays.get("input_ids", next(iter(arrays.values())) if len(arrays) == 1 else None)
    if values is None or not values.ndim or (mask is not None and values.ndim == 2 and mask.shape != values.shape):
        raise InputError(
            f"'{path}' holds {', '.join(arrays) or 'no prompt'}, but a generative model's data is only its prompts.",
            "save input_ids, with an attention_mask if they are padded, or the encoder's one input. Leave caches out.",
        )
    if values.ndim == 1:
        yield Entry(np.asarray(values), f"'{path}'")
        return
    for row, content in enumerate(np.asarray(values)):
        is_masked = mask is not None and values.ndim == 2
        yield Entry(content[mask[row] != 0] if is_masked and mask is not None else content, f"row {row} of '{path}'")


def _structured_lines(path: Path) -> list[Entry]:
    """Returns the conversations or the token ids in a .jsonl, or nothing if its first line is of another kind."""
    entries: list[Entry] = []
    with files.open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            content, place = _structured(line), f"line {number} of '{path}'"
            if content is None and entries:
                raise InputError(f"{place} is neither a conversation nor token ids, as line 1 is.", _JSON_FORM)
            if content is None:
                break
            entries.append(Entry(content, place))
    return entries


def _structured(line: str) -> list[Any] | None:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None
    content = record.get("messages", record.get("input_ids")) if isinstance(record, dict) else record
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], list):  # a batch of one
        content = content[0]
    if not (isinstance(content, list) and content and all(isinstance(part, int | dict) for part in content)):
        return None
    # A data set's conversation ends with the answer, which is what the model is to generate.
    is_answered = isinstance(content[-1], dict) and content[-1].get("role") == "assistant"
    return content[:-1] if is_answered and content[:-1] else content
