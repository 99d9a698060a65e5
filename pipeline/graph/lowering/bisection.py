"""Finds the node that a build dies on when the back end names none."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, prune

# What a back end can give as an output. Any other would fail a trial for a reason of our own making.
_OUTPUT_TYPES = (DT.FLOAT, DT.FLOAT16, DT.BFLOAT16, DT.INT32, DT.INT64, DT.BOOL)
_SIDES = ("then_branch", "else_branch")
Route = tuple[tuple[str, str], ...]  # the Ifs around a branch, outermost first: the name of each, and its side


def first_failing(model: ir.Model, builds: Callable[[ir.Model], bool]) -> ir.Node:
    """Find the node with which a graph that does not build stops building, in about log2(nodes) trials.

    Each trial keeps all the inputs, so the profiles still fit it. The search goes on into the branches of an If. A node
    in the body of a loop is blamed on the loop.
    """

    def fails(count: int) -> bool:
        trial = head(model, count)
        return bool(trial.graph.outputs) and not builds(trial)

    return _within(model, model.graph[bisect.bisect_left(range(1, len(model.graph)), True, key=fails)], (), builds)


def _within(model: ir.Model, culprit: ir.Node, route: Route, builds: Callable[[ir.Model], bool]) -> ir.Node:
    """Find the node in an If's branches that the build fails on. If there is none, the If itself is at fault."""
    for side in _SIDES if culprit.op_type == "If" else ():
        branch, deeper = culprit.attributes[side].as_graph(), (*route, (str(culprit.name), side))

        def fails(count: int, deeper: Route = deeper) -> bool:
            return not builds(_head_of_branch(model, deeper, count))

        if fails(len(branch)):
            count = bisect.bisect_left(range(len(branch)), True, key=fails)
            return _within(model, branch[count - 1], deeper, builds) if count else culprit
    return culprit


def _head_of_branch(model: ir.Model, route: Route, count: int) -> ir.Model:
    """Copy the model with only the first nodes of one branch. They stay inside their Ifs, which may be why they fail.

    The two branches of an If must agree on their outputs, so each gives one number: the sum of what it has made.
    """
    copy = model.clone()
    editor = Editor(copy)

    def give_sum(graph: ir.Graph, values: Sequence[ir.Value]) -> None:
        total = editor.add("Identity", [editor.constant(np.zeros((), np.float32), "zero")], graph)
        for value in values:
            as_float = editor.add("Cast", [value], graph, dtype=DT.FLOAT, to=int(DT.FLOAT))
            flat = editor.add("Reshape", [as_float, editor.integers([-1], "flat")], graph)  # a scalar cannot be reduced
            total = editor.add("Add", [total, editor.add("ReduceSum", [flat], graph, keepdims=0)], graph)
        total.shape = ir.Shape([])
        graph.outputs.clear()
        graph.outputs.append(total)

    def cut(graph: ir.Graph, route: Route) -> None:
        if not route:
            return give_sum(graph, _results_of(list(graph)[:count]))
        (name, side), rest = route[0], route[1:]
        owner = graph.node(name)
        branches = {each: owner.attributes.pop(each).as_graph() for each in _SIDES}
        for each, branch in branches.items():
            cut(branch, rest) if each == side else give_sum(branch, ())
        return give_sum(graph, [editor.add("If", owner.inputs, graph, dtype=DT.FLOAT, **branches)])  # type: ignore[arg-type]

    cut(copy.graph, route)
    prune(copy)
    return copy


def nothing_of(model: ir.Model) -> ir.Model:
    """Make a graph with the same inputs that any working back end builds, to tell a broken host from a bad node."""
    copy = model.clone()
    editor = Editor(copy)
    copy.graph.outputs.clear()
    copy.graph.inputs.append(spare := ir.val(editor.name("spare"), DT.FLOAT, ir.Shape([1])))
    copy.graph.outputs.append(editor.add("Relu", [spare], copy.graph))
    prune(copy)
    return copy


def head(model: ir.Model, count: int) -> ir.Model:
    """Make a copy with only the first nodes, whose outputs are what the rest would have read."""
    copy = model.clone()
    results = _results_of(list(copy.graph)[:count])
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(results)
    prune(copy)
    return copy


def _results_of(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """List the tensors that these nodes make for the rest of their graph."""
    inside = set(nodes)
    return [
        value
        for node in nodes
        for value in node.outputs
        if isinstance(value.type, ir.TensorType)
        and (value.is_graph_output() or (value.dtype in _OUTPUT_TYPES and not inside.issuperset(value.consumers())))
    ]
