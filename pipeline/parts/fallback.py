"""Turns a model that TensorRT refuses as one engine into a chain.

The branches of an If that an input decides get an engine each. With `lowering.fallback`, refused nodes run on
onnxruntime, and the model is divided anew whenever one of its engines is refused in turn.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from msgspec.structs import replace

from pipeline.config.model import ModelSettings
from pipeline.config.precision import CalibrationSettings
from pipeline.config.settings import Settings
from pipeline.config.verify import VerifySettings
from pipeline.core.errors import GraphRefusedError, InputError, PipelineError
from pipeline.core.record.parts import ChainLayout
from pipeline.job_context import JobContext
from pipeline.parts import chain_model, cpu_parts, divided_model
from pipeline.parts.chain_model import ChainModel, WholeModel
from pipeline.parts.divided_model import DividedModel
from pipeline.parts.division import Division, DivisionSpec
from pipeline.parts.known_refusals import KnownRefusals
from pipeline.parts.multipart_model import Part
from pipeline.sources import model_file


def parse(settings: Settings, context: JobContext) -> ChainModel | None:
    """Returns the chain for a run with the fallback, or None if nothing is known against a single engine."""
    known = _known_of_the_file(settings, context)
    if settings.engine or not (known.nodes or settings.lowering.fallback_nodes):
        return None
    return _with_fallback(known, chain_model.parse_whole(settings, context), settings, context)


def after_refusal(refusal: GraphRefusedError, settings: Settings, context: JobContext) -> ChainModel:
    """Returns the chain for a model that has just been refused as a single engine."""
    whole = chain_model.parse_whole(settings, context)
    if settings.lowering.fallback:
        known = _known_of_the_file(settings, context)
        return _with_fallback(known.after(refusal, context) or known, whole, settings, context)

    def offer_fallback(part: str, error: PipelineError) -> None:
        if isinstance(error, GraphRefusedError):
            error.offer_fallback()

    chain, division = _divided_file(whole, refusal.nodes, settings, context)
    if division.on_cpu:  # no single condition picks the branches
        refusal.offer_fallback()
        raise refusal
    _tell(division.notes, context)
    return dataclasses.replace(chain, divide_anew=offer_fallback)


def _known_of_the_file(settings: Settings, context: JobContext) -> KnownRefusals:
    _, sha256 = model_file.fetch(settings.model, context.store, context.progress)
    return KnownRefusals.of(sha256, settings, context)


def _spec(whole: WholeModel, refused: tuple[str, ...], settings: Settings) -> DivisionSpec:
    return DivisionSpec(
        whole.samples,
        refused,
        asked=settings.lowering.fallback_nodes,
        headroom=settings.lowering.headroom,
        outputs=settings.model.outputs,
    )


def _divided_file(
    whole: WholeModel, refused: tuple[str, ...], settings: Settings, context: JobContext
) -> tuple[DividedModel, Division]:
    division, parts = divided_model.get_or_create(_spec(whole, refused, settings), context)
    chain = DividedModel(settings, whole, division.layout, parts, watched=division.watched, refused={"": refused})
    return chain, division


def _with_fallback(known: KnownRefusals, whole: WholeModel, settings: Settings, context: JobContext) -> ChainModel:
    def divide_anew(part: str, error: PipelineError) -> ChainModel | None:
        if (more := known.after(error, context)) is None:
            return None
        _withdraw(division.notes, context)
        return _with_fallback(more, whole, settings, context)

    chain, division = _divided_file(whole, known.nodes, settings, context)
    _tell(division.notes, context)
    return dataclasses.replace(chain, divide_anew=divide_anew)


def within_parts(named: ChainModel, context: JobContext) -> ChainModel:
    """Returns a chain of the user's own parts, with each one that TensorRT is known to refuse divided into steps."""
    if named.settings.lowering.fallback_nodes:
        raise InputError(
            "lowering.fallback_nodes is for a model in one file, and cannot apply to model.parts.",
            "leave it out, or set model.parts.NAME.runtime=onnxruntime.",
        )
    known = {
        part.name: KnownRefusals.of(cpu_parts.read(part.onnx, context).file.digest, named.settings, context)
        for part in named.pieces
        if part.runtime == "tensorrt"
    }
    refused = {name: refusals.nodes for name, refusals in known.items() if refusals.nodes}
    chain, divisions = _divided_parts(named, refused, context)
    notes = [f"part '{name}': {note}" for name, division in divisions.items() for note in division.notes]

    def divide_anew(step: str, error: PipelineError) -> ChainModel | None:
        owner = next((name for name, division in divisions.items() if step in division.steps), step)
        if known[owner].after(error, context) is None:
            return None
        _withdraw(notes, context)
        return within_parts(named, context)

    _tell(notes, context)
    return dataclasses.replace(chain, divide_anew=divide_anew)


def as_exported(layout: ChainLayout, named: ChainModel | None, settings: Settings, context: JobContext) -> ChainModel:
    """Divides a model as it was for this layout, without asking TensorRT. `named` is None for a model in one file."""
    if named:
        return _divided_parts(named, layout.refused, context)[0]
    return _divided_file(chain_model.parse_whole(settings, context), layout.refused[""], settings, context)[0]


def _divided_parts(
    named: ChainModel, refused: dict[str, tuple[str, ...]], context: JobContext
) -> tuple[DividedModel, dict[str, Division]]:
    """Puts the steps of each refused part in its place. Returns that chain, and each such part's division."""
    steps, pieces = list(named.chain.steps), [part for part in named.pieces if part.name not in refused]
    divisions = {}
    for part in (part for part in (named.parts(context) if refused else ()) if part.name in refused):
        divisions[part.name], inner = _divided_part(part, refused[part.name], named.settings, context)
        place = [step.part for step in steps].index(part.name)
        steps[place : place + 1] = divisions[part.name].layout.steps
        pieces += inner
    watched = {step: names for division in divisions.values() for step, names in division.watched.items()}
    layout = replace(named.chain, steps=tuple(steps))
    return DividedModel(named.settings, named.whole, layout, pieces, watched=watched, refused=refused), divisions


def _divided_part(
    part: Part, refused: tuple[str, ...], settings: Settings, context: JobContext
) -> tuple[Division, list[Part]]:
    """Divides one of the user's parts, on the inputs that were recorded for it. Its steps keep its settings."""
    alone = dataclasses.replace(
        settings,
        model=ModelSettings(name=part.name, onnx=str(part.onnx), profiles=part.profiles),
        shapes=None,
        batch=None,
        verify=VerifySettings(data=part.verify_calls),
        calibration=CalibrationSettings(),
    )
    spec = _spec(chain_model.parse_whole(alone, context.quiet()), refused, alone)
    division, parts = divided_model.get_or_create(dataclasses.replace(spec, prefix=f"{part.name}_"), context)
    entry = (settings.model.parts or {}).get(part.name)
    return division, [dataclasses.replace(step, overrides=dict(entry.overrides) if entry else {}) for step in parts]


def _tell(notes: Collection[str], context: JobContext) -> None:
    for note in notes:
        context.note(note)


def _withdraw(notes: Collection[str], context: JobContext) -> None:
    context.notes[:] = [note for note in context.notes if note.text not in notes]
