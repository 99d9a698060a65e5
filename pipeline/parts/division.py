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
    prefix: str = ""  # of the names of steps and inner tensors, where the file is one part among others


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

    @property
    def watched(self) -> dict[str, tuple[str, ...]]:
        """Returns the watched tensors of each step that has any."""
        return {name: facts.watched for name, facts in self.steps.items() if facts.watched}

    @property
    def notes(self) -> list[str]:
        """Returns what the user is told about the division."""
        notes = []
        if self.condition:
            notes.append(f"each branch has its own engine, and '{self.condition}' picks one on the host.")
        if self.condition and self.has_cache:
            notes.append(
                "each of those engines holds the weights. For generation with one copy of them, name the decoder, and "
                "its encoder if it has one, in model.parts."
            )
        if self.on_cpu:
            counts = ", ".join(f"{count} {op}" for op, count in self.on_cpu.items())
            notes.append(f"onnxruntime runs these nodes, and those around them that are not worth an engine: {counts}.")
        if all(step.runtime == "onnxruntime" for step in self.layout.steps):
            notes.append("that leaves nothing for an engine, so the whole model runs on the CPU.")
        if any(step.cpu_graph for step in self.layout.steps):
            notes.append(
                "the data decides some sizes. An engine runs on onnxruntime in any call that exceeds its profile; "
                "lowering.headroom widens that."
            )
        return notes
