"""Decides which of the settings that a checkpoint knows apply. The user's own always win."""

from __future__ import annotations

from operator import attrgetter

from pipeline.config import options
from pipeline.config.postprocess import PostprocessSettings
from pipeline.config.settings import Settings
from pipeline.core.overrides import Overrides


def asks_for_one_pass(settings: Settings) -> bool:
    """Tells whether the settings are those of an engine that is called once, which a language model can also be."""
    model = settings.model
    of_one_pass = (
        settings.shapes,
        settings.batch,
        model.profiles,
        model.outputs,
        model.constants,
        settings.verify.task,
    )
    return settings.generation.max_length is None and (any(of_one_pass) or model.postprocess != PostprocessSettings())


def left_to_checkpoint(known: Overrides, settings: Settings) -> Overrides:
    """Returns the known settings that the user left at their defaults, and that suit those that the user gave."""
    model, fields = settings.model, dict(options.walk(Settings))
    filled = {
        key: value
        for key, value in known.items()
        if attrgetter(key)(settings) == fields[key].default and key not in model.keep_defaults
    }
    if filled.get("model.preprocess.resize", model.preprocess.resize) != "center_crop":
        filled.pop("model.preprocess.crop_fraction", None)
    if model.preprocess.frame:  # the engine resizes, which it does bilinearly
        filled.pop("model.preprocess.interpolation", None)
    if settings.shapes:
        filled.pop("model.profiles", None)
    if model.outputs or model.postprocess != PostprocessSettings():  # the task was that of other outputs
        filled.pop("verify.task", None)
    return filled
