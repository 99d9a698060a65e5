"""Checks upscalers, denoisers and depth maps by the peak signal-to-noise ratio of each image."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays, channel_axis
from pipeline.verify.metrics.base import Metric, MetricState, OutputContext, OutputSamples
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, is_discrete, sum_of_squares

LEAST_SIDE = 16
EXACT_DB = 200.0


@dataclass(frozen=True)
class ImageMetric(Metric):
    """Compares images by their PSNR."""

    peak: float = 1.0
    last_op: str = ""

    task = "images"
    replaces_limits = False
    limits = ("min_psnr_db",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        shape, dtype = output.shape, output.values[0].dtype
        if len(shape) < 2 or not output.values[0].size or not (output.is_float or dtype == np.uint8):
            return None
        has_channels = channel_axis(shape) is not None or (dtype == np.uint8 and len(shape) == 3)
        if not context.declared and not (has_channels and sorted(shape[1:])[-2] >= LEAST_SIDE):
            return None
        low, high = (
            min(float(array.min()) for array in output.values),
            max(float(array.max()) for array in output.values),
        )
        peak = 255.0 if dtype == np.uint8 else 1.0 if low >= 0 and high <= 1 else max(high, 0) - min(low, 0)
        return cls((output.name,), peak, output.ending.op, guessed=True)

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        expected_images, actual_images = (side[name].astype(np.float32, copy=False) for side in (expected, actual))
        rounded = is_discrete(expected[name])
        # One level is what rounding the same picture may give.
        near = (
            np.where(np.abs(actual_images - expected_images) <= 1, expected_images, actual_images)
            if rounded
            else actual_images
        )
        state = MetricState.of(difference(name, expected_images, near, self.peak if rounded else None))
        state.count_channels(name, expected_images, near, self.last_op)
        pairs = (
            zip(expected_images, actual_images, strict=True)
            if expected_images.ndim > 2
            else [(expected_images, actual_images)]
        )
        ratios = [psnr_db(first, second, self.peak) for first, second in pairs]
        state.counts.update(pictures=len(ratios), total_db=sum(ratios))
        state.lowest["psnr_db"] = min(ratios, default=EXACT_DB)
        return state

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        least, lowest = tolerance.min_psnr_db, state.lowest.get("psnr_db", EXACT_DB)
        return None if not least or lowest >= least else f"has a PSNR of {lowest:.1f} dB, limit {least:g}"

    def summary(self, state: MetricState) -> str:
        count, lowest = int(state.counts["pictures"]), state.lowest.get("psnr_db", EXACT_DB)
        ratio = "no difference" if lowest == EXACT_DB else f"PSNR {lowest:.1f} dB or more"
        return f"{ratio} on {count} image{'s' if count != 1 else ''}"

    def figures(self, state: MetricState) -> Mapping[str, float]:
        return {"psnr_db": state.counts["total_db"] / state.counts["pictures"]} if state.counts["pictures"] else {}


def psnr_db(expected: np.ndarray, actual: np.ndarray, peak: float) -> float:
    """Returns the peak signal-to-noise ratio in decibels, which is capped for equal images."""
    error = sum_of_squares(actual - expected) / max(1, expected.size)
    return min(EXACT_DB, 10 * math.log10(peak**2 / error)) if 0 < error < math.inf else EXACT_DB * (not error)
