"""Rounds a weight matrix to 4 or 8 bits. Its rows are the axis that a product sums over, and its columns the outputs.

TensorRT takes only positive scales and no zero points, so a weight is its level times a scale.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipeline.graph.precision.rounding import scale_for

_LOWEST, _HIGHEST = -8, 7
_LEAST_BLOCK = 16
# Shares of the scale that would clip nothing. Normally distributed weights do best near 0.9, and outliers need 1.
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72)
_WEIGHTS_AT_A_TIME = 1 << 17  # so that the search for scales works in the CPU's cache
_ROWS_AT_A_TIME = 64


@dataclass(frozen=True)
class RoundedMatrix:
    """Holds a matrix as whole levels, and a scale for each block of rows in each column."""

    bits: int
    levels: np.ndarray  # int8, with rows of zeros that fill the last block
    scales: np.ndarray  # [blocks, columns] in fp32, each exact in fp16
    depth: int  # the number of rows before filling

    @property
    def block_size(self) -> int:
        """Returns the number of rows that share a scale."""
        return len(self.levels) // len(self.scales)

    def values(self) -> np.ndarray:
        """Returns the weights that the levels and scales stand for."""
        blocks = self.levels.reshape(len(self.scales), self.block_size, -1) * self.scales[:, None]
        return blocks.reshape(self.levels.shape)[: self.depth]


def block_size_for(depth: int, largest: int) -> int:
    """Halves the block size until it divides the depth. If none does, the last block of the largest is filled.

    There are always two blocks or more, since TensorRT fuses no others into a product.
    """
    while largest >= depth and largest > _LEAST_BLOCK:
        largest //= 2
    size = largest
    while depth % size and size > _LEAST_BLOCK:
        size //= 2
    return largest if depth % size else size


def to_int8(weights: np.ndarray) -> RoundedMatrix:
    """Rounds to 8 bits, with one scale for each column."""
    scales = scale_for(np.abs(weights).max(axis=0, keepdims=True), 127)
    return RoundedMatrix(8, np.rint(weights / scales).astype(np.int8), scales, len(weights))


def to_int4(weights: np.ndarray, largest_block: int, moments: np.ndarray | None = None) -> RoundedMatrix:
    """Rounds to 4 bits, so that the weights change least or, given `moments`, the product's result does.

    `moments` is the positive definite matrix of the mean products of the inputs that the rows are multiplied by.
    """
    depth = len(weights)
    size = block_size_for(depth, largest_block)
    filling = -depth % size
    filled = np.pad(weights.astype(np.float32, copy=False), ((0, filling), (0, 0)))
    importance = np.ones(depth) if moments is None else np.diag(moments) / np.diag(moments).mean()
    blocks = filled.reshape(-1, size, filled.shape[1])
    scales = _least_error_scales(blocks, np.pad(importance, (0, filling)).astype(np.float32).reshape(-1, 1, size))
    if moments is None:
        levels = _nearest(blocks / scales[:, None]).astype(np.int8).reshape(filled.shape)
    else:
        levels = np.pad(_compensated_levels(filled[:depth], scales, size, moments), ((0, filling), (0, 0)))
    return RoundedMatrix(4, levels, scales, depth)


def _nearest(steps: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(steps), _LOWEST, _HIGHEST)


def _least_error_scales(blocks: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Tries several scales for each block, and keeps the one with the least weighted squared error."""
    count, size, columns = blocks.shape
    scales = np.empty((count, columns), np.float32)
    width = max(1, _WEIGHTS_AT_A_TIME // (count * size))
    for start in range(0, columns, width):
        part = np.ascontiguousarray(blocks[..., start : start + width])
        unclipped = np.maximum(part.max(axis=1) / _HIGHEST, part.min(axis=1) / _LOWEST)
        candidates = scale_for(np.multiply.outer(_CLIPPINGS, unclipped), 1.0)
        errors = []
        for candidate in candidates:
            steps = part / candidate[:, None]
            steps -= _nearest(steps)
            errors.append((importance @ np.square(steps, out=steps))[:, 0] * candidate**2)
        scales[:, start : start + width] = np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0)[0]
    return scales


def _compensated_levels(weights: np.ndarray, scales: np.ndarray, block_size: int, moments: np.ndarray) -> np.ndarray:
    """Rounds one row at a time, and moves each so that it cancels the errors of those before it, as GPTQ does.

    With moments = R R^T and R upper triangular, the result's squared error is that of R^T times the weights' errors.
    Row k of that depends only on the first k rows. Rows with large inputs go first, while many can still make up.
    """
    order = np.argsort(-np.diag(moments), kind="stable")
    backwards = order[::-1]
    factor = np.linalg.cholesky(moments[np.ix_(backwards, backwards)].astype(np.float64))[::-1, ::-1]
    feedback = np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)
    levels, errors = np.empty(weights.shape, np.int8), np.empty(weights.shape, np.float32)
    for start in range(0, len(order), _ROWS_AT_A_TIME):
        rows = order[start : start + _ROWS_AT_A_TIME]
        targets = weights[rows] + feedback[start : start + len(rows), :start] @ errors[:start]
        for step, (row, target) in enumerate(zip(rows, targets, strict=True), start):
            scale = scales[row // block_size]
            levels[row] = level = _nearest((target + feedback[step, start:step] @ errors[start:step]) / scale)
            errors[step] = weights[row] - level * scale
    return levels
