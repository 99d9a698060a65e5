"""Checks vocoders, denoisers and separators by the noise in each clip, and in its worst short stretch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import padding
from pipeline.verify.metrics.base import LEAST_SIGNALS, Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.images import EXACT_DB, psnr_db
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, magnitude

_SILENCE = 0.01  # of the loudest clip's peak, which is 40 dB down
_WINDOW = 512  # audio samples: 32 ms at 16 kHz
_WINDOW_ALLOWANCE_DB = 10.0  # rounding errs most where the sound is loudest


@dataclass(frozen=True)
class WaveformMetric(Metric):
    """Compares each channel of each clip by its PSNR, relative to its own peak."""

    peak: float = 1.0  # of the loudest clip
    time_axis: int = 1

    task = "waveforms"
    inferred = False
    replaces_limits = False
    limits = ("min_psnr_db",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        shape = output.shape
        if not output.is_float or not 1 <= len(shape) <= 4 or output.values[0].size < 2:
            return None
        if not (context.declared or output.named("wav|audio|speech")):
            return None
        time_axis = 1 + int(np.argmax(shape[1:])) if len(shape) > 1 else 0
        return cls((output.name,), magnitude(*output.values), time_axis)

    def padded_elements(self, name: str, output: np.ndarray, feeds: Arrays) -> np.ndarray | None:
        # Only a mask of the output's own length counts: a mask of text says nothing of when the speech ends.
        return padding.padded_elements(output, self.time_axis, feeds) if self.time_axis else None

    def _channels(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.time_axis, -1).reshape(-1, array.shape[self.time_axis])

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        state = MetricState.of(
            difference(name, expected[name], actual[name], max(self.peak, magnitude(expected[name])))
        )
        ignored = expected.get(ignored_key(name), np.zeros(expected[name].shape, bool))
        channels = zip(*map(self._channels, (expected[name], actual[name], ~ignored)), strict=True)
        channels_per_clip = math.prod(expected[name].shape[1:]) // expected[name].shape[self.time_axis] or 1
        audible_clips = set()
        for index, (source, reported, counted) in enumerate(channels):
            if not counted.any():
                continue
            peak = float(np.abs(source).max())
            if peak > _SILENCE * self.peak:
                audible_clips.add(index // channels_per_clip)
            else:
                peak = self.peak
            ratio_db, window_db = _ratios_db(source[counted], reported[counted], peak)
            state.lowest["psnr_db"] = min(ratio_db, state.lowest.get("psnr_db", EXACT_DB))
            state.lowest["window_db"] = min(window_db, state.lowest.get("window_db", EXACT_DB))
        state.counts.update(clips=len(expected[name]) if self.time_axis else 1, audible=len(audible_clips))
        return state

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        if not (least := tolerance.min_psnr_db):
            return None
        if (ratio_db := state.lowest.get("psnr_db", EXACT_DB)) < least:
            return f"has a PSNR of {ratio_db:.1f} dB in one clip, limit {least:g}"
        if (window_db := state.lowest.get("window_db", EXACT_DB)) < (window_limit := least - _WINDOW_ALLOWANCE_DB):
            return f"has a PSNR of {window_db:.1f} dB in a stretch of {_WINDOW} audio samples, limit {window_limit:g}"
        return None

    def pools_errors(self, tolerance: Tolerance) -> bool:
        return True  # a batch may be silent; each clip is held to its PSNR

    def summary(self, state: MetricState) -> str:
        clips, lowest = int(state.counts["clips"]), state.lowest.get("psnr_db", EXACT_DB)
        ratio = "no difference" if lowest == EXACT_DB else f"PSNR {lowest:.1f} dB or more"
        return f"{ratio} on {clips} clip{'' if clips == 1 else 's'}"

    def caveat(self, state: MetricState) -> str | None:
        return None if state.counts["audible"] else "the source model's clips are silent"

    def shortfall(self, state: MetricState) -> str | None:
        if (clips := state.counts["audible"]) >= LEAST_SIGNALS:
            return None
        return (
            f"the check saw only {clips:.0f} of the {LEAST_SIGNALS} clips with sound that it needs in "
            f"'{self.outputs[0]}'"
        )

    def figures(self, state: MetricState) -> Mapping[str, float]:
        return {"psnr_db": state.lowest["psnr_db"]} if "psnr_db" in state.lowest else {}


def _ratios_db(expected: np.ndarray, actual: np.ndarray, peak: float) -> tuple[float, float]:
    """Returns the PSNR of a whole channel, and that of its worst window."""
    width = min(_WINDOW, len(expected))
    energy = np.concatenate([[0], np.cumsum(np.square(actual.astype(np.float64) - expected))])
    start = int((energy[width:] - energy[:-width]).argmax())
    window = slice(start, start + width)
    return psnr_db(expected, actual, peak), psnr_db(expected[window], actual[window], peak)
