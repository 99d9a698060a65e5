"""Lays out all the tensors of one batch in a single block of GPU memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

from pipeline.core.errors import InputError
from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, LOGITS, POSITION, GenerationLayout
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.core.signature.token_choice import (
    CONTROL_COLUMNS,
    CONTROLS,
    NEXT_POSITION,
    NEXT_SEEN,
    NEXT_TOKEN,
    SEEN,
    SUPPRESSED,
)
from pipeline.trt.session import LoadedEngine

_ALIGNMENT = 256  # what TensorRT asks of an address
TOKEN_BYTES = 8


class BatchMemory:
    """Gives each tensor's offset in the block, for each of the engines.

    The block starts with `position`, `last_index` and `input_ids`, so one upload sets them. `next_position`, zeros and
    `next_token` have the same spacing, so one copy turns a step's outputs into the next step's inputs.
    """

    def __init__(self, layout: GenerationLayout, decoder: LoadedEngine, rows: int) -> None:
        self.rows, self.size_bytes = rows, 0
        self._decoder, self._layout = decoder, layout
        self._shapes: dict[str, Shape] = {POSITION: (rows,), LAST_INDEX: (rows,)}
        self._shapes[SUPPRESSED] = (rows, layout.vocabulary_size)
        column, scores = rows * TOKEN_BYTES, rows * layout.vocabulary_size
        sizes = {POSITION: column, LAST_INDEX: column, INPUT_IDS: column * layout.chunk_size}
        sizes |= {NEXT_POSITION: column, "zeros": column, NEXT_TOKEN: column, LOGITS: 4 * scores, SUPPRESSED: scores}
        sizes |= {SEEN: scores, NEXT_SEEN: scores, CONTROLS: 4 * rows * len(CONTROL_COLUMNS)}
        self.offsets = {name: self._take(size_bytes) for name, size_bytes in sizes.items()}
        self.feedback_bytes = self.offsets[INPUT_IDS] + column
        self.encoder_offsets: dict[str, int] = {}
        self.cache_bytes = 0  # with the encoder's keys and values
        for cache in layout.caches:
            if decoder.aliases.get(cache.output) != cache.input:
                raise InputError(
                    f"this TensorRT does not write the cache '{cache.input}' in place.",
                    "build with TensorRT-RTX, or with a TensorRT that has the KV cache update layer.",
                )
            self._add_cache(cache.input, (rows, cache.heads, layout.max_length, cache.width))
            self.offsets[cache.output] = self.offsets[cache.input]

    def _take(self, size_bytes: int) -> int:
        offset = self.size_bytes
        self.size_bytes += max(1, -(-size_bytes // _ALIGNMENT)) * _ALIGNMENT
        return offset

    def _add_cache(self, name: str, shape: Shape) -> None:
        size_bytes = math.prod(shape) * self._decoder.inputs[name].dtype.itemsize
        self._shapes[name], self.offsets[name] = shape, self._take(size_bytes)
        self.cache_bytes += size_bytes

    def add_encoder(self, encoder: LoadedEngine, shapes: Mapping[str, Shape]) -> None:
        """Adds the encoder's inputs and outputs. Those outputs that the decoder reads have one place for both."""
        for name, tensor in (*encoder.inputs.items(), *encoder.outputs.items()):
            if name not in self._layout.encoder_outputs or name not in self._decoder.inputs:
                self.encoder_offsets[name] = self._take(math.prod(shapes[name]) * tensor.dtype.itemsize)
                continue
            if tensor.dtype != (wanted := self._decoder.inputs[name].dtype):
                raise InputError(
                    f"the encoder gives '{name}' as {tensor.dtype}, but the decoder reads it as {wanted}.",
                    "build both engines in one run.",
                )
            self._add_cache(name, shapes[name])
            self.encoder_offsets[name] = self.offsets[name]

    def decoder_point(self, tokens: int) -> Point:
        """Returns the shapes of the decoder's inputs for a call with this many tokens in each row."""
        return self._shapes | {INPUT_IDS: (self.rows, tokens)}

    def sampler_point(self) -> Point:
        """Returns the shapes of the sampler's inputs."""
        scores = dict.fromkeys((LOGITS, SUPPRESSED, SEEN), self._shapes[SUPPRESSED])
        return scores | {CONTROLS: (self.rows, len(CONTROL_COLUMNS))}
