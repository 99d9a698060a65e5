"""Defines the settings for what the engine does with a detector's, a classifier's or an encoder's output."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from pipeline.config.options import flag, number, one_of, option, whole
from pipeline.core.errors import InputError
from pipeline.core.units import parse_shape

MOST_RANKED = 3840  # TensorRT's limit for TopK
MOST_CANDIDATES = 16384
TASKS = ("detect", "obb", "pose", "segment")  # as Ultralytics names them
_LONGEST_SIDE = 16384
_FOR_CLASSIFIERS = ("top_k", "softmax")
_ONLY_TURNED_OFF = ("report_limits", "uncrowded_engine")  # without suppression, these are off anyway
_FOR_EMBEDDINGS = ("pooling", "normalize")


def frame_size(value: Any) -> tuple[int, ...]:
    """Reads a frame's height and width."""
    try:
        size = parse_shape(value)
    except ValueError:
        size = ()
    if len(size) != 2 or not all(1 <= side <= _LONGEST_SIDE for side in size):
        raise ValueError(f"HEIGHTxWIDTH, as in 720x1280, with sides of at most {_LONGEST_SIDE}")
    return size


def keypoint_shape(value: Any) -> tuple[int, ...]:
    """Reads the number of keypoints, and of values for each."""
    try:
        shape = parse_shape(value)
    except ValueError:
        shape = ()
    if len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
        raise ValueError("the number of keypoints and 2 or 3 values for each, as in [17,3]")
    return shape


@dataclass(frozen=True)
class PostprocessSettings:
    """Holds the keys of `model.postprocess`."""

    nms: bool = option(False, flag, "Decode a YOLO head and suppress: outputs are `boxes`, `scores`, `labels`, `count`")
    score: float = option(0.25, number(0, 1), "A candidate must score more than this")
    iou: float = option(0.45, number(0, 1), "A box that overlaps a better one by more than this is dropped")
    max_detections: int = option(300, whole(1, MOST_RANKED), "Rows of `boxes` for each frame")
    per_class: bool = option(True, flag, "Only boxes of one class suppress each other")
    max_candidates: int | None = option(
        None, whole(1, MOST_CANDIDATES), "Best candidates that enter suppression; 4608 if null"
    )
    rounds: int = option(16, whole(1, 256), "Rounds of suppression; tangles of overlapping boxes may need more")
    report_limits: bool = option(True, flag, "Give the output `limited`, which says if a frame reached a limit")
    uncrowded_engine: bool = option(True, flag, "Also build a quicker engine, which `open_engine` tries first")
    layout: str = option(
        "auto", one_of("auto", "yolov5", "yolov8"), "`yolov5` (a row an anchor), `yolov8` (a column), or `auto`"
    )
    objectness: bool | None = option(None, flag, "Whether objectness follows the box; only for `yolov5` if null")
    classes: int | None = option(None, whole(1), "Number of class scores; from the file's metadata if null")
    task: str = option(
        "auto",
        one_of("auto", *TASKS),
        "`detect`, `obb`, `pose`, `segment`, or `auto` for what the file's metadata says",
    )
    kpt_shape: tuple[int, ...] | None = option(
        None, keypoint_shape, "Keypoints and values for each, as in `[17,3]`; from the file's metadata if null"
    )
    box_units: str = option("pixels", one_of("pixels", "fractions"), "The head's boxes: `pixels` or `fractions`")
    top_k: int | None = option(None, whole(1, MOST_RANKED), "For a classifier: outputs are the best `scores`, `labels`")
    softmax: bool = option(False, flag, "With `top_k`, turn logits into probabilities")
    pooling: str | None = option(
        None, one_of("mean", "cls", "last"), "Pool the tokens by `mean`, `cls` or `last`: the output is `embedding`"
    )
    normalize: bool = option(False, flag, "Scale `embedding` to unit length")

    def __post_init__(self) -> None:
        if self.nms and self.top_k:
            raise InputError(
                "model.postprocess.nms and model.postprocess.top_k exclude each other.",
                "use top_k for a classifier, and nms with max_detections for a detector.",
            )
        if (self.nms or self.top_k) and (self.pooling or self.normalize):
            raise InputError(
                f"model.postprocess.{'pooling' if self.pooling else 'normalize'} and "
                f"model.postprocess.{'nms' if self.nms else 'top_k'} exclude each other.",
                "use pooling and normalize only for a model that gives embeddings.",
            )
        for field in (field for field in dataclasses.fields(self) if field.name not in _FOR_EMBEDDINGS):
            on, switch = (self.top_k, "top_k=5") if field.name in _FOR_CLASSIFIERS else (self.nms, "nms=true")
            if not on and getattr(self, field.name) != field.default and field.name not in _ONLY_TURNED_OFF:
                raise InputError(
                    f"model.postprocess.{field.name} cannot apply without model.postprocess.{switch.split('=')[0]}.",
                    f"add model.postprocess.{switch}, or leave {field.name} out.",
                )
        if self.kpt_shape and self.task not in ("auto", "pose"):
            raise InputError(
                f"model.postprocess.kpt_shape cannot apply to model.postprocess.task={self.task}.",
                "set task=pose, or leave kpt_shape out.",
            )
        if self.max_candidates and self.max_candidates < self.max_detections:
            raise InputError(
                f"model.postprocess.max_candidates={self.max_candidates} cannot fill {self.max_detections} detections.",
                "raise it, or lower model.postprocess.max_detections.",
            )
