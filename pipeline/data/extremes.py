"""Finds the samples with the most extreme values, which are the ones that overflow or underflow a narrow type."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from pipeline.core.signature.info import TensorInfo
from pipeline.graph.execution.synthetic import channel_axis

T = TypeVar("T", bound=Hashable)
_MOST_FEATURES = 4096


class _ColumnMaxima(Generic[T]):
    """Keeps the highest score so far in each column, and the sample that has it."""

    def __init__(self, columns: int) -> None:
        self.scores = np.full(columns, -np.inf)
        self.samples: dict[int, tuple[T, int]] = {}

    def add(self, scores: np.ndarray, file: T, rows: np.ndarray) -> None:
        best, where = scores.max(axis=0), scores.argmax(axis=0)
        for column in np.flatnonzero(best > self.scores).tolist():
            self.scores[column], self.samples[column] = best[column], (file, int(rows[where[column]]))


@dataclass
class _Features(Generic[T]):
    """Holds the extremes of each column or channel, and the sums that tell how far out they lie."""

    highest: _ColumnMaxima[T]
    lowest: _ColumnMaxima[T]
    nearest_zero: _ColumnMaxima[T]
    sums: np.ndarray  # the count, the sum and the sum of squares


class Extremes(Generic[T]):
    """Tracks the most extreme samples in a stream.

    Its memory does not grow with their number.
    """

    def __init__(self) -> None:
        self._whole: dict[str, _ColumnMaxima[T]] = {}
        self._features: dict[str, _Features[T]] = {}

    def add(self, tensor: TensorInfo, values: np.ndarray, file: T, rows: np.ndarray) -> None:
        """Takes one tensor's values for some rows of a file, along the first axis."""
        if not values.size or values.dtype.kind in "OSUMm":
            return
        with np.errstate(over="ignore", invalid="ignore"):
            flat = values.reshape(len(rows), -1).astype(np.float32)
            finite = np.isfinite(flat)
            gaps = ~finite.all(axis=1)
            if gaps.any():
                flat[~finite] = 0
            high, low = flat.max(axis=1), flat.min(axis=1)
            mean_size, length = np.abs(flat).mean(axis=1, dtype=np.float64), np.full(len(rows), flat.shape[1])
            missing = np.where(gaps, 1, -np.inf)
            scores = np.stack([high, -low, mean_size, -mean_size, length, -length, low - high, missing], axis=1)
            self._whole.setdefault(tensor.name, _ColumnMaxima(scores.shape[1])).add(scores, file, rows)
            if (by_feature := _by_feature(tensor, flat)) is not None:
                self._add_features(tensor.name, by_feature, file, rows)

    def _add_features(self, name: str, values: np.ndarray, file: T, rows: np.ndarray) -> None:
        count = values.shape[2]
        if name not in self._features:
            self._features[name] = _Features(
                _ColumnMaxima(count), _ColumnMaxima(count), _ColumnMaxima(count), np.zeros((3, count))
            )
        features = self._features[name]
        features.highest.add(values.max(axis=1), file, rows)
        features.lowest.add(-values.min(axis=1), file, rows)
        if values.shape[1] == 1:  # a column of a table may be a divisor
            features.nearest_zero.add(np.where(values[:, 0] == 0, -np.inf, -np.abs(values[:, 0])), file, rows)
        features.sums[0] += values.shape[0] * values.shape[1]
        features.sums[1] += values.sum(axis=(0, 1), dtype=np.float64)
        features.sums[2] += np.einsum("npf,npf->f", values, values, dtype=np.float64)

    def ranked(self) -> list[tuple[T, int]]:
        """Returns the extreme samples as file and row: those of whole tensors, then those of single features.

        Features are ordered by how many standard deviations their extreme lies from their mean, so that an outlier
        in a column of small numbers comes before the ordinary maximum of a column of large ones.
        """
        whole = sorted(
            (pair for leaders in self._whole.values() for pair in leaders.samples.items()), key=lambda pair: pair[0]
        )
        outliers = []
        for features in self._features.values():
            mean, square = features.sums[1:] / features.sums[0]
            deviation = np.sqrt(np.maximum(square - mean**2, 1e-60))
            # A value counts one deviation for each factor of 10 that it is below its column's usual size.
            smallness = np.log10(np.sqrt(square + 1e-60)) - np.log10(-features.nearest_zero.scores)
            for leaders, distances in (
                (features.highest, (features.highest.scores - mean) / deviation),
                (features.lowest, (features.lowest.scores + mean) / deviation),
                (features.nearest_zero, smallness),
            ):
                outliers += [(float(distances[column]), sample) for column, sample in leaders.samples.items()]
        outliers.sort(key=lambda pair: -pair[0])
        return list(dict.fromkeys(sample for _, sample in (*whole, *outliers)))


def _by_feature(tensor: TensorInfo, flat: np.ndarray) -> np.ndarray | None:
    """Arranges samples as [sample, position, feature], where the features are an image's channels or the last axis."""
    if len(tensor.shape) < 2 or tensor.domain in ("index", "mask"):
        return None
    channels_first = channel_axis(tensor.shape) == 1
    count = tensor.shape[1 if channels_first else -1]
    if isinstance(count, str) or not 1 < count <= _MOST_FEATURES or flat.shape[1] % count:
        return None
    return flat.reshape(len(flat), count, -1).swapaxes(1, 2) if channels_first else flat.reshape(len(flat), -1, count)
