"""Makes seeded inputs that are valid for a graph.

Only exact arithmetic is used, so every OS makes the same bytes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.core.signature.shapes import Point

Arrays = dict[str, np.ndarray]
_CACHE = re.compile(r"past|cache|(^|[._/])kv", re.IGNORECASE)
_STRINGS = ("1", "2", "30")  # a graph may parse them as numbers
_LENGTH = re.compile(r"past|seq|len|time|token", re.IGNORECASE)
_POSITIONS = re.compile(r"(^|[._/])(position_ids|positions?|pos_ids|cache_position|input_pos)$", re.IGNORECASE)


def numpy_type(name: str) -> np.dtype:
    """Returns the numpy type of this name, which may be one of ml_dtypes such as bfloat16."""
    if name != "object" and not hasattr(np, name):
        import ml_dtypes  # noqa: F401  (teaches numpy names such as bfloat16, and takes half a second)
    return np.dtype(name)


def channel_axis(shape: Sequence[int | str]) -> int | None:
    """Returns the axis of an image's channels, or None if the shape is no batch of images."""
    if len(shape) == 4:
        return next((axis for channels in (3, 1, 4) for axis in (1, 3) if shape[axis] == channels), None)
    return None


def picture(shape: Shape, axis: int, rng: np.random.Generator) -> np.ndarray:
    """Makes values from 0 to 1 in patches of several sizes. Plain noise averages out and leaves deep layers idle."""
    total = np.zeros(shape, np.float32)
    spatial = [index for index in (1, 2, 3) if index != axis]
    for patch, weight in ((64, 0.5), (16, 0.25), (4, 0.125), (1, 0.125)):
        coarse = [-(-size // patch) if index in spatial else size for index, size in enumerate(shape)]
        layer = rng.random(coarse, np.float32) * np.float32(weight)
        for index in spatial if patch > 1 else ():
            layer = layer.take(np.arange(shape[index]) // patch, axis=index)
        total += layer
    return total


def _values(tensor: TensorInfo, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    integer = "int" in tensor.dtype
    if tensor.is_shape_tensor:
        return np.array(shape).reshape([-1] * len(tensor.shape))
    if tensor.dtype == "object":
        return rng.choice(np.array(_STRINGS, object), shape)
    if tensor.domain == "index":
        return rng.integers(0, tensor.limit, shape)
    if tensor.domain == "mask":
        keep = np.asarray(rng.random(shape) < 0.75)
        if shape:
            keep[..., 0] = True  # a fully masked row divides by zero in most models
        return keep
    if tensor.domain == "factor":
        return rng.random(shape, np.float32) * 0.5 + 0.625
    if tensor.domain == "positive":
        return rng.integers(1, 10, shape) if integer else rng.random(shape, np.float32) + 0.125
    if (axis := channel_axis(shape)) is not None and tensor.dtype != "int8" and not is_cache(tensor):
        return picture(shape, axis, rng) * (255 if integer else 1)
    return rng.integers(0, 128, shape) if integer else (rng.random(shape, np.float32) - 0.5) * 3.5


def feeds(inputs: Sequence[TensorInfo], point: Point, *seed: int) -> Arrays:
    """Makes a value for each input, of the shape that the point gives it."""
    rng = np.random.default_rng(seed)
    values = {tensor.name: _values(tensor, point[tensor.name], rng) for tensor in inputs}
    values |= _full_lengths(inputs, point) | decoder_step(inputs, point)
    return {tensor.name: np.asarray(values[tensor.name]).astype(numpy_type(tensor.dtype)) for tensor in inputs}


def _full_lengths(inputs: Sequence[TensorInfo], point: Point) -> Arrays:
    """Returns for each input of lengths the length of the sequences, which is their last dynamic size."""
    lengths = {}
    for tensor in (tensor for tensor in inputs if tensor.domain == "lengths" and not tensor.is_shape_tensor):
        sequences = [other for other in inputs if len(other.shape) > 1]
        stem = re.sub(r"(?i)[._/]?len(gth)?s?$", "", tensor.name)
        if padded := next((other for other in sequences if stem in other.name), next(iter(sequences), None)):
            axis = max((axis for axis, size in enumerate(padded.shape) if axis and isinstance(size, str)), default=1)
            lengths[tensor.name] = np.full(point[tensor.name], point[padded.name][axis])
    return lengths


def is_cache(tensor: TensorInfo) -> bool:
    """Tells whether an input holds a decoder's keys or values from earlier steps."""
    return "float" in tensor.dtype and len(tensor.shape) >= 3 and bool(_CACHE.search(tensor.name))


def length_axis(cache: TensorInfo) -> int | None:
    """Returns the axis along which a cache grows, or None if its size is fixed.

    The number of heads and their size may be symbolic too. The size comes last, so the length is the last symbolic
    axis before it, unless the names tell.
    """
    symbolic = [axis for axis, size in enumerate(cache.shape) if axis and isinstance(size, str)]
    named = [axis for axis in symbolic if _LENGTH.search(str(cache.shape[axis]))]
    candidates = named or symbolic
    inner = [axis for axis in candidates if axis < len(cache.shape) - 1]
    return max(inner or candidates, default=None)


def decoder_step(inputs: Sequence[TensorInfo], point: Point) -> Arrays:
    """Returns the inputs that must agree with each other in a step of decoding: masks, positions and lengths.

    Fused attention takes the cache's length from the sum of the mask, so a decoder's mask has no gaps, and the new
    tokens take the last positions that it covers.
    """
    caches = [tensor for tensor in inputs if is_cache(tensor)]
    integers = [
        tensor for tensor in inputs if not tensor.is_shape_tensor and ("int" in tensor.dtype or tensor.dtype == "bool")
    ]
    masks = [tensor for tensor in integers if "mask" in tensor.name.lower() and len(tensor.shape) == 2]
    positions = [tensor for tensor in integers if is_positions(tensor)]
    values = {mask.name: np.ones(point[mask.name], bool) for mask in masks if caches}
    total = next((point[mask.name][1] for mask in masks if belongs_to_decoder(mask)), None)
    # A cache of fixed size does not show how full it is.
    decoder_caches = [cache for cache in caches if belongs_to_decoder(cache)]
    lengths = [point[cache.name][axis] for cache in decoder_caches[:1] if (axis := length_axis(cache))]
    for tensor in positions:
        tokens = point[tensor.name][-1]
        start = lengths[-1] if lengths else max(0, (total or 0) - tokens) if caches else 0
        steps = np.arange(start, start + tokens)
        steps = np.minimum(steps, tensor.limit - 1) if tensor.domain == "index" else steps
        values[tensor.name] = np.broadcast_to(steps, point[tensor.name])
    if caches and total is not None:
        counts = {"seqlens_k": total - 1, "total_sequence_length": total, "total_seq_len": total}
        values |= {
            tensor.name: np.full(point[tensor.name], counts[tensor.name])
            for tensor in integers
            if tensor.name in counts
        }
    return values


def is_positions(tensor: TensorInfo) -> bool:
    """Tells whether an input holds each token's place in its sequence."""
    return "int" in tensor.dtype and bool(tensor.shape) and bool(_POSITIONS.search(tensor.name))


def belongs_to_decoder(tensor: TensorInfo) -> bool:
    """Tells a decoder's mask or cache from that of the encoder that it attends to."""
    return not re.search("encoder|cross", tensor.name, re.IGNORECASE)


def shapes_of(inputs: Sequence[TensorInfo], arrays: Arrays) -> Point:
    """Returns the shape of each input's array, or its values for a shape tensor."""
    return {
        tensor.name: tuple(map(int, arrays[tensor.name].reshape(-1)))
        if tensor.is_shape_tensor
        else arrays[tensor.name].shape
        for tensor in inputs
    }
