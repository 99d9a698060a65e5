"""Finds the model, checks it and its profiles, and lowers what TensorRT's parser refuses."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache.plans import PlanFile
from pipeline.config.lowering import LoweringSettings
from pipeline.config.model import ModelSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.record.parse import LoweredNode, ParseFacts, ProcessorFacts
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Step
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Interface, ModelInfo, Shape
from pipeline.core.signature.shapes import ProfileSetting
from pipeline.job_context import JobContext
from pipeline.sources import (
    branches,
    freed_batch,
    inspection,
    lowered_model,
    model_file,
    padding_check,
    pre_post_processing,
    processor_source,
    profile_resolution,
    repeated_noise,
    supplied_engine,
)
from pipeline.sources.source_model import OnnxFile, SourceModel


@dataclass(frozen=True)
class ParseSpec:
    """Holds the settings that the parse stage depends on."""

    model: ModelSettings
    profiles: tuple[ProfileSetting, ...]
    batch: Shape | None
    pixel_inputs: tuple[str, ...]
    lowering: LoweringSettings
    data: Path | None  # may give the values of shape tensors
    engine: Path | None
    free_zeros: bool = False  # known once the model has been read
    in_parts: bool = False  # TensorRT gets the model's parts, so it is not asked about the whole

    @staticmethod
    def of(settings: Settings) -> ParseSpec:
        """Takes the stage's settings from the job's."""
        requested = (settings.shapes,) if settings.shapes else settings.model.profiles
        pixels, data = settings.casting.uint8_inputs, settings.verify.data or settings.calibration.data
        return ParseSpec(
            model=settings.model,
            profiles=requested,
            batch=settings.batch,
            pixel_inputs=pixels,
            lowering=settings.lowering,
            data=data,
            engine=settings.engine,
        )

    @property
    def interface(self) -> Interface:
        """Returns the changes that were asked of the model's inputs and outputs."""
        spans = [profile.inputs if isinstance(profile, shapes.NamedSizes) else profile for profile in self.profiles]
        ranks = {name: len(span.opt) for profile in spans for name, span in profile.items()}
        return Interface(
            outputs=self.model.outputs,
            constants=self.model.constants or {},
            free_batch=self.model.free_batch,
            free_zeros=self.free_zeros,
            inputs={name: ranks.get(name) for name in self.model.inputs},
            in_parts=self.in_parts,
        )


@dataclass(frozen=True)
class ParseResult(StageResult[ParseFacts]):
    """Holds the stage's record, and the model as later stages see it."""

    source: SourceModel
    peak_bytes: int


def run_parse(spec: ParseSpec, context: JobContext) -> ParseResult:
    """Runs the parse stage."""
    named = spec.model.processor
    processor = processor_source.fetch(named, context.store, context.progress) if named else None
    path, sha256 = model_file.fetch(spec.model, context.store, context.progress)
    file, parser = OnnxFile.at(path, sha256, {}), _parser(spec, context)
    inspected = inspection.inspect(inspection.InspectionSpec(file, spec.interface, parser), context)
    if shapes.zeros_stand_for_unknown(inspected.info, spec.profiles, spec.batch):
        spec = dataclasses.replace(spec, free_zeros=True)
        inspected = inspection.inspect(inspection.InspectionSpec(file, spec.interface, parser), context)
    spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, outputs=inspected.outputs))
    _report(inspected.info, context)
    if weights := {name: files.sha256_of(files.beside(path, name)) for name in inspected.info.external_files}:
        file = dataclasses.replace(OnnxFile.at(path, sha256, weights), loaded=file.loaded)
    changes: tuple[LoweredNode, ...] = ()
    if spec.engine or spec.in_parts or (inspected.accepted and not spec.lowering.nodes):
        source = _source(spec, file, inspected.info, context)
    else:
        source, changes = _lowered(spec, file, inspected.info, parser, context)
    if not (spec.engine or spec.in_parts):
        repeated_noise.check(source, spec.lowering, context)
    peak_bytes, info = inspection.peak_bytes(source, context), source.info
    source = dataclasses.replace(source, processor=processor)
    freed_batch.check(source, context, spec.data)
    source = branches.resolve(source, peak_bytes, context, is_one_engine=not spec.in_parts)
    source = pre_post_processing.resolve(source, spec.model.postprocess, context)
    rest = {part.name: part.read_bytes() for part in inspection.remainder(source, context)}
    if rest:
        context.note(f"the rest of the model is saved as {inspection.REMAINDER} in the run's folder.")
    facts = ParseFacts(
        source.name,
        spec.model.onnx is None,
        str(path),
        sha256,
        inputs=info.inputs,
        outputs=info.outputs,
        opset=info.opset,
        ir_version=info.ir_version,
        nodes=info.nodes,
        parameters=info.parameters,
        precision=info.precision,
        profiles=source.profiles,
        weights_sha256=weights or None,
        lowered=changes,
        remainder=inspection.REMAINDER if rest else None,
        framing=source.framing or None,
        processor=ProcessorFacts(str(processor.folder), processor.digest) if processor else None,
        padding=None if spec.in_parts else padding_check.harmless_padding(source, context),
    )
    return ParseResult(Step("passed", facts), source, peak_bytes, files=rest)


