"""Summarizes timing samples as trtexec does."""

from __future__ import annotations

import numpy as np

from pipeline.core.record.benchmark import Histogram, LatencyStats

_BLOCKS = 10
_BINS = 40
LEAST_GAIN = 0.01


def latency_stats(values: np.ndarray) -> LatencyStats:
    """Returns the statistics of a series of times.

    Percentiles are samples, not interpolations between them.
    """
    ordered = np.sort(values)
    last = len(ordered) - 1
    p90, p95, p99 = (float(ordered[max(0, last - (100 - rank) * len(ordered) // 100)]) for rank in (90, 95, 99))
    low, high = float(ordered[0]), float(ordered[last])
    return LatencyStats(
        min=low, mean=float(ordered.mean()), median=float(np.median(ordered)), p90=p90, p95=p95, p99=p99, max=high
    )


def drift(values: np.ndarray) -> float:
    """Returns how far the median moves during a run, as a share of itself: the noise in comparing two medians."""
    medians = [np.median(block) for block in np.array_split(values, min(_BLOCKS, len(values)))]
    return float(np.ptp(medians) / (np.median(values) or 1))


def histogram(values: np.ndarray) -> Histogram:
    """Counts times in bins, with the slowest half percent in the last one."""
    # Rounded to nanoseconds, since numpy cannot divide a range of only a few floating-point steps.
    counts, edges = np.histogram(np.minimum(values, np.percentile(values, 99.5)).round(6), _BINS)
    return Histogram(float(edges[0]), float(edges[-1]), tuple(counts.tolist()))


def paired_speedup(old: list[float], new: list[float]) -> tuple[float, bool]:
    """Returns the median ratio of paired times, and whether `new` wins by more than their noise and by 1%."""
    speedup = float(np.median(np.array(old) / np.array(new)))
    return speedup, speedup > 1 + max(LEAST_GAIN, paired_noise(old, new))


def paired_noise(old: list[float], new: list[float]) -> float:
    """Returns how far the ratios of paired times differ between their quartiles, as a share."""
    low, high = np.percentile(np.array(old) / np.array(new), [25, 75])
    return float(high / low - 1)
