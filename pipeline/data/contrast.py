"""Stretches images that use only a part of the pixel range over all of it.

A model that is calibrated on dark or flat images clips ordinary ones, and held-out images of the same kind cannot show
that. Stretched images keep the structure of real ones, which synthetic pictures lack.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.graph.vision.images import LETTERBOX_GREY, ImageInput

_TAIL = 0.005  # of the pixels at each end, such as street lights at night, which calibration clips as well
_ENOUGH_LEVELS = 192  # of 255


def covered_range(image: ImageInput, batches: Sequence[np.ndarray]) -> tuple[int, int] | None:
    """Returns the pixel levels that nearly all values lie between, if that is only a part of 0 to 255.

    Arrays with values outside the declared range are not such pixels, so nothing is known of their range.
    """
    counts = np.zeros(256, np.int64)
    for values in batches:
        levels = image.levels(values)
        if not (levels.min() >= -1 and levels.max() <= 256):
            return None
        pixels = image.to_pixels(values)
        counts += np.bincount(pixels[~_padding(image, pixels)].reshape(-1), minlength=256)
    shares = np.cumsum(counts) / max(1, counts.sum())
    low, high = int(np.argmax(shares > _TAIL)), int(np.argmax(shares >= 1 - _TAIL))
    return (low, high) if high - low < _ENOUGH_LEVELS else None


def stretched(image: ImageInput, values: np.ndarray, low: int, high: int) -> np.ndarray:
    """Maps level `low` to black and level `high` to white."""
    levels = np.clip((image.levels(values) - low) * np.float32(255 / (high - low)), 0, 255)
    levels[_padding(image, image.to_pixels(values))] = LETTERBOX_GREY
    return image.from_pixels(np.rint(levels))


def _padding(image: ImageInput, pixels: np.ndarray) -> np.ndarray:
    """Marks the rows and columns that a letterbox added."""
    grey = (pixels == LETTERBOX_GREY).all(axis=3) & image.letterboxed
    return grey.all(axis=1, keepdims=True) | grey.all(axis=2, keepdims=True)
