"""Computes the size at which an image keeps its proportions, for an input whose height and width vary."""

from __future__ import annotations

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.signature.shapes import ShapeRange


def scaled_size(height: int, width: int, sizes: ShapeRange, settings: PreprocessSettings) -> tuple[int, int]:
    """Returns the height and width that an image is resized to. `sizes` is the profile's range of those two.

    One of the image's sides becomes the shorter side of the opt shape. An image that would then exceed the max shape
    is scaled down to fit it, and a side that is still below the min shape is stretched.
    """
    side, sides = min(sizes.opt), (height, width)
    fitted = min(sides)
    if settings.resize == "nearest_side":
        fitted = min(sides, key=lambda length: abs(1 - side / length))
    target: float = side
    for length, most in zip(sides, sizes.max, strict=True):
        target = min(target, most * fitted / length)
    rows, columns = (
        min(max(_rounded(target * length / fitted, length == fitted, settings), least), most)
        for length, least, most in zip(sides, sizes.min, sizes.max, strict=True)
    )
    return rows, columns


def _rounded(length: float, is_fitted: bool, settings: PreprocessSettings) -> int:
    """Rounds a side to a multiple. In transformers, the side that follows from the other first loses its fraction."""
    multiple = settings.side_multiple
    if settings.rounding != "nearest":
        length = round(length) if is_fitted else int(length)
    return settings.rounded(length / multiple) * multiple
