"""Defines what one engine is built from."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.sources.samples import Samples
from pipeline.sources.source_model import SourceModel


@dataclass(frozen=True)
class Component:
    """Holds a part of a model that becomes one engine. Most models have a single part."""

    source: SourceModel
    range_inputs: Samples  # on which fp16 and bf16 measure each tensor's range; a build only reads them
