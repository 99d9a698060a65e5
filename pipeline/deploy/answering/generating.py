"""Reads the arguments of `infer` as the prompts of a generative model, and collects what is generated for each."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.generation import INPUT_IDS
from pipeline.data import data_files
from pipeline.deploy.answering import samples
from pipeline.deploy.answering.deployed_model import DeployedModel
from pipeline.graph.vision import images
from pipeline.report.text import short
from pipeline.runtime.generation.results import Token
from pipeline.verify.generation.samples import entries_of


@dataclass(frozen=True)
class NamedPrompt:
    """Holds one prompt as `generate` takes it."""

    name: str  # a text itself, or where it was read
    content: Any


def read_prompts(arguments: Sequence[str], model: DeployedModel, warn: samples.Warn) -> list[NamedPrompt]:
    """Returns the sentences, and the prompts in the files. Files are read as `verify.data` is."""
    if any(tensor.name == INPUT_IDS for tensor in model.inputs):
        return [prompt for argument in arguments for prompt in _of_text(argument)]
    processor = model.facts.processor
    suffixes: tuple[str, ...] = data_files.ARRAYS
    kind = "arrays"
    if processor and processor.takes_audio:
        suffixes, kind = (*data_files.AUDIO, *suffixes), "WAV or FLAC audio"
    elif processor and processor.takes_images:
        suffixes, kind = (*images.SUFFIXES, *suffixes), "images"
    return [prompt for path in samples.listed(arguments, suffixes, kind, warn) for prompt in _of_file(path)]


def _of_text(argument: str) -> list[NamedPrompt]:
    if path := samples.file_named_by(argument, (*samples.TEXT_FILES, *data_files.ARRAYS)):
        return _of_file(path)
    return [NamedPrompt(argument, samples.sentence(argument))]


def _of_file(path: Path) -> list[NamedPrompt]:
    prompts = []
    for entry in entries_of(data_files.find(path)):
        place = short(path) if entry.file else entry.place
        prompts.append(NamedPrompt(entry.content if isinstance(entry.content, str) else place, entry.content))
    if not prompts:
        raise InputError(f"'{path}' holds no prompt.", "give at least one.")
    return prompts


def in_order(tokens: Iterable[Token]) -> Iterator[Token]:
    """Yields all the tokens of each prompt before any of the next, each as soon as it can."""
    waiting: dict[int, deque[Token]] = {}
    current = 0
    for token in tokens:
        waiting.setdefault(token.prompt_index, deque()).append(token)
        while waiting.get(current):
            yield (ready := waiting[current].popleft())
            if ready.stop_reason:
                current += 1


def results(prompts: Sequence[NamedPrompt], tokens: Iterable[Token]) -> list[Values]:
    """Returns for each prompt a result in the form that other models have."""
    by_prompt: list[list[Token]] = [[] for _ in prompts]
    for token in tokens:
        by_prompt[token.prompt_index].append(token)
    return [
        {"input": prompt.name, "truncated_to": None, "answers": [_answer(generated)]}
        for prompt, generated in zip(prompts, by_prompt, strict=True)
    ]


def _answer(tokens: Sequence[Token]) -> Values:
    return {
        "task": "generation",
        "outputs": [],
        "text": None if tokens[0].text is None else "".join(token.text or "" for token in tokens),
        "tokens": list(map(int, tokens)),
        "stop_reason": tokens[-1].stop_reason,
    }
