"""Turns what a caller passes to `generate` into prompts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.generation import INPUT_IDS, GenerationLayout
from pipeline.core.signature.info import Shape
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import ATTENTION_MASK, Prompt
from pipeline.runtime.generation.start_tokens import check_language_and_task, start_tokens

if TYPE_CHECKING:
    from pipeline.data.processor import Processor

DECODER_INPUT_IDS = "decoder_input_ids"
_TEXT_INPUTS = (INPUT_IDS, ATTENTION_MASK, "token_type_ids")


def _is_conversation(inputs: Sequence[Any]) -> bool:
    return bool(inputs) and all(isinstance(message, Mapping) and "role" in message for message in inputs)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or getattr(value, "ndim", None) == 0


def _as_array(value: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)  # a torch tensor may be on the GPU
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"generate cannot read {what} as an array of numbers.",
            "give token ids, text, a file's path, a numpy array, or a list of those.",
        )
    return array


class PromptReader:
    """Reads token ids, text, audio, images or the encoder's own arrays, for one model."""

    def __init__(
        self, layout: GenerationLayout, encoder_shapes: Mapping[str, Shape], processor: Processor | None
    ) -> None:
        """`encoder_shapes` has the encoder's inputs, with -1 for a dynamic size. It is empty with no encoder."""
        self._layout, self._encoder_shapes, self._processor = layout, encoder_shapes, processor
        self._reads_text = not encoder_shapes or INPUT_IDS in encoder_shapes
        config = processor.config("config.json") if processor else {}
        sizes = (config.get(key) or 0 for key in ("vocab_size", "src_vocab_size"))
        self._source_vocabulary_size = max(layout.vocabulary_size, *sizes)  # a translator's can be the larger

    def read(self, inputs: Any, options: GenerationOptions) -> list[Prompt]:
        """Returns the prompts of one input, or of a list or a batch of them. Long audio gives one for each window."""
        check_language_and_task(options)
        prompts = list(self._prompts(inputs, options))
        if not prompts:
            raise InputError("generate was given no prompt.", "give at least one.")
        return prompts

    def read_padded(self, inputs: Any) -> tuple[list[tuple[int, ...]], np.ndarray]:
        """Returns the real tokens of each row of a padded batch, and where they are, as bool [batch, tokens]."""
        named = inputs if isinstance(inputs, Mapping) else {INPUT_IDS: inputs}
        arrays = {name: np.atleast_2d(_as_array(value, f"'{name}'")) for name, value in named.items()}
        rows = [prompt.tokens for prompt in self.read(arrays, GenerationOptions())]
        return rows, arrays.get(ATTENTION_MASK, np.ones(arrays[INPUT_IDS].shape)) != 0

    def _prompts(self, inputs: Any, options: GenerationOptions) -> Iterator[Prompt]:
        if isinstance(inputs, Mapping):
            yield from self._named_arrays(inputs, options)
        elif isinstance(inputs, str) and self._reads_text:
            yield self._text(inputs, options)
        elif isinstance(inputs, str | os.PathLike):
            yield from self._media(files.match_case(files.user_path(os.fspath(inputs))), options)
        elif hasattr(inputs, "convert") and hasattr(inputs, "getbands"):  # a Pillow image
            yield from self._media(np.asarray(inputs.convert("RGB")), options)
        elif hasattr(inputs, "__array__") or isinstance(inputs, bytes) or not isinstance(inputs, Iterable):
            yield from self._array(_as_array(inputs, f"this {type(inputs).__name__}"), options)
        elif _is_conversation(elements := list(inputs)):
            yield self._text(elements, options)
        elif elements and _is_number(elements[0]):
            yield from self._array(_as_array(elements, "this list"), options)
        else:
            for element in elements:
                if isinstance(element, list | tuple) and not element:
                    raise InputError("one of the prompts is empty.", "give each at least one token.")
                yield from self._prompts(element, options)

    def _need_processor(self, what: str) -> Processor:
        if self._processor is None:
            instead = "token ids" if self._reads_text else "the encoder's arrays"
            raise InputError(
                f"the model was built without a processor, so it cannot read {what}.",
                f"build it with model.processor=, or give {instead}.",
            )
        return self._processor

    def _text(self, text: str | Sequence[Any], options: GenerationOptions) -> Prompt:
        if not self._reads_text:
            raise InputError("this model does not read a conversation.", "give it audio or an image.")
        ids = self._need_processor("text").encode_prompt(text, chat=options.chat)
        if not ids and options.bos_token_id is not None:
            ids = [options.bos_token_id]
        return self._token_ids(np.array(ids, np.int64), options)

    def _checked_ids(self, ids: np.ndarray, *, for_decoder: bool) -> tuple[int, ...]:
        if not ids.size:
            raise InputError("one of the prompts is empty.", "give each at least one token.")
        if ids.dtype.kind not in "iu" or ids.ndim != 1:
            raise InputError(
                f"a prompt's token ids are {ids.dtype} of shape {list(ids.shape)}.", "give a list of whole numbers."
            )
        limit = self._layout.vocabulary_size if for_decoder else self._source_vocabulary_size
        if (wrong := ids[(ids < 0) | (ids >= limit)]).size:
            raise InputError(
                f"the token id {wrong[0]} is not in the model's vocabulary of {limit}.",
                "use the model's own tokenizer.",
            )
        return tuple(ids.tolist())

    def _token_ids(self, ids: np.ndarray, options: GenerationOptions, start: np.ndarray | None = None) -> Prompt:
        tokens = self._checked_ids(ids, for_decoder=not self._encoder_shapes)
        if not self._encoder_shapes:
            return Prompt(tokens)
        row = np.array([tokens], np.int64)
        arrays = dict(zip(_TEXT_INPUTS, (row, np.ones_like(row), np.zeros_like(row)), strict=True))
        return Prompt(self._start(options, start), {name: arrays[name] for name in self._encoder_shapes})

    def _start(self, options: GenerationOptions, start: np.ndarray | None) -> tuple[int, ...]:
        if start is not None:
            return self._checked_ids(start, for_decoder=True)
        tokens = start_tokens(options)
        self._checked_ids(np.maximum(tokens, 0), for_decoder=True)
        return tokens

    def _array(self, array: np.ndarray, options: GenerationOptions) -> Iterator[Prompt]:
        if self._reads_text:
            yield from (self._token_ids(ids, options) for ids in (array if array.ndim == 2 else [array]))
            return
        name, shape = next(iter(self._encoder_shapes.items()))
        if array.dtype == np.uint8 and array.ndim == 4:
            yield from (prompt for image in array for prompt in self._media(image, options))
        elif array.dtype == np.uint8 or array.ndim == 1:
            yield from self._media(array, options)
        else:
            yield from self._named_arrays({name: array[None] if array.ndim == len(shape) - 1 else array}, options)

    def _media(self, source: Path | np.ndarray, options: GenerationOptions) -> Iterator[Prompt]:
        if self._reads_text:
            raise InputError("this model reads text, not a file or an image.", "give it text or token ids.")
        processor, name = self._need_processor("audio or images"), next(iter(self._encoder_shapes))
        if isinstance(source, Path) and not source.is_file():
            raise InputError(
                f"there is no file at '{source}'.",
                f"give this model the path of {'a recording' if processor.takes_audio else 'an image'}.",
            )
        if processor.takes_audio:
            arrays = [window.features for window in processor.audio_windows(source)]
        else:
            arrays = [processor.encode_image(source)]
        for index, array in enumerate(arrays):
            (prompt,) = self._named_arrays({name: array[None]}, options)
            yield Prompt(prompt.tokens, prompt.encoder_inputs, continues=index > 0)

    def _named_arrays(self, named: Mapping[str, Any], options: GenerationOptions) -> Iterator[Prompt]:
        needed = [INPUT_IDS] if self._reads_text else list(self._encoder_shapes)
        optional = [*(_TEXT_INPUTS[1:] if self._reads_text else [ATTENTION_MASK])]
        optional += [DECODER_INPUT_IDS] if self._encoder_shapes else []
        if not set(needed) <= named.keys() <= {*needed, *optional}:
            raise InputError(
                f"generate was given {list(named)}.",
                f"give {', '.join(needed)}, with any of {', '.join(optional)}; a conversation is a list of messages.",
            )
        columns = {name: self._rows(name, value) for name, value in named.items()}
        if len({len(rows) for rows in columns.values()}) > 1:
            counts = ", ".join(f"{name} has {len(rows)}" for name, rows in columns.items())
            raise InputError(f"the inputs have different numbers of rows: {counts}.", "give each one row a prompt.")
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(columns, values, strict=True))
            start = row.get(DECODER_INPUT_IDS)
            if not self._reads_text:
                yield Prompt(self._start(options, start), {name: row[name][None] for name in needed})
                continue
            mask = row.get(ATTENTION_MASK, np.ones(row[INPUT_IDS].shape))
            if mask.shape != row[INPUT_IDS].shape:
                raise InputError("attention_mask and input_ids have different shapes.", "give them the same.")
            yield self._token_ids(row[INPUT_IDS][mask != 0], options, start)

    def _rows(self, name: str, value: Any) -> list[np.ndarray]:
        """Returns an input's rows. Those of token ids may differ in length, and one row may come with no batch axis."""
        if self._reads_text or name not in self._encoder_shapes:
            if isinstance(value, list | tuple) and value and not _is_number(value[0]):
                return [_as_array(row, f"'{name}'") for row in value]
            return list(np.atleast_2d(_as_array(value, f"'{name}'")))
        array, wanted = _as_array(value, f"'{name}'"), self._encoder_shapes[name][1:]
        fits = array.ndim == len(wanted) + 1 and all(
            size in (-1, actual) for size, actual in zip(wanted, array.shape[1:], strict=True)
        )
        if not fits:
            sizes = ", ".join("any" if size < 0 else str(size) for size in wanted)
            raise InputError(
                f"'{name}' has shape {list(array.shape)}, but the encoder takes [prompts, {sizes}].",
                "give that shape. Audio of any length can be a file, or a waveform with one axis.",
            )
        if not np.isfinite(array).all():
            raise InputError(f"'{name}' holds NaN or infinity.", "check how it was made.")
        return list(array)
