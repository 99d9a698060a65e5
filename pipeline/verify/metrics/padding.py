"""Finds the elements of an output that belong to padding, which no metric counts."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from pipeline.graph.execution.synthetic import Arrays

_PER_POSITION_NAMES = re.compile("start|end_|_end|^end$|token|tag", re.IGNORECASE)


def sequence_axis(name: str, values: Sequence[np.ndarray], feeds: Sequence[Arrays]) -> int | None:
    """Returns the axis of this output that has one entry for each position of the attention mask, in every case.

    An [N, 384] embedding of 384 tokens has that shape by accident. So a table of floats must also follow the mask
    from one length to another, or be named as a score for each position.
    """
    shape = values[0].shape
    axis = 2 if len(shape) == 4 else 1  # a cache is [N, heads, positions, size]
    masks = [_mask_for(array, axis, inputs) for array, inputs in zip(values, feeds, strict=True)]
    if any(mask is None for mask in masks):
        return None
    if len({array.shape[axis] for array in values}) > 1 or len(shape) == 3:
        return axis
    if len(shape) == 4:
        return axis if re.search("present|past|cache|attention", name, re.IGNORECASE) else None
    return axis if values[0].dtype.kind in "iu" or _PER_POSITION_NAMES.search(name) else None


def padded_elements(output: np.ndarray, axis: int, feeds: Arrays) -> np.ndarray | None:
    """Returns a boolean array of the output's shape, or None if nothing in it is padding."""
    mask = _mask_for(output, axis, feeds)
    if mask is None or mask.all() or not mask.any():
        return None
    shape = [size if index in (0, axis) else 1 for index, size in enumerate(output.shape)]
    return np.broadcast_to((mask == 0).reshape(shape), output.shape)


def padded_frames(output: np.ndarray, axis: int, feeds: Arrays) -> np.ndarray | None:
    """Returns the padding of an output that has one frame for every so many positions of its input.

    Without an attention mask, the zeros at the end of a waveform are its padding.
    """
    tables = {name: array for name, array in feeds.items() if array.ndim == 2 and len(array) == len(output)}
    masks = [array for name, array in tables.items() if "attention_mask" in name.lower()]
    signals = masks or [array for array in tables.values() if array.dtype.kind == "f"]
    if len(signals) != 1 or not 0 < output.shape[axis] <= signals[0].shape[1]:
        return None
    frames, positions = output.shape[axis], signals[0].shape[1]
    lengths = positions - (signals[0][:, ::-1] != 0).argmax(axis=1)
    is_signal = np.arange(frames) * positions < lengths[:, None] * frames
    return padded_elements(output, axis, {"attention_mask": is_signal})


def token_table(feeds: Arrays, name_pattern: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """Returns the input of this shape whose name matches a regular expression, if there is one."""
    named = (array for name, array in feeds.items() if re.search(name_pattern, name, re.IGNORECASE))
    return next((array for array in named if array.shape == shape), None)


def _mask_for(output: np.ndarray, axis: int, feeds: Arrays) -> np.ndarray | None:
    """Returns the mask of the output's positions. Masks of other names can have the opposite sense."""
    tables = {name.lower(): array for name, array in feeds.items() if array.ndim == 2}
    side = "decoder_" if "decoder_input_ids" in tables else ""
    masks = [array for name, array in tables.items() if f"{side}attention_mask" in name and "encoder" not in name]
    if len(masks) != 1 or not 2 <= output.ndim <= 4 or len(masks[0]) != len(output):
        return None
    mask, length, tokens = masks[0], output.shape[axis], tables.get(f"{side}input_ids")
    # A decoder's mask covers its cache too, and its new tokens come last.
    is_new_tokens = tokens is not None and 0 < tokens.shape[1] == length < mask.shape[1]
    return mask[:, -length:] if is_new_tokens or length == mask.shape[1] else None
