"""Checks depth maps by the share of each map's pixels that keep their depth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import LEAST_SIGNALS, Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.tensor_errors import Tolerance, difference, magnitude

_QUANTIZED_MARGIN = 0.25  # as in the usual accuracy of a depth model, delta < 1.25
_MARGIN_IN_TIES = 2.5
_LEAST_DEPTH = 0.5  # of a map's mean; inverse depth is zero in the sky, where any error would be large
_FLAT = 0.01  # a map whose depths span no more than this share of their mean shows no scene


@dataclass(frozen=True)
class DepthMetric(Metric):
    """Compares each pixel's depth relative to itself, so that far pixels and other maps cannot hide an error."""

    task = "depth"
    inferred = False
    replaces_limits = False
    limits = ("min_agreement",)

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        shape = output.shape
        is_map = len(shape) == 3 or (len(shape) == 4 and 1 in (shape[1], shape[3]))
        if not (is_map and output.is_float and output.values[0].size):
            return None
        return cls((output.name,)) if context.declared or output.named("depth|disp") else None

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        state = MetricState.of(difference(name, expected[name], actual[name], magnitude(expected[name])))
        margin = _QUANTIZED_MARGIN if tolerance.budget else _MARGIN_IN_TIES * tolerance.tie
        state.lowest["margin"], ignored = margin, expected.get(ignored_key(name))
        for index, maps in enumerate(zip(expected[name], actual[name], strict=True)):
            source, reported = maps if ignored is None else (side[~ignored[index]] for side in maps)
            if not source.size:
                continue
            mean_depth = float(np.abs(source).mean())
            least_depth = _LEAST_DEPTH * (mean_depth or float(np.abs(expected[name]).mean()) or 1.0)
            errors = np.abs(reported - source) / np.maximum(np.abs(source), least_depth)
            state.lowest["kept"] = min(float(np.mean(errors <= margin)), state.lowest.get("kept", 1.0))
            state.counts["maps"] += 1
            state.counts["scenes"] += float(np.ptp(source)) > _FLAT * mean_depth
            state.counts["relative_error"] += float(errors.mean())
        return state

    def least_agreement(self, tolerance: Tolerance) -> float | None:
        if tolerance.budget or "min_agreement" in tolerance.asked:
            return tolerance.min_agreement
        return 1 - tolerance.mismatches  # a pixel on an object's edge may go to either side

    def problem(self, state: MetricState, tolerance: Tolerance) -> str | None:
        least, kept = self.least_agreement(tolerance), state.lowest.get("kept", 1.0)
        if least is None or kept >= least - 1e-9:
            return None
        return f"changes the depth: only {kept:.2%} of one map is within {_margin(state)}, limit {100 * least:g}%"

    def pools_errors(self, tolerance: Tolerance) -> bool:
        return False

    def summary(self, state: MetricState) -> str:
        if not (maps := int(state.counts["maps"])):
            return "no depth maps"
        return (
            f"depth within {_margin(state)} on {state.lowest['kept']:.2%} or more of the pixels of "
            f"{maps} map{'' if maps == 1 else 's'}"
        )

    def caveat(self, state: MetricState) -> str | None:
        return None if state.counts["scenes"] else "the source model's depth maps are flat"

    def shortfall(self, state: MetricState) -> str | None:
        if (scenes := state.counts["scenes"]) >= LEAST_SIGNALS:
            return None
        return (
            f"the check saw only {scenes:.0f} of the {LEAST_SIGNALS} maps of varying depth that it needs in "
            f"'{self.outputs[0]}'"
        )

    def figures(self, state: MetricState) -> Mapping[str, float]:
        maps = state.counts["maps"]
        return {"relative_depth_error": state.counts["relative_error"] / maps} if maps else {}


def _margin(state: MetricState) -> str:
    return f"{100 * state.lowest['margin']:g}%"
