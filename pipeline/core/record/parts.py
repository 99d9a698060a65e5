"""Defines how the parts of a model are run together."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from pipeline.core.record.generation import GenerationLayout

PARTS = "parts"  # the folder of a run that holds a run folder for each part
ON_CPU = "it runs on onnxruntime"  # why such a part's stages are skipped
Runtime = Literal["tensorrt", "onnxruntime"]


class StepCondition(Struct, frozen=True):
    """Says that a step runs only when a tensor of one element is true, or only when it is false."""

    tensor: str  # an input of the model, or an output of an earlier step
    value: bool


class ChainStep(Struct, frozen=True, omit_defaults=True):
    """Names a part, and the tensors that it reads and writes. These are its graph's own inputs and outputs."""

    part: str
    runtime: Runtime
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    when: StepCondition | None = None
    cpu_graph: bool = False  # a call outside the engine's profiles runs the part's own graph on onnxruntime


class ChainLayout(Struct, frozen=True, omit_defaults=True):
    """Lists steps that run in order, joined by the names of their tensors.

    Two steps may write the same tensor if their conditions exclude each other.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[ChainStep, ...]
    # Where files were divided: the nodes that TensorRT refused, by the user's part, or under "" for a single file.
    refused: dict[str, tuple[str, ...]] = {}
    has_near_ties: bool = False  # a check needs the same division again, for its forms of the steps on onnxruntime


class PartsLayout(Struct, frozen=True, omit_defaults=True):
    """Holds all that `open_engine` needs beside the parts' files. Exactly one field is set, for the kind of model."""

    chain: ChainLayout | None = None
    generation: GenerationLayout | None = None
