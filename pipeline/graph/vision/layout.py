"""Works out from shapes where a frame goes in the model's input, and how its outputs are to be read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pipeline.config.postprocess import MOST_RANKED, PostprocessSettings
from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape
from pipeline.core.signature.processing import Detector, Frame, Ranking, Region
from pipeline.core.units import format_shape
from pipeline.graph.vision import head_contents
from pipeline.graph.vision.images import ImageInput

_USUAL_CANDIDATES = 4608  # room for 300 objects of 15 candidates each
_USUAL_SURVIVORS = 1024
OutputShapes = Mapping[str, Sequence[Shape]]  # of the float outputs, at each corner of the profiles; opt comes first


def place(name: str, image: ImageInput, settings: PreprocessSettings) -> Frame:
    """Places a frame in an input. Edges fall on whole pixels, where Ultralytics' letterbox puts them."""
    assert settings.frame
    size, input_size = (settings.frame[0], settings.frame[1]), (image.height, image.width)
    taken, filled = size, input_size
    if settings.resize == "letterbox":
        filled = _fitted(size, input_size, 1)
    elif settings.resize == "center_crop":
        taken = _fitted(input_size, size, settings.crop_fraction)
    elif settings.resize == "stretch_crop":
        taken = _fitted(size, size, settings.crop_fraction)
    order = settings.frame_channels or settings.channels
    channels = {1: "grey", 3: order, 4: f"{order}a"}[image.channels]
    swaps = image.channels > 1 and order != settings.channels
    regions = _centred(taken, size), _centred(filled, input_size)
    return Frame(name, size, channels, settings.resize, input_size, *regions, swaps)


def _fitted(size: tuple[int, int], room: tuple[int, int], share: float) -> tuple[int, int]:
    ratio = min(room[0] / size[0], room[1] / size[1]) * share
    return max(1, round(size[0] * ratio)), max(1, round(size[1] * ratio))


def _centred(size: tuple[int, int], room: tuple[int, int]) -> Region:
    return Region((room[0] - size[0]) // 2, (room[1] - size[1]) // 2, *size)


def find_detector(
    outputs: OutputShapes, settings: PostprocessSettings, metadata: Mapping[str, str] | None = None
) -> Detector:
    """Finds the YOLO head among the outputs. `metadata` is that of the ONNX file."""

    def in_rows(shape: Shape) -> bool:
        return shape[1] > shape[2] if settings.layout == "auto" else settings.layout == "yolov5"

    firsts = {name: shapes[0] for name, shapes in outputs.items() if len(shapes[0]) == 3}
    split = {shape[1] for shape in firsts.values() if shape[2] == 4}  # boxes there, so what is beside them is scores
    names = [name for name, shape in firsts.items() if shape[2 if in_rows(shape) else 1] > 4 and shape[1] not in split]
    name = _only(
        names, outputs, "nms", "a decoded YOLO head, [batch, anchors, 5+classes] or [batch, 4+classes, anchors]"
    )
    rows = in_rows(firsts[name])
    anchors, widths = zip(*(shape[1:] if rows else shape[:0:-1] for shape in outputs[name]), strict=True)
    if len(set(widths)) > 1:
        raise InputError(
            f"output '{name}' has from {min(widths)} to {max(widths)} values for each anchor, so it is misread.",
            "set model.postprocess.layout.",
        )
    maps = {other: shapes[0][1] for other, shapes in outputs.items() if len(shapes[0]) == 4}
    contents = head_contents.resolve(head_contents.HeadShape(name, widths[0], rows, maps), settings, metadata or {})
    asked = settings.max_candidates or _USUAL_CANDIDATES
    survivors = max(_USUAL_SURVIVORS, _USUAL_SURVIVORS * asked // _USUAL_CANDIDATES, 3 * settings.max_detections)
    return Detector(
        output=name,
        in_rows=rows,
        width=widths[0],
        least_anchors=min(anchors),
        objectness=contents.objectness,
        classes=contents.classes,
        in_fractions=settings.box_units == "fractions",
        score=settings.score,
        iou=settings.iou,
        per_class=settings.per_class,
        max_detections=settings.max_detections,
        max_candidates=max(min(asked, max(anchors)), settings.max_detections),
        rounds=settings.rounds,
        report_limits=settings.report_limits,
        most_anchors=max(anchors),
        max_survivors=min(survivors, MOST_RANKED),
        largest_batch=max(shape[0] for shape in outputs[name]),
        task=contents.task,
        kpt_shape=contents.kpt_shape,
        prototypes=contents.prototypes,
    )


def check_rotation_survives(head: Detector, frame: Frame) -> None:
    """Refuses to scale rotated boxes by one factor across and another down, which would make them parallelograms."""
    if not head.rotated:
        return
    if head.in_fractions and frame.input_size[0] != frame.input_size[1]:
        raise InputError(
            "rotated boxes in fractions of an input that is not square cannot be mapped to the frame.",
            "export the model with its boxes in pixels.",
        )
    across, down = frame.taken.width / frame.filled.width, frame.taken.height / frame.filled.height
    if frame.resize in ("stretch", "stretch_crop") and not math.isclose(across, down, rel_tol=0.01):
        raise InputError(
            "stretching changes the frame's proportions, so a rotated box would be no rectangle in the frame.",
            "add model.preprocess.resize=letterbox.",
        )


def find_ranking(outputs: OutputShapes, settings: PostprocessSettings) -> Ranking:
    """Finds a classifier's scores among the outputs."""

    def are_scores(shapes: Sequence[Shape]) -> bool:
        sizes = shapes[0][1:]
        return bool(sizes) and math.prod(sizes) == max(sizes) and all(shape[1:] == sizes for shape in shapes)

    assert settings.top_k
    name = _only(
        [output for output in outputs if are_scores(outputs[output])],
        outputs,
        "top_k",
        "class scores, [batch, classes]",
    )
    classes = max(outputs[name][0][1:])
    if settings.top_k > classes:
        raise InputError(
            f"model.postprocess.top_k={settings.top_k}, but output '{name}' has {classes} classes.", "ask for fewer."
        )
    return Ranking(name, classes, settings.top_k, settings.softmax)


def _only(names: Sequence[str], outputs: OutputShapes, key: str, description: str) -> str:
    if len(names) == 1:
        return names[0]
    listed = ", ".join(f"'{name}' ({format_shape(outputs[name][0])})" for name in names or outputs)
    if names:
        raise InputError(
            f"model.postprocess.{key} could apply to several outputs: {listed}.",
            "choose one with model.outputs=[NAME].",
        )
    raise InputError(
        f"model.postprocess.{key} needs an output that is {description}; the model gives {listed or 'no floats'}.",
        f"export the model with such an output, or leave model.postprocess.{key} out.",
    )
