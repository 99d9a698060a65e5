"""Completes the profiles that the user gave, from the data or from a supplied engine."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.core.signature.shapes import Profile, ProfileSetting, ShapeRange
from pipeline.job_context import JobContext
from pipeline.sources.source_model import check_fits

if TYPE_CHECKING:
    from pipeline.graph.execution.synthetic import Arrays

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
        spelled = [_values_in(data, missing, profile) | profile for profile in spelled]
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


def _arrays_in(data: Path, profile: Profile) -> Iterable[Arrays]:
    """Returns the data's sets of arrays. Of a part's recorded calls, only those that this profile allows count."""
    from pipeline.data import data_files, recorded_calls

    listing = data_files.find(data)
    if not listing.is_recording:
        archives = [path for path in listing.files if path.suffix.lower() == ".npz"]
        return map(data_files.load_arrays, archives[:_MOST_FILES])
    calls = (call.feeds for call in recorded_calls.read_calls(data))
    return (
        feeds
        for feeds in calls
        if all(span.holds(feeds[name].shape) for name, span in profile.items() if feeds[name].ndim > 1)
    )


def _values_in(data: Path, names: list[str], profile: Profile) -> Profile:
    """Returns the range of the data's values for these shape tensors. The first values are the opt."""
    rows: dict[str, list[Shape]] = {}
    for arrays in _arrays_in(data, profile):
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
