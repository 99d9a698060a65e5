"""Refuses an export that Triton or Ultralytics could not load, or would misread.

The same checks run twice: after parsing, so that no build is wasted, and on the finished engine.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pipeline.config import options
from pipeline.config.preprocess import PreprocessSettings
from pipeline.config.settings import Settings
from pipeline.config.verify import VerifySettings
from pipeline.core.errors import InputError
from pipeline.core.record.export_manifest import ExportManifest
from pipeline.core.record.run import RunRecord
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.deploy import triton, ultralytics
from pipeline.deploy.export_candidate import ExportCandidate

_IO_TYPES = {"fp32": "float32", "fp16": "float16"}
_TITLES = {"triton": "Triton's TensorRT back end", "ultralytics": "Ultralytics"}


def check_before_build(settings: Settings, record: RunRecord) -> None:
    """Raises an `InputError` if the parsed model and the settings already rule out `export.format`."""
    layout, parsed = settings.export.format, record.parse.facts
    if layout not in _TITLES:
        return
    assert parsed

    def with_engine_type(tensor: TensorInfo) -> TensorInfo:
        if tensor.name in settings.casting.uint8_inputs:
            return dataclasses.replace(tensor, dtype="uint8")
        if settings.casting.io and "float" in tensor.dtype:
            return dataclasses.replace(tensor, dtype=_IO_TYPES[settings.casting.io])
        return tensor

    added_profiles = shapes.missing_opt_profiles(parsed.profiles) if settings.builder.opt_profile else []
    candidate = ExportCandidate(
        source=parsed,
        backend=str(record.environment.backend),
        inputs=tuple(map(with_engine_type, parsed.inputs)),
        outputs=tuple(map(with_engine_type, parsed.outputs)),
        profiles=(*parsed.profiles, *added_profiles),
        plugins=settings.builder.plugins,
        version_compatible=settings.builder.version_compatible,
        preprocess=settings.model.preprocess,
        declared_task=settings.verify.task,
    )
    check_backend(layout, candidate.backend)
    if layout == "triton":
        triton.check(candidate)
    else:
        ultralytics.check(candidate, ultralytics.source_metadata(Path(parsed.source)))


def built_candidate(record: RunRecord, manifest: ExportManifest, plugins: Sequence[Path]) -> ExportCandidate:
    """Describes a run's finished engine."""
    assert record.parse.facts
    return ExportCandidate(
        source=record.parse.facts,
        backend=manifest.runtime.backend,
        inputs=manifest.inputs,
        outputs=manifest.outputs,
        profiles=manifest.profiles,
        plugins=tuple(plugins),
        version_compatible=manifest.runs_on.later_tensorrt,
        preprocess=options.read(PreprocessSettings, record.config["model"]["preprocess"]),
        declared_task=options.read(VerifySettings, {"task": (record.config.get("verify") or {}).get("task")}).task,
    )


def check_takes_parts(layout: str) -> None:
    """Raises an `InputError` unless the layout can hold a model in several parts."""
    if layout in _TITLES:
        raise InputError(
            f"{_TITLES[layout]} loads one engine, and this model is in several parts.",
            "use the plain format, and run that with pipeline.open_engine or its own infer.py.",
        )


def check_backend(layout: str, backend: str) -> None:
    """Raises an `InputError` for a TensorRT-RTX engine, since both consumers link classic TensorRT."""
    if layout in _TITLES and backend != "tensorrt":
        raise InputError(
            f"{_TITLES[layout]} uses classic TensorRT, which cannot load TensorRT-RTX engines.",
            "build with backend=tensorrt, in the TensorRT version that will run the engine, or use the plain format.",
        )
