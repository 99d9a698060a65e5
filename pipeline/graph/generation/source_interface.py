"""Tells what each input of an exported decoder is for. Exporters agree on these names, whatever the model."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo

ATTENTION_MASK = "attention_mask"
_PAST = re.compile(r"past(?!.*len)", re.IGNORECASE)
_OF_ENCODER = re.compile(r"encoder|cross", re.IGNORECASE)
_CACHE_PREFIX = re.compile(r"(past|present)(_key_values?(?=[._]\d))?|[^a-z0-9]")


def has_cache(names: Iterable[str]) -> bool:
    """Tells whether some of these inputs take the keys and values of earlier tokens."""
    return any(_PAST.match(name) for name in names)


def present_of(past: str, outputs: Collection[str]) -> str | None:
    """Returns the output that gives this cache input its next value, such as `present.0.key`."""
    stem = _CACHE_PREFIX.sub("", past.lower())
    return next((name for name in outputs if _CACHE_PREFIX.sub("", name.lower()) == stem), None)


def logits_of(outputs: Sequence[str]) -> str:
    """Returns the name of the output that scores the next token."""
    if name := next((name for name in outputs if "logits" in name.lower()), None):
        return name
    raise InputError(
        f"the decoder has no output called 'logits', only {', '.join(outputs[:3])}.",
        "export the model with its language-model head, and name that output 'logits'.",
    )


@dataclass(frozen=True)
class DecoderInputs:
    """Holds a decoder's inputs by their purpose."""

    token_ids: TensorInfo
    past: tuple[TensorInfo, ...]  # of self-attention; each grows along its last axis but one
    cross_past: tuple[TensorInfo, ...]
    masks: tuple[TensorInfo, ...]
    positions: tuple[TensorInfo, ...]
    encoder_states: TensorInfo | None
    encoder_mask: TensorInfo | None
    use_cache_branch: TensorInfo | None

    @staticmethod
    def of(inputs: Sequence[TensorInfo]) -> DecoderInputs:
        """Sorts the inputs, and refuses one that a generation loop could not fill."""
        rest = {tensor.name: tensor for tensor in inputs}

        def take(*names: str) -> tuple[TensorInfo, ...]:
            return tuple(rest.pop(name) for name in names if name in rest)

        def take_one(*names: str) -> TensorInfo | None:
            return next((rest.pop(name) for name in names if name in rest), None)

        if not (token_ids := take_one("decoder_input_ids", "input_ids")):
            raise InputError("the decoder has no input called 'input_ids'.", "export a decoder that takes token ids.")
        past = take(*filter(_PAST.match, list(rest)))
        sorted_inputs = DecoderInputs(
            token_ids=token_ids,
            past=tuple(tensor for tensor in past if not _OF_ENCODER.search(tensor.name)),
            cross_past=tuple(tensor for tensor in past if _OF_ENCODER.search(tensor.name)),
            masks=take("decoder_attention_mask") or take(ATTENTION_MASK),
            positions=take("position_ids", "decoder_position_ids", "cache_position"),
            encoder_states=take_one("encoder_hidden_states", "encoder_outputs"),
            encoder_mask=take_one("encoder_attention_mask", ATTENTION_MASK),
            use_cache_branch=take_one("use_cache_branch"),
        )
        if rest:
            raise InputError(
                f"generation has no value for the decoder's input '{next(iter(rest))}'.",
                "export the decoder with only input_ids, attention_mask, position_ids, past_key_values.* and, "
                "after an encoder, encoder_hidden_states and encoder_attention_mask.",
            )
        return sorted_inputs

    def encoder_sources(self, encoder_outputs: Sequence[str]) -> dict[str, str]:
        """Maps each input that the encoder fills to that output of the encoder's."""
        sources = {past.name: name for past in self.cross_past if (name := present_of(past.name, encoder_outputs))}
        others = [name for name in encoder_outputs if name not in (*sources.values(), ATTENTION_MASK)]
        if self.encoder_states and others:
            usual = (self.encoder_states.name, "last_hidden_state")
            sources[self.encoder_states.name] = next((name for name in usual if name in others), others[0])
        return sources
