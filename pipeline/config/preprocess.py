"""Declares how images become a model's input."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.config.options import many, number, one_of, option, whole
from pipeline.config.postprocess import frame_size
from pipeline.core.errors import InputError

CROPPING_RESIZES = ("center_crop", "stretch_crop")
PROPORTIONAL_RESIZES = ("short_side", "nearest_side")  # they give each image a size of its own
ROUNDINGS: dict[str, Callable[[float], int]] = {"down": math.floor, "nearest": round, "up": math.ceil}


def _resize(value: Any) -> str:
    name = str(value).lower().replace("centre", "center")
    return one_of("stretch", "letterbox", *CROPPING_RESIZES, *PROPORTIONAL_RESIZES)(name)


@dataclass(frozen=True)
class PreprocessSettings:
    """Says how an image becomes the model's input: (pixel * scale - mean) / std."""

    resize: str = option(
        "stretch", _resize, "`stretch`, `letterbox`, `center_crop`, `stretch_crop`, `short_side` or `nearest_side`"
    )
    layout: str = option("auto", one_of("auto", "nchw", "nhwc"), "`nchw`, `nhwc`, or `auto` from the input's shape")
    channels: str = option("rgb", one_of("rgb", "bgr"), "Channel order: `rgb` or `bgr`")
    scale: float | None = option(None, number(1e-9), "Factor on pixels of 0 to 255; 1/255 if null")
    mean: tuple[float, ...] = option((0.0,), many(number(-1e6, 1e6)), "Subtracted after scaling; one, or one a channel")
    std: tuple[float, ...] = option((1.0,), many(number(1e-9)), "Divides last; one, or one a channel")
    crop_fraction: float = option(1.0, number(0.01, 1), "Share of the short side that a crop keeps: 224/256 is 0.875")
    frame: tuple[int, int] | None = option(
        None, frame_size, "`720x1280`: the engine takes uint8 NHWC frames of that size"
    )
    frame_channels: str | None = option(None, one_of("rgb", "bgr"), "The frames' channel order; as `channels` if null")
    interpolation: str = option(
        "bilinear",
        one_of("bilinear", "bicubic", "lanczos", "nearest"),
        "For image files: `bilinear`, `bicubic`, `lanczos` or `nearest`",
    )
    side_multiple: int = option(1, whole(1), "What `short_side` and `nearest_side` make each side a multiple of")
    rounding: str = option(
        "down", one_of(*ROUNDINGS), "How those sides, or a crop's margins, round: `down`, `nearest` or `up`"
    )

    @property
    def is_proportional(self) -> bool:
        """Returns whether each image keeps its proportions, at a size of its own."""
        return self.resize in PROPORTIONAL_RESIZES

    @property
    def declares_range(self) -> bool:
        """Returns whether the user said what values black and white become."""
        return self.scale is not None or any(self.mean) or set(self.std) != {1}

    def rounded(self, pixels: float) -> int:
        """Rounds as `rounding` says. With `nearest`, a half goes to the even number, as in torchvision."""
        return ROUNDINGS[self.rounding](pixels)

    def __post_init__(self) -> None:
        if self.frame and self.interpolation != "bilinear":
            raise InputError(
                f"model.preprocess.interpolation={self.interpolation} cannot apply to frames that the engine resizes.",
                "set model.preprocess.interpolation=bilinear, or leave model.preprocess.frame out.",
            )
        if self.frame and self.is_proportional:
            raise InputError(
                f"model.preprocess.resize={self.resize} cannot apply to frames, which the engine resizes to one size.",
                "set model.preprocess.resize=stretch, and give the input the frame's proportions with shapes=.",
            )
        if self.crop_fraction != 1 and self.resize not in CROPPING_RESIZES:
            raise InputError(
                f"model.preprocess.crop_fraction cannot apply with resize={self.resize}.",
                "add model.preprocess.resize=center_crop, or leave crop_fraction out.",
            )
