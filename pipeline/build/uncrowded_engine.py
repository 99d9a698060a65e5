"""Builds a detector's second engine, whose suppression is quick because it has room only for an uncrowded frame.

An engine in a CUDA graph does the same work for every frame, so one engine cannot be both quick and exact in a crowd.
"""

from __future__ import annotations

import dataclasses

from pipeline.build import engine_cache, prepared_graph
from pipeline.build.engine_cache import EngineSpec
from pipeline.cache import plans
from pipeline.cache.plans import PlanFile
from pipeline.core.errors import BuildError, GraphRefusedError
from pipeline.core.record.build import UncrowdedEngine
from pipeline.core.signature.processing import UNCROWDED_CANDIDATES
from pipeline.job_context import JobContext


def get_or_create(full: EngineSpec, context: JobContext, *, may_build: bool) -> tuple[PlanFile, UncrowdedEngine] | None:
    """Returns the engine for uncrowded frames and its record, or None if the full engine is to serve alone."""
    source, quiet = full.graph.source, context.quiet()
    head = source.framing.detector
    if head is None or head.max_candidates <= UNCROWDED_CANDIDATES or source.shape_tensors:
        return None
    graph = prepared_graph.get_or_create(dataclasses.replace(full.graph.spec, uncrowded=True), quiet, unread=True)
    try:
        entry = engine_cache.get_or_create(dataclasses.replace(full, graph=graph), quiet, may_build=may_build).entry
    except (BuildError, GraphRefusedError) as error:
        context.note(f"the engine for uncrowded frames did not build, so the full one serves alone: {error.message}")
        return None
    if entry is None:
        return None
    plan = PlanFile(entry.folder / plans.PLAN, entry.manifest["files"][plans.PLAN]["sha256"], entry)
    return plan, UncrowdedEngine(onnx=str(graph.path), engine=str(plan.path), engine_sha256=plan.sha256)
