"""Makes onnxruntime compute what a model means, where a faster kernel would compute something near it."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import all_nodes, attribute, set_attribute
from pipeline.graph.execution import saturation

# `accuracy_level` permits a kernel to round the activations: 2 to fp16, 3 to bf16 and 4 to int8. No engine has to.
_FP32_LEVEL = 1


def _may_round(node: ir.Node) -> bool:
    return node.domain == "com.microsoft" and (attribute(node, "accuracy_level") or 0) > _FP32_LEVEL


def needs_editing(model: ir.Model) -> bool:
    """Tells whether onnxruntime might take such a kernel for this model."""
    bodies = [ir.Model(function.graph, ir_version=model.ir_version) for function in model.functions.values()]
    return any(saturation.possible(part) or any(map(_may_round, all_nodes(part.graph))) for part in (model, *bodies))


def exact_form(model: ir.Model) -> ir.Model:
    """Returns an equal model that leaves onnxruntime no such choice. `model` is normalized, and stays as it is."""
    model = saturation.avoided(model)
    if any(map(_may_round, all_nodes(model.graph))):
        model = model.clone()
        for node in filter(_may_round, all_nodes(model.graph)):
            set_attribute(node, "accuracy_level", _FP32_LEVEL)
    return model
