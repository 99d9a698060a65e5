"""Reads `model.parts`, which names the ONNX files of a model in several parts and gives each its own settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.config import options
from pipeline.core.errors import InputError, choices
from pipeline.core.overrides import Overrides
from pipeline.core.record.parts import Runtime
from pipeline.core.signature.shapes import ProfileSetting

_FORM = "each part's name and settings, as in {encoder: {onnx: encoder.onnx}, head: {onnx: head.onnx}}"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,39}")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
_MODEL_KEYS = ("onnx", "sha256", "profiles")  # read as the `model.*` keys of the same names are
_JOB_KEYS = ("precision", "workspace", "builder", "lowering", "casting", "calibration", "tuning")
_OF_THE_WHOLE_MODEL = (
    "builder.device",
    "builder.plugins",
    "builder.verbose",
    "calibration.data",
    "calibration.batches",
    "casting.uint8_inputs",
    "lowering.fallback",
    "tuning.latency_cap_ms",
)


@dataclass(frozen=True)
class PartSettings:
    """Holds one entry of `model.parts`. With no `onnx`, it sets up a part that the pipeline makes itself."""

    onnx: str | None = None
    sha256: str | None = None
    profiles: tuple[ProfileSetting, ...] = ()
    runtime: Runtime = "tensorrt"
    overrides: Overrides = field(default_factory=dict)  # of the job's settings, such as `precision`, by dotted key


def read_parts(value: Any) -> dict[str, PartSettings] | None:
    """Reads `model.parts`. A part that is null is left out, so that an override can remove one."""
    if not isinstance(value, Mapping):
        raise ValueError(_FORM)
    entries = {str(name): entry for name, entry in value.items() if entry is not None}
    _check_names(list(entries))
    return {name: _read_part(f"model.parts.{name}", entry) for name, entry in entries.items()} or None


def _check_names(names: list[str]) -> None:
    """Refuses a name that could not be a folder on every OS, or a key in an override."""
    by_lower_case: dict[str, str] = {}
    for name in names:
        if not _NAME.fullmatch(name) or _WINDOWS_DEVICE.fullmatch(name):
            raise InputError(
                f"{name[:60]!r} cannot be the name of a part, since that becomes the name of a folder.",
                "use up to 40 letters, digits, underscores and hyphens, and no name that Windows reserves, like aux.",
            )
        if (other := by_lower_case.setdefault(name.lower(), name)) != name:
            raise InputError(f"the parts '{other}' and '{name}' differ only in letter case.", "rename one of them.")


def _read_part(key: str, entry: Any) -> PartSettings:
    from pipeline.config.model import ModelSettings  # it imports this module
    from pipeline.config.settings import Settings

    if isinstance(entry, str):
        entry = {"onnx": entry}
    valid = (*_MODEL_KEYS, "runtime", *_JOB_KEYS)
    if not isinstance(entry, Mapping):
        raise InputError(f"'{key}' is a group of settings, not {entry!r}.", choices("", valid))
    entry = {name: setting for name, setting in entry.items() if setting is not None}
    if unknown := [str(name) for name in entry if name not in valid]:
        raise InputError(f"unknown key '{key}.{unknown[0]}'.", choices(unknown[0], valid))
    model = options.read(ModelSettings, {name: entry[name] for name in _MODEL_KEYS if name in entry}, f"{key}.")
    job_values = {name: entry[name] for name in _JOB_KEYS if name in entry}
    job = options.read(Settings, job_values, f"{key}.")
    overrides = dict(options.flatten(Settings, job_values)) | (
        {"precision": job.precision} if "precision" in entry else {}
    )
    if shared := [name for name in overrides if name in _OF_THE_WHOLE_MODEL]:
        raise InputError(f"{shared[0]} cannot be set for one part, as in {key}.", "set it for the whole model.")
    try:
        runtime = options.one_of("tensorrt", "onnxruntime")(entry.get("runtime", "tensorrt"))
    except ValueError as error:
        raise InputError(f"{key}.runtime={entry['runtime']} is not valid.", f"use {error}.") from error
    if runtime == "onnxruntime" and (unusable := [*overrides, *(["profiles"] if model.profiles else [])]):
        raise InputError(
            f"{key}.{unusable[0]} cannot apply, since onnxruntime runs that part's file as it is.",
            f"leave it out, or set {key}.runtime=tensorrt.",
        )
    return PartSettings(model.onnx, model.sha256, model.profiles, runtime, overrides)
