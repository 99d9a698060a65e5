"""Compares outputs of no known task element by element and channel by channel."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.tensor_errors import (
    Comparison,
    Tolerance,
    difference,
    is_discrete,
    mismatches,
    scales,
    sum_of_squares,
)

_FEW_ELEMENTS = 16  # so few that they can all be near zero by chance
_MOST_VALUES = 16  # integers with more are numbers, and not flags or labels


@dataclass(frozen=True)
class TensorMetric(Metric):
    """Compares a tensor by its errors alone."""

    usual_rms: float = 0.0  # of one case's values
    last_op: str = ""

    task = "tensors"
    replaces_limits = False

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric:
        return cls.of(output)

    @classmethod
    def of(cls, output: OutputSamples) -> TensorMetric:
        """Returns the metric for any output."""
        sizes = [_rms(array) for array in output.values if 0 < array.size <= _FEW_ELEMENTS and not is_discrete(array)]
        return cls((output.name,), float(np.median(sizes)) if sizes else 0.0, output.ending.op)

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        expected_values, actual_values = expected[name], actual[name]
        if not is_discrete(expected_values):
            state = MetricState.of(self._difference(expected_values, actual_values))
            state.count_channels(name, expected_values, actual_values, self.last_op)
            return state
        counted = (
            ~expected[ignored_key(name)] if ignored_key(name) in expected else np.ones(expected_values.shape, bool)
        )
        state = MetricState.of(mismatches(name, expected_values[counted], actual_values[counted], tolerance.mismatches))
        if expected_values.dtype == bool and expected_values.ndim == 2 and ignored_key(name) not in expected:
            state.count_flags(expected_values, actual_values, expected_values == actual_values)
        elif expected_values.size and int(expected_values.max()) - int(expected_values.min()) < _MOST_VALUES:
            state.count_groups("the value {}", expected_values[counted], (expected_values == actual_values)[counted])
        return state

    def _difference(self, expected: np.ndarray, actual: np.ndarray) -> Comparison:
        """Measures a few numbers that happen to be near zero against their usual size."""
        (name,) = self.outputs
        if not (0 < expected.size <= _FEW_ELEMENTS and 0 < (size := _rms(expected)) < self.usual_rms):
            return difference(name, expected, actual)
        factor = self.usual_rms / size
        errors = difference(name, expected, actual, scales(np.atleast_1d(expected)).astype(np.float64) * factor)
        assert errors.squares
        squares = dataclasses.replace(errors.squares, reference=errors.squares.reference * factor**2)
        return dataclasses.replace(errors, squares=squares, rms_error=squares.rms)

    def group_loss_limit(self, tolerance: Tolerance) -> float:
        # Whole numbers do not show which changes are near ties, and a rare flag is always near its threshold.
        return 0.5 if tolerance.budget else 0.15

    def summary(self, state: MetricState) -> str:
        worst = state.max_error
        return f"max error {worst:.2g}" if state.squares else f"{1 - worst:.2%} of elements equal"


def _rms(array: np.ndarray) -> float:
    return math.sqrt(sum_of_squares(array) / array.size)
