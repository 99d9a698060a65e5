"""Extends the cases of a check to every branch that an input can pick."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from pipeline.core.signature import shapes
from pipeline.core.signature.info import Branch, TensorInfo
from pipeline.core.signature.shapes import Point
from pipeline.data.input_cases import Case
from pipeline.graph.execution import synthetic


def on_every_branch(
    cases: Sequence[Case], inputs: Sequence[TensorInfo], branches: Sequence[Branch], seed: int
) -> list[Case]:
    """Returns cases in which each branch runs at each of its shapes. The user's own data is left as it is."""
    runnable = [(branch, _as_fed(point, inputs)) for branch in branches for point in branch.points]
    extended: list[Case] = []
    for case in cases:
        suited = [] if case.real else [branch for branch, point in runnable if point == case.point]
        extended += [_on(branch, case) for branch in suited] or [case]
    has_data = any(case.real for case in cases)
    for branch, point in runnable:
        if not any(case.point == point and _takes(branch, case) for case in extended):
            feeds, samples = synthetic.feeds(inputs, point, seed, len(extended)), shapes.batch_size(inputs, point)
            case = Case("a branch", point, feeds, real=False, samples=samples, fresh=0 if has_data else samples)
            extended.append(_on(branch, case))
    return extended


def _as_fed(point: Point, inputs: Sequence[TensorInfo]) -> Point:
    """Returns the point with the fixed sizes of these inputs, which differ from the model's where they are frames."""
    return point | {
        tensor.name: tuple(
            fixed if isinstance(fixed, int) else size
            for fixed, size in zip(tensor.shape, point[tensor.name], strict=True)
        )
        for tensor in inputs
        if not tensor.is_shape_tensor
    }


def _on(branch: Branch, case: Case) -> Case:
    feeds = case.feeds | {name: np.full_like(case.feeds[name], number) for name, number in branch.values.items()}
    return dataclasses.replace(case, label=f"{case.label}, {branch.label}", feeds=feeds)


def _takes(branch: Branch, case: Case) -> bool:
    return all((case.feeds[name] == number).all() for name, number in branch.values.items())
