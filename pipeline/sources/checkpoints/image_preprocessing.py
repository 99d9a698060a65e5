"""Finds the `model.preprocess` and the input sizes that match a transformers image processor.

Each class of processor reads its `size` in a way of its own, so it is run on blank images to see what it does.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from PIL import Image

from pipeline.config.preprocess import PROPORTIONAL_RESIZES, SIDE_ROUNDINGS, PreprocessSettings
from pipeline.core.signature.shapes import ShapeRange
from pipeline.graph.vision.proportions import scaled_size

_PILLOW_BICUBIC = 3
# Heights and widths. The odd ones show how a processor rounds.
_USUAL, _SQUARE, _PANORAMA = (768, 1024), (512, 512), (600, 3000)
_PROBES = (_USUAL, (640, 480), (1080, 1920), (300, 451), (500, 333), (777, 1001), (1499, 1093), (427, 640), (213, 251))
# Attention's memory grows with the square of the pixels, so the profile's sides stay within these shares of the usual.
_LEAST_SHARE, _MOST_SHARE = 1 / 3, 2


def resized(processor: Any, size: tuple[int, int] = _SQUARE) -> tuple[int, int]:
    """Returns the height and width that the processor gives an image of this height and width."""
    height, width = processor(images=Image.new("RGB", size[::-1]), return_tensors="pt")["pixel_values"].shape[-2:]
    return int(height), int(width)


def keeps_proportions(processor: Any) -> bool:
    """Tells whether the size that the processor gives depends on the image."""
    return resized(processor, (480, 640)) != resized(processor, (640, 480))


def pixel_steps(processor: Any) -> dict[str, Any]:
    """Returns the settings for the pixels' values, their channel order and their interpolation."""
    options = processor.to_dict()
    steps: dict[str, Any] = {"scale": options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1}
    if options.get("do_normalize"):
        steps |= {"mean": options["image_mean"], "std": options["image_std"]}
    if options.get("do_flip_channel_order"):
        steps["channels"] = "bgr"
    if options.get("resample") == _PILLOW_BICUBIC:
        steps["interpolation"] = "bicubic"
    return steps


def crop_steps(processor: Any) -> dict[str, Any]:
    """Returns the settings for the centre crop of a processor that gives one size, or none if it stretches."""
    options, side = processor.to_dict(), min(resized(processor))
    size = options.get("size") or {}
    short_side = size.get("shortest_edge") or size.get("height") or side
    if options.get("crop_pct"):
        if short_side < 384:  # from that size on, ConvNeXt's processor stretches
            return {"resize": "center_crop", "crop_fraction": options["crop_pct"]}
    elif options.get("do_center_crop") and (size.get("shortest_edge") or short_side > side):
        return {"resize": "center_crop", "crop_fraction": min(1, side / short_side)}
    return {}


def proportional_steps(processor: Any) -> tuple[dict[str, Any], ShapeRange] | None:
    """Returns the settings and the range of sizes that give images the sizes that this processor does, if any do."""
    expected = [resized(processor, probe) for probe in _PROBES]
    multiple, side = math.gcd(*itertools.chain(*expected)), min(resized(processor))
    least = math.ceil(_LEAST_SHARE * side / multiple) * multiple
    most = min(_MOST_SHARE * side, max(resized(processor, _PANORAMA)))
    usual = expected[0] if min(expected[0]) == side else (side, most)  # the opt shape has to show the side
    if not all(least <= length <= most for length in usual):
        return None
    sizes = ShapeRange((least, least), usual, (most, most))

    def error(steps: dict[str, Any]) -> list[int]:
        actual = (scaled_size(*probe, sizes, PreprocessSettings(**steps)) for probe in _PROBES)
        return [abs(a - b) for a, b in zip(itertools.chain(*actual), itertools.chain(*expected), strict=True)]

    candidates = (
        {"resize": resize, "side_multiple": multiple, "side_rounding": rounding}
        for resize, rounding in itertools.product(PROPORTIONAL_RESIZES, SIDE_ROUNDINGS)
    )
    best = min(candidates, key=lambda steps: sum(error(steps)))
    # A processor's own limit need not be a multiple, so an image that reaches it may be off by one.
    return (best, sizes) if max(error(best)) <= multiple else None
