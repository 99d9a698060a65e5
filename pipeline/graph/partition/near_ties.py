"""Makes the form of a step that a check runs, in which a near tie falls as it does in the reference.

Each decision takes the reference's result if the numbers that it decides on are within the limits of the reference's.
Otherwise it keeps its own, so a real error still changes the sizes and fails the check.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, floats
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.partition.decisions import whole_results

# The names of the further inputs, from that of a tensor.
_EXPECTED, _LIMITS = "{}:expected", "{}:limits"


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in floats(node.inputs) if not value.is_initializer()]


def watched(model: ir.Model, decisions: Collection[str]) -> list[str]:
    """Names the tensors that these decisions read and give."""
    nodes = [node for node in model.graph if node.name in decisions]
    return list(dict.fromkeys(str(value.name) for node in nodes for value in (*_operands(node), *whole_results(node))))


def further_feeds(expected: Mapping[str, np.ndarray], max_error: float, rms_error: float) -> dict[str, np.ndarray]:
    """Returns the further inputs, from the reference's watched tensors and the limits on relative errors."""
    feeds = {_EXPECTED.format(name): array for name, array in expected.items()}
    for name, array in expected.items():
        sizes = np.abs(array[np.isfinite(array)].astype(np.float64))
        limits = [max_error * sizes.max(initial=0), rms_error * np.linalg.norm(sizes)]
        feeds[_LIMITS.format(name)] = np.array(limits, np.float32)
    return feeds


def following_reference(model: ir.Model, decisions: Collection[str]) -> ir.Model:
    """Returns a copy of a step with the further inputs, whose decisions follow the reference in a near tie."""
    model = at_opset(model.clone(), 13, "a check of a model whose sizes depend on the data")
    editor = Editor(model)

    @functools.cache
    def new_input(name: str, dtype: ir.DataType) -> ir.Value:
        model.graph.inputs.append(value := ir.val(name, dtype))
        return value

    for node in [node for node in model.graph if node.name in decisions]:
        tests = [
            _is_near(
                editor,
                node,
                actual=value,
                expected=new_input(_EXPECTED.format(value.name), value.dtype),
                limits=new_input(_LIMITS.format(value.name), DT.FLOAT),
            )
            for value in _operands(node)
        ]
        is_tie = functools.reduce(lambda one, other, node=node: editor.add("And", [one, other], node), tests)  # type: ignore[misc]
        for own in whole_results(node):
            name, readers = own.name, list(own.uses())
            sides = {"then_branch": new_input(_EXPECTED.format(name), own.dtype), "else_branch": own}
            branches = {side: _giving(editor, value) for side, value in sides.items()}
            chosen = editor.add("If", [is_tie], own, dtype=own.dtype, **branches)  # type: ignore[arg-type]
            for reader, index in readers:
                reader.replace_input_with(index, chosen)
            if own.is_graph_output():
                editor.take_output(own, chosen)
            else:
                own.name, chosen.name = chosen.name, name
    return model


def _giving(editor: Editor, value: ir.Value) -> ir.Graph:
    graph = ir.Graph([], [], nodes=[], name=editor.name("branch"))
    graph.outputs.append(editor.add("Identity", [value], graph))
    return graph


def _is_near(editor: Editor, place: ir.Node, *, actual: ir.Value, expected: ir.Value, limits: ir.Value) -> ir.Value:
    """Adds a test of whether two tensors have one size, and differ by no more than a largest error and a norm."""

    def add(op: str, *inputs: ir.Value, dtype: ir.DataType = DT.FLOAT, **attributes: int) -> ir.Value:
        return editor.add(op, inputs, place, dtype=dtype, **attributes)  # type: ignore[arg-type]

    zero, flat = editor.constant(np.zeros(1, np.float32), "zero"), editor.integers([-1], "flat")
    rows = [add("Reshape", add("Cast", side, to=int(DT.FLOAT)), flat) for side in (actual, expected)]
    lengths = [add("Shape", row, dtype=DT.INT64) for row in rows]
    start, end = editor.integers([0], "start"), add("Min", *lengths, dtype=DT.INT64)
    one, other = (add("Slice", row, start, end) for row in rows)
    differences = add("Where", add("Equal", one, other, dtype=DT.BOOL), zero, add("Abs", add("Sub", one, other)))
    differences = add("Concat", differences, zero, axis=0)  # an empty tensor has no largest element
    errors = add("Concat", add("ReduceMax", differences), add("ReduceL2", differences), axis=0)
    tests = [add("LessOrEqual", errors, limits, dtype=DT.BOOL), add("Equal", *lengths, dtype=DT.BOOL)]
    passed = add("Cast", add("Concat", *tests, dtype=DT.BOOL, axis=0), to=int(DT.FLOAT))
    return add("Cast", add("ReduceMin", passed), dtype=DT.BOOL, to=int(DT.BOOL))
