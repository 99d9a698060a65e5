"""Defines pictures.json, which holds a check's worst samples, drawn for the report."""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec import Struct

FILE = "pictures.json"


class Picture(Struct, frozen=True):
    """Holds one JPEG image and its caption."""

    jpeg: str  # in base64
    caption: str = ""


class DrawnSample(Struct, frozen=True):
    """Holds the pictures of one sample."""

    title: str  # which sample it is
    output: str
    result: str  # how the two sides differ, as a clause
    source: Picture
    checked: Picture  # from the engine, or from the simulated graph
    difference: Picture | None = None


class Gallery(Struct, frozen=True):
    """Holds the content of pictures.json."""

    samples: tuple[DrawnSample, ...]


def read_gallery(run_folder: Path) -> Gallery:
    """Reads a run's pictures. Most runs have none, and a report can do without them."""
    try:
        return msgspec.json.decode((run_folder / FILE).read_bytes(), type=Gallery)
    except (OSError, msgspec.DecodeError):
        return Gallery(())
