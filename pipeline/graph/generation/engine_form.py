"""Finishes a fixed-cache decoder, or its encoder, once its precision is set."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.signature.shapes import Point
from pipeline.graph import lowering
from pipeline.graph.edit import DT, is_op
from pipeline.graph.precision import cache_types


def finish(model: ir.Model, points: Sequence[Point]) -> ir.Model:
    """Returns the model in the form that TensorRT builds. One that has no cache and feeds no decoder stays as it is."""
    cache_types.apply(model)
    if any(is_op(node, "TensorScatter") for node in model.graph) and _fp32_attentions(model):
        return lowering.lower(model, points, frozenset(), _fp32_attentions).model
    return model


def _fp32_attentions(model: ir.Model) -> list[str]:
    """Names the Attention nodes that TensorRT parses and then has no kernel for."""
    return [str(node.name) for node in model.graph if is_op(node, "Attention") and node.outputs[0].dtype == DT.FLOAT]
