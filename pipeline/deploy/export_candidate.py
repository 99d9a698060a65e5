"""Describes an engine, built or not yet, in the terms that decide whether another program can load it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.record.parse import ParseFacts
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile


@dataclass(frozen=True)
class ExportCandidate:
    """Holds the properties of an engine that Triton's and Ultralytics' checks read."""

    source: ParseFacts
    backend: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    profiles: tuple[Profile, ...]
    plugins: tuple[Path, ...]
    version_compatible: bool
    preprocess: PreprocessSettings
    declared_task: str | Mapping[str, str] | None  # verify.task
