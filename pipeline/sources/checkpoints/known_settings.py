"""Decides which of the settings that a checkpoint knows apply. The user's own always win."""

from __future__ import annotations

from operator import attrgetter

from pipeline.config import options
from pipeline.config.postprocess import PostprocessSettings
from pipeline.config.preprocess import CROPPING_RESIZES, PROPORTIONAL_RESIZES, PreprocessSettings
from pipeline.config.settings import Settings
from pipeline.core.overrides import Overrides
from pipeline.core.signature.shapes import CORNERS, ShapeRange
from pipeline.graph.vision.proportions import scaled_size

_PROPORTIONAL_KEYS = ("resize", "side_multiple", "rounding")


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
    resize = filled.get("model.preprocess.resize", model.preprocess.resize)
    if resize not in CROPPING_RESIZES:
        filled.pop("model.preprocess.crop_fraction", None)
    if resize != known.get("model.preprocess.resize"):
        filled.pop("model.preprocess.rounding", None)
    is_one_size = model.preprocess.frame or resize not in PROPORTIONAL_RESIZES
    if known.get("model.preprocess.resize") in PROPORTIONAL_RESIZES and is_one_size:
        for key in _PROPORTIONAL_KEYS:
            filled.pop(f"model.preprocess.{key}", None)
        if "model.profiles" in filled:
            filled["model.profiles"] = _at_one_image_size(known, model.preprocess.frame)
    if model.preprocess.frame:  # the engine resizes, which it does bilinearly
        filled.pop("model.preprocess.interpolation", None)
    if settings.shapes:
        filled.pop("model.profiles", None)
    if model.outputs or model.postprocess != PostprocessSettings():  # the task was that of other outputs
        filled.pop("verify.task", None)
    return filled


def _at_one_image_size(known: Overrides, frame: tuple[int, int] | None) -> list[Overrides]:
    """Returns the checkpoint's profiles with one height and width: what its processor gives a frame, or the opt."""
    ((name, shapes),) = known["model.profiles"][0].items()
    sizes = ShapeRange(*(tuple(shapes[which][2:]) for which in CORNERS))
    steps = PreprocessSettings(**{key: known[f"model.preprocess.{key}"] for key in _PROPORTIONAL_KEYS})
    size = scaled_size(*frame, sizes, steps) if frame else sizes.opt
    return [{name: {which: [*shapes[which][:2], *size] for which in CORNERS}}]
