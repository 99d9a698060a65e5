"""Handles a model that draws random numbers, on a back end whose engines draw the same ones in every call."""

from __future__ import annotations

from pipeline.config.lowering import LoweringSettings
from pipeline.core.errors import GraphRefusedError
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel


def check(source: SourceModel, lowering: LoweringSettings, context: JobContext) -> None:
    """Refuses the random nodes if the fallback can take them, and otherwise warns."""
    if not (source.info.draws_noise and context.host.can.repeats_noise):
        return
    problem = f"the model draws random numbers, and an engine of {context.host.can.title} draws the same in every call."
    if not lowering.fallback:
        context.warn(f"{problem} For fresh noise, add lowering.fallback=true, which draws it on the CPU.")
        return
    from pipeline.graph.edit import all_nodes, is_random

    nodes = [str(node.name) for node in all_nodes(source.graph().graph) if is_random(node)]
    raise GraphRefusedError(problem, "export the model with its noise as an input.", nodes)
