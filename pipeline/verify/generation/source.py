"""Describes a generative model as the user gave it, and what it is to be run on."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.core.record.generation import GenerationLayout
from pipeline.core.signature.info import TensorInfo
from pipeline.data.processor import Processor
from pipeline.data.user_data import UserData
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.sources.source_model import OnnxFile


@dataclass(frozen=True)
class GenerativeSource:
    """Holds the user's growing-cache graphs, and the sizes that their fixed-cache form was given."""

    decoder: OnnxFile
    decoder_inputs: tuple[TensorInfo, ...]
    encoder: OnnxFile | None
    encoder_inputs: tuple[TensorInfo, ...]  # of the fixed-cache form, which has the same names
    layout: GenerationLayout
    processor: Processor | None


@dataclass(frozen=True)
class ReferenceSpec:
    """Holds all that decides what the source model generates, and so its key in the store."""

    source: GenerativeSource
    options: GenerationOptions  # greedy
    data: UserData | None  # built-in samples are used without it
    count: int  # of the samples to draw from the data
    seed: int
    half: int | None = None  # 0 or 1, where calibration and the check each take half of the same data
