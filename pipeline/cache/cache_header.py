"""Reads the header of a timing-cache file.

NVIDIA does not document it, so it only explains: TensorRT decides.
"""

from __future__ import annotations

import struct
import uuid
from dataclasses import dataclass

MAGIC = b"ptrt"


@dataclass(frozen=True)
class TimingCacheHeader:
    """Holds the format version of a timing cache, and the GPU and TensorRT build that wrote it."""

    version: int
    gpu_uuid: str | None
    build: str


def read_header(data: bytes) -> TimingCacheHeader | None:
    """Returns the header, or None unless this is a whole timing cache in one of the two known layouts."""
    for layout, length in (("<4xQQ", 24), ("<IQ4x", 20)):
        if data.startswith(MAGIC) and len(data) >= length + 84:
            version, size = struct.unpack_from(layout, data, 4)
            if size + length == len(data):
                gpu = data[length + 26 : length + 42]
                build = data[length + 68 : length + 84].decode("ascii", "replace")
                return TimingCacheHeader(version, str(uuid.UUID(bytes=gpu)) if any(gpu) else None, build)
    return None
