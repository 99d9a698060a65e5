"""Reads `model.parts`, which names the ONNX files of a model in several parts and gives each its own settings."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.config import options
from pipeline.config.builder import BuilderSettings
from pipeline.config.lowering import LoweringSettings
from pipeline.config.options import checksum, group, many, one_of, option, text
from pipeline.config.precision import PRECISIONS, CalibrationSettings, CastingSettings
from pipeline.config.speed import BenchmarkSettings, TuningSettings
from pipeline.config.verify import VerifySettings
from pipeline.core.errors import InputError
from pipeline.core.overrides import Overrides
from pipeline.core.record.parts import Runtime
from pipeline.core.signature.shapes import ProfileSetting, read_profile
from pipeline.core.units import parse_size

_FORM = "each part's name and settings, as in {encoder: {onnx: encoder.onnx}, head: {onnx: head.onnx}}"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,39}")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
# These are about the host, or about the whole model's inputs, outputs and result.
WHOLE_MODEL_KEYS = (
    "lowering.fallback",
    "lowering.fallback_nodes",
    "lowering.headroom",
    "casting.uint8_inputs",
    "calibration.data",
    "calibration.batches",
    "verify.data",
    "verify.batches",
    "verify.labels",
    "verify.metric",
    "verify.max_drop",
    "verify.batch_check",
    "benchmark.shapes",
    "tuning.latency_cap_ms",
)
_HOST_KEYS = ("builder.device", "builder.plugins", "builder.verbose")


@dataclass(frozen=True)
class PartSettings:
    """Holds one entry of `model.parts`. With no `onnx`, it sets up a part that the pipeline makes itself."""

    onnx: str | None = None
    sha256: str | None = None
    profiles: tuple[ProfileSetting, ...] = ()
    runtime: Runtime = "tensorrt"
    overrides: Overrides = field(default_factory=dict)  # of the job's settings, such as `precision`, by dotted key


@dataclass(frozen=True)
class _PartKeys:
    """Declares the keys of one entry, so that they are read and refused as the job's own are."""

    onnx: str | None = option(None, text, "As `model.onnx`")
    sha256: str | None = option(None, checksum, "As `model.sha256`")
    profiles: tuple[ProfileSetting, ...] = option((), many(read_profile), "As `model.profiles`")
    runtime: Runtime = option("tensorrt", one_of("tensorrt", "onnxruntime"), "What runs the part")
    precision: str | None = option(None, one_of(*PRECISIONS), "As `precision`")
    workspace: int | None = option(None, parse_size, "As `workspace`")
    builder: BuilderSettings = group(BuilderSettings)
    lowering: LoweringSettings = group(LoweringSettings)
    casting: CastingSettings = group(CastingSettings)
    calibration: CalibrationSettings = group(CalibrationSettings)
    verify: VerifySettings = group(VerifySettings)
    benchmark: BenchmarkSettings = group(BenchmarkSettings)
    tuning: TuningSettings = group(TuningSettings)


def read_parts(value: Any) -> dict[str, PartSettings] | None:
    """Reads `model.parts`. A part that is null is left out, so that an override can remove one."""
    if not isinstance(value, Mapping):
        raise ValueError(_FORM)
    entries = {name: entry for name, entry in in_long_form(value).items() if entry is not None}
    _check_names(list(entries))
    return {name: _read_part(f"model.parts.{name}", entry) for name, entry in entries.items()} or None


def in_long_form(entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the plain value of `model.parts`, with `{onnx: FILE}` for each part that is only a file's name."""
    return {str(name): {"onnx": entry} if isinstance(entry, str) else entry for name, entry in entries.items()}


def with_part_overrides(entries: Mapping[str, Any] | None, changes: Mapping[str, Overrides]) -> dict[str, Any]:
    """Returns the plain value of `model.parts` with these changes to each part's settings."""
    changed = {name: entry for name, entry in in_long_form(copy.deepcopy(entries or {})).items() if entry is not None}
    for name, overrides in changes.items():
        for key, value in overrides.items():
            options.put(changed.setdefault(name, {}), key, value)
    return changed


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
    if isinstance(entry, Mapping):
        entry = {name: value for name, value in entry.items() if value is not None}
        for shared in (*WHOLE_MODEL_KEYS, *_HOST_KEYS):
            group_name, _, name = shared.partition(".")
            if isinstance(entry.get(group_name), Mapping) and name in entry[group_name]:
                raise InputError(f"{shared} cannot be set for one part, as in {key}.", "set it for the whole model.")
    read = options.read(_PartKeys, entry, f"{key}.")
    overrides = dict(options.flatten(_PartKeys, entry)) | ({"precision": read.precision} if read.precision else {})
    overrides = {name: value for name, value in overrides.items() if name not in PartSettings.__dataclass_fields__}
    if read.runtime == "onnxruntime" and (unusable := [*overrides, *(["profiles"] if read.profiles else [])]):
        raise InputError(
            f"{key}.{unusable[0]} cannot apply, since onnxruntime runs that part's file as it is.",
            f"leave it out, or set {key}.runtime=tensorrt.",
        )
    return PartSettings(read.onnx, read.sha256, read.profiles, read.runtime, overrides)
