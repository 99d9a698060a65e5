"""Turns image files into model inputs, as `model.preprocess` declares."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.preprocess import CROPPING_RESIZES, PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.core.signature.shapes import Point, ShapeRange
from pipeline.core.units import format_shape
from pipeline.graph.execution.synthetic import channel_axis, is_cache, numpy_type, picture
from pipeline.graph.vision.proportions import scaled_size

if TYPE_CHECKING:
    from PIL.Image import Image

# What Pillow decodes by itself. They are listed here because asking Pillow imports every one of its plugins.
_FORMATS = """apng avif avifs blp bmp bw cur dcx dds dib fit fits flc fli ftc ftu gbr gif icb icns ico iim im j2c j2k
jfif jp2 jpc jpe jpeg jpf jpg jpx mpo msp pbm pcd pcx pfm pgm png pnm ppm psd pxr qoi ras rgb rgba sgi tga tif tiff vda
vst webp xbm xpm"""
SUFFIXES = tuple(f".{name}" for name in _FORMATS.split())
LETTERBOX_GREY = 114
_SAMPLE_FORMAT = 339  # the TIFF tag


class UnreadableError(InputError):
    """A data file is damaged, or of a kind that cannot be decoded."""


class ImageInput:
    """Converts between NHWC pixels and the values of one model input.

    Files are resized to `shape`. Given the input's `shapes` in a profile, a resize that keeps proportions uses those.
    """

    def __init__(
        self, tensor: TensorInfo, shape: Shape, settings: PreprocessSettings, shapes: ShapeRange | None = None
    ) -> None:
        axis = {"nchw": 1, "nhwc": 3}.get(settings.layout) or channel_axis(shape)
        if axis is None or len(shape) != 4 or shape[axis] not in (1, 3, 4):
            raise InputError(
                f"input '{tensor.name}' ({format_shape(shape)}) is not a batch of images.",
                "check model.preprocess.layout, or give the data as .npy or .npz.",
            )
        self.channels_first, self.channels = axis == 1, shape[axis]
        self.mode = {1: "L", 3: "RGB", 4: "RGBA"}[self.channels]  # Pillow's
        rows = 2 if self.channels_first else 1
        self.height, self.width = shape[rows : rows + 2]
        self._sizes = shapes and ShapeRange(*(corner[rows : rows + 2] for corner in astuple(shapes)))
        for key, values in (("mean", settings.mean), ("std", settings.std)):
            if len(values) not in (1, self.channels):
                raise InputError(
                    f"model.preprocess.{key} has {len(values)} values for {self.channels} channels.",
                    "give one value, or one for each channel.",
                )
        scale = settings.scale or (1.0 if "int" in tensor.dtype else 1 / 255)
        self.gain = (scale / np.array(settings.std)).astype(np.float32)
        self.offset = (-np.array(settings.mean) / np.array(settings.std)).astype(np.float32)
        self.letterboxed = settings.resize == "letterbox"
        self._settings, self._dtype = settings, numpy_type(tensor.dtype)

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Scales and normalizes NHWC pixels into the input's layout and type."""
        values = pixels.astype(np.float32) * self.gain + self.offset
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2) if self.channels_first else values, self._dtype)

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Maps an input's values back to NHWC pixel levels, without rounding or clipping them."""
        values = (values.transpose(0, 2, 3, 1) if self.channels_first else values).astype(np.float32)
        return (values - self.offset) / self.gain

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Converts an input's values to the nearest uint8 NHWC pixels."""
        return np.ascontiguousarray(np.clip(np.rint(self.levels(values)), 0, 255), np.uint8)

    def synthetic(self, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        """Makes a batch of pictures that each reach from black to white, as the input's values."""
        pictures = picture((shape[0], *shape[2:], shape[1]) if self.channels_first else shape, 3, rng)
        if pictures.size > len(pictures):
            pictures -= pictures.min(axis=(1, 2, 3), keepdims=True)
            pictures /= pictures.max(axis=(1, 2, 3), keepdims=True)
        return self.from_pixels(np.rint(pictures * 255))

    def read(self, path: Path) -> np.ndarray:
        """Reads an image file as a batch of one, resized and normalized for the input."""
        return self.from_image(open_image(path, self.mode))

    def from_image(self, image: Image) -> np.ndarray:
        """Resizes and normalizes an image that is in this input's `mode`, as a batch of one."""
        from PIL import Image, ImageOps

        size, smooth = self._resized(*image.size), Image.Resampling[self._settings.interpolation.upper()]
        if self.letterboxed:
            image = ImageOps.pad(image, size, smooth, color=(LETTERBOX_GREY,) * self.channels)
        else:
            image = image.resize(size, smooth, self._window(*image.size))
        pixels = np.asarray(image).reshape(1, image.height, image.width, self.channels)
        if self._settings.channels == "bgr" and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        return self.from_pixels(pixels)

    def in_file(self, points: np.ndarray, path: Path, *, in_fractions: bool = False) -> np.ndarray:
        """Returns where points (x, y) of the input, in its pixels or in fractions of it, lie in its file."""
        size = open_image(path, "L").size
        start, end = np.reshape(self._window(*size), (2, 2))
        return np.clip(start + points * (end - start) / (1 if in_fractions else self._resized(*size)), 0, size)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height that an image of this size has as the input."""
        if self._sizes and self._settings.is_proportional:
            return scaled_size(height, width, self._sizes, self._settings)[::-1]
        return self.width, self.height

    def _window(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Returns the part of an image's plane that becomes the input. A letterbox reaches beyond the image."""
        if self._settings.resize == "stretch" or self._settings.is_proportional:
            return 0, 0, width, height
        if self._settings.resize in CROPPING_RESIZES:
            return self._centre(width, height)
        step = max(width / self.width, height / self.height)
        left, top = (width - step * self.width) / 2, (height - step * self.height) / 2
        return left, top, width - left, height - top

    def _centre(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Returns the window of a centre crop, on the whole pixels of a resized image as the libraries take it.

        Half a pixel's shift is enough to turn DINOv2's embedding of a photograph by a hundredth in cosine.
        """
        columns, rows = (int(taken / self._settings.crop_fraction + 1e-6) for taken in (self.width, self.height))
        if self._settings.resize == "center_crop":
            side, resized_side = (width, columns) if width * self.height <= height * self.width else (height, rows)
            columns, rows = resized_side * width // side, resized_side * height // side
        left, top = (self._settings.rounded(spare / 2) for spare in (columns - self.width, rows - self.height))
        right, bottom = left + self.width, top + self.height
        return left * width / columns, top * height / rows, right * width / columns, bottom * height / rows


def image_inputs(inputs: Sequence[TensorInfo], point: Point, settings: PreprocessSettings) -> dict[str, ImageInput]:
    """Returns the inputs that can be read as batches of images with these settings."""
    readable = {}
    for tensor in inputs:
        if tensor.domain in ("any", "positive") and tensor.dtype != "int8" and not is_cache(tensor):
            with contextlib.suppress(InputError):
                readable[tensor.name] = ImageInput(tensor, point[tensor.name], settings)
    return readable


def open_image(path: Path, mode: str) -> Image:
    """Reads an image file, upright and with 8 bits, in one of Pillow's modes."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file) or file
            if image.mode[0] in "IF":  # convert() would clip these, and not scale them
                image = Image.fromarray(_to_8_bits(np.asarray(image), file))
            return image.convert(mode)
    except Exception as error:  # each of Pillow's decoders has its own ways to fail on a damaged file
        raise UnreadableError(f"cannot read the image '{path}': {error}.", "remove or replace it.") from error


def _to_8_bits(values: np.ndarray, file: Image) -> np.ndarray:
    """Scales the pixels of an image with more than 8 bits to uint8.

    16 bits are white at 65535. Floats and 32 bits do not say what white is, so the first that fits is taken.
    """
    if values.dtype.itemsize == 2 or (file.format != "TIFF" and values.dtype.kind == "i"):
        return (values >> 8).astype(np.uint8)
    if values.dtype.kind == "i" and getattr(file, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow reads unsigned pixels as signed
    low, high = float(values.min()), float(values.max())
    whites, overshoot = ((1, 255, 65535), 0.25) if values.dtype.kind == "f" else ((255, 65535, 2**31 - 1, 2**32 - 1), 0)
    for white in whites:
        if -overshoot * max(high, 1) <= low and high <= (1 + overshoot) * white:
            return np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8)
    raise ValueError(f"its values run from {low:g} to {high:g}, which is no usual range of pixels; save it as .npy")
