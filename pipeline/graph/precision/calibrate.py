"""Chooses each quantized tensor's range from real data, holding one batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.graph.edit import expose
from pipeline.graph.execution import cpu

Batches = Callable[[], Iterable[Mapping[str, np.ndarray]]]
BINS = 2048
_LEVELS = 128
# Clipping errs to one side, at neighbouring places at once, so a kernel adds it up where rounding cancels. Unweighted,
# it takes 0.04 off the scores of a trained YOLOv5n; from 16 to 64 the result is much the same.
_CLIPPING_WEIGHT = 32


@dataclass(frozen=True)
class CalibrationResult:
    """Holds what calibration measured."""

    ranges: Mapping[str, float]  # the magnitude at which to clip each tensor
    means: Mapping[str, Sequence[float]] = field(default_factory=dict)  # of each channel that a convolution reads


def calibrate(
    model: ir.Model, names: Sequence[str], batches: Batches, method: str, percentile: float
) -> CalibrationResult:
    """Measures the ranges of the named tensors. The histogram methods read the data twice."""
    convolved = {node.inputs[0].name for node in model.graph if node.op_type == "Conv" and node.inputs[0]}
    largest = dict.fromkeys(names, 0.0)
    sums: dict[str, np.ndarray] = {}
    places = dict.fromkeys(names, 0)
    counts = {name: np.zeros(BINS, np.int64) for name in names}
    with cpu.open_model(expose(model, names)) as run:

        def tensors() -> Iterator[tuple[str, np.ndarray]]:
            return ((name, array) for batch in batches() for name, array in run(batch).items() if array.size)

        for name, array in tensors():
            if not np.isfinite(top := float(np.maximum(array.max(), -array.min()))):
                raise InputError(f"'{name}' is not finite on the calibration data.", "check the data and its scaling.")
            largest[name] = max(largest[name], top)
            if name in convolved:
                by_channel = array.reshape(*array.shape[:2], -1).sum(axis=2).sum(axis=0, dtype=np.float64)
                sums[name], places[name] = sums.get(name, 0) + by_channel, places[name] + array[:, 0].size
        for name, array in tensors() if method != "minmax" else ():
            bins = (np.abs(array).reshape(-1) * (BINS / (largest[name] or 1))).astype(np.int32)
            counts[name] += np.bincount(np.minimum(bins, BINS - 1), minlength=BINS)
    choose = {
        "minmax": lambda counts: BINS,
        "percentile": lambda counts: percentile_bins(counts, percentile),
        "entropy": entropy_bins,
        "mse": least_error_bins,
    }[method]
    return CalibrationResult(
        {name: largest[name] * choose(counts[name]) / BINS for name in names},
        {name: [float(f"{mean:.3g}") for mean in total / places[name]] for name, total in sums.items()},
    )


def least_error_bins(counts: np.ndarray) -> int:
    """Counts the bins to keep so that int8's rounding and clipping add the least weighted squared error."""
    keep, sizes = np.arange(BINS, _LEVELS - 1, -8)[:, None], np.arange(BINS) + 0.5
    # Rounding spreads evenly over a step, but takes from a value no more than its own size.
    rounded = np.minimum((keep / (_LEVELS - 1)) ** 2 / 12, sizes**2)
    errors = rounded + _CLIPPING_WEIGHT * np.maximum(sizes - keep, 0) ** 2
    return int(keep[np.argmin(errors[:, 1:] @ counts[1:]), 0])  # zeros are exact at any range


def percentile_bins(counts: np.ndarray, percentile: float) -> int:
    """Counts the bins that hold this percentile of the values."""
    return min(BINS, int(np.searchsorted(np.cumsum(counts), counts.sum() * percentile / 100)) + 1)


def entropy_bins(counts: np.ndarray) -> int:
    """Counts the bins to keep so that 128 levels lose the least information (Kullback-Leibler divergence)."""
    histogram = counts.astype(np.float64)
    histogram[0] = histogram[1]  # zeros are exact at any range, and a Relu's spike of them would swamp the rest
    best, best_loss = BINS, np.inf
    for keep in range(_LEVELS, BINS + 1, 8):
        inside = histogram[:keep]
        clipped = inside.copy()
        clipped[-1] += histogram[keep:].sum()
        level = np.arange(keep) * _LEVELS // keep
        used = clipped > 0
        spread = np.bincount(level, inside)[level[used]] / np.bincount(level, used)[level[used]]
        if spread.size:
            spread = np.maximum(spread, 1e-4)  # the last level may hold nothing but what was clipped into it
            exact, quantized = clipped[used] / clipped.sum(), spread / spread.sum()
            if (loss := float(np.sum(exact * np.log(exact / quantized)))) <= best_loss:
                best, best_loss = keep, loss
    return best