def _report(info: ModelInfo, context: JobContext) -> None:
    for warning in info.warnings:
        context.warn(warning)
    for old, new in info.renamed.items():
        context.note(f"'{old}' is both an input and an output, so the engine's output is called '{new}'.")
    for name in info.dropped:
        context.note(f"no kept output needs input '{name}', so the engine does not take it.")


def _parser(spec: ParseSpec, context: JobContext) -> inspection.ParserIdentity | None:
    host = context.host
    if spec.engine or spec.in_parts:
        return None
    if host.gpu is None and not host.can.builds_without_gpu:
        context.note(f"TensorRT's parser was not asked about this model: {host.can.title} needs a GPU even for that.")
        return None
    return inspection.ParserIdentity(host.backend, tuple(map(files.sha256_of, context.library.plugins)))


def _source(spec: ParseSpec, file: OnnxFile, info: ModelInfo, context: JobContext) -> SourceModel:
    requested = spec.profiles
    if spec.engine and not requested and context.host.gpu:
        from pipeline.runtime import engine_loading

        in_engine = engine_loading.profiles_of(
            PlanFile(supplied_engine.plan_of(spec.engine, context.store), ""), context
        )
        requested = tuple(
            pre_post_processing.model_profile(profile, info.inputs, spec.model.preprocess) for profile in in_engine
        )
    if spec.engine or spec.in_parts:  # the parser was not asked
        info = dataclasses.replace(
            info,
            inputs=profile_resolution.marked(info.inputs, profile_resolution.given_as_values(info.inputs, requested)),
        )
    try:
        resolved, defaulted = profile_resolution.resolve(info.inputs, requested, spec.batch, spec.data, context)
    except shapes.MissingShapesError as error:
        from pipeline.graph.interface.adapting import adapt
        from pipeline.sources import shape_suggestion

        context.progress("looking for shapes that work", 0, None)
        raise shape_suggestion.with_offer(error, adapt(file.copy(), spec.interface)) from None
    if defaulted and spec.model.onnx:
        context.note(
            "the batch dimension is dynamic and no size was given, so it is 1. Set batch=8 or batch=[1,4,8] for more."
        )
    first = resolved[0].values()
    if spec.model.preprocess.is_proportional and all(span.min[1:] == span.max[1:] for span in first):
        context.note(
            f"with model.preprocess.resize={spec.model.preprocess.resize} images should keep their proportions, but "
            "the first profile has one size, so they are stretched to it. Give their size, or a range, in shapes=."
        )
    name = model_file.model_name(spec.model)
    return SourceModel(
        name,
        file,
        info,
        resolved,
        interface=spec.interface,
        preprocess=spec.model.preprocess,
        pixel_inputs=spec.pixel_inputs,
    )


def _lowered(
    spec: ParseSpec, file: OnnxFile, info: ModelInfo, parser: inspection.ParserIdentity | None, context: JobContext
) -> tuple[SourceModel, tuple[LoweredNode, ...]]:
    """Lowers the model, and does so again if that reveals more shape tensors.

    Only a graph that parses shows its shape tensors, and their values may change how it is lowered.
    """
    guessed = profile_resolution.given_as_values(info.inputs, spec.profiles) | {
        tensor.name for tensor in info.inputs if tensor.is_shape_tensor
    }
    source = _source(
        spec, file, dataclasses.replace(info, inputs=profile_resolution.marked(info.inputs, guessed)), context
    )
    graph, changes = lowered_model.get_or_create(lowered_model.LoweredSpec(source, spec.lowering, parser), context)
    if (shape_tensors := set(changes.shape_tensors)) - source.shape_tensors:
        info = dataclasses.replace(
            info, inputs=profile_resolution.marked(info.inputs, shape_tensors | source.shape_tensors)
        )
        source = _source(spec, file, info, context)
        graph, changes = lowered_model.get_or_create(lowered_model.LoweredSpec(source, spec.lowering, parser), context)
    return dataclasses.replace(source, lowered=graph), changes.nodes
