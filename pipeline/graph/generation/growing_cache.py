"""Runs an exported decoder as it is, with a cache that grows by each call's tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.core.units import format_shape
from pipeline.graph.execution.synthetic import Arrays, numpy_type
from pipeline.graph.generation.source_interface import ATTENTION_MASK, DecoderInputs, logits_of, present_of


def zero_cache(tensor: TensorInfo, batch: int, length: int) -> np.ndarray:
    """Returns keys or values of this many tokens, all zero."""
    if len(tensor.shape) != 4 or isinstance(tensor.shape[1], str) or isinstance(tensor.shape[3], str):
        raise InputError(
            f"the cache input '{tensor.name}' is {format_shape(tensor.shape)}.",
            "export the cache as [batch, heads, length, width], with numbers for the heads and the width.",
        )
    return np.zeros((batch, tensor.shape[1], length, tensor.shape[3]), numpy_type(tensor.dtype))


def position_feeds(inputs: DecoderInputs, *, batch: int, tokens: int, past: int) -> Arrays:
    """Returns the masks and the positions of a call in which no row is padded."""
    feeds = {mask.name: np.ones((batch, past + tokens), mask.dtype) for mask in inputs.masks}
    for tensor in inputs.positions:
        steps = np.arange(past, past + tokens, dtype=tensor.dtype)
        feeds[tensor.name] = steps if len(tensor.shape) == 1 else np.tile(steps, (batch, 1))
    return feeds


class GrowingCacheDecoder:
    """Feeds one batch of sequences of equal length to a decoder, and keeps its cache from one call to the next.

    `encoder_outputs` holds what the encoder returned, and the `attention_mask` that it was given. A decoder with no
    cache inputs is given all the tokens so far in each call.
    """

    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        run: Callable[[Mapping[str, np.ndarray]], Arrays],
        encoder_outputs: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._inputs, self._run = DecoderInputs.of(inputs), run
        encoded = encoder_outputs or {}
        self._kept = {name: encoded[source] for name, source in self._inputs.encoder_sources(list(encoded)).items()}
        if mask := self._inputs.encoder_mask:
            if ATTENTION_MASK in encoded:
                self._kept[mask.name] = encoded[ATTENTION_MASK]
            elif (states := next(iter(self._kept.values()), None)) is not None:
                self._kept[mask.name] = np.ones((len(states), states.shape[-2]), mask.dtype)
        self._history: list[np.ndarray] = []

    def feed(self, input_ids: np.ndarray) -> np.ndarray:
        """Appends tokens of [batch, tokens], and returns their logits of [batch, tokens, vocabulary]."""
        inputs, (batch, tokens) = self._inputs, input_ids.shape
        past = sum(earlier.shape[1] for earlier in self._history)
        if past and tokens > 1 and inputs.use_cache_branch:  # that branch is traced for one token, so has no mask
            return np.concatenate([self.feed(input_ids[:, [index]]) for index in range(tokens)], axis=1)
        self._history.append(input_ids)
        if not inputs.past:
            input_ids, past = np.concatenate(self._history, axis=1), 0
        feeds = {inputs.token_ids.name: input_ids} | self._kept
        feeds |= position_feeds(inputs, batch=batch, tokens=input_ids.shape[1], past=past)
        empty = [tensor for tensor in (*inputs.past, *inputs.cross_past) if tensor.name not in feeds]
        feeds |= {tensor.name: zero_cache(tensor, batch, 0) for tensor in empty}
        if switch := inputs.use_cache_branch:
            feeds[switch.name] = np.full([1] * len(switch.shape), past > 0)
        outputs = self._run(feeds)
        for tensor in {*inputs.past, *empty}:
            if (present := present_of(tensor.name, outputs)) is None:
                raise InputError(
                    f"the decoder takes '{tensor.name}', and neither it nor an encoder has an output for that.",
                    "give the merged decoder and its encoder, or export outputs called present.N.key and .value.",
                )
            self._kept[tensor.name] = outputs[present]
        return outputs[logits_of(list(outputs))][:, -tokens:]
