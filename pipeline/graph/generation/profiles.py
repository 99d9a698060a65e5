"""Gives the optimization profiles of a fixed-cache decoder and of its encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipeline.core.record.generation import BATCH_AXIS, ENCODER_AXIS, TOKENS_AXIS, GenerationLayout
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile, ShapeRange

_Range = tuple[int, int, int]


def decoder_profiles(layout: GenerationLayout, inputs: Sequence[TensorInfo]) -> tuple[Profile, ...]:
    """Returns a profile for one row's step, and then one for every other call.

    Only where a profile fixes a product at one row does TensorRT choose its kernels for a matrix times a vector.
    """
    one_step = {BATCH_AXIS: (1, 1, 1), TOKENS_AXIS: (1, 1, 1)}
    any_call = {TOKENS_AXIS: (1, layout.chunk_size, layout.chunk_size)}
    return tuple(_profile(inputs, _ranges(layout) | ranges) for ranges in (one_step, any_call))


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
