"""Reads from a generative model's config.json how many tokens it takes, and chooses the default lengths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.config.generation import GenerationSettings
from pipeline.core.errors import InputError

MAX_LENGTH, MAX_ENCODER_LENGTH = "generation.max_length", "generation.max_encoder_length"
# Every step reads the whole cache, so the default is no longer than most uses need.
_USUAL_LENGTH, _USUAL_ANSWER_LENGTH = 1024, 512
_POSITION_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


def limits_of(config: Mapping[str, Any], *, has_text_encoder: bool) -> dict[str, int]:
    """Returns the most that each length may be, by its dotted key, where the config says."""
    if config.get("relative_attention_num_buckets"):  # T5 has no table of positions, whatever its n_positions says
        return {}
    sections = {MAX_LENGTH: config.get("decoder") or config.get("text_config") or config}
    if has_text_encoder:
        sections[MAX_ENCODER_LENGTH] = config.get("encoder") or config
    return {key: length for key, section in sections.items() if (length := _positions(section))}


def _positions(config: Any) -> int | None:
    lengths = (config.get(key) for key in _POSITION_KEYS) if isinstance(config, Mapping) else ()
    return next((length for length in lengths if isinstance(length, int) and length > 1), None)


def defaults_within(limits: Mapping[str, int], *, has_encoder: bool) -> dict[str, int]:
    """Returns the lengths for a user who sets none, by their dotted keys."""
    usual = _USUAL_ANSWER_LENGTH if has_encoder else _USUAL_LENGTH
    lengths = {MAX_LENGTH: min(usual, limits.get(MAX_LENGTH, usual))}
    if (longest := limits.get(MAX_ENCODER_LENGTH)) and longest < GenerationSettings.max_encoder_length:
        lengths[MAX_ENCODER_LENGTH] = longest
    return lengths


def check_within(limits: Mapping[str, int], settings: GenerationSettings) -> None:
    """Refuses a length for which the model has no positions."""
    for key, limit in limits.items():
        if (length := getattr(settings, key.removeprefix("generation."))) > limit:
            raise InputError(f"{key}={length}, but the model has only {limit} positions.", f"set {key}={limit}.")
