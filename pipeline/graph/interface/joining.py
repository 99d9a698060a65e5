"""Joins the graphs of a chain into one, so that what analyses a single model can see the whole."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from pipeline.graph.edit import all_nodes, all_values, prune
from pipeline.graph.files.normalize import at_opset


def join(parts: Mapping[str, ir.Model], outputs: Sequence[str]) -> ir.Model:
    """Returns one graph that runs these normalized graphs in order, each reading earlier outputs by their names.

    The graphs are taken apart. Their nodes and inner tensors get their part's name as a prefix.
    """
    opset = max(model.opset_imports.get("", 0) for model in parts.values())
    graph = ir.Graph([], [], nodes=[], name="chain")
    shared: dict[str, ir.Value] = {}
    ir_version = 0
    for name, original in parts.items():
        model = at_opset(original, opset, f"joining part '{name}' to the others")
        ir_version = max(ir_version, model.ir_version)
        for domain, version in model.opset_imports.items():
            graph.opset_imports[domain] = max(version, graph.opset_imports.get(domain, 0))
        _move_into(graph, model.graph, f"{name}/", shared)
    graph.outputs.extend(shared[name] for name in outputs)
    joined = ir.Model(graph, ir_version=ir_version)
    for model in parts.values():
        joined.metadata_props.update(model.metadata_props)  # such as class names
    prune(joined)
    return joined


def _move_into(graph: ir.Graph, part: ir.Graph, prefix: str, shared: dict[str, ir.Value]) -> None:
    inputs, outputs, weights, nodes = (
        list(part.inputs),
        list(part.outputs),
        list(part.initializers.values()),
        list(part),
    )
    inner = [value for value in all_values(part) if value.name and value not in (*inputs, *outputs)]
    for node in all_nodes(part):
        node.name = f"{prefix}{node.name}"
    part.inputs.clear()
    part.outputs.clear()
    part.initializers.clear()
    part.remove(nodes)
    for value in inner:
        value.name = f"{prefix}{value.name}"
    for value in inputs:
        if earlier := shared.get(str(value.name)):
            for user, index in list(value.uses()):
                user.replace_input_with(index, earlier)
        else:
            graph.inputs.append(value)
            shared[str(value.name)] = value
    for value in weights:
        graph.register_initializer(value)
    graph.extend(nodes)
    shared |= {str(value.name): value for value in outputs}
