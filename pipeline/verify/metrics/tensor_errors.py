"""Compares one tensor with its reference, element by element. docs/verification.md explains the limits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.core.units import format_shape

# A slice along an axis has units of its own (scores beside boxes) if it is this much smaller than the whole.
_OWN_UNITS = 16
_LEAST_SLICE = 8
_CHANCE = 0.02  # of taking a slice that is near zero by accident for one with units of its own
_CHUNK = 1 << 21


@dataclass(frozen=True)
class Tolerance:
    """Holds the limits that outputs must meet in one precision."""

    max_error: float
    rms_error: float
    mismatches: float  # share of integer or boolean elements that may differ, since near ties can flip
    min_agreement: float | None = 1.0  # share of the answers, near ties aside
    # Widens the error limits for detectors, masks and probabilities, whose errors vary most from input to input.
    detector_slack: float = 2.5
    tie: float = 0.02  # two scores this close, relative to the winner's lead over a typical score, are one answer
    min_psnr_db: float = 40.0
    min_cosine: float = 0.999
    box_iou: float = 0.8  # two boxes that overlap this much are one object,
    score_kept: float = 0.8  # if the lesser score is this share of the greater
    corner_rounding: float = 1 / 512  # of a box's largest coordinate: two to four units in fp16's last place
    budget: bool = False  # some answers are expected to change, so limits hold over all cases together
    max_drop: float | None = None  # in the user's own metric
    asked: tuple[str, ...] = ()  # the limits that the user set

    @property
    def score_tie(self) -> float:
        """Returns how far a detection's score may move, as a share of itself, and still be at a threshold."""
        return _QUANTIZED.rms_error if self.budget else self.tie


_COARSE = Tolerance(0.5, 0.12, 0.05, tie=0.08, min_psnr_db=30, min_cosine=0.98, box_iou=0.5, score_kept=0.6)
# Ties are narrow here, since the budget already allows for changed answers.
_QUANTIZED = replace(_COARSE, max_error=1.5, rms_error=0.2, mismatches=0.1, min_agreement=0.95, tie=0.01, budget=True)
TOLERANCES = {
    # Rounding to 8 bits can move every pixel by one level, which is 48 dB.
    "fp32": Tolerance(1e-3, 1e-4, 1e-4, tie=2e-4, min_psnr_db=48, min_cosine=0.99999),
    "tf32": Tolerance(0.03, 0.005, 0.01, tie=0.01, min_psnr_db=45),
    "fp16": Tolerance(0.06, 0.015, 0.01),
    "bf16": replace(_COARSE, corner_rounding=1 / 64),
    "int8": _QUANTIZED,
    "fp8": _QUANTIZED,
    "int4": _QUANTIZED,
}


@dataclass(frozen=True)
class SquaredErrors:
    """Holds the sums of squares that make an RMS error, and that add up over cases."""

    error: float = 0.0
    reference: float = 0.0
    count: int = 0

    def __add__(self, other: SquaredErrors) -> SquaredErrors:
        return SquaredErrors(self.error + other.error, self.reference + other.reference, self.count + other.count)

    @property
    def rms(self) -> float:
        """Returns the RMS error relative to the reference's own RMS."""
        return math.sqrt(self.error / (self.reference or self.count or 1))

    def problem(self, limit: float, part: str = "") -> str | None:
        """Returns a description of the RMS error if it is over the limit."""
        # A mean over a handful of elements averages nothing out, so its limit widens towards that of one element.
        limit *= 1 + 3 / math.sqrt(self.count or 1)
        where = f" in its {part}" if part else ""
        return None if self.rms <= limit else f"has an RMS error of {self.rms:.3g}{where}, limit {limit:.3g}"


@dataclass(frozen=True)
class Comparison:
    """Holds the errors of one output against its reference."""

    output: str
    problem: str | None = None
    max_error: float | None = None
    rms_error: float | None = None
    max_abs_error: float | None = None
    cosine: float | None = None
    squares: SquaredErrors | None = None  # of a float tensor
    worst: str = ""  # its worst element, in words
    limit: str | None = None  # the key of `verify` that could accept the problem

    def peak_problem(self, limit: float) -> str | None:
        """Returns a description of the worst element if its error is over the limit."""
        if self.squares is None or self.max_error is None or self.max_error <= limit:
            return None
        return f"{self.worst}: error {self.max_error:.3g}, limit {limit:.3g}"


