"""Converts sizes and shapes to and from text."""

from __future__ import annotations

import re
from collections.abc import Sequence

MIB = 1 << 20
GIB = 1 << 30
_POWERS = {"b": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(value: object) -> int:
    """Reads bytes from `3GiB`, `3G` or `3GB`, all powers of 1024 as in trtexec. A bare number is MiB."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(b|[kmgt](?:i?b)?)?", str(value).strip().lower())
    if not match:
        raise ValueError("a size such as 3GiB, 512MiB or 3G (a bare number is MiB)")
    size = float(match[1]) * 1024 ** _POWERS[(match[2] or "m")[0]]
    if size >= 1 << 50:
        raise ValueError("a size under 1024 TiB (a bare number is MiB, so write bytes as 1073741824B)")
    return int(size)


def format_size(size_bytes: float) -> str:
    """Returns a size in the largest binary unit that fits."""
    for unit, power in (("TiB", 4), ("GiB", 3), ("MiB", 2), ("KiB", 1)):
        if size_bytes >= 1024**power:
            return f"{size_bytes / 1024**power:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} B"


def format_ms(value: float) -> str:
    """Returns a time in milliseconds, to about three digits."""
    return f"{value:.3g} ms" if value < 100 else f"{value:.0f} ms"


def parse_shape(value: object) -> tuple[int, ...]:
    """Reads dimensions from `1x3x8x8`, a list or one number."""
    parts = value if isinstance(value, list | tuple) else str(value).lower().split("x")
    if not all(re.fullmatch(r"-?\d{1,18}", str(part).strip()) for part in parts):
        raise ValueError("whole numbers, as in 1x3x8x8 or [1,3,8,8]")
    return tuple(int(part) for part in parts)


def format_shape(shape: Sequence[int | str]) -> str:
    """Returns a shape as `1x3x8x8`, or as a list if it has named dimensions."""
    if any(isinstance(size, str) for size in shape):
        return f"[{', '.join(map(str, shape))}]"
    return "x".join(map(str, shape)) or "scalar"
