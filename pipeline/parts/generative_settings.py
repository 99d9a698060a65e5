"""Refuses the settings that cannot apply to a generative model, and completes those that it needs."""

from __future__ import annotations

import dataclasses
from operator import attrgetter

from pipeline.config import options
from pipeline.config.generation import GenerationSettings
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.data.processor import Processor
from pipeline.sources import generation_lengths

_SIZES = "set generation.max_batch, generation.max_length and generation.max_encoder_length instead."
_FIXED_INTERFACE = "leave it out: the generation loop needs the inputs and outputs as they are."
_REFUSED = {  # a setting or a group, and the fix
    **dict.fromkeys(("shapes", "batch", "model.profiles", "model.free_batch", "benchmark.shapes"), _SIZES),
    **dict.fromkeys(("model.outputs", "model.inputs", "model.constants", "model.postprocess"), _FIXED_INTERFACE),
    **dict.fromkeys(("casting.io", "casting.uint8_inputs"), _FIXED_INTERFACE),
    "model.preprocess": "leave it out: images are prepared as the processor's preprocessor_config.json says.",
    "lowering.fallback": "leave it out: every step has to stay on the GPU.",
    "verify.metric": "give the expected texts as verify.labels=, or compare the texts in run.json.",
    "verify.min_psnr_db": "leave it out.",
}


def refuse_unusable(settings: Settings) -> None:
    """Raises InputError for a setting that is about a model which is called once."""
    for key, setting in options.walk(Settings):
        fix = _REFUSED.get(key) or _REFUSED.get(key.rpartition(".")[0])
        if fix and attrgetter(key)(settings) != setting.default:
            raise InputError(f"{key} cannot apply to a model that generates.", fix)
    if settings.verify.task not in (None, "tokens", "transcripts"):
        raise InputError("a model that generates is judged by its tokens and its text.", "leave out verify.task.")
    for name, part in (settings.model.parts or {}).items():
        if part.profiles:
            raise InputError(
                f"model.parts.{name}.profiles cannot apply, since a generative model's cache gets a fixed size.", _SIZES
            )
        if part.runtime != "tensorrt" or "casting.io" in part.overrides:
            key = "runtime" if part.runtime != "tensorrt" else "casting.io"
            raise InputError(f"model.parts.{name}.{key} cannot apply to a model that generates.", "leave it out.")


def with_lengths(
    asked: GenerationSettings, processor: Processor | None, *, has_encoder: bool, has_text_encoder: bool
) -> GenerationSettings:
    """Fills in the lengths that the user left open, and refuses those that the model has no positions for."""
    config = processor.config("config.json") if processor else {}
    limits = generation_lengths.limits_of(config, has_text_encoder=has_text_encoder)
    defaults = generation_lengths.defaults_within(limits, has_encoder=has_encoder)
    lengths = {key.removeprefix("generation."): length for key, length in defaults.items()}
    left_open = {
        key: length for key, length in lengths.items() if getattr(asked, key) == getattr(GenerationSettings, key)
    }
    completed = dataclasses.replace(asked, **left_open)
    generation_lengths.check_within(limits, completed)
    return completed
