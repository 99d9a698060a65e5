"""Works out the shapes of inner tensors at the corners of the profiles, where the data decides some of them.

Shapes are followed from the inputs. Where that ends, as at a NonZero, the sizes come from runs on the CPU, and are
followed on from there. So the sizes that an engine takes at one corner agree with each other.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.static_shapes import StaticTensor, StaticTensors
from pipeline.graph.edit import DT, Editor, constant, made_by, operand, prune, subgraphs
from pipeline.graph.execution import cpu
from pipeline.graph.interface.output_selection import is_numeric
from pipeline.graph.partition import decisions
from pipeline.graph.partition.dataflow import Dataflow, reads

Observation = dict[ir.Value, Shape]  # the shape of each tensor in one run
Choose = Callable[[Sequence[int]], int]  # picks a data-dependent size, from those that the runs gave it
_LEAST_MAX = 64  # synthetic inputs may select nothing at all
_SMALL_MINS = (1, 4, 16, 64)  # a convolution without padding needs more than one element
_DATA_AXES = {"NonZero": 1, "NonMaxSuppression": 0, "Range": 0}
_TAKE_A_SHAPE = ("ConstantOfShape", "Expand", "Reshape", "Tile")  # as their last input


def observe(model: ir.Model, runs: Sequence[cpu.Arrays]) -> list[Observation]:
    """Runs the model on the CPU on each of these feeds, and returns the shapes of all its tensors."""
    results = (value for node in model.graph for value in node.outputs if value.name)
    tensors = [value for value in (*model.graph.inputs, *results) if isinstance(value.type, ir.TensorType)]
    probed = model.clone()
    editor, copies = Editor(probed), ir.convenience.create_value_mapping(probed.graph, include_subgraphs=False)
    probes = [editor.add("Shape", [copy := copies[str(value.name)]], copy, dtype=DT.INT64) for value in tensors]
    probed.graph.outputs.clear()
    probed.graph.outputs.extend(probes)
    prune(probed)
    with cpu.open_model(probed) as run:
        return [
            {value: tuple(outputs[str(probe.name)].tolist()) for value, probe in zip(tensors, probes, strict=True)}
            for outputs in map(run, runs)
        ]


@dataclass
class InnerShapes:
    """Holds the shapes of a graph's tensors at one point."""

    tensors: StaticTensors
    observed_at: set[ir.Node] = field(default_factory=set)  # the nodes whose output sizes could not be worked out
    uncertain: set[ir.Value] = field(default_factory=set)  # their results, and all that follows from those


