"""Finishes a fixed-cache decoder, or its encoder, once its precision is set."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, POSITION
from pipeline.core.signature.shapes import Profile
from pipeline.graph.edit import DT, attribute, is_op, operand
from pipeline.graph.generation.cache_writer import plain_attention
from pipeline.graph.precision import cache_types, step_products
from pipeline.graph.vision.writer import NodeWriter


def finish(model: ir.Model, profiles: Sequence[Profile], *, sums_in_steps: bool = False) -> None:
    """Gives the model, in place, the form that TensorRT builds. One that has nothing to do with a cache stays.

    `sums_in_steps` is for a back end on which `step_products` has been measured faster.
    """
    is_decoder = {INPUT_IDS, POSITION, LAST_INDEX} <= {value.name for value in model.graph.inputs}
    cache_types.apply(model, owns_caches=is_decoder)
    if not is_decoder:
        return
    _write_out_fp32_attention(model)
    if sums_in_steps and step_products.suits(profiles):
        step_products.add(model)


def _write_out_fp32_attention(model: ir.Model) -> None:
    """Replaces the Attention nodes in fp32, which TensorRT parses and then has no kernel for."""
    for node in [node for node in model.graph if is_op(node, "Attention") and node.outputs[0].dtype == DT.FLOAT]:
        if set(node.attributes) == {"scale"} and len(node.inputs) <= 4:
            write, qkv = NodeWriter(model, str(node.name), node), [value for value in node.inputs[:3] if value]
            write.editor.replace(
                node.outputs[0], plain_attention(write, qkv, operand(node, 3), attribute(node, "scale"))
            )
            model.graph.remove(node, safe=True)