def compare(name: str, expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> Comparison:
    """Returns the verdict on a tensor of no known task, such as one inside a graph."""
    if problem := comparison_problem(expected, actual):
        return Comparison(name, problem)
    if is_discrete(expected):
        return mismatches(name, expected, actual, tolerance.mismatches)
    errors = difference(name, expected, actual)
    problem = errors.peak_problem(tolerance.max_error) or (errors.squares or SquaredErrors()).problem(
        tolerance.rms_error
    )
    return replace(errors, problem=problem)


def widen_floats(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays with narrow floats as float32, since the area of a box is enough to overflow them."""
    return {
        name: array if is_discrete(array) or array.itemsize > 2 else array.astype(np.float32)
        for name, array in arrays.items()
    }


def is_discrete(array: np.ndarray) -> bool:
    """Returns whether the array holds integers or booleans."""
    return array.dtype.kind in "biu"


def comparison_problem(expected: np.ndarray, actual: np.ndarray, *, any_length: bool = False) -> str | None:
    """Returns why two tensors cannot be compared at all."""
    if expected.ndim != actual.ndim or (expected.shape != actual.shape and not any_length):
        return f"has shape {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
    for array, whose in ((actual, ""), (expected, " in the source model itself, where this has numbers")):
        if not is_discrete(array) and (bad := array.size - int(np.count_nonzero(np.isfinite(array)))):
            return f"has {bad} NaN or infinite values{whose}"
    return None


def shared_gaps(expected: np.ndarray, actual: np.ndarray) -> np.ndarray | None:
    """Returns where both have NaN, or the same infinity; None if the source model has neither."""
    if is_discrete(expected) or expected.shape != actual.shape or (finite := np.isfinite(expected)).all():
        return None
    return ~finite & ((expected == actual) | (np.isnan(expected) & np.isnan(actual)))


def without_shared_gaps(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both with zeros in their shared gaps, unless nothing else would be left to compare."""
    shared = shared_gaps(expected, actual)
    if shared is None or shared.all():
        return expected, actual
    return np.where(shared, 0, expected), np.where(shared, 0, actual)


def difference(
    name: str, expected: np.ndarray, actual: np.ndarray, scale: np.ndarray | float | None = None
) -> Comparison:
    """Returns the errors of a finite tensor, held to no limit. Without a scale, slices may have their own."""
    if expected.size == 0:
        return Comparison(name)
    expected, actual = np.atleast_1d(expected.astype(np.float32, copy=False), actual.astype(np.float32, copy=False))
    scale = scales(expected) if scale is None else scale
    with np.errstate(over="ignore"):
        errors = np.abs(actual - expected)
        largest, (error_squares, expected_squares, actual_squares) = (
            float(errors.max()),
            map(sum_of_squares, (errors, expected, actual)),
        )
        if np.size(scale) == 1:
            unit = float(np.max(scale))
            squares = SquaredErrors(error_squares / unit**2, expected_squares / unit**2, errors.size)
        else:
            unit, errors = 1.0, errors / scale
            squares = SquaredErrors(sum_of_squares(errors), sum_of_squares(expected / scale), errors.size)
    worst_index = tuple(int(index) for index in np.unravel_index(int(errors.argmax()), errors.shape))
    cosine = (
        (expected_squares + actual_squares - error_squares) / (2 * math.sqrt(expected_squares * actual_squares))
        if expected_squares and actual_squares
        else float(not error_squares)
    )
    worst = f"is {actual[worst_index]:.4g} instead of {expected[worst_index]:.4g} at {list(worst_index)}"
    return Comparison(
        name,
        max_error=float(errors[worst_index]) / unit,
        rms_error=squares.rms,
        max_abs_error=largest,
        cosine=cosine,
        squares=squares,
        worst=worst,
    )


def mismatches(name: str, expected: np.ndarray, actual: np.ndarray, limit: float) -> Comparison:
    """Compares integer tensors, and gives the share of elements that differ as both errors."""
    if expected.size == 0:
        return Comparison(name)
    wrong = float(np.mean(actual != expected))
    problem = f"differs in {wrong:.2%} of its elements, limit {limit:.2%}" if wrong > limit else None
    return Comparison(name, problem, wrong, wrong, float(np.abs(actual.astype(np.float64) - expected).max()))


def sum_of_squares(array: np.ndarray) -> float:
    """Returns the sum of squares in float64, since float32 would overflow. Large arrays are summed in pieces."""
    flat = array.reshape(-1)
    pieces = (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))
    return float(sum(np.einsum("i,i->", piece, piece, dtype=np.float64) for piece in pieces))


def magnitude(*arrays: np.ndarray) -> float:
    """Returns the largest absolute value, as a scale: 1 if there is none."""
    return max((max(float(array.max()), -float(array.min())) for array in arrays if array.size), default=0.0) or 1.0


def scales(expected: np.ndarray) -> np.ndarray:
    """Returns what each element's error is measured against, in a shape that broadcasts to the output's."""
    sizes = np.abs(expected)
    largest = sizes.max() or np.float32(1)
    scale = np.full([1] * sizes.ndim, largest, np.float32)
    for axis, count in enumerate(sizes.shape if sizes.any() else ()):
        if count > 1 and sizes.size // count >= _LEAST_SLICE:
            others = tuple(index for index in range(sizes.ndim) if index != axis)
            slice_maxima = sizes.max(axis=others, keepdims=True).astype(np.float64)  # a mask's would overflow
            if (small := slice_maxima * _OWN_UNITS < largest).any():
                # A slice that varies as much as the large ones do has their units, and is near zero by chance.
                highs, lows = expected.max(axis=others, keepdims=True), expected.min(axis=others, keepdims=True)
                spreads = highs.astype(np.float64) - lows
                is_quiet = spreads * (_OWN_UNITS / 2) <= np.median(spreads[~small])
                small &= is_quiet | (slice_maxima * (count / _CHANCE) < largest)
                # A channel that a Relu has all but switched off still carries its neighbours' rounding error.
                typical = min(float(np.median(slice_maxima[slice_maxima > 0])), 1.0)
                floor = np.where(sizes.min(axis=others, keepdims=True) > 0, typical / _OWN_UNITS, typical)
                scale = np.minimum(scale, np.where(small, np.maximum(slice_maxima, floor), largest).astype(np.float32))
    return scale
