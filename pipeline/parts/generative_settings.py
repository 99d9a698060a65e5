"""Refuses the settings that cannot apply to a generative model, completes the rest, and gives each part its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from operator import attrgetter

from pipeline.config import options
from pipeline.config.generation import GenerationSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Overrides
from pipeline.core.record.generation import LOGITS
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.token_choice import NEXT_TOKEN
from pipeline.data.processor import Processor
from pipeline.parts import part_settings
from pipeline.runtime.generation.step_runner import DECODER, SAMPLER
from pipeline.sources import generation_lengths
from pipeline.verify.metrics.tensor_errors import TOLERANCES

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
_NOT_FOR_THE_SAMPLER = ("calibration.", "casting.", "tuning.", "tune")
_FAULT_LIMITS = TOLERANCES["int8"]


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


def overrides_of(part: str, outputs: Sequence[TensorInfo], settings: Settings) -> Overrides:
    """Returns the settings in which a part's own job differs from the whole model's."""
    precision, overrides = part_settings.precision_of(part, settings), dict[str, object]()
    if part == SAMPLER:
        unused = ((key, setting) for key, setting in options.walk(Settings) if key.startswith(_NOT_FOR_THE_SAMPLER))
        overrides = {key: files.plain(setting.default) for key, setting in unused} | {"precision": "fp32"}
    elif precision != "fp32":
        # A few calls cannot judge rounding: it moves Whisper's encoder a long way where there is silence, and the text
        # stays the same. So a part's own check looks for faults, and the check of what is generated decides the rest.
        overrides["verify.max_error"] = max(_FAULT_LIMITS.max_error, settings.verify.max_error or 0)
        overrides["verify.rms_error"] = max(_FAULT_LIMITS.rms_error, settings.verify.rms_error or 0)
        overrides |= {"verify.min_agreement": 0} if part == DECODER else {}
    if part == DECODER:  # as the choice of a class, a near tie does not fail `next_token`
        tasks = {tensor.name: "tensors" for tensor in outputs if tensor.name != NEXT_TOKEN}
        overrides["verify.task"] = tasks | {LOGITS: "classes"}
    entry = (settings.model.parts or {}).get(part)  # the driver does not know it if the part was renamed
    return overrides | (entry.overrides if entry else {})
