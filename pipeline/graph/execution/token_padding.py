"""Pads token inputs to a larger shape, and trims the outputs back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.core.signature.info import Shape
from pipeline.core.signature.token_padding import Axis


def pad_tokens(arrays: Mapping[str, np.ndarray], shape: Shape) -> dict[str, np.ndarray]:
    """Returns the arrays with zeros after each row. New rows repeat the first, as one with no tokens can give NaN."""
    padded = {}
    for name, array in arrays.items():
        batch, length = array.shape
        padded[name] = table = np.zeros(shape, array.dtype)
        table[:batch, :length] = array
        table[batch:] = table[0]
    return padded


def trim_output(array: np.ndarray, axes: Sequence[Axis], shape: Shape) -> np.ndarray:
    """Returns the contiguous part of an output that belongs to inputs of this shape."""
    ends = {"batch": shape[0], "length": shape[1], "other": None}
    return np.asarray(array[tuple(slice(ends[axis]) for axis in axes)], order="C")
