"""Checks the source model's own outputs, to tell how much a match with them proves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import batch_axes, batch_size
from pipeline.core.units import format_shape
from pipeline.data.input_cases import Case
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.tensor_errors import Tolerance, compare

_SAME = Tolerance(0.01, 0.005, 0.01)


def weak_outputs(inputs: Sequence[TensorInfo], cases: Sequence[Case], outputs: Sequence[Arrays]) -> list[str]:
    """Returns warnings about outputs that any engine might get right by accident."""
    axes = batch_axes(inputs)

    def results(name: str) -> Iterator[np.ndarray]:
        """Yields the output for each sample, or for each case where it is not split by sample."""
        for case, arrays in zip(cases, outputs, strict=True):
            size = batch_size(inputs, case.point) if axes else 1
            yield from np.split(arrays[name], size) if arrays[name].shape[:1] == (size,) else [arrays[name]]

    warnings = []
    for name in outputs[0]:
        first, *others = results(name)
        if all((array == first.reshape(-1)[:1]).all() for array in (first, *others) if first.size):
            warnings.append(f"output '{name}' is constant on these inputs, so its match proves little.")
        elif (alike := [array for array in others if array.shape == first.shape]) and all(
            np.array_equal(first, array) for array in alike
        ):
            warnings.append(f"output '{name}' ignores the input, so its match proves little.")
    return warnings


@dataclass(frozen=True)
class BatchCheck:
    """Holds what running one sample of a batch alone showed."""

    problems: tuple[str, ...] = ()
    # The outputs that have one row for each sample, which no other sample affects. None if the check did not run.
    batch_first: tuple[str, ...] | None = None


def check_batch(
    inputs: Sequence[TensorInfo],
    cases: Sequence[Case],
    outputs: Sequence[Arrays],
    run: Callable[[Arrays], Arrays],
    sized_by_data: Callable[[], Collection[str]] = set,
) -> BatchCheck:
    """Runs the last sample of a batch alone, and says which outputs follow the batch.

    Each output must shrink with the batch and keep that sample's values, or have nothing to do with the batch.
    One that `sized_by_data` names, such as a list of all the batch's detections, may have any shape.
    """
    axes = batch_axes(inputs)
    sizes = [{case.point[name][axis] for name, axis in axes.items()} for case in cases]
    batched = [(min(size), index) for index, size in enumerate(sizes) if len(size) == 1 and min(size) > 1]
    if not batched:
        return BatchCheck()
    size, index = min(batched)
    feeds, together = cases[index].feeds, outputs[index]
    if all((feeds[name] == feeds[name].take([-1], axis)).all() for name, axis in axes.items()):
        # Copies of one sample can mix without changing anything, so all but the last are replaced.
        others = synthetic.feeds(inputs, cases[index].point, 0)
        feeds = feeds | {
            name: np.concatenate([others[name].take(range(size - 1), axis), feeds[name].take([-1], axis)], axis)
            for name, axis in axes.items()
        }
        together = run(feeds)
    alone = run({name: array.take([-1], axes[name]) if name in axes else array for name, array in feeds.items()})
    problems, batch_first = [], []
    for name, whole in together.items():
        one = alone[name]
        if np.array_equal(one, whole):
            continue
        grown = [axis for axis, (a, b) in enumerate(zip(one.shape, whole.shape, strict=False)) if a != b]
        if (
            len(grown) != 1
            or one.ndim != whole.ndim
            or whole.shape[grown[0]] != size * one.shape[grown[0]]
            or (grown[0] > 0 and one.shape[grown[0]] > 1)
        ):
            if name in sized_by_data():
                continue
            problems.append(
                f"output '{name}' does not follow the batch: it is {format_shape(one.shape)} for one sample "
                f"and {format_shape(whole.shape)} for {size}."
            )
        elif not _agree(one, np.split(whole, size, grown[0])[-1]):
            problems.append(f"samples mix in output '{name}': one sample's result depends on the rest of its batch.")
        elif grown == [0] and len(one) == 1:
            batch_first.append(name)
    return BatchCheck(tuple(problems), tuple(batch_first))


def _agree(alone: np.ndarray, in_batch: np.ndarray) -> bool:
    """Compares a sample's two results where both are finite, since a mask's -inf or the data's NaN may be in them."""
    finite = np.isfinite(alone) & np.isfinite(in_batch)
    return not compare("", np.where(finite, alone, 0), np.where(finite, in_batch, 0), _SAME).problem