class SizeFinder:
    """Combines the shapes that can be worked out with those that were observed."""

    def __init__(self, flow: Dataflow, observations: Sequence[Observation]) -> None:
        self._flow, self._observations = flow, observations

    def as_observed(self, run: int) -> InnerShapes:
        """Returns the shapes of one of the runs, with the values of the small tensors that follow from them."""
        return self._follow(run, None)

    def smallest(self, run: int, engine_nodes: Collection[ir.Node]) -> InnerShapes:
        """Returns the shapes for this run's inputs, with each data-dependent size as small as the engines allow."""

        def at_most(limit: int) -> Choose:
            return lambda seen: max(1, min(limit, *seen))

        def at_least(limit: int) -> Choose:
            return lambda seen: limit

        choices = [at_most(1), *map(at_least, _SMALL_MINS[1:]), at_most(2**31)]
        return self._first_that_fits(run, choices, engine_nodes)

    def largest(self, run: int, engine_nodes: Collection[ir.Node], headroom: float) -> InnerShapes:
        """Returns the shapes for this run's inputs, with headroom above the largest data-dependent sizes seen."""
        choices: list[Choose] = [
            lambda seen: max(_LEAST_MAX, math.ceil(headroom * max(seen))),
            lambda seen: max(1, math.floor(headroom) * max(seen)),  # keeps the ratios between sizes
            lambda seen: max(1, *seen),
        ]
        return self._first_that_fits(run, choices, engine_nodes)

    def _first_that_fits(self, run: int, choices: Sequence[Choose], engine_nodes: Collection[ir.Node]) -> InnerShapes:
        """Tries each choice until the engines' nodes accept the sizes. The run's own sizes are the last resort."""
        actual = None
        for choose in choices:
            shapes = self._follow(run, choose)
            made = (value for node in engine_nodes for value in node.outputs if value in shapes.uncertain)
            if any(size < 0 for value in made if value in shapes.tensors for size in shapes.tensors[value].shape):
                continue
            if not (stuck := shapes.observed_at.intersection(engine_nodes)):
                return shapes
            actual = actual or self.as_observed(run)
            if stuck <= actual.observed_at:
                return shapes
        return actual or self.as_observed(run)

    def _follow(self, run: int, choose: Choose | None) -> InnerShapes:
        model, seen = self._flow.model, self._observations[run]
        point: Point = {str(value.name): seen[value] for value in model.graph.inputs if value in seen}
        weights = {value: value.const_value for value in model.graph.initializers.values()}
        shapes = InnerShapes(static_shapes.inputs_at(model, point, frozenset()))
        tensors = shapes.tensors
        tensors |= {value: StaticTensor.of_constant(data) for value, data in weights.items() if data is not None}
        for node in model.graph:
            if not subgraphs(node) and all(value is None or value in tensors for value in node.inputs):
                with contextlib.suppress(static_shapes.ReshapeError):
                    tensors |= static_shapes.step(node, tensors, model.opset_imports)
            for value in node.outputs:
                if value in seen and value not in tensors and value.dtype:
                    shape = tuple(self._sizes(node, value, run, tensors, choose)) if choose else seen[value]
                    tensors[value] = StaticTensor(value.dtype, shape)
                    shapes.observed_at.add(node)
            if node in shapes.observed_at or not shapes.uncertain.isdisjoint(reads(node)):
                shapes.uncertain.update(node.outputs)
        return shapes

    def _sizes(self, node: ir.Node, value: ir.Value, run: int, tensors: StaticTensors, choose: Choose) -> Iterator[int]:
        """Yields each size of a result that cannot be worked out."""
        own = self._observations[run][value]
        runs = [seen for seen in self._observations if len(seen[value]) == len(own)]
        operands = [other for other in reads(node) if other in tensors and other in runs[0]]
        may_depend_on_data = decisions.deciding_operands(node, self._flow) or not all(map(is_numeric, reads(node)))
        for axis, size in enumerate(own):
            seen_sizes = [seen[value][axis] for seen in runs]
            varies = len(set(seen_sizes)) > 1
            # An axis that always had the size of another is taken to be that one.
            alike = (
                tensors[other].shape[place]
                for other in (*operands, *(other for other in self._flow.model.graph.inputs if other in tensors))
                for place in range(len(tensors[other].shape))
                if (varies or (place == axis and other in operands))
                and [seen[other][place : place + 1] for seen in runs] == [(each,) for each in seen_sizes]
            )
            if self._is_data_axis(node, value, axis):
                yield choose(seen_sizes)
            elif (followed := next(alike, None)) is not None:
                yield followed
            else:
                yield choose(seen_sizes) if varies and may_depend_on_data else size

    def _is_data_axis(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        """Tells whether the data is known to decide this size, even if every run gave the same."""
        if not decisions.deciding_operands(node, self._flow):
            return False
        rank = len(self._observations[0][value])
        if node.op_type == "Slice" and (axes := constant(operand(node, 3))) is not None:
            return axis in axes % rank
        if node.op_type in ("Compress", "Unique", "TopK") and (named := node.attributes.get_int("axis")) is not None:
            return axis == named % rank
        joined = made_by(node.inputs[-1], "Concat") if node.op_type in _TAKE_A_SHAPE else None
        if joined and len(joined.inputs) == rank:
            return self._flow.holds_data(joined.inputs[axis])
        if node.op_type == "Loop":
            return axis == 0 and node.outputs.index(value) >= len(node.inputs) - 2
        return axis == _DATA_AXES.get(node.op_type, 0 if rank == 1 and node.op_type != "If" else None)
