"""Finds the `model.preprocess` and the input sizes that match a transformers image processor.

Each class of processor reads its `size` in a way of its own, so it is run on test pictures to see what it does.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from PIL import Image

from pipeline.config.options import read
from pipeline.config.preprocess import CROPPING_RESIZES, PROPORTIONAL_RESIZES, ROUNDINGS, PreprocessSettings
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange
from pipeline.graph.vision.images import ImageInput
from pipeline.graph.vision.proportions import scaled_size

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 3: "bicubic"}  # bilinear is the default
# Mean errors, as shares of the range from black to white.
_MOST_ERROR = 0.005  # a crop that is off by one pixel in 224 gives more
_MOST_ERROR_OF_A_CROP = 0.05  # beyond it the processor does something else, such as padding
# Heights and widths. The odd ones show how a processor rounds.
_USUAL, _SQUARE, _PANORAMA = (768, 1024), (512, 512), (600, 3000)
_PROBES = (_USUAL, (640, 480), (1080, 1920), (300, 451), (500, 333), (777, 1001), (1499, 1093), (427, 640), (213, 251))
# Attention's memory grows with the square of the pixels, so the profile's sides stay within these shares of the usual.
_LEAST_SHARE, _MOST_SHARE = 1 / 3, 2


def _processed(processor: Any, pixels: np.ndarray) -> np.ndarray:
    """Returns the channels, rows and columns that the processor makes of grey or RGB pixels."""
    image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
    return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], np.float64)


def resized(processor: Any, size: tuple[int, int] = _SQUARE) -> tuple[int, int]:
    """Returns the height and width that the processor gives an image of this height and width."""
    _, height, width = _processed(processor, np.zeros(size)).shape
    return height, width


def keeps_proportions(processor: Any) -> bool:
    """Tells whether the size that the processor gives depends on the image."""
    return resized(processor, (480, 640)) != resized(processor, (640, 480))


def _black_and_white(processor: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the value that each channel has for black, and for white."""
    black, white = (_processed(processor, np.full(_SQUARE, level)) for level in (0, 255))
    middle = (slice(None), black.shape[1] // 2, black.shape[2] // 2)
    return black[middle], white[middle]


def pixel_steps(processor: Any) -> dict[str, Any]:
    """Returns the settings for the pixels' values, their channel order and their interpolation."""
    options = processor.to_dict()
    scale = options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1
    steps: dict[str, Any] = {"scale": scale}
    if options.get("do_normalize"):
        steps |= {"mean": options["image_mean"], "std": options["image_std"]}
    black, white = _black_and_white(processor)
    stated = ((level * scale - np.asarray(steps.get("mean", 0))) / steps.get("std", 1) for level in (0, 255))
    if not all(np.allclose(values, seen, atol=1e-4) for values, seen in zip(stated, (black, white), strict=True)):
        std = 1 / (white - black)  # some take a further step, as EfficientNet's does
        steps = {"scale": 1 / 255, "mean": (-black * std).round(6).tolist(), "std": std.round(6).tolist()}
    if options.get("do_flip_channel_order"):
        steps["channels"] = "bgr"
    if interpolation := _PILLOW_FILTERS.get(options.get("resample")):
        steps["interpolation"] = interpolation
    return steps


def crop_steps(processor: Any, steps: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings for the crop of a processor that gives one size, or none if it does not crop.

    `steps` are its `pixel_steps`.
    """
    size = resized(processor)
    fraction = max(side / _side_before_crop(processor, axis) for axis, side in enumerate(size))
    short_side = round(min(size) / fraction)
    candidates: list[dict[str, Any]] = [
        {"resize": resize, "crop_fraction": min(size) / side}
        for side in range(max(min(size), short_side - 1), max(min(size), short_side + 1) + 1)
        for resize in CROPPING_RESIZES
    ]
    errors = _errors(processor, [steps | crop for crop in ({}, *candidates)], ShapeRange(size, size, size))
    best = int(np.argmin(errors))
    return candidates[best - 1] if best and errors[best] < _MOST_ERROR_OF_A_CROP else {}


def _side_before_crop(processor: Any, axis: int) -> float:
    """Estimates to within a pixel what an axis of an image is resized to, from the slope that a grey ramp gets."""
    black, white = (values[0] for values in _black_and_white(processor))
    ramp = np.expand_dims(np.rint((np.arange(_USUAL[axis]) + 0.5) * 255 / _USUAL[axis]), 1 - axis)
    channel = _processed(processor, np.broadcast_to(ramp, _USUAL))[0]
    shares = (channel.take(channel.shape[1 - axis] // 2, 1 - axis) - black) / (white - black)
    slope = float(np.polyfit(np.arange(len(shares)), shares, 1)[0])
    return 1 / slope if slope > 0 else len(shares)


def is_matched(processor: Any, steps: dict[str, Any], sizes: ShapeRange) -> bool:
    """Tells whether these settings prepare images as the processor does."""
    return _errors(processor, [steps], sizes)[0] <= _MOST_ERROR


def _errors(processor: Any, candidates: list[dict[str, Any]], sizes: ShapeRange) -> list[float]:
    """Returns how far each of these settings is from the processor, on a wide and a tall picture."""
    black, white = _black_and_white(processor)
    shapes = ShapeRange(*((1, len(black), *size) for size in dataclasses.astuple(sizes)))
    tensor = TensorInfo("pixel_values", "float32", shapes.opt)
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))
    pictures = [colours.resize(size[::-1], Image.Resampling.BILINEAR) for size in (_USUAL, (500, 333))]
    expected = [_processed(processor, np.asarray(picture)) for picture in pictures]

    def error(steps: dict[str, Any]) -> float:
        reader = ImageInput(tensor, shapes.opt, read(PreprocessSettings, steps | {"layout": "nchw"}), shapes)
        actual = (reader.from_image(picture.convert(reader.mode))[0] for picture in pictures)
        pairs = zip(actual, expected, strict=True)
        worst = max(np.abs(ours - theirs).mean() if ours.shape == theirs.shape else math.inf for ours, theirs in pairs)
        return float(worst / np.abs(white - black).mean())

    return list(map(error, candidates))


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
        {"resize": resize, "side_multiple": multiple, "rounding": rounding}
        for resize, rounding in itertools.product(PROPORTIONAL_RESIZES, ROUNDINGS)
    )
    best = min(candidates, key=lambda steps: sum(error(steps)))
    # A processor's own limit need not be a multiple, so an image that reaches it may be off by one.
    return (best, sizes) if max(error(best)) <= multiple else None
