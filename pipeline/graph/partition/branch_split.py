"""Splits a model whose Ifs an input decides into one model for each branch."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from pipeline.graph import edit, lowering
from pipeline.graph.analysis import branch_inputs
from pipeline.graph.edit import DT, Editor, prune


def condition_of(model: ir.Model, switches: Collection[str]) -> str | None:
    """Names the one boolean of the main graph that decides all the Ifs which these inputs decide, if there is one."""
    inputs = [value for value in model.graph.inputs if value.name in switches]
    if len(inputs) == 1 and inputs[0].dtype == DT.BOOL:
        return inputs[0].name
    conditions = {node.inputs[0] for node in branch_inputs.decided_ifs(model, switches) if node.graph is model.graph}
    if len(conditions) != 1 or (condition := conditions.pop()) is None:
        return None
    sources = {value.name for value in computing(model, str(condition.name)).graph.inputs}
    return condition.name if sources <= set(switches) else None


def computing(model: ir.Model, condition: str) -> ir.Model:
    """Returns the model that computes only the condition."""
    return _without_unread_inputs(edit.expose(model, [condition]))


def branch(model: ir.Model, condition: str, value: np.ndarray) -> ir.Model:
    """Returns a copy with only the nodes that run when the condition has this value, and the inputs that they read."""
    model = model.clone()
    editor = Editor(model)
    old = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)[condition]
    editor.replace(old, editor.constant(value, f"{condition}_fixed"))
    lowering.fold_branches(model)
    prune(model)
    return _without_unread_inputs(model)


def _without_unread_inputs(model: ir.Model) -> ir.Model:
    for value in [value for value in model.graph.inputs if not (value.uses() or value.is_graph_output())]:
        model.graph.inputs.remove(value)
    return model
