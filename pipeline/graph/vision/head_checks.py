"""Checks the settings for suppression against what the source model's head really gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature.processing import Detector, Frame
from pipeline.graph.vision.host_processing import objects_in

_KEY = "model.postprocess"
_ROUNDING = 0.01
_ENOUGH_ANCHORS = 100  # for some box to be smaller than its distance from the origin


def full_lists(images: Sequence[np.ndarray], head: Detector) -> list[str]:
    """Returns a warning if some image has more objects than the list has rows. `images` holds the head of each."""
    overfull = sum(len(objects_in(image, head).scores) > head.max_detections for image in images)
    if not overfull:
        return []
    return [
        f"the detection limit was reached on {overfull} of {len(images)} images, of whose objects the best "
        f"{head.max_detections} are given. Raise {_KEY}.max_detections for more."
    ]


def refuse_misread_head(images: Sequence[np.ndarray], head: Detector, frame: Frame | None) -> None:
    """Raises if the head's values cannot be what `head` takes them for."""
    images = [image if head.in_rows else image.T for image in images]
    lowest = np.fmin.reduce([np.fmin.reduce(rows) for rows in images])  # fmin and fmax pass over NaN
    highest = np.fmax.reduce([np.fmax.reduce(rows) for rows in images])
    is_no_score = (lowest < -_ROUNDING) | (highest > 1 + _ROUNDING)

    def value_range(index: int) -> str:
        return f"value {index} of each anchor in '{head.output}' runs from {lowest[index]:.3g} to {highest[index]:.3g}"

    if is_no_score[4 : head.first_extra].any():
        first = 4 + int(is_no_score[4:].argmax())
        fix = "export the model with a decoded head, which ends in its sigmoid and has no suppression of its own."
        if first > head.first_class:
            fix = (
                f"if further values follow the classes, set {_KEY}.classes={first - head.first_class}, with "
                f"{_KEY}.task=obb for an angle or {_KEY}.kpt_shape for keypoints. Otherwise {fix}"
            )
        raise InputError(f"{value_range(first)}, so it is no score.", fix)
    if head.task is None and head.extras == 1 and is_no_score[-1] and max(-lowest[-1], highest[-1]) <= 2 * math.pi:
        raise InputError(
            f"{value_range(head.width - 1)}, as the angle of a rotated box would.",
            f"set {_KEY}.task=obb if it is one, and {_KEY}.task=detect if it is not.",
        )
    if len(images[0]) >= _ENOUGH_ANCHORS and all((rows[:, 2:4] > rows[:, :2]).all() for rows in images):
        raise InputError(
            f"every box in '{head.output}' ends beyond where it starts, so these are corners, not centres and sizes.",
            f"export the model with boxes as centres and sizes, or leave {_KEY}.nms out.",
        )
    farthest = highest[:2].max()
    if frame and farthest > 0 and (in_fractions := bool(farthest <= 2)) != head.in_fractions:
        units = "fractions" if in_fractions else "pixels"
        raise InputError(
            f"the boxes in '{head.output}' have centres up to {farthest:.3g}, so they are in {units} of the input.",
            f"set {_KEY}.box_units={units}.",
        )
