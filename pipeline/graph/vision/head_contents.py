"""Works out what follows the box in each anchor of a YOLO head: from the settings, the file's metadata, and shapes."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.config.postprocess import TASKS, PostprocessSettings, keypoint_shape
from pipeline.core.errors import InputError

_KEY = "model.postprocess"


@dataclass(frozen=True)
class HeadShape:
    """Holds what the shapes of a model's outputs show of its head."""

    output: str
    width: int  # values for each anchor
    in_rows: bool
    maps: Mapping[str, int]  # the channels of each of the model's 4-D outputs, which may be mask prototypes


@dataclass(frozen=True)
class HeadContents:
    """Says what follows the box in each anchor."""

    objectness: bool
    classes: int
    task: str | None
    kpt_shape: tuple[int, int] | None
    prototypes: str | None


def resolve(head: HeadShape, settings: PostprocessSettings, metadata: Mapping[str, str]) -> HeadContents:
    """Returns the head's contents. A setting comes before the metadata, which is read as Ultralytics writes it."""
    _refuse_finished_list(head, metadata)
    task = _task(settings, metadata)
    kpt_shape = _kpt_shape(settings, metadata) if task == "pose" else None
    names = _literal(metadata, "names")
    classes = settings.classes or (len(names) if isinstance(names, dict | list) and names else None)
    # The numbers of values that may follow the classes.
    if kpt_shape:
        extras = [math.prod(kpt_shape)]
    elif task == "obb":
        extras = [1]
    elif task == "segment":
        extras = list(head.maps.values())
    else:
        extras = [0, *head.maps.values()] if classes else [0]

    # YOLOv5 has rows and objectness. YOLOv8 has neither, but some exporters transpose it into rows.
    usual = [True, False] if head.in_rows else [False]
    choices = usual if settings.objectness is None else [settings.objectness]
    readings = [
        (objectness, count)
        for objectness in choices
        for extra in extras
        if (count := head.width - 4 - objectness - extra) >= 1 and classes in (None, count)
    ]
    # Names alone do not allow values of unknown meaning, since a list that is out of date would hide classes there.
    allows_others = task == "segment" or (settings.classes and task != "pose")
    if not readings and classes and allows_others and 4 + choices[0] + classes < head.width:
        readings = [(choices[0], classes)]
    if not readings:
        raise _does_not_fit(head, classes, task, from_metadata=not settings.classes)
    objectness, classes = readings[0]
    extra = head.width - 4 - objectness - classes
    prototypes = [name for name, channels in head.maps.items() if channels == extra and task in (None, "segment")]
    if len(prototypes) != 1:
        return HeadContents(objectness, classes, task, kpt_shape, None)
    return HeadContents(objectness, classes, "segment", None, prototypes[0])


def _literal(metadata: Mapping[str, str], key: str) -> object:
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _refuse_finished_list(head: HeadShape, metadata: Mapping[str, str]) -> None:
    arguments = _literal(metadata, "args")
    says_so = _literal(metadata, "end2end") is True or (isinstance(arguments, dict) and arguments.get("nms") is True)
    if says_so and head.in_rows:
        raise InputError(
            f"output '{head.output}' is a finished list of objects already, as the file's metadata says.",
            f"leave {_KEY}.nms out, or export the model with nms=False and end2end=False.",
        )


def _task(settings: PostprocessSettings, metadata: Mapping[str, str]) -> str | None:
    if settings.task != "auto":
        return settings.task
    if settings.kpt_shape:
        return "pose"
    if metadata.get("task") in TASKS:
        return metadata["task"]
    return "pose" if _literal(metadata, "kpt_shape") else None


def _kpt_shape(settings: PostprocessSettings, metadata: Mapping[str, str]) -> tuple[int, int]:
    try:
        points, values = settings.kpt_shape or keypoint_shape(_literal(metadata, "kpt_shape"))
    except ValueError:
        raise InputError(
            "the model gives keypoints, but its metadata does not say how many.", f"set {_KEY}.kpt_shape, as in [17,3]."
        ) from None
    return points, values


def _does_not_fit(head: HeadShape, classes: int | None, task: str | None, *, from_metadata: bool) -> InputError:
    scores = f"{classes or 'some'} class scores"
    if classes and from_metadata:
        scores += " (one for each name in the file's metadata)"
    further = {"obb": " and an angle", "pose": " and its keypoints", "segment": " and mask coefficients"}
    return InputError(
        f"output '{head.output}' has {head.width} values in each {'row' if head.in_rows else 'column'}, which is not "
        f"a box with {scores}{further.get(task or '', '')}.",
        f"check {_KEY}.classes, task, kpt_shape, layout and objectness.",
    )
