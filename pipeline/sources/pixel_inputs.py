"""Handles inputs that the engine takes as uint8 NHWC pixels or whole frames, where the source model takes floats."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError, choices
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.core.signature.shapes import Point, Profile, ShapeRange
from pipeline.sources.source_model import SourceModel

if TYPE_CHECKING:
    import onnx_ir as ir

    from pipeline.data.input_cases import Case
    from pipeline.graph.execution.synthetic import Arrays
    from pipeline.graph.vision.images import ImageInput
    from pipeline.job_context import JobContext


def images(source: SourceModel, names: Sequence[str]) -> dict[str, ImageInput]:
    """Returns the mapping between pixels and values for each of these float inputs."""
    if not names:
        return {}
    from pipeline.graph.vision.images import ImageInput

    inputs = {tensor.name: tensor for tensor in source.info.inputs if "float" in tensor.dtype}
    for name in names:
        if name not in inputs:
            raise InputError(f"casting.uint8_inputs: the model has no float input '{name}'.", choices(name, inputs))
    return {name: ImageInput(inputs[name], source.opt[name], source.preprocess) for name in names}


def _framed(source: SourceModel) -> dict[str, ImageInput]:
    return images(source, [frame.input for frame in source.framing.frames])


def synthetic_feeds(source: SourceModel, point: Point, seed: int) -> Arrays:
    """Makes inputs for the source model, with each image over the pixel range that the settings declare for it."""
    from pipeline.data.input_cases import SyntheticInputs
    from pipeline.graph.vision.images import image_inputs

    declared = images(source, source.pixel_inputs) | _framed(source)
    if source.preprocess.declares_range:
        declared |= image_inputs(source.info.inputs, source.opt, source.preprocess)
    return SyntheticInputs(source.info.inputs, declared, seed).at(point, 0)


def adapt(
    model: ir.Model, source: SourceModel, io: str | None, context: JobContext, *, uncrowded: bool = False
) -> ir.Model:
    """Gives a converted graph the inputs and outputs that were asked of the engine.

    `io` is `casting.io`.
    """
    from pipeline.graph.vision import inputs, wrapping

    for name, image in images(source, source.pixel_inputs).items():
        inputs.take_pixels(model, name, image)
    if source.framing.outputs and io not in (None, "fp32"):
        context.note(
            f"casting.io={io} does not apply to the outputs of model.postprocess, which are few and stay fp32."
        )
    return wrapping.wrap(model, source.framing, _framed(source), uncrowded=uncrowded) if source.framing else model


def engine_point(source: SourceModel, point: Point) -> Point:
    """Converts the source model's input shapes to the engine's."""
    transposed = [name for name, image in images(source, source.pixel_inputs).items() if image.channels_first]
    frames = {frame.input: (point[frame.input][0], *frame.shape) for frame in source.framing.frames}
    return {
        name: (size[0], *size[2:], size[1]) if name in transposed else size for name, size in point.items()
    } | frames


def engine_profile(source: SourceModel, profile: Profile) -> Profile:
    """Converts an optimization profile of the source model to one of the engine."""
    points = [engine_point(source, shapes.corner(profile, which)) for which in shapes.CORNERS]
    return {name: ShapeRange(*(point[name] for point in points)) for name in points[0]}


def with_frame_inputs(source: SourceModel) -> SourceModel:
    """Returns the model with the inputs that data is read for, which are frames if the engine takes frames."""
    if not (frames := {frame.input: frame for frame in source.framing.frames}):
        return source
    inputs = tuple(
        TensorInfo(tensor.name, "uint8", (tensor.shape[0], *frames[tensor.name].shape))
        if tensor.name in frames
        else tensor
        for tensor in source.info.inputs
    )
    settings = source.preprocess
    return dataclasses.replace(
        source,
        info=dataclasses.replace(source.info, inputs=inputs),
        profiles=tuple(engine_profile(source, profile) for profile in source.profiles),
        preprocess=PreprocessSettings(settings.resize, "nhwc", settings.frame_channels or settings.channels),
        framing=PrePostProcessing(),
    )


def boxes_image(source: SourceModel) -> ImageInput:
    """Returns the mapping from an image file to the pixels that the engine's boxes are in."""
    from pipeline.graph.vision.images import ImageInput

    frame = source.framing.boxes_frame
    if frame and not source.framing.detector:
        raise InputError(
            "mAP cannot be measured on boxes that are not in the frame's pixels.",
            "add model.postprocess.nms=true, or measure it without model.preprocess.frame.",
        )
    fed = with_frame_inputs(source)
    first = next(tensor for tensor in fed.info.inputs if not frame or tensor.name == frame.input)
    return ImageInput(first, fed.opt[first.name], fed.preprocess, fed.profiles[0][first.name])


def source_feeds(source: SourceModel, fed: Arrays) -> Arrays:
    """Returns the source model's inputs, from data that was read for `as_fed(source)`."""
    from pipeline.graph.vision.host_processing import model_input

    framed = _framed(source)
    return fed | {
        frame.input: model_input(fed[frame.input], frame, framed[frame.input]) for frame in source.framing.frames
    }


def with_frames(source: SourceModel, case: Case) -> Case:
    """Returns a case of the source model, from one that was made for `as_fed(source)`."""
    if not (names := [frame.input for frame in source.framing.frames]):
        return case
    feeds = source_feeds(source, case.feeds)
    point = case.point | {name: feeds[name].shape for name in names}
    return dataclasses.replace(case, point=point, feeds=feeds, frames={name: case.feeds[name] for name in names})


def paired_feeds(source: SourceModel, feeds: Arrays, frames: Arrays | None = None) -> tuple[Arrays, Arrays]:
    """Returns the same inputs for the source model and for the engine.

    Pixels are rounded to 8 bits for both.

    `frames` are those that `feeds` came from. Without them, frames are made that resemble the feeds.
    """
    pixel_inputs = images(source, source.pixel_inputs)
    pixels = {name: image.to_pixels(feeds[name]) for name, image in pixel_inputs.items()}
    if source.framing.frames and not frames:
        from pipeline.graph.vision.host_processing import frames_like

        framed = _framed(source)
        frames = {
            frame.input: frames_like(feeds[frame.input], frame, framed[frame.input]) for frame in source.framing.frames
        }
        feeds = source_feeds(source, feeds | frames)
    rounded = {name: pixel_inputs[name].from_pixels(array) for name, array in pixels.items()}
    return feeds | rounded, feeds | pixels | (frames or {})
