"""Generates the built-in models. Their weights are seeded and untrained, so they serve for timing, not accuracy."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from pipeline.core.errors import InputError, choices
from pipeline.sources.builtin_models import dual_input, segmentation, superres, yolo

GENERATORS: dict[str, Callable[..., onnx.ModelProto]] = {
    "yolov5": yolo.yolov5,
    "yolov3_spp": yolo.yolov3_spp,
    "superres": superres.superres,
    "superres_unet": superres.superres_unet,
    "dual_input": dual_input.dual_input,
    "segmentation": segmentation.segmentation,
}


def generate(name: str, width: float, variant: str | None = None) -> onnx.ModelProto:
    """Generates the built-in model of this name, with its channel counts scaled by `width`."""
    if name not in GENERATORS:
        raise InputError(f"there is no generator '{name}'.", choices(name, GENERATORS))
    if variant and name != "dual_input":
        raise InputError(f"'{name}' has no variants.", "leave model.variant out.")
    return GENERATORS[name](width, variant) if variant else GENERATORS[name](width)
