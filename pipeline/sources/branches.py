"""Finds the shapes at which each branch of a model runs, where an input picks the branch.

A merged decoder has one branch for the prompt and one for each later token, and a shape may suit only one of them.
An If whose branches give different shapes is refused here as one TensorRT-RTX engine, whether an input or computed
data decides. The run may then divide the model into several.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.core.errors import BranchesDifferError, GraphRefusedError, InputError
from pipeline.core.overrides import override
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Branch, Shape
from pipeline.core.signature.shapes import Point, Profile
from pipeline.core.system import shell_quote
from pipeline.core.units import format_shape
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel, check_fits

_MOST_MIXED_POINTS = 81
_MOST_SHOWN = 4  # inputs in a message


@dataclass(frozen=True)
class _BranchSpec:
    with_switches: SourceModel


@dataclass(frozen=True)
class _Branches:
    branches: tuple[Branch, ...]
    resized: tuple[str, ...] = ()  # tensors whose shape depends on the branch, at equal input shapes
    ifs: tuple[str, ...] = ()  # the nodes of the main graph that those inputs decide


@dataclass(frozen=True)
class _DataBranchSpec:
    with_ifs: SourceModel


@dataclass(frozen=True)
class _DataBranches:
    unequal_if: tuple[str, str, Shape, Shape] | None  # its name, its output, and that one's shape in each branch


def resolve(source: SourceModel, peak_bytes: int, context: JobContext, *, is_one_engine: bool = True) -> SourceModel:
    """Returns the source with its branches. This runs the model on the CPU, unless the store has the answer."""
    needs_equal_shapes = is_one_engine and not context.host.can.data_dependent_shapes
    if needs_equal_shapes:
        _refuse_shapes_that_data_picks(source, context)
    if not any(tensor.picks_branch for tensor in source.info.inputs):
        return source
    try:
        check_fits("the model", peak_bytes)
    except InputError:  # no case can run on this host either, and a build needs none
        return source
    spec = _BranchSpec(dataclasses.replace(source, lowered=None))
    stored = keys.get_or_create(
        context.store, "branches", spec, _Branches, lambda folder: _try_each(spec.with_switches, context)
    )
    branches = stored.value.branches
    if stored.value.resized and needs_equal_shapes:
        raise _cannot_run(stored.value, context.host.can.title)
    if any(branch.points for branch in branches):
        _note_gaps(branches, shapes.all_corners(source.profiles), context)
    return dataclasses.replace(source, branches=branches)


def _refuse_shapes_that_data_picks(source: SourceModel, context: JobContext) -> None:
    def make(folder: Path) -> _DataBranches:
        from pipeline.sources import branch_shapes

        switches = [tensor.name for tensor in source.info.inputs if tensor.picks_branch]
        corners = shapes.all_corners(source.profiles)
        return _DataBranches(branch_shapes.first_unequal(source.graph(), corners, source.shape_tensors, switches))

    if not source.info.has_if:
        return
    stored = keys.get_or_create(context.store, "branches", _DataBranchSpec(source), _DataBranches, make)
    if stored.value.unequal_if:
        node, name, then_shape, else_shape = stored.value.unequal_if
        raise GraphRefusedError(
            f"the data decides whether '{name}', the result of an If, is {format_shape(then_shape)} or "
            f"{format_shape(else_shape)}. {context.host.can.title} builds such an engine, but cannot run it.",
            "pad both branches to one shape and export the model again, or cut it before the If with model.outputs, "
            "or use classic TensorRT.",
            [node],
        )


def _cannot_run(tried: _Branches, backend: str) -> BranchesDifferError:
    """Words the refusal of an engine that TensorRT-RTX would build, and then fail to run."""
    switches = list(tried.branches[0].values)
    paste = shell_quote(override("model.constants", dict.fromkeys(switches, "VALUE")))
    more = f" and of {len(tried.resized) - 1} more" if len(tried.resized) > 1 else ""
    return BranchesDifferError(
        f"the shape of '{tried.resized[0]}'{more} depends on the value of {', '.join(map(repr, switches))}. "
        f"{backend} builds such an engine, but cannot run it.",
        f"add {paste} to build an engine for each branch, or use classic TensorRT.",
        tried.ifs,
    )


def _note_gaps(branches: Sequence[Branch], corners: Sequence[Point], context: JobContext) -> None:
    """Says where a branch cannot run. That explains a failed build too, as TensorRT checks both branches' shapes."""
    for branch in branches:
        if not branch.points:
            context.warn(
                f"with {branch.label} the source model runs at no shape in the profiles, so that is not checked."
            )
        elif refused := [corner for corner in corners if corner not in branch.points]:
            changed = {name: shape for name, shape in refused[0].items() if shape != branch.points[0][name]}
            shown = shapes.describe(dict(itertools.islice(changed.items(), _MOST_SHOWN)))
            context.warn(f"with {branch.label} the source model cannot run at {shown}, which the profiles allow.")


