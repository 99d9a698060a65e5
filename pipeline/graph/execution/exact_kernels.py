"""Makes onnxruntime compute what a model means, where a faster kernel would compute something near it.

It also gives random nodes fixed noise, so that any two runs on the CPU can be compared.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph import noise
from pipeline.graph.edit import all_nodes, attribute, is_random, operand, set_attribute
from pipeline.graph.execution import saturation

# `accuracy_level` permits a kernel to round the activations: 2 to fp16, 3 to bf16 and 4 to int8. No engine has to.
_FP32_LEVEL = 1


def _may_round(node: ir.Node) -> bool:
    return node.domain == "com.microsoft" and (attribute(node, "accuracy_level") or 0) > _FP32_LEVEL


def _may_draw(node: ir.Node) -> bool:
    """Tells whether a node may be random. Before normalizing, a Dropout's `training_mode` may be a Constant node."""
    return is_random(node) or (node.op_type == "Dropout" and operand(node, 2) is not None)


def needs_editing(model: ir.Model) -> bool:
    """Tells whether onnxruntime might take such a kernel for this model, or would draw noise."""
    bodies = [ir.Model(function.graph, ir_version=model.ir_version) for function in model.functions.values()]
    return any(
        saturation.possible(part) or any(_may_round(node) or _may_draw(node) for node in all_nodes(part.graph))
        for part in (model, *bodies)
    )


def exact_form(model: ir.Model) -> ir.Model:
    """Returns an equal model that leaves onnxruntime no such choice. `model` is normalized, and stays as it is."""
    model = saturation.avoided(noise.with_fixed_noise(model))
    if any(map(_may_round, all_nodes(model.graph))):
        model = model.clone()
        for node in filter(_may_round, all_nodes(model.graph)):
            set_attribute(node, "accuracy_level", _FP32_LEVEL)
    return model
