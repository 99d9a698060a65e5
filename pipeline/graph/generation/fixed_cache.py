"""Rewrites a decoder whose cache grows as one whose cache has a fixed size and is written in place.

`core.record.generation` describes the result. The source may have a cache or none, may be merged with an If on
`use_cache_branch`, and may compute the keys and values of cross-attention itself or take them from its encoder.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.record.generation import GenerationLayout
from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.core.units import format_shape
from pipeline.graph.execution import cpu
from pipeline.graph.files import load
from pipeline.graph.generation import encoder_inputs, grouped_query, products, self_check, source_forms
from pipeline.graph.generation.attention_blocks import is_grouped_query_attention
from pipeline.graph.generation.decoder_rewrite import DecoderRewrite
from pipeline.graph.generation.source_interface import ATTENTION_MASK, DecoderInputs
from pipeline.graph.generation.tracing import DecoderTrace, call_feeds, probe_sizes
from pipeline.graph.precision import cache_types

CHUNK_SIZE = 64


@dataclass(frozen=True)
class FixedCacheModel:
    """Holds the rewritten graphs, and the description that a generation loop runs them by."""

    decoder: ir.Model
    encoder: ir.Model | None
    layout: GenerationLayout
    source_inputs: tuple[TensorInfo, ...]  # of the given decoder, with the sizes that an empty cache needs


def to_fixed_cache(
    decoder: ir.Model,
    encoder: ir.Model | None = None,
    *,
    max_length: int,
    max_batch: int = 1,
    max_encoder_length: int = 512,
    encoder_shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "native",
) -> FixedCacheModel:
    """Returns the fixed-cache form of these normalized models, after comparing it with them. They are not edited.

    `encoder_shapes` are the shapes of an input for an audio or image encoder whose file leaves them open.
    `precision` is the one that the decoder will be built in, and so the type in which the encoder hands over.
    """
    decoder = decoder.clone()
    for node in filter(is_grouped_query_attention, decoder.graph):
        grouped_query.declare_cache_sizes(node)
    inputs = DecoderInputs.of(source_inputs := load.describe(decoder).inputs)
    _check_sizes(inputs, max_length)
    new_encoder, source_encoded = None, {}
    if encoder is not None:
        new_encoder = source_forms.at_cache_opset(encoder)
        encoder_inputs.declare_shapes(new_encoder, encoder_shapes or {})
        source_encoded = _encode(encoder, encoder_inputs.sample(new_encoder, padded=False))
    takes_text = encoder is not None and encoder_inputs.takes_text(encoder)
    plain = source_forms.logits_alone(decoder, inputs)
    plain_inputs = DecoderInputs.of(load.describe(plain).inputs)
    sources = _encoder_sources(plain_inputs, source_encoded)
    encoded_shapes = {name: source_encoded[source].shape for name, source in sources.items()}
    trace = _trace(plain, plain_inputs, encoded_shapes, takes_text=takes_text)
    outputs = {str(value.name): value for value in new_encoder.graph.outputs} if new_encoder else {}
    handed_over = {name: outputs[source] for name, source in sources.items()}
    rewrite = DecoderRewrite(trace, new_encoder, handed_over, max_length=max_length)
    layout = GenerationLayout(
        max_length=max_length,
        vocabulary_size=rewrite.run(),
        caches=rewrite.caches,
        chunk_size=min(CHUNK_SIZE, max_length),
        max_batch=max_batch,
        encoder_outputs=tuple(rewrite.encoder_outputs),
        encoder_lengths=encoder_inputs.padded_lengths(max_encoder_length) if takes_text else (),
    )
    products.as_joined_gemms(rewrite.decoder)
    encoded = _encode(new_encoder, encoder_inputs.sample(new_encoder, padded=True)) if new_encoder else {}
    self_check.check_against_source(decoder, rewrite.decoder, layout, source_encoded=source_encoded, encoded=encoded)
    if new_encoder:
        cache_types.share_type(rewrite.decoder, new_encoder, precision)
    return FixedCacheModel(rewrite.decoder, new_encoder, layout, source_inputs)


def _check_sizes(inputs: DecoderInputs, max_length: int) -> None:
    if max_length < 2:
        raise InputError(f"a cache of {max_length} tokens has no room for an answer.", "raise generation.max_length.")
    shape = inputs.token_ids.shape
    if len(shape) != 2 or not all(isinstance(size, str) for size in shape):
        raise InputError(
            f"the decoder's '{inputs.token_ids.name}' is {format_shape(shape)}.",
            "export it with a dynamic batch size and number of tokens, or give the merged decoder.",
        )


def _encode(encoder: ir.Model, feeds: cpu.Arrays) -> cpu.Arrays:
    """Returns the encoder's outputs, with the mask that a text was given."""
    with cpu.open_model(encoder) as run:
        return run(feeds) | ({ATTENTION_MASK: feeds[ATTENTION_MASK]} if encoder_inputs.takes_text(encoder) else {})


def _encoder_sources(inputs: DecoderInputs, encoded: cpu.Arrays) -> dict[str, str]:
    """Maps the decoder's inputs to the encoder's outputs, and refuses a pair of models that do not fit."""
    sources = inputs.encoder_sources(list(encoded))
    wanted = [tensor for tensor in (inputs.encoder_states, *inputs.cross_past) if tensor]
    for tensor in wanted:
        if not encoded:
            raise InputError(f"the decoder takes '{tensor.name}', and has no encoder.", "add it to model.parts.")
        if tensor.name not in sources:
            raise InputError(
                f"the decoder takes '{tensor.name}', which the encoder does not give.",
                "give the merged decoder, or the one with no cache inputs: those compute it themselves.",
            )
        shape = encoded[sources[tensor.name]].shape
        if len(shape) != len(tensor.shape) or (isinstance(tensor.shape[-1], int) and tensor.shape[-1] != shape[-1]):
            raise InputError(
                f"the decoder's '{tensor.name}' is {format_shape(tensor.shape)}, and the encoder gives "
                f"{format_shape(shape)}.",
                "give the encoder and the decoder of one model.",
            )
    if encoded and not wanted:
        raise InputError(
            "the decoder takes nothing from the encoder.", "give the encoder and the decoder of one model."
        )
    return sources


def _trace(
    model: ir.Model, inputs: DecoderInputs, encoded_shapes: dict[str, Shape], *, takes_text: bool
) -> DecoderTrace:
    # onnxruntime's GroupQueryAttention takes a batch of several tokens only with an empty cache.
    with_past = bool(inputs.past) and not any(map(is_grouped_query_attention, model.graph))
    fixed_length = next((shape[-2] for shape in encoded_shapes.values()), None)
    probes = probe_sizes(with_past=with_past, fixed_encoder_length=None if takes_text else fixed_length)
    points = [
        {name: array.shape for name, array in call_feeds(inputs, call, encoded_shapes).items()} for call in probes
    ]
    return DecoderTrace(source_forms.with_plain_attention(model, points), inputs, probes, encoded_shapes)
