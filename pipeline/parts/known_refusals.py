"""Remembers in the store which nodes of a model TensorRT has refused, so that a repeated run does not ask again."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pipeline.build import stored_fixes
from pipeline.build.stored_fixes import PrecisionFix
from pipeline.config.lowering import LoweringSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import GraphRefusedError, PipelineError
from pipeline.job_context import JobContext
from pipeline.sources.parse_stage import ParseSpec
from pipeline.trt.environment import Backend


@dataclass(frozen=True)
class KnownRefusals:
    """Holds the nodes refused so far, with all else that decides which are refused next."""

    model_digest: str
    interface_and_shapes: object
    lowering: LoweringSettings
    backend: Backend
    plugins: tuple[str, ...]  # their checksums
    nodes: tuple[str, ...] = ()

    @staticmethod
    def of(model_digest: str, settings: Settings, context: JobContext) -> KnownRefusals:
        """Returns all that earlier runs saw refused of this file."""
        parse_spec = ParseSpec.of(settings)
        known = KnownRefusals(
            model_digest,
            interface_and_shapes=(parse_spec.interface, parse_spec.profiles, parse_spec.batch),
            lowering=dataclasses.replace(settings.lowering, headroom=LoweringSettings.headroom),
            backend=context.host.backend,
            plugins=tuple(map(files.sha256_of, settings.builder.plugins)),
        )
        while further := stored_fixes.recall(context.store, known):
            known = dataclasses.replace(known, nodes=further.nodes)
        return known

    def after(self, error: PipelineError, context: JobContext) -> KnownRefusals | None:
        """Stores the nodes that an error refuses. Returns them with the earlier ones, or None if none is new."""
        if not isinstance(error, GraphRefusedError) or set(error.nodes) <= set(self.nodes):
            return None
        fix = PrecisionFix("lowering.fallback_nodes", tuple(sorted({*self.nodes, *error.nodes})), error.message)
        return dataclasses.replace(self, nodes=stored_fixes.remember(context.store, self, fix).nodes)
