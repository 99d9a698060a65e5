"""Tells a plan from any other file by its header, since only a host with a GPU can load one."""

from __future__ import annotations

import contextlib
import json
import struct
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.units import MIB

_MAX_HEADER_BYTES = 16 * MIB


# NVIDIA does not document the header. Every known tag ends in "trt", and an unknown one is left to TensorRT.
_HEADER = struct.Struct("<c3s12xQ")
_RTX, _CACHE_OR_OLD = b"v", b"p"


def check(path: Path) -> None:
    """Raises an `InputError` that says what the file is, if no supported TensorRT could load it."""
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        kind, tag, declared_bytes = _HEADER.unpack(head)
        file.seek(start := 4 + int.from_bytes(head[:4], "little"))
        wrapped = head[4:5] == b"{" and file.read(4)[1:] == b"trt"
    fix = "give a plan, such as a run's engine.plan or what trtexec --saveEngine wrote. A model goes in model.onnx=."
    if wrapped:
        problem = "has metadata before its plan, as Ultralytics writes it"
        fix = f"drop its first {start} bytes, or build from the ONNX file."
    elif tag != b"trt":
        problem = "is not a TensorRT engine" if size_bytes else "is empty"
    elif kind == _CACHE_OR_OLD:
        problem = "is a timing cache, or an engine from a TensorRT older than 10"
    elif size_bytes <= _HEADER.size or (kind == _RTX and size_bytes < declared_bytes):
        problem, fix = f"is cut short, at {size_bytes} bytes", "copy or build it again."
    else:
        return
    raise InputError(f"'{path}' {problem}.", fix)


def plan_offset(path: Path) -> int:
    """Finds where the plan starts, which is 0 in a file with no header."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(4), "little")
        with contextlib.suppress(ValueError, RecursionError):
            if length <= _MAX_HEADER_BYTES and isinstance(json.loads(file.read(length)), dict):
                return 4 + length
    return 0
