"""Completes a prompt's tokens to the first step of a decoder, so that data need not spell out an empty cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.core.signature.info import UNNAMED, TensorInfo
from pipeline.core.signature.shapes import Point
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays


def optional_inputs(inputs: Sequence[TensorInfo]) -> list[str]:
    """Returns the inputs that follow from a prompt: the caches, the attention mask and the positions."""
    caches = [tensor for tensor in inputs if synthetic.is_cache(tensor)]
    # An empty cache can be made only if its length is dynamic, and its batch comes first.
    batch_names = {tensor.shape[0] for tensor in inputs if tensor.shape and isinstance(tensor.shape[0], str)}
    batch_names.discard(UNNAMED)
    if not caches or any(not synthetic.length_axis(cache) or batch_names & set(cache.shape[1:]) for cache in caches):
        return []
    optional = [
        tensor.name
        for tensor in inputs
        if tensor in caches or (len(tensor.shape) == 2 and (_is_mask(tensor) or synthetic.is_positions(tensor)))
    ]
    return optional if any(tensor.name not in optional and len(tensor.shape) >= 2 for tensor in inputs) else []


def completed(arrays: Arrays, inputs: Sequence[TensorInfo], point: Point) -> Arrays:
    """Adds the optional inputs that are missing from data that holds no cache. The arrays have a batch axis.

    `point` gives a cache's other sizes, which the file may leave symbolic.
    """
    if all(tensor.name in arrays for tensor in inputs):
        return arrays
    optional = optional_inputs(inputs)
    tokens = next(
        (arrays.get(tensor.name) for tensor in inputs if tensor.name not in optional and len(tensor.shape) >= 2), None
    )
    if (
        tokens is None
        or tokens.ndim < 2
        or any(synthetic.is_cache(tensor) and tensor.name in arrays for tensor in inputs)
    ):
        return arrays
    kept = next(
        (arrays[tensor.name] for tensor in inputs if _is_mask(tensor) and tensor.name in arrays),
        np.ones(tokens.shape[:2], bool),
    )
    added = {}
    for tensor in (tensor for tensor in inputs if tensor.name in optional and tensor.name not in arrays):
        if synthetic.is_cache(tensor):
            empty = [
                0 if axis == synthetic.length_axis(tensor) else size for axis, size in enumerate(point[tensor.name])
            ]
            added[tensor.name] = np.zeros((len(tokens), *empty[1:]), np.float32)
        else:
            added[tensor.name] = kept if _is_mask(tensor) else np.maximum(np.cumsum(kept, axis=-1) - 1, 0)
    return arrays | added


def _is_mask(tensor: TensorInfo) -> bool:
    return "mask" in tensor.name.lower() and synthetic.belongs_to_decoder(tensor)
