"""Describes a transformers model that generates as the parts to export: a decoder, and an encoder if it has one.

The decoder takes the keys and values so far and returns them with the new tokens' appended, under the names that
Optimum's exports use. The encoder returns cross-attention's keys and values, so the decoder never computes them.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from pipeline.core.signature.shapes import Point
from pipeline.sources.checkpoints.specs import (
    BATCH,
    DECODER,
    ENCODER,
    ENCODER_SEQUENCE,
    PAST,
    PAST_SEQUENCE,
    PRESENT,
    SEQUENCE,
    TOTAL_SEQUENCE,
)
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel

# The traced sizes all differ, or tracing could take two axes for one.
_TRACED = {BATCH: 3, SEQUENCE: 5, PAST_SEQUENCE: 6, TOTAL_SEQUENCE: 11, ENCODER_SEQUENCE: 7}
Shape = Sequence[int | str]


def decoder_only_parts(model: Any) -> dict[str, TorchModel]:
    """Describes a causal language model."""
    cache = transformers.DynamicCache()
    with torch.no_grad():
        _call(model, cache, input_ids=torch.zeros(1, 2, dtype=torch.int64))
    shapes: dict[str, Shape] = {"input_ids": (BATCH, SEQUENCE), "attention_mask": (BATCH, TOTAL_SEQUENCE)}
    if "position_ids" in inspect.signature(model.forward).parameters:
        shapes["position_ids"] = (BATCH, SEQUENCE)
    token_inputs = list(shapes)

    def call(inputs: Tensors) -> Tensors:
        past = _cache_from(inputs, "")
        logits = _call(model, past, **{name: inputs[name] for name in token_inputs}).logits
        return {"logits": logits} | _named_tensors(past, PRESENT, "")

    return {DECODER: _part(model, call, shapes | _cache_shapes(cache, "", PAST_SEQUENCE))}


def encoder_decoder_parts(model: Any, features_shape: Sequence[int] | None) -> dict[str, TorchModel]:
    """Describes an encoder and its decoder. `features_shape` is that of one image or spectrogram, or None for text."""
    source: dict[str, Shape] = dict.fromkeys(("input_ids", "attention_mask"), (BATCH, ENCODER_SEQUENCE))
    if features_shape:
        source = {model.main_input_name: (BATCH, *features_shape)}

    def first_step(inputs: Tensors) -> tuple[Any, torch.Tensor]:
        # Only a step of the decoder computes cross-attention's keys and values. The exporter drops the rest of it.
        tokens = torch.zeros(next(iter(inputs.values())).shape[0], 2, dtype=torch.int64)
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        return cache, _call(model, cache, **inputs, decoder_input_ids=tokens).encoder_last_hidden_state

    def encode(inputs: Tensors) -> Tensors:
        return _named_tensors(first_step(inputs)[0].cross_attention_cache, PRESENT, "encoder.")

    encoder = dataclasses.replace(_part(model, encode, source), masks_only_padding=True)
    with torch.no_grad():
        example = encoder.make_inputs({name: (1, *shape[1:]) for name, shape in encoder.shapes.items()})
        cache, encoded = first_step(example)
    _, encoded_length, width = encoded.shape

    def decode(inputs: Tensors) -> Tensors:
        past, cross = _cache_from(inputs, "decoder."), _cache_from(inputs, "encoder.")
        batch, _, length, _ = cross.layers[0].keys.shape
        logits = _call(
            model,
            transformers.EncoderDecoderCache(past, cross),
            # With the keys and values at hand, the decoder reads only the shape of the encoder's output.
            encoder_outputs=BaseModelOutput(last_hidden_state=torch.zeros(batch, length, width)),
            attention_mask=inputs.get("encoder_attention_mask"),
            decoder_input_ids=inputs["input_ids"],
        ).logits
        return {"logits": logits} | _named_tensors(past, PRESENT, "decoder.")

    shapes: dict[str, Shape] = {"input_ids": (BATCH, SEQUENCE)}
    if not features_shape:
        shapes["encoder_attention_mask"] = (BATCH, ENCODER_SEQUENCE)
    shapes |= _cache_shapes(cache.self_attention_cache, "decoder.", PAST_SEQUENCE)
    cross_length = encoded_length if features_shape else ENCODER_SEQUENCE
    shapes |= _cache_shapes(cache.cross_attention_cache, "encoder.", cross_length)
    return {ENCODER: encoder, DECODER: _part(model, decode, shapes)}


def _call(model: Any, cache: Any, **inputs: Any) -> Any:
    """Runs the model, which adds to the cache. Newer versions of transformers have another name for that argument."""
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(**inputs, **{keyword: cache}, use_cache=True)


def _named_tensors(cache: Any, prefix: str, attention: str) -> Tensors:
    """Returns a cache's tensors under names such as `present.0.decoder.key`."""
    return {
        f"{prefix}.{index}.{attention}{role}": tensor
        for index, layer in enumerate(cache.layers)
        for role, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _cache_shapes(cache: Any, attention: str, length: int | str) -> dict[str, Shape]:
    tensors = _named_tensors(cache, PAST, attention)
    return {name: (BATCH, tensor.shape[1], length, tensor.shape[3]) for name, tensor in tensors.items()}


def _cache_from(inputs: Tensors, attention: str) -> Any:
    """Returns a cache that holds these inputs themselves. Updating an empty one would add a Concat for each."""
    cache, index = transformers.DynamicCache(), 0
    while (keys := inputs.get(f"{PAST}.{index}.{attention}key")) is not None:
        values = inputs[f"{PAST}.{index}.{attention}value"]
        cache.update(keys[:0, :0, :0], values[:0, :0, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
        index += 1
    return cache


def _part(model: Any, call: Callable[[Tensors], Tensors], shapes: dict[str, Shape]) -> TorchModel:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size

    def make_inputs(point: Point) -> Tensors:
        generator = torch.Generator().manual_seed(0)
        inputs: Tensors = {}
        for name, shape in point.items():
            if name == "input_ids":
                inputs[name] = torch.randint(vocabulary, shape, generator=generator)
            elif name.endswith("attention_mask"):
                inputs[name] = torch.ones(shape, dtype=torch.int64)
                inputs[name][1:, 1 : shape[1] // 3] = 0
            elif name == "position_ids":
                inputs[name] = inputs["attention_mask"].cumsum(1)[:, -shape[1] :].contiguous() - 1
            else:
                inputs[name] = torch.randn(shape, generator=generator)
        return inputs

    return TorchModel(
        model,
        call,
        shapes={
            name: tuple(_TRACED[size] if isinstance(size, str) else size for size in shape)
            for name, shape in shapes.items()
        },
        make_inputs=make_inputs,
        dynamic_axes={
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in shapes.items()
        },
    )
