"""Resolves `model.preprocess.frame` and `model.postprocess` for a model, and applies them to its reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cache import keys
from pipeline.config.postprocess import PostprocessSettings
from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.core.signature.processing import PROTOTYPES, Frame, Pooling, PrePostProcessing
from pipeline.core.signature.shapes import Profile, ShapeRange
from pipeline.core.units import format_shape
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel, check_fits

if TYPE_CHECKING:
    from pipeline.data.input_cases import Case
    from pipeline.graph.execution.synthetic import Arrays


@dataclass(frozen=True)
class FramingSpec:
    """Holds everything that a stored `Framing` depends on."""

    source: SourceModel
    postprocess: PostprocessSettings


def resolve(source: SourceModel, postprocess: PostprocessSettings, context: JobContext) -> SourceModel:
    """Returns the source with its `framing`."""
    if source.preprocess.frame_channels and not source.preprocess.frame:
        raise InputError(
            "model.preprocess.frame_channels cannot apply without model.preprocess.frame.",
            "add model.preprocess.frame=720x1280, or leave frame_channels out.",
        )
    if not (
        source.preprocess.frame or postprocess.nms or postprocess.top_k or postprocess.pooling or postprocess.normalize
    ):
        return source
    spec = FramingSpec(source, postprocess)

    def make(folder: Path) -> PrePostProcessing:
        resolved = _resolve(spec)
        _check_head(dataclasses.replace(source, framing=resolved), context)
        return resolved

    framing = keys.get_or_create(context.store, "framings", spec, PrePostProcessing, make).value
    for frame in framing.frames:
        batch = max(profile[frame.input].max[0] for profile in source.profiles)
        check_fits("a batch of frames, as floats,", batch * frame.size[0] * frame.size[1] * 3 * 4)
    for sentence in framing.describe():
        context.note(sentence)
    return dataclasses.replace(source, framing=framing, pixel_inputs=() if framing.frames else source.pixel_inputs)


def model_profile(profile: Profile, inputs: Sequence[TensorInfo], settings: PreprocessSettings) -> Profile:
    """Returns the model's profile for that of an engine that takes frames, which shows only the batch."""
    spans = dict(profile)
    for tensor in inputs:
        if (span := profile.get(tensor.name)) and len(span.opt) == 4 and span.opt[1:3] == settings.frame:
            sizes = [size for size in tensor.shape[1:] if isinstance(size, int)]
            if len(sizes) < 3:
                raise InputError(
                    f"the engine does not show what size it resizes the frames of '{tensor.name}' to.",
                    "add the shapes= that it was built with.",
                )
            spans[tensor.name] = ShapeRange(*((shape[0], *sizes) for shape in (span.min, span.opt, span.max)))
    return spans


def _resolve(spec: FramingSpec) -> PrePostProcessing:
    from pipeline.graph.vision import layout

    source, settings = spec.source, spec.postprocess
    framing = PrePostProcessing(
        _frames(source) if source.preprocess.frame else (),
        layout.find_detector(_output_shapes(source), settings, source.file.copy().metadata_props)
        if settings.nms
        else None,
        layout.find_ranking(_output_shapes(source), settings) if settings.top_k else None,
        _pooling(source, settings) if settings.pooling or settings.normalize else None,
    )
    if framing.detector and framing.boxes_frame:
        layout.check_rotation_survives(framing.detector, framing.boxes_frame)
    if taken := [tensor.name for tensor in source.info.inputs if tensor.name in framing.outputs]:
        raise InputError(f"model.postprocess names an output '{taken[0]}', as is an input.", "rename that input.")
    return framing


def _pooling(source: SourceModel, settings: PostprocessSettings) -> Pooling:
    from pipeline.sources.pooled_output import find_pooling

    return find_pooling(source, {name: corners[0] for name, corners in _output_shapes(source).items()}, settings)


def _check_head(source: SourceModel, context: JobContext) -> None:
    """Refuses a detector head that a generated image shows to be misread, whichever stages run later."""
    if (head := source.framing.detector) is None or not _takes_images(source):
        return
    from pipeline.graph.execution import cpu
    from pipeline.graph.vision import head_checks
    from pipeline.sources import pixel_inputs
    from pipeline.sources.source_runner import open_source

    context.progress("checking the detector's head", 0, None)
    feeds = pixel_inputs.synthetic_feeds(source, shapes.corner(source.profiles[0], "min"), 0)
    try:
        with open_source(source, context) as run:
            heads = run(feeds)[head.output]
    except cpu.CannotRunError:  # verification reports this, or has real inputs that the model takes
        return
    if len(heads):
        head_checks.refuse_misread_head(list(heads), head, source.framing.boxes_frame)


