"""Describes a prompt, checks that it fits the engines, and feeds a batch of them to the decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.generation import INPUT_IDS, GenerationLayout
from pipeline.runtime.generation.step_runner import StepRunner

ATTENTION_MASK = "attention_mask"
_FED_AS_STEPS = 4  # so Whisper's and T5's start tokens need no kernels but the step's


@dataclass(frozen=True)
class Prompt:
    """Holds what one sequence is generated from."""

    tokens: tuple[int, ...]  # the decoder's prompt, or its start tokens if there is an encoder
    encoder_inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # a batch of one; text is not padded
    continues: bool = False  # it is a further window of the previous prompt's audio, and shares its result


def check_fits(prompt: Prompt, layout: GenerationLayout, *, new_tokens: int = 1) -> None:
    """Raises InputError unless the engines can take the prompt and add this many tokens to it."""
    if len(prompt.tokens) + new_tokens > layout.max_length:
        raise InputError(
            f"a prompt of {len(prompt.tokens)} tokens leaves no room in the cache, which holds {layout.max_length}.",
            "shorten the prompt, or build with a larger generation.max_length.",
        )
    if layout.encoder_lengths and (length := _text_length(prompt)) > layout.encoder_lengths[-1]:
        raise InputError(
            f"a prompt of {length} tokens is longer than the {layout.encoder_lengths[-1]} that the encoder reads.",
            "shorten the prompt, or build with a larger generation.max_encoder_length.",
        )


def _text_length(prompt: Prompt) -> int:
    return int(prompt.encoder_inputs[INPUT_IDS].shape[1])


def fill_batch(prompts: Sequence[Prompt], layout: GenerationLayout) -> list[Prompt]:
    """Repeats the last prompt until there are 1, 2, 4 and so on, since each batch size compiles its own kernels."""
    rows = min(1 << (len(prompts) - 1).bit_length(), layout.max_batch)
    return [*prompts, *[prompts[-1]] * (rows - len(prompts))]


def encoder_batch(prompts: Sequence[Prompt], layout: GenerationLayout) -> dict[str, np.ndarray]:
    """Joins the prompts' encoder inputs. Text is padded on the right, under its mask, to one of the fixed lengths."""
    columns = {name: [prompt.encoder_inputs[name] for prompt in prompts] for name in prompts[0].encoder_inputs}
    if not layout.encoder_lengths:
        return {name: np.concatenate(rows) if len(rows) > 1 else rows[0] for name, rows in columns.items()}
    longest = max(map(_text_length, prompts))
    length = next(length for length in layout.encoder_lengths if length >= longest)
    return {
        name: np.concatenate([np.pad(row, [(0, 0), (0, length - row.shape[1])]) for row in rows])
        for name, rows in columns.items()
    }


def feed_prompts(runner: StepRunner, prompts: Sequence[Sequence[int]]) -> None:
    """Writes the prompts into the cache in calls of a fixed size. The last call gives every row's next token.

    A row's last chunk is moved back to end with the row, and a short row repeats it. Feeding a token twice is harmless.
    """
    lengths = np.array([len(tokens) for tokens in prompts])
    longest = int(lengths.max())
    size = 1 if longest <= _FED_AS_STEPS else runner.layout.chunk_size
    padded = np.zeros((len(prompts), max(longest, size)), np.int64)
    for row, tokens in zip(padded, prompts, strict=True):
        row[: len(tokens)] = tokens
    for start in range(0, longest, size):
        position = np.clip(lengths - size, 0, start)
        input_ids = np.take_along_axis(padded, position[:, None] + np.arange(size), axis=1)
        runner.feed(input_ids, position, np.minimum(lengths, size) - 1)
