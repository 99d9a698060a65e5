"""Measures the largest magnitude of every float tensor, inside subgraphs too.

Each tensor is reduced inside the graph as soon as it is made, so memory stays that of one inference.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, attribute, prune, set_attribute, subgraphs
from pipeline.graph.execution import cpu
from pipeline.graph.precision.simulate import simulation

# Two reductions, since Abs would first write a copy of each tensor.
_SIGNS = {"ReduceMax": 1, "ReduceMin": -1}


def measure(model: ir.Model, feeds: Iterable[Mapping[str, np.ndarray]]) -> dict[str, float]:
    """Measures the largest magnitude of each tensor over all feeds. NaN counts as infinite.

    A tensor that never held a value, as in a branch that no feed takes, is left out.
    """
    probed = simulation(model, kernels=False)
    probes = _probe(Editor(probed), probed.graph)
    if not probes:
        return {}
    probed.graph.outputs.clear()
    probed.graph.outputs.extend(probes.values())
    prune(probed)
    largest = {name: -math.inf for name, _ in probes}
    with cpu.open_model(probed) as run:
        for feed in feeds:
            results = run(feed)
            for (name, op), probe in probes.items():
                size = _SIGNS[op] * float(results[str(probe.name)])
                largest[name] = max(largest[name], math.inf if math.isnan(size) else size)
    return {name: size for name, size in largest.items() if size >= 0}


def _probe(editor: Editor, graph: ir.Graph) -> dict[tuple[str, str], ir.Value]:
    def reduced(value: ir.Value, op: str) -> ir.Value:
        result = editor.add(op, [value], value, keepdims=0)
        result.shape = ir.Shape([])
        return result

    nodes = list(graph)
    values = [*graph.inputs, *(value for node in nodes for value in node.outputs)]
    measured = [value for value in values if value.name and value.type == ir.TensorType(DT.FLOAT)]
    probes = {(str(value.name), op): reduced(value, op) for value in measured for op in _SIGNS}
    for node in nodes:
        if node.op_type in ("If", "Loop", "Scan"):
            for body in subgraphs(node):
                for (name, op), probe in _probe(editor, body).items():
                    probes[name, op] = reduced(_lift(editor, node, body, probe, op), op)
    return probes


def _lift(editor: Editor, node: ir.Node, body: ir.Graph, probe: ir.Value, op: str) -> ir.Value:
    """Pass a body's probe out as one more output: stacked by a loop, and the least extreme from the other branch."""
    for graph in subgraphs(node):
        nothing = None if graph is body else editor.constant(np.array(-_SIGNS[op] * np.inf, np.float32), "nothing")
        graph.outputs.append(editor.add("Identity", [nothing], graph) if nothing else probe)
    for name in ("scan_output_axes", "scan_output_directions"):
        if listed := attribute(node, name):
            set_attribute(node, name, [*listed, 0])
    node.resize_outputs(len(node.outputs) + 1)
    lifted = node.outputs[-1]
    lifted.name, lifted.type = editor.name("lifted"), ir.TensorType(DT.FLOAT)
    return lifted
