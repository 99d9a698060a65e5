"""Derives the profiles and the cost of a chain's parts from the shapes that they were called with."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.overrides import override
from pipeline.core.record.parts import ChainLayout
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Point, Profile, ShapeRange
from pipeline.core.system import shell_quote
from pipeline.core.units import format_shape
from pipeline.data import recorded_calls
from pipeline.graph.analysis import cost, static_shapes
from pipeline.graph.edit import subgraphs
from pipeline.parts.cpu_parts import SavedGraph
from pipeline.sources.samples import Samples


class ChainSizes:
    """Holds the shapes of each part's calls, beside those of the whole model's inputs at the time."""

    def __init__(
        self, layout: ChainLayout, graphs: Mapping[str, SavedGraph], calls: Mapping[str, Path], samples: Samples
    ) -> None:
        self._layout, self._graphs, self._source = layout, graphs, samples.source
        whole_points = {case.label: case.point for case in samples.cases}
        self._calls: dict[str, list[tuple[Point, Point]]] = {
            part: [
                (whole_points[call.label], {name: array.shape for name, array in call.feeds.items()})
                for call in recorded_calls.read_calls(folder)
            ]
            for part, folder in calls.items()
        }

    def profiles(self, part: str, stated: Sequence[Profile]) -> tuple[Profile, ...]:
        """Returns the given profiles with the inputs that they leave out, or else one for each of the model's."""
        dynamic = [tensor.name for tensor in self._graphs[part].info.inputs if tensor.dynamic]
        calls = self._calls.get(part, [])
        if missing := [name for name in dynamic if not stated or any(name not in profile for profile in stated)]:
            self._check_derivable(part, missing)
        else:
            return tuple(stated)
        profiles: list[Profile] = []
        for profile in stated:
            spans = {name: span for name, span in profile.items() if name in dynamic}
            points = [point for _, point in calls if shapes.holds(spans, point)] or [point for _, point in calls]
            at_opt = [point for point in points if shapes.corner(spans, "opt").items() <= point.items()]
            profiles.append(_spanning(dynamic, [*at_opt, *points]) | profile)
        for profile in () if stated else self._source.profiles:
            at_opt = [point for whole, point in calls if whole == shapes.corner(profile, "opt")]
            if points := [point for whole, point in calls if shapes.holds(profile, whole)]:
                profiles.append(_spanning(dynamic, [*at_opt, *points]))
        return tuple(profile for index, profile in enumerate(profiles) if profile not in profiles[:index])

    def multiply_adds(self, part: str) -> int:
        """Counts a part's multiply-adds at the shapes of its first call."""
        model, calls = self._graphs[part].file.copy(), self._calls.get(part)
        tensors = static_shapes.propagate(model, calls[0][1] if calls else {})
        return sum(node.flops for node in cost.node_costs(model, tensors)) // 2

    def _check_derivable(self, part: str, names: Sequence[str]) -> None:
        """Refuses to take a range from the calls where other data could give a size outside it."""
        if not (calls := self._calls.get(part)):
            raise InputError(
                f"no input made part '{part}' run, so the shapes of its inputs are not known.",
                f"set model.parts.{part}.profiles, or give inputs that reach it with verify.data=.",
            )
        for name in names:
            seen = {(shapes.describe(whole), point[name]) for whole, point in calls}
            if name in self._sized_by_data or len(seen) > len({whole for whole, _ in seen}):
                span = _spanning([name], [point for _, point in calls])[name]
                corners = {which: format_shape(getattr(span, which)) for which in shapes.CORNERS}
                paste = shell_quote(override(f"model.parts.{part}.profiles", [{name: corners}]))
                raise InputError(
                    f"the data decides the size of '{name}', so part '{part}' needs a profile for it.",
                    f"add {paste}, which is what these inputs gave, and widen it to what any may give.",
                )

    @functools.cached_property
    def _sized_by_data(self) -> set[str]:
        """Returns the tensors after a standard operator whose inputs' shapes do not give that of its output."""
        model = self._source.graph()
        known = static_shapes.propagate(model, self._source.opt, self._source.shape_tensors)
        names: set[str] = set()
        for node in model.graph:
            inputs = [value for value in node.inputs if value is not None]
            is_cause = not node.domain and not subgraphs(node) and all(value in known for value in inputs)
            if is_cause or any(value.name in names for value in inputs):
                names |= {str(value.name) for value in node.outputs if value not in known}
        return names


def _spanning(names: Sequence[str], points: Sequence[Point]) -> Profile:
    """Returns the narrowest ranges that hold these shapes, with the first as the opt."""
    columns = {name: list(zip(*(point[name] for point in points), strict=True)) for name in names}
    return {
        name: ShapeRange(tuple(map(min, sizes)), points[0][name], tuple(map(max, sizes)))
        for name, sizes in columns.items()
    }
