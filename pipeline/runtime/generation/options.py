"""Reads the options of a generation from a checkpoint's generation_config.json and from the caller.

They have the names that transformers gives them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.config import options
from pipeline.config.options import flag, many, number, option, text, whole
from pipeline.core.errors import InputError, choices

if TYPE_CHECKING:
    from pipeline.data.processor import Processor

_token = whole(0)
_tokens = many(_token)

# Options of transformers that change the text and are not implemented, each with the value at which it does nothing.
_NOT_IMPLEMENTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "sequence_bias": None,
}
# These describe the file, choose how transformers computes, or only matter beside an option that is reported.
_WITHOUT_EFFECT = (
    *("_", "transformers_version", "pad_token_id", "use_cache", "cache_", "max_cache_len", "compile_", "output_"),
    *("disable_compile", "return_dict_in_generate", "assistant_", "num_assistant_", "target_lookbehind"),
    *("length_penalty", "early_stopping", "num_beam_groups", "renormalize_logits", "remove_invalid_values"),
    *("alignment_heads", "is_multilingual", "max_initial_timestamp_index", "prev_sot_token_id"),
)


def _seed(value: Any) -> int:
    if not str(value).isdecimal():
        raise ValueError("a whole number of at least 0")
    return int(value)


def _forced_pair(value: Any) -> tuple[int, int | None]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("pairs of a position and a token")
    return _token(value[0]), None if value[1] is None else _token(value[1])


def _named_tokens(value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise ValueError("a mapping from names to tokens")
    return {str(name): _token(token) for name, token in value.items()}


@dataclass(frozen=True)
class GenerationOptions:
    """Holds how tokens are chosen and when a generation ends."""

    max_new_tokens: int | None = option(None, whole(1), "Most tokens to generate")
    max_length: int | None = option(None, whole(1), "Most tokens with the prompt, where max_new_tokens is not set")
    min_new_tokens: int | None = option(None, whole(0), "Tokens to generate before an end token is allowed")
    min_length: int = option(0, whole(0), "The same with the prompt, where min_new_tokens is not set")
    do_sample: bool = option(False, flag, "Draw each token instead of taking the best")
    temperature: float = option(1.0, number(0), "What the scores are divided by; 0 takes the best token")
    top_k: int = option(0, whole(0), "Draw from this many best tokens; 0 for all")
    top_p: float = option(1.0, number(0, 1), "Draw from the fewest best tokens that have this probability")
    seed: int | None = option(None, _seed, "Makes the draws repeatable")
    repetition_penalty: float = option(1.0, number(0.001), "Weakens the score of each token that has occurred")
    no_repeat_ngram_size: int = option(0, whole(0), "No run of this many tokens occurs twice")
    eos_token_id: tuple[int, ...] = option((), _tokens, "The end tokens")
    bos_token_id: int | None = option(None, _token, "Stands for an empty prompt")
    decoder_start_token_id: int | None = option(None, _token, "The first token of a decoder that has an encoder")
    forced_bos_token_id: int | None = option(None, _token, "The token at position 1")
    forced_eos_token_id: tuple[int, ...] = option((), _tokens, "The last token that the length allows")
    forced_decoder_ids: tuple[tuple[int, int | None], ...] = option((), many(_forced_pair), "Tokens by position")
    suppress_tokens: tuple[int, ...] = option((), _tokens, "Tokens that are never chosen")
    begin_suppress_tokens: tuple[int, ...] = option((), _tokens, "Tokens that are not chosen first")
    bad_words_ids: tuple[tuple[int, ...], ...] = option((), many(_tokens), "Runs of tokens that never occur")
    chat: bool | None = option(None, flag, "Put text in the chat template; by default, if there is one")
    language: str | None = option(None, text, "Whisper's language code; detected if not set")
    task: str | None = option(None, text, "Whisper's `transcribe` or `translate`")
    lang_to_id: Mapping[str, int] | None = option(None, _named_tokens, "Whisper's language tokens")
    task_to_id: Mapping[str, int] | None = option(None, _named_tokens, "Whisper's task tokens")
    no_timestamps_token_id: int | None = option(None, _token, "The token that ends Whisper's prompt")

    @property
    def samples(self) -> bool:
        """Tells whether tokens are drawn at random."""
        return self.do_sample and self.temperature > 0

    def changed(self, **changes: Any) -> GenerationOptions:
        """Returns these options with a caller's changes. A change to None leaves an option as it is.

        Giving temperature, top_k or top_p turns sampling on, unless do_sample is given too.
        """
        changes = {name: _plain(value) for name, value in changes.items() if value is not None}
        for name in [name for name in changes if name not in _NAMES]:
            if name not in _NOT_IMPLEMENTED:
                raise InputError(f"generate has no option '{name}'.", choices(name, _NAMES))
            if changes.pop(name) != _NOT_IMPLEMENTED[name]:
                raise InputError(f"generate does not implement {name}.", "leave it out.")
        if changes.keys() & {"temperature", "top_k", "top_p"}:
            changes.setdefault("do_sample", True)
        if "max_length" in changes:
            changes.setdefault("max_new_tokens", None)
        checked = options.read(GenerationOptions, changes)
        return dataclasses.replace(self, **{name: getattr(checked, name) for name in changes})


_NAMES = tuple(field.name for field in dataclasses.fields(GenerationOptions))


def _plain(value: Any) -> Any:
    """Turns an array, a set or a range into a list, which the readers take."""
    if isinstance(value, set | frozenset | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def checkpoint_options(processor: Processor | None) -> tuple[GenerationOptions, list[str]]:
    """Returns the options that a checkpoint asks for, and a note if it asks for any that are not implemented."""
    if processor is None:
        return GenerationOptions(), []
    model = _set_values(processor.config("config.json"))
    model = _set_values(model.get("decoder") or model.get("text_config") or {}) | model
    if asked := _set_values(processor.config(source := "generation_config.json")):
        fallbacks = ["decoder_start_token_id", *(["forced_decoder_ids"] if "no_timestamps_token_id" in asked else [])]
        asked = {name: model[name] for name in fallbacks if name in model} | asked
    else:  # older checkpoints keep them among the model's own settings
        source = "config.json"
        asked = {name: value for name, value in model.items() if name in _NAMES or name in _NOT_IMPLEMENTED}
    try:
        honoured = options.read(GenerationOptions, {name: value for name, value in asked.items() if name in _NAMES})
    except InputError as error:
        raise InputError(f"in the model's {source}, {error.message}", error.fix) from None
    dropped = [
        f"{name}={str(value)[:40]}"
        for name, value in asked.items()
        if value and name not in _NAMES and not name.startswith(_WITHOUT_EFFECT) and value != _NOT_IMPLEMENTED.get(name)
    ]
    if not dropped:
        return honoured, []
    return honoured, [
        f"the model's {source} asks for {', '.join(dropped)}, which generate does not implement, "
        "so its text can differ from transformers'."
    ]


def _set_values(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None}
