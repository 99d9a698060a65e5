"""Describes how one ONNX file is divided into the steps of a chain, as the store keeps it."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.core.record.parts import ChainLayout
from pipeline.core.signature.shapes import Profile
from pipeline.sources.samples import Samples

# The files of a step, from its name.
GRAPH, CHECKED_GRAPH = "{}.onnx", "{}.checked.onnx"


@dataclass(frozen=True)
class DivisionSpec:
    """Holds everything that decides a division."""

    samples: Samples  # of the whole model; they show the sizes that the data decides
    refused: tuple[str, ...]  # the nodes that TensorRT has refused so far
    asked: tuple[str, ...]  # `lowering.fallback_nodes`
    headroom: float
    outputs: tuple[str, ...]  # `model.outputs`. Those of `samples` are the ones that a check can compare


@dataclass(frozen=True)
class StepFacts:
    """Holds what is known of one step beside its place in the chain."""

    profiles: tuple[Profile, ...] = ()
    multiply_adds: int | None = None  # of a step on onnxruntime
    watched: tuple[str, ...] = ()  # the tensors that its decisions read and give; it then has a `CHECKED_GRAPH`


@dataclass(frozen=True)
class Division:
    """Holds the steps, and what the user is told about them."""

    layout: ChainLayout
    steps: dict[str, StepFacts]
    on_cpu: dict[str, int]  # how many of the refused or named nodes run on onnxruntime, by operator
    condition: str | None = None  # the tensor that picks the branch, where each has its own steps
    has_cache: bool = False  # the model is a decoder with past keys and values
