"""Works out the config of each part's job from that of the whole model."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from pipeline.config import options
from pipeline.config.parts import WHOLE_MODEL_KEYS
from pipeline.config.precision import QUANTIZED
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError, choices
from pipeline.core.overrides import Overrides, Values
from pipeline.core.signature.shapes import NamedSizes, ProfileSetting
from pipeline.job_context import JobContext
from pipeline.parts import node_settings
from pipeline.parts.multipart_model import Part

# These settings and groups are about the whole model's inputs, outputs and result, so a part has their defaults.
_OF_THE_WHOLE_MODEL = (
    "shapes",
    "batch",
    "baseline",
    "model",
    "generation",
    "gate",
    "export",
    "verify.min_agreement",
    "verify.min_psnr_db",
    *WHOLE_MODEL_KEYS,
)
_OF_ONE_GRAPH = ("calibration.ranges", "tuning.forms")
_MOST_TIMING_S = 1.0  # of a part alone, which only has to show where the time goes


def check_names(settings: Settings, names: Sequence[str]) -> None:
    """Refuses an entry of `model.parts` that names no file, and none of the parts that the model has."""
    for name, entry in (settings.model.parts or {}).items():
        if entry.onnx or name in names:
            continue
        if not names:
            raise InputError(
                f"model.parts.{name} names no file, and the model has no such part.",
                f"add model.parts.{name}.onnx=FILE, or leave it out if the model is one file.",
            )
        raise InputError(f"model.parts.{name} names no file, and the model has no such part.", choices(name, names))


def precision_of(name: str, settings: Settings) -> str:
    """Returns the precision that the user asks of a part."""
    entry = (settings.model.parts or {}).get(name)
    return entry.overrides.get("precision", settings.precision) if entry else settings.precision


def configs_of(parts: Sequence[Part], whole: Config, context: JobContext) -> dict[str, Config]:
    """Returns the config of each part that becomes an engine."""
    settings, engines = whole.settings, [part for part in parts if part.runtime == "tensorrt"]
    check_names(settings, [part.name for part in parts])
    _check_runtimes(parts, settings)
    for key in (key for key in _OF_ONE_GRAPH if attrgetter(key)(settings)):
        raise InputError(
            f"{key} is about one graph, and this model is in several parts.",
            f"set it for a part, as model.parts.NAME.{key}. The parts are: {', '.join(part.name for part in engines)}.",
        )
    shared: Overrides = {
        "benchmark.batch_curve": False,
        "benchmark.transfers": False,  # what a part reads and writes mostly stays on the GPU
        "benchmark.duration_s": min(settings.benchmark.duration_s, _MOST_TIMING_S),
    }
    if settings.tune and engines:
        shared["tuning.budget_s"] = settings.tuning.budget_s / len(engines)
    by_node, base = node_settings.share_out(settings, engines, context), Config(_without_the_whole_model(whole.values))
    return {part.name: _config_of(part, base.changed(shared | by_node[part.name]), settings) for part in engines}


def _check_runtimes(parts: Sequence[Part], settings: Settings) -> None:
    for part in parts:
        entry = (settings.model.parts or {}).get(part.name)
        if entry and part.runtime == "onnxruntime" and (entry.overrides or entry.profiles):
            raise InputError(
                f"the settings in model.parts.{part.name} cannot apply, since that part runs on onnxruntime.",
                "leave them out.",
            )
        if entry and entry.runtime == "onnxruntime" and part.runtime == "tensorrt":
            raise InputError(
                f"model.parts.{part.name}.runtime=onnxruntime cannot apply, since that part has to be an engine.",
                "leave it out.",
            )


def _without_the_whole_model(values: Values) -> Values:
    values = copy.deepcopy(values)
    for key, field in options.walk(Settings):
        if key in _OF_THE_WHOLE_MODEL or key.partition(".")[0] in _OF_THE_WHOLE_MODEL:
            options.put(values, key, files.plain(field.default))
    return values


def _config_of(part: Part, base: Config, whole: Settings) -> Config:
    entry = (whole.model.parts or {}).get(part.name)
    own: Overrides = {
        "model.name": part.name,
        "model.onnx": str(part.onnx),
        "model.profiles": [_as_values(profile) for profile in part.profiles],
        "verify.data": files.plain(part.verify_calls),
        "verify.task": "tensors",
    }
    config = base.changed(own | part.overrides | (entry.overrides if entry else {}))
    precisions = {config.settings.precision, *(config.settings.tuning.precisions if config.settings.tune else ())}
    if part.calibration_calls and not precisions.isdisjoint(QUANTIZED):
        return config.changed({"calibration.data": str(part.calibration_calls)})
    return config


def _as_values(profile: ProfileSetting) -> Any:
    """Returns a profile as a config file has it."""
    if isinstance(profile, NamedSizes):
        return files.plain({"dims": profile.dims.sizes, **profile.inputs})
    return files.plain(profile)
