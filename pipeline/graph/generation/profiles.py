"""Gives the optimization profiles of a fixed-cache decoder and of its encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipeline.core.record.generation import BATCH_AXIS, ENCODER_AXIS, TOKENS_AXIS, GenerationLayout
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile, ShapeRange

_Range = tuple[int, int, int]


def decoder_profiles(layout: GenerationLayout, inputs: Sequence[TensorInfo]) -> tuple[Profile, ...]:
    """Returns a profile for one row's step, one for a batch's step, and one for a chunk of a prompt.

    TensorRT chooses its kernels for a matrix times a vector only where a profile fixes the product at one row.
    """
    step, chunk = ({TOKENS_AXIS: (count, count, count)} for count in (1, layout.chunk_size))
    calls = [step | {BATCH_AXIS: (1, 1, 1)}, *([step] if layout.max_batch > 1 else []), chunk]
    return tuple(_profile(inputs, _ranges(layout) | ranges) for ranges in calls)


def encoder_profiles(layout: GenerationLayout, inputs: Sequence[TensorInfo]) -> tuple[Profile, ...]:
    """Returns one profile for every batch size and every padded length."""
    return (_profile(inputs, _ranges(layout)),)


def _ranges(layout: GenerationLayout) -> dict[str, _Range]:
    ranges = {BATCH_AXIS: (1, 1, layout.max_batch)}
    if lengths := layout.encoder_lengths:
        ranges[ENCODER_AXIS] = (lengths[0], lengths[len(lengths) // 2], lengths[-1])
    return ranges


def _profile(inputs: Sequence[TensorInfo], ranges: Mapping[str, _Range]) -> Profile:
    def corner(tensor: TensorInfo, index: int) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else ranges[size][index] for size in tensor.shape)

    return {tensor.name: ShapeRange(*(corner(tensor, index) for index in range(3))) for tensor in inputs}
