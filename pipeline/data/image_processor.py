"""Prepares an image for a model that reads it and writes text, as its preprocessor_config.json describes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.units import format_shape
from pipeline.graph.vision.images import open_image

_SUPPORTED_STEPS = ("do_resize", "do_rescale", "do_normalize", "do_convert_rgb")
_BILINEAR = 2


@dataclass(frozen=True)
class ImageProcessor:
    """Stretches an image to one size and normalizes it, as the processors of TrOCR, ViT and DeiT do."""

    height: int
    width: int
    resample: int  # Pillow's number for the filter
    scale: float
    mean: Any  # a number, or one for each channel
    std: Any

    @staticmethod
    def of(config: Mapping[str, Any]) -> ImageProcessor:
        """Reads the config, with the defaults of transformers. One that crops or pads is refused."""
        size = (
            config["size"] if isinstance(config["size"], dict) else dict.fromkeys(("height", "width"), config["size"])
        )
        steps = [
            key for key, value in config.items() if key.startswith("do_") and value and key not in _SUPPORTED_STEPS
        ]
        if steps or not {"height", "width"} <= size.keys():
            raise InputError(
                f"the image processor {f'sets {steps[0]}' if steps else 'keeps proportions'}, and only those that "
                "stretch an image to one size and normalize it are supported.",
                "prepare the images with the model's own library, and give them as .npy files.",
            )
        normalizes = config.get("do_normalize", True)
        return ImageProcessor(
            height=size["height"],
            width=size["width"],
            resample=config.get("resample", _BILINEAR),
            scale=config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
            mean=config.get("image_mean", 0.5) if normalizes else 0,
            std=config.get("image_std", 0.5) if normalizes else 1,
        )

    def encode(self, image: Path | np.ndarray) -> np.ndarray:
        """Returns float32 [3, height, width] for a file, or for uint8 pixels as [height, width, 3]."""
        from PIL import Image

        if isinstance(image, Path):
            opened = open_image(image, "RGB")
        elif image.dtype == np.uint8 and image.size and image.ndim in (2, 3) and image.shape[2:] in ((), (3,), (4,)):
            opened = Image.fromarray(image).convert("RGB")
        else:
            raise InputError(
                f"{image.dtype} {format_shape(image.shape)} is not an image.", "give uint8 as height x width x 3."
            )
        pixels = np.asarray(opened.resize((self.width, self.height), Image.Resampling(self.resample)))
        values = (pixels * self.scale - np.asarray(self.mean)) / np.asarray(self.std)
        return np.ascontiguousarray(values.transpose(2, 0, 1), np.float32)