def _try_each(source: SourceModel, context: JobContext) -> _Branches:
    from pipeline.graph import edit
    from pipeline.graph.analysis import branch_inputs
    from pipeline.graph.execution import cpu, synthetic
    from pipeline.graph.interface import adapting, output_selection

    seen_shapes: dict[tuple[str, str], Shape] = {}  # by point and tensor
    resized: dict[str, None] = {}

    def runs(setting: branch_inputs.Setting, point: Point) -> bool:
        context.progress("finding the shapes that each branch takes", 0, None)
        try:
            results = run(branch_inputs.applied(setting, synthetic.feeds(source.info.inputs, point, 0)))
        except cpu.CannotRunError:
            return False
        for name, array in results.items():
            if seen_shapes.setdefault((shapes.describe(point), name), array.shape) != array.shape:
                resized[name] = None
        return True

    model = adapting.adapt(source.file.copy(), source.interface)
    settings = branch_inputs.settings(model, source.shape_tensors)
    of_ifs = [value for node in model.graph if node.op_type == "If" for value in node.outputs]
    watched = dict.fromkeys(
        str(value.name) for value in (*model.graph.outputs, *of_ifs) if output_selection.is_numeric(value)
    )
    branches = []
    try:
        with cpu.open_model(edit.expose(model, list(watched))) as run:
            for setting in settings:
                branches.append(Branch(setting, _outermost_points(source.profiles, functools.partial(runs, setting))))
    except cpu.CannotRunError:  # onnxruntime cannot load the model, which verification reports
        return _Branches(())
    ifs = branch_inputs.decided_ifs(model, [name for setting in settings for name in setting])
    return _Branches(tuple(branches), tuple(resized), tuple(str(node.name) for node in ifs))


def _outermost_points(profiles: Sequence[Profile], runs: Callable[[Point], bool]) -> tuple[Point, ...]:
    """Returns each corner that runs, and in place of each other one the nearest point that does."""
    outcomes: dict[str, bool] = {}
    points: list[Point] = []

    def is_running(point: Point) -> bool:
        if (label := shapes.describe(point)) not in outcomes:
            outcomes[label] = runs(point)
        return outcomes[label]

    for profile, which in itertools.product(profiles, shapes.CORNERS):
        corner = shapes.corner(profile, which)
        nearest_first = sorted([corner, *_mixed(profile)], key=functools.partial(_distance, corner))
        if (point := next(filter(is_running, nearest_first), None)) is not None and point not in points:
            points.append(point)
    return tuple(points)


def _distance(one: Point, other: Point) -> int:
    return sum(abs(size - other_size) for name in one for size, other_size in zip(one[name], other[name], strict=True))


def _mixed(profile: Profile) -> Iterator[Point]:
    """Yields points between the corners, such as the longest cache with one token. Equal ranges move together."""
    ranges = {name: list(zip(span.opt, span.min, span.max, strict=True)) for name, span in profile.items()}
    distinct = list(dict.fromkeys(sizes for axes in ranges.values() for sizes in axes))
    for choice in itertools.islice(itertools.product(*map(dict.fromkeys, distinct)), _MOST_MIXED_POINTS):
        size_of = dict(zip(distinct, choice, strict=True))
        yield {name: tuple(size_of[sizes] for sizes in axes) for name, axes in ranges.items()}
