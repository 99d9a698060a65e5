"""Finishes a fixed-cache decoder, or its encoder, once its precision is set."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, POSITION
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Profile
from pipeline.graph import lowering
from pipeline.graph.edit import DT, is_op
from pipeline.graph.precision import cache_types, step_products


def finish(model: ir.Model, profiles: Sequence[Profile], *, sums_in_steps: bool = False) -> ir.Model:
    """Returns the model in the form that TensorRT builds. One that has no cache and feeds no decoder stays as it is.

    `sums_in_steps` is for a back end on which `step_products` has been measured faster.
    """
    cache_types.apply(model)
    if not any(is_op(node, "TensorScatter") for node in model.graph):
        return model
    if _fp32_attentions(model):
        model = lowering.lower(model, shapes.all_corners(profiles), frozenset(), _fp32_attentions).model
    is_decoder = {INPUT_IDS, POSITION, LAST_INDEX} <= {value.name for value in model.graph.inputs}
    if sums_in_steps and is_decoder and step_products.suits(profiles):
        step_products.add(model)
    return model


def _fp32_attentions(model: ir.Model) -> list[str]:
    """Names the Attention nodes that TensorRT parses and then has no kernel for."""
    return [str(node.name) for node in model.graph if is_op(node, "Attention") and node.outputs[0].dtype == DT.FLOAT]
