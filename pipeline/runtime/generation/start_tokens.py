"""Works out the tokens that the decoder of an encoder-decoder model starts from."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.core.errors import InputError, choices
from pipeline.runtime.generation.options import GenerationOptions

DETECT_LANGUAGE = -1  # stands at index 1 of Whisper's start tokens until the model has named the language


def start_tokens(options: GenerationOptions) -> tuple[int, ...]:
    """Returns the decoder's start token, and for Whisper its language, task and no-timestamps tokens."""
    first = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
    if first is None:
        raise InputError(
            "the token that the decoder starts from is not known.",
            "set model.processor to the checkpoint's folder or hub name, or pass decoder_start_token_id=.",
        )
    if options.no_timestamps_token_id is None:
        return (first,)
    forced = {} if options.language or options.task else dict(options.forced_decoder_ids)
    second, rest = forced.pop(1, None), [token for _, token in sorted(forced.items())]
    if options.lang_to_id and options.language:
        second = _look_up("language", options.language, options.lang_to_id)
    elif options.lang_to_id and second is None:
        second = DETECT_LANGUAGE
    if options.task_to_id and (options.task or options.language):
        rest = [_look_up("task", options.task or "transcribe", options.task_to_id)]
    tokens = (token for token in (first, second, *rest) if token is not None)
    return (*(token for token in tokens if token != options.no_timestamps_token_id), options.no_timestamps_token_id)


def check_language_and_task(options: GenerationOptions) -> None:
    """Refuses a language or a task for a model that has no tokens for them."""
    for name, asked, tokens in (
        ("language", options.language, options.lang_to_id),
        ("task", options.task, options.task_to_id),
    ):
        if asked and not tokens:
            raise InputError(
                f"this model has no {name} tokens, so it cannot take {name}={asked}.",
                "leave it out. Only a multilingual Whisper has them, in its generation_config.json.",
            )


def _look_up(what: str, typed: str, tokens: Mapping[str, int]) -> int:
    by_code = {name.strip("<|>"): token for name, token in tokens.items()}
    if (code := typed.lower().strip("<|>")) not in by_code:
        raise InputError(f"the model has no {what} '{typed}'.", choices(code, by_code))
    return by_code[code]
