"""Completes the profiles that the user gave, from the data or from a supplied engine."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.core.signature.shapes import Profile, ProfileSetting, ShapeRange
from pipeline.job_context import JobContext
from pipeline.sources.source_model import check_fits

_MOST_FILES = 512


def resolve(
    inputs: Sequence[TensorInfo],
    requested: Sequence[ProfileSetting],
    batch: Shape | None,
    data: Path | None,
    context: JobContext,
) -> tuple[tuple[Profile, ...], bool]:
    """Returns complete, checked profiles, and whether the batch was defaulted to 1."""
    spelled = [shapes.by_input(inputs, profile) for profile in requested] or [{}]
    if data and (
        missing := [
            tensor.name for tensor in inputs if tensor.is_shape_tensor and any(tensor.name not in p for p in spelled)
        ]
    ):
        values = _values_in(data, missing)
        spelled = [values | profile for profile in spelled]
    profiles, defaulted = shapes.resolve(inputs, spelled, batch)
    gpu = context.host.gpu
    for profile in profiles:
        size_bytes = sum(
            math.prod(profile[tensor.name].max) * tensor.item_bytes for tensor in inputs if not tensor.is_shape_tensor
        )
        check_fits("the inputs at the profile's max", size_bytes, gpu.memory_bytes if gpu else None)
    for tensor in inputs:
        if tensor.unread and tensor.dynamic and tensor.name not in spelled[0]:
            shown = shapes.describe({tensor.name: profiles[0][tensor.name].opt})
            context.note(f"no node reads input '{tensor.name}', so it needs no shape; the engine takes {shown}.")
    return profiles, defaulted


def given_as_values(inputs: Sequence[TensorInfo], requested: Sequence[ProfileSetting]) -> set[str]:
    """Returns the integer inputs whose profiles can only be values, for when the parser cannot name shape tensors."""
    small = [tensor for tensor in inputs if "int" in tensor.dtype and len(tensor.shape) <= 1 and not tensor.dynamic]
    spelled = [shapes.by_input(inputs, profile) for profile in requested]
    return {
        tensor.name
        for tensor in small
        for profile in spelled
        if tensor.name in profile and profile[tensor.name].opt != tensor.shape
    }


def marked(inputs: Sequence[TensorInfo], shape_tensors: set[str]) -> tuple[TensorInfo, ...]:
    """Returns the inputs, with exactly these marked as shape tensors."""
    return tuple(dataclasses.replace(tensor, is_shape_tensor=tensor.name in shape_tensors) for tensor in inputs)


def _values_in(data: Path, names: list[str]) -> Profile:
    """Returns the range of the data's values for these shape tensors. The first values are the opt."""
    from pipeline.data import data_files

    rows: dict[str, list[Shape]] = {}
    for file in [path for path in data_files.find(data).files if path.suffix.lower() == ".npz"][:_MOST_FILES]:
        arrays = data_files.load_arrays(file)
        for name in (name for name in names if name in arrays):
            rows.setdefault(name, []).append(tuple(map(int, arrays[name].reshape(-1))))
    for name, values in rows.items():
        if len(set(map(len, values))) > 1:
            raise InputError(f"shape tensor '{name}' differs in length among the files of '{data}'.", "check the data.")
    columns = {name: list(zip(*values, strict=True)) for name, values in rows.items()}
    return {
        name: ShapeRange(tuple(map(min, values)), rows[name][0], tuple(map(max, values)))
        for name, values in columns.items()
    }
