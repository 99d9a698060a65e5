"""Follows shapes into and past If, Loop and Scan, and tells how often each node runs.

These are estimates for counting work. Unlike those of `static_shapes`, they must not decide what a graph computes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from pipeline.graph.analysis.static_shapes import ReshapeError, StaticTensor, StaticTensors, step
from pipeline.graph.edit import DT, attribute, operand, subgraphs

Runs = Iterator[tuple[ir.Node, float]]
_ENDLESS = 2**31 - 1  # exporters give a while loop the largest integer as its count


def node_run_counts(graph: ir.Graph, tensors: StaticTensors, opsets: dict[str, int], times: float = 1) -> Runs:
    """Yields each node and how often it runs in one inference.

    What is found on the way is added to `tensors`.

    Branches that the data chooses between count half each, and a loop that the data ends counts once.
    """
    for node in graph:
        if node.op_type == "If":
            yield from _branches(node, tensors, opsets, times)
        elif node.op_type in ("Loop", "Scan"):
            yield from _loop(node, tensors, opsets, times)
        elif (
            node.outputs[0] not in tensors
            and not subgraphs(node)
            and all(value is None or value in tensors for value in node.inputs)
        ):
            with contextlib.suppress(ReshapeError):  # a branch may be meant for other shapes
                tensors.update(step(node, tensors, opsets))
        yield node, times


def _pass_on(tensors: StaticTensors, targets: Sequence[ir.Value], sources: Sequence[ir.Value | None]) -> None:
    for target, source in zip(targets, sources, strict=False):
        if source in tensors:
            tensors.setdefault(target, StaticTensor(tensors[source].dtype, tensors[source].shape))


def _single_number(value: ir.Value | None, tensors: StaticTensors) -> int | None:
    data = tensors[value].value if value in tensors else None
    return int(data.item()) if data is not None and data.size == 1 else None


def _branches(node: ir.Node, tensors: StaticTensors, opsets: dict[str, int], times: float) -> Runs:
    bodies = [attribute(node, "else_branch"), attribute(node, "then_branch")]
    if (taken := _single_number(node.inputs[0], tensors)) is not None:
        bodies = [bodies[taken]]
    for body in bodies:
        yield from node_run_counts(body, tensors, opsets, times / len(bodies))
        _pass_on(tensors, node.outputs, body.outputs)


def _loop(node: ir.Node, tensors: StaticTensors, opsets: dict[str, int], times: float) -> Runs:
    body = attribute(node, "body")
    if node.op_type == "Loop":
        count, carried, results = _single_number(operand(node, 0), tensors), len(node.inputs) - 2, body.outputs[1:]
        tensors |= {body.inputs[0]: StaticTensor(DT.INT64, ()), body.inputs[1]: StaticTensor(DT.BOOL, ())}
        _pass_on(tensors, body.inputs[2:], node.inputs[2:])
    else:
        count, carried, results = None, len(node.inputs) - attribute(node, "num_scan_inputs"), body.outputs[:]
        _pass_on(tensors, body.inputs[:carried], node.inputs)
        axes = attribute(node, "scan_input_axes", [0] * len(node.inputs))
        for part, whole, axis in zip(body.inputs[carried:], node.inputs[carried:], axes, strict=False):
            if whole in tensors:
                shape = list(tensors[whole].shape)
                count = shape.pop(axis)
                tensors[part] = StaticTensor(tensors[whole].dtype, tuple(shape))
    count = count if count is not None and 0 <= count < _ENDLESS else 1
    yield from node_run_counts(body, tensors, opsets, times * count)
    _pass_on(tensors, node.outputs[:carried], results)
    axes = attribute(node, "scan_output_axes", [0] * len(results))
    for stacked, part, axis in zip(node.outputs[carried:], results[carried:], axes, strict=False):
        if part in tensors:
            shape = list(tensors[part].shape)
            shape.insert(axis % (len(shape) + 1), count)
            tensors[stacked] = StaticTensor(tensors[part].dtype, tuple(shape))
