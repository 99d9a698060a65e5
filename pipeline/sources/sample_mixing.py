"""Compares a graph whose batch was freed with the file that it came from, sample by sample."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.core.signature import shapes
from pipeline.core.signature.info import ModelInfo, TensorInfo
from pipeline.core.signature.shapes import Profile
from pipeline.core.units import format_shape
from pipeline.graph.execution import cpu, synthetic
from pipeline.graph.execution.synthetic import Arrays

_SAMPLES = 3
_MOST_READ = 64  # of the user's samples, to find some that differ and have one shape
# The same graph at the same shapes rounds alike, so any more than this comes from the other samples.
_SAME_RUN_ERROR = 1e-5
# The file runs at another batch size, and so with other kernels. A model that is not in fp32 magnifies their rounding.
_FP32_ERROR, _NARROW_ERROR = 2e-3, 5e-2
_MOST_FLIPPED = 0.25  # the share of an integer output that may differ, since a near tie can go either way


def single_sample_point(info: ModelInfo, profiles: Sequence[Profile]) -> shapes.Point:
    """Returns the first profile's opt, at a batch of one."""
    point = shapes.corner(profiles[0], "opt")
    return point | {
        name: shapes.with_size(point[name], axis, 1) for name, axis in shapes.batch_axes(info.inputs).items()
    }


def synthetic_samples(info: ModelInfo, profiles: Sequence[Profile]) -> list[Arrays]:
    """Makes enough different samples for two batches that have one sample in common."""
    axes, point = shapes.batch_axes(info.inputs), single_sample_point(info, profiles)
    shared = synthetic.feeds(info.inputs, point, 0)
    return [shared | _sample(info.inputs, point, axes, number) for number in range(2 * _SAMPLES - 1)]


def distinct_samples(info: ModelInfo, batches: Iterable[Arrays]) -> list[Arrays]:
    """Returns samples from the user's batches that differ from each other, and can share a batch."""
    axes, samples = shapes.batch_axes(info.inputs), list[Arrays]()
    for batch in itertools.islice(batches, _MOST_READ):
        sample = {name: batch[name].take([0], axis) for name, axis in axes.items()}
        first = samples[0] if samples else batch | sample
        fits = all(array.shape == first[name].shape for name, array in sample.items())
        if fits and not any(all(np.array_equal(sample[name], other[name]) for name in axes) for other in samples):
            samples.append(first | sample)
        if len(samples) == 2 * _SAMPLES - 1:
            break
    return samples


def first_problem(
    info: ModelInfo, profiles: Sequence[Profile], samples: Sequence[Arrays], run_file: cpu.Run, run_freed: cpu.Run
) -> str | None:
    """Returns what is wrong with the freed graph on a batch of these samples, which are at least two, or None."""
    axes, shared = shapes.batch_axes(info.inputs), samples[0]
    largest_batch = max(profile[name].max[axis] for profile in profiles for name, axis in axes.items())
    count = min(_SAMPLES, largest_batch, len(samples))
    others = [*samples[count:], *[samples[count - 1]] * count][: count - 1]

    def batch_of(members: Sequence[Arrays]) -> Arrays:
        return shared | {
            name: np.concatenate([member[name] for member in members], axis) for name, axis in axes.items()
        }

    alone = [run_file(sample) for sample in samples[:count]]
    try:
        together = run_freed(batch_of(samples[:count]))
        among_others = run_freed(batch_of([*others, samples[count - 1]]))
    except cpu.CannotRunError as error:
        return f"at a batch of {count}, {error.message.rstrip('.')}"
    allowed = _FP32_ERROR if info.precision == "fp32" else _NARROW_ERROR
    for name, whole in together.items():
        singles = [results[name] for results in alone]
        axis = next((i for i, (a, b) in enumerate(zip(singles[0].shape, whole.shape, strict=False)) if a != b), None)
        parts = (
            [whole] * count
            if axis is None
            else np.split(whole, np.cumsum([single.shape[axis] for single in singles[:-1]]), axis)
        )
        if [part.shape for part in parts] != [single.shape for single in singles]:
            return (
                f"output '{name}' is {format_shape(singles[0].shape)} for one sample "
                f"and {format_shape(whole.shape)} for {count}"
            )
        again = among_others[name]
        if axis is not None:
            again = again.take(range(max(0, again.shape[axis] - parts[-1].shape[axis]), again.shape[axis]), axis)
        if _differs(parts[-1], again, _SAME_RUN_ERROR, 0):
            return f"samples mix in output '{name}', where one sample's result depends on the rest of its batch"
        if any(_differs(single, part, allowed, _MOST_FLIPPED) for single, part in zip(singles, parts, strict=True)):
            return f"in a batch of {count}, output '{name}' is not what the file gives for each sample alone"
    return None


def _sample(inputs: Sequence[TensorInfo], point: shapes.Point, axes: dict[str, int], number: int) -> Arrays:
    """Returns one sample. Each has its own scale: the means and extremes of large random samples are all alike."""
    feeds = synthetic.feeds(inputs, point, 0, number + 1)
    gain = (0.5, 0.75, 0.25, 1.0, 0.125)[number]
    scaled = {tensor.name for tensor in inputs if tensor.domain in ("any", "positive")}
    return {
        name: (feeds[name] * gain).astype(feeds[name].dtype)
        if name in scaled and _may_scale(feeds[name])
        else feeds[name]
        for name in axes
    }


def _may_scale(array: np.ndarray) -> bool:
    return array.dtype.kind not in "iub" or array.dtype == np.uint8


def _differs(expected: np.ndarray, actual: np.ndarray, most_error: float, most_flipped: float) -> bool:
    if expected.shape != actual.shape:
        return True
    if expected.dtype.kind in "iub":
        return int(np.count_nonzero(expected != actual)) > most_flipped * expected.size
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return not np.allclose(actual, expected, rtol=0, atol=most_error * scale, equal_nan=True)