def _takes_images(source: SourceModel) -> bool:
    """Tells whether generated inputs are valid ones. Other tensors than images may make a head's values absurd."""
    return any(len(tensor.shape) == 4 for tensor in source.info.inputs)


def _frames(source: SourceModel) -> tuple[Frame, ...]:
    """Places a frame in each input that `casting.uint8_inputs` names, or else in each that is an image."""
    from pipeline.graph.execution.synthetic import channel_axis
    from pipeline.graph.vision import layout
    from pipeline.sources import pixel_inputs

    names = source.pixel_inputs or [
        tensor.name
        for tensor in source.info.inputs
        if "float" in tensor.dtype and channel_axis(source.opt[tensor.name]) is not None
    ]
    if not names:
        listed = ", ".join(
            f"'{tensor.name}' ({tensor.dtype} {format_shape(tensor.shape)})" for tensor in source.info.inputs
        )
        raise InputError(
            f"model.preprocess.frame needs a float input that is a batch of images; the model takes {listed}.",
            "leave model.preprocess.frame out.",
        )
    for name in names:
        if name in source.opt and len({point[name][1:] for point in shapes.all_corners(source.profiles)}) > 1:
            raise InputError(
                f"model.preprocess.frame resizes to one size, but the profiles give '{name}' several.",
                f"let only the batch vary, as with shapes={name}:{format_shape(source.opt[name])} batch=[1,4,8].",
            )
    return tuple(
        layout.place(name, image, source.preprocess) for name, image in pixel_inputs.images(source, names).items()
    )


def _output_shapes(source: SourceModel) -> dict[str, list[Shape]]:
    """Returns the shapes of the float outputs, where they are known, at each corner of the profiles."""
    from pipeline.graph import edit
    from pipeline.graph.analysis import static_shapes
    from pipeline.sources.source_model import RewrittenModel

    model, by_output = RewrittenModel(source, ()).model(), dict[str, list[Shape]]()
    for point in [source.opt, *(corner for corner in shapes.all_corners(source.profiles) if corner != source.opt)]:
        facts = static_shapes.propagate(model, point, source.shape_tensors)
        for value in edit.floats(model.graph.outputs):
            declared = [size for size in list(value.shape or ())[1:] if isinstance(size, int)]
            if value in facts:
                by_output.setdefault(str(value.name), []).append(facts[value].shape)
            elif value.shape and len(declared) == len(value.shape) - 1:
                batch = shapes.batch_size(source.info.inputs, point)
                by_output.setdefault(str(value.name), []).append((batch, *declared))
    return by_output


def finished(source: SourceModel, outputs: Arrays, feeds: Arrays) -> Arrays:
    """Returns what the engine should give where the source model gives `outputs` for `feeds`.

    Objects and best classes come with the output that they were chosen from.
    """
    framing = source.framing
    if not framing.outputs:
        return outputs
    from pipeline.graph.vision import host_processing

    if framing.pooling:
        return host_processing.embeddings(outputs[framing.pooling.output], framing.pooling, feeds)
    if head := framing.detector:
        raw = outputs[head.output]
        prototypes = {PROTOTYPES: outputs[head.prototypes].astype("float32")} if head.prototypes else {}
        return (
            host_processing.detections(raw, head, framing.boxes_frame)
            | prototypes
            | {host_processing.SOURCE_OUTPUT: raw}
        )
    assert framing.ranking
    raw = outputs[framing.ranking.output]
    return host_processing.best_classes(raw, framing.ranking) | {host_processing.SOURCE_OUTPUT: raw}


def doubts(source: SourceModel, cases: Sequence[Case], outputs: Sequence[Arrays]) -> list[str]:
    """Returns warnings from the source model's outputs on each case, and raises if they show a head to be misread."""
    if (head := source.framing.detector) is None:
        return []
    from pipeline.graph.vision import head_checks

    pairs = list(zip(cases, outputs, strict=True))
    takes_images = _takes_images(source)
    telling = [
        image for case, arrays in pairs if case.real or takes_images for image in arrays[head.output][: case.fresh]
    ]
    if telling:
        head_checks.refuse_misread_head(telling, head, source.framing.boxes_frame)
    return head_checks.full_lists(
        [image for case, arrays in pairs for image in arrays[head.output][: case.fresh]], head
    )
