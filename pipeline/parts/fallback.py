"""Turns a model that TensorRT refuses as one engine into a chain.

The branches of an If that an input decides get an engine each. With `lowering.fallback`, refused nodes run on
onnxruntime. The store remembers each refusal, so a repeated run goes straight to the chain.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from pipeline.build import stored_fixes
from pipeline.build.stored_fixes import PrecisionFix
from pipeline.cache import keys
from pipeline.config.lowering import LoweringSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import GraphRefusedError, PipelineError
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.verify import VerifyFacts
from pipeline.job_context import JobContext
from pipeline.parts import chain_model, cpu_parts
from pipeline.parts.chain_model import ChainModel, WholeModel
from pipeline.parts.check_variants import CheckVariants
from pipeline.parts.division import CHECKED_GRAPH, GRAPH, Division, DivisionSpec
from pipeline.parts.multipart_model import BuiltParts, Part
from pipeline.sources import model_file
from pipeline.sources.parse_stage import ParseSpec
from pipeline.trt.environment import Backend

_SETTING = "lowering.fallback_nodes"


@dataclass(frozen=True)
class _RefusalSpec:
    """Holds what decides the nodes that TensorRT refuses next."""

    model_sha256: str
    interface_and_shapes: object
    lowering: LoweringSettings
    backend: Backend
    plugins: tuple[str, ...]  # their checksums
    refused: tuple[str, ...] = ()  # so far


@dataclass(frozen=True)
class DividedModel(ChainModel):
    """Is a chain that was made from one file. In its checks, near ties fall as they do in the reference."""

    watched: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by step, as in `StepFacts`

    def verify(self, parts: BuiltParts, context: JobContext) -> StageResult[VerifyFacts]:
        """Checks the prepared graphs together, and the engines together where they can run."""
        compared = replace(self.chain, outputs=self.whole.samples.source.outputs or self.chain.outputs)
        checked = dataclasses.replace(self, chain=compared)
        # The user's own measure is of the answers as they are deployed.
        if not self.watched or self.settings.verify.labels or self.settings.verify.metric:
            return ChainModel.verify(checked, parts, context)
        from pipeline.parts import expected_decisions  # loads numpy

        paths = {name: parts[name].part.onnx.with_name(CHECKED_GRAPH.format(name)) for name in self.watched}
        graphs = {name: cpu_parts.read(path, context).file for name, path in paths.items()}
        with expected_decisions.feeding(self.chain, parts, self.watched, self.settings) as with_more_feeds:
            checked = dataclasses.replace(checked, variants=CheckVariants(graphs, with_more_feeds))
            return ChainModel.verify(checked, parts, context)


def parse(settings: Settings, context: JobContext) -> ChainModel | None:
    """Returns the chain for a run with the fallback, or None if nothing is known against a single engine."""
    spec = _known_refusals(settings, context)
    if settings.engine or not (spec.refused or settings.lowering.fallback_nodes):
        return None
    return _with_fallback(spec, chain_model.parse_whole(settings, context), settings, context)


def after_refusal(refusal: GraphRefusedError, settings: Settings, context: JobContext) -> ChainModel:
    """Returns the chain for a model that has just been refused as a single engine."""
    if not settings.lowering.fallback:
        return _branches(settings, context, refusal)
    spec = _with_refusal(_known_refusals(settings, context), refusal, context)
    return _with_fallback(spec, chain_model.parse_whole(settings, context), settings, context)


def _branches(settings: Settings, context: JobContext, refusal: GraphRefusedError) -> ChainModel:
    """Returns the chain with an engine for each branch. Raises the refusal if that would need onnxruntime too."""

    def offer_fallback(part: str, error: PipelineError) -> None:
        if isinstance(error, GraphRefusedError):
            error.offer_fallback()

    whole = chain_model.parse_whole(settings, context)
    division, folder = _divided(whole, refusal.nodes, settings, context)
    if division.on_cpu:
        refusal.offer_fallback()
        raise refusal
    return dataclasses.replace(_chain(division, folder, whole, settings, context), divide_anew=offer_fallback)


def _with_fallback(spec: _RefusalSpec, whole: WholeModel, settings: Settings, context: JobContext) -> ChainModel:
    def divide_anew(part: str, error: PipelineError) -> ChainModel | None:
        if not isinstance(error, GraphRefusedError) or set(error.nodes) <= set(spec.refused):
            return None
        context.notes[:] = [note for note in context.notes if note.text not in _notes(division)]
        return _with_fallback(_with_refusal(spec, error, context), whole, settings, context)

    division, folder = _divided(whole, spec.refused, settings, context)
    return dataclasses.replace(_chain(division, folder, whole, settings, context), divide_anew=divide_anew)


def _known_refusals(settings: Settings, context: JobContext) -> _RefusalSpec:
    """Returns the spec with all the nodes that earlier runs saw refused."""
    parse_spec = ParseSpec.of(settings)
    spec = _RefusalSpec(
        model_sha256=model_file.fetch(settings.model, context.store, context.progress)[1],
        interface_and_shapes=(parse_spec.interface, parse_spec.profiles, parse_spec.batch),
        lowering=dataclasses.replace(settings.lowering, headroom=LoweringSettings.headroom),
        backend=context.host.backend,
        plugins=tuple(map(files.sha256_of, settings.builder.plugins)),
    )
    while known := stored_fixes.recall(context.store, spec):
        spec = dataclasses.replace(spec, refused=known.nodes)
    return spec


def _with_refusal(spec: _RefusalSpec, refusal: GraphRefusedError, context: JobContext) -> _RefusalSpec:
    refused = tuple(sorted({*spec.refused, *refusal.nodes}))
    stored = stored_fixes.remember(context.store, spec, PrecisionFix(_SETTING, refused, refusal.message))
    return dataclasses.replace(spec, refused=stored.nodes)


def _divided(
    whole: WholeModel, refused: tuple[str, ...], settings: Settings, context: JobContext
) -> tuple[Division, Path]:
    def make(folder: Path) -> Division:
        from pipeline.parts import dividing

        return dividing.divide(spec, folder, context)

    lowering = settings.lowering
    spec = DivisionSpec(
        whole.samples,
        refused,
        asked=lowering.fallback_nodes,
        headroom=lowering.headroom,
        outputs=settings.model.outputs,
    )
    stored = keys.get_or_create(context.store, "divisions", spec, Division, make)
    return stored.value, stored.entry.folder


def _chain(division: Division, folder: Path, whole: WholeModel, settings: Settings, context: JobContext) -> ChainModel:
    for note in _notes(division):
        context.note(note)
    parts = [
        Part(
            step.part,
            folder / GRAPH.format(step.part),
            runtime=step.runtime,
            profiles=division.steps[step.part].profiles,
            multiply_adds=division.steps[step.part].multiply_adds,
        )
        for step in division.layout.steps
    ]
    watched = {name: facts.watched for name, facts in division.steps.items() if facts.watched}
    return DividedModel(settings, whole, division.layout, parts, watched=watched)


def _notes(division: Division) -> list[str]:
    notes = []
    if division.condition:
        notes.append(f"each branch has its own engine, and '{division.condition}' picks one on the host.")
    if division.condition and division.has_cache:
        notes.append(
            "each of those engines holds the weights. For generation with one copy of them, name the decoder, and "
            "its encoder if it has one, in model.parts."
        )
    if division.on_cpu:
        counts = ", ".join(f"{count} {op}" for op, count in division.on_cpu.items())
        notes.append(f"onnxruntime runs these nodes, and those around them that are not worth an engine: {counts}.")
    if all(step.runtime == "onnxruntime" for step in division.layout.steps):
        notes.append("that leaves nothing for an engine, so the whole model runs on the CPU.")
    if any(step.cpu_graph for step in division.layout.steps):
        notes.append(
            "the data decides some sizes. An engine runs on onnxruntime in any call that exceeds its profile; "
            "lowering.headroom widens that."
        )
    return notes
