"""Reads and writes export.json, which says what an exported engine is and what it needs."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.gate import GateFigures
from pipeline.core.record.parse import CheckpointFacts
from pipeline.core.record.parts import PartsLayout
from pipeline.core.record.run import RuntimeOptions
from pipeline.core.record.verify import Limits, VerifyFacts
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.core.signature.shapes import Profile
from pipeline.core.signature.token_padding import TokenPadding

FORMAT = 1
PARTS_FORMAT = 2  # of a model in several parts, which a release that knows only single engines then refuses
MANIFEST = "export.json"
PROCESSOR = "processor"
CACHE = "cache"
_CHECKSUM = "checksum"
_CODE_OR_PLACES = ("onnx", "sha256", "checkpoint", "module", "weights", "processor", "metric", "parts")
_SIGNATURE_KEYS = ("shapes", "batch", "casting.io", "casting.uint8_inputs")
_FOR_DIVIDING = ("lowering.fallback", "lowering.fallback_nodes", "lowering.headroom")


class TargetHostCheck(Struct, frozen=True):
    """Records a verification of the export itself, on a host that can run it."""

    created: str
    gpu: str
    os: str
    tensorrt: str | None
    inputs: str | None
    tolerance: Limits | None


class ExportVerification(VerifyFacts, frozen=True, omit_defaults=True, kw_only=True):
    """Records how an exported engine was verified."""

    status: Literal["passed", "unverified", "failed"]  # failed only in a later check
    verdicts: tuple[Values, ...] | None = None  # those that the store had beside the engine
    later: TargetHostCheck | None = None


class HostRequirements(Struct, frozen=True, omit_defaults=True):
    """Says what a host needs in order to run the engine."""

    backend: str
    tensorrt: str
    later_tensorrt: bool
    os: tuple[str, ...]
    machine: str | None = None
    gpu: str | None = None
    compute_capabilities: tuple[str, ...] | None = None
    packages: tuple[str, ...] = ()  # for pip
    triton_arguments: tuple[str, ...] = ()


class ExportRuntime(RuntimeOptions, frozen=True):
    """Says how to load the engine. Paths are relative to the export."""

    sha256: str
    backend: str
    plan: str = "engine.plan"  # empty for a model in several parts, whose `sha256` covers them all
    plan_offset: int = 0  # the bytes of header before the plan, which `sha256` leaves out


class Preprocessing(Struct, frozen=True):
    """Says what the caller does to an image: resize, order the channels, then (pixel * scale - mean) / std."""

    declared: bool  # False where model.preprocess was not set, so that these are only its defaults
    resize: str  # a letterbox is centred, and padded with 114
    crop_fraction: float
    channels: str
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: str
    in_engine: tuple[str, ...]  # the steps that the engine has taken over
    interpolation: str = "bilinear"
    side_multiple: int = 1
    rounding: str = "down"


class ExportPart(Struct, frozen=True, omit_defaults=True):
    """Describes one part of an exported model. Its fields mean what the manifest's own do for a single engine."""

    source_sha256: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    graph: str | None = None  # its ONNX file, if onnxruntime may have to run it
    # The rest is set for an engine.
    runtime: ExportRuntime | None = None
    runs_on: HostRequirements | None = None
    profiles: tuple[Profile, ...] = ()
    settings: Values = {}
    effective_precision: str | None = None  # the lossiest arithmetic in it, which sets the limits of a check
    verified: ExportVerification | None = None
    padding: TokenPadding | None = None


class GreedyRules(Struct, frozen=True):
    """Holds the rules from a model's generation_config.json that infer.py applies, as token ids."""

    start: tuple[tuple[int, ...], ...]  # after an encoder: for each place of the decoder's prompt, what may stand there
    end: tuple[int, ...]
    forced: tuple[tuple[int, int], ...]  # pairs of a place in the sequence and its token
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]  # at the first place that is not forced
    not_applied: tuple[str, ...]  # the model's other rules, by name


class ExportManifest(Struct, frozen=True):
    """Holds the content of export.json."""

    format: int
    pipeline: str
    created: str
    model: str
    untrained: bool
    source_sha256: str  # covers external weights
    settings: Values
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    profiles: tuple[Profile, ...]
    verified: ExportVerification
    runs_on: HostRequirements
    runtime: ExportRuntime
    layout: str = "plain"
    graph_sha256: str | None = None
    weights_sha256: dict[str, str] = {}
    preprocessing: dict[str, Preprocessing] = {}  # for each input that can hold images
    meaning: dict[str, str] = {}  # of each output
    tasks: dict[str, str] = {}  # of each output whose task is known, as `verify.task` names them
    class_names: tuple[str, ...] = ()  # by index
    processor: str | None = None  # the folder with the tokenizer's or the feature extractor's files
    processing: PrePostProcessing | None = None  # what the engine does around the model
    output_origins: dict[str, Values] = {}  # how the source model computes each output, such as by a softmax
    checkpoint: CheckpointFacts | None = None
    padding: TokenPadding | None = None  # set if padding the inputs was seen to change no result
    figures: GateFigures | None = None
    config: Values = {}  # what a later verification needs of the run's settings, as they were given
    made_from: Values | None = None  # what decides whether it is current; None for an export made by hand
    untuned: str | None = None  # why the search did not run, though tune=true asked for it
    files: dict[str, str] = {}  # the sha256 of each
    # A model in several parts has these too. The fields above then describe the whole model.
    parts: dict[str, ExportPart] = {}
    parts_layout: PartsLayout | None = None
    greedy: GreedyRules | None = None


def is_carried(key: str, field: dataclasses.Field[Any]) -> bool:
    """Returns whether a later verification takes this setting from the export.

    It never takes code to run, or a place.
    """
    describes_the_model = key.startswith(("model.", "verify.", "generation.")) or key in (
        *_SIGNATURE_KEYS,
        *_FOR_DIVIDING,
    )
    return (
        describes_the_model
        and "Path" not in str(field.type)
        and key.rpartition(".")[2] not in (*_CODE_OR_PLACES, "max_drop")
    )


def write_manifest(folder: Path, data: Values) -> None:
    """Writes export.json with a checksum of its content."""
    files.write_json(folder / MANIFEST, data | {_CHECKSUM: _checksum(data)})


def _checksum(data: Values) -> str:
    return files.fingerprint({key: value for key, value in data.items() if key != _CHECKSUM})


def altered_files(folder: Path, manifest: ExportManifest) -> list[str]:
    """Returns the names of the export's files that are missing or have changed."""
    data = files.read_json(folder / MANIFEST)
    altered = [MANIFEST] if manifest.files and data.get(_CHECKSUM) != _checksum(data) else []
    return altered or [
        name
        for name, sha256 in manifest.files.items()
        if not (folder / name).is_file() or files.sha256_of(folder / name) != sha256
    ]


def read_manifest(folder: Path) -> ExportManifest:
    """Reads an export's manifest, and refuses a damaged one."""
    data = files.read_json(folder / MANIFEST)
    files.check_format(data, PARTS_FORMAT, folder / MANIFEST)
    try:
        return msgspec.convert(data, ExportManifest)
    except msgspec.ValidationError as error:
        raise InputError(f"'{folder / MANIFEST}' is damaged: {error}.", "copy or export it again.") from error
