"""Adds the operators that turn a vector for each token into one embedding."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.core.signature.processing import EMBEDDING, Pooling
from pipeline.graph.edit import DT
from pipeline.graph.vision.host_processing import LEAST_NORM
from pipeline.graph.vision.writer import NodeWriter


def pool(model: ir.Model, pooling: Pooling) -> None:
    """Replaces the model's outputs with the embedding, which is computed in fp32."""
    op = NodeWriter(model, "postprocess", model.graph)
    source = op.output(pooling.output)
    vectors = op.cast(source, DT.FLOAT)
    if pooling.method:
        vectors = op.reshape(_pooled(op, vectors, pooling), pooling.width)
    if pooling.normalize:
        norms = op("Sqrt", op.total(op("Mul", vectors, vectors), 1))
        vectors = op("Div", vectors, op("Max", norms, LEAST_NORM))
    op.give(source, {EMBEDDING: (vectors, [pooling.width])})


def _pooled(op: NodeWriter, tokens: ir.Value, pooling: Pooling) -> ir.Value:
    """Reduces [batch, tokens, width] to [batch, 1, width]."""
    if pooling.method == "cls":
        return op.slice(tokens, 1, 0, 1)
    if pooling.mask is None:
        return op.mean(tokens, 1) if pooling.method == "mean" else op.slice(tokens, 1, -1, np.iinfo(np.int32).max)
    mask = next(value for value in op.model.graph.inputs if value.name == pooling.mask)
    weights = op.cast(mask, DT.FLOAT)
    if pooling.method == "last":  # padding may be on either side
        length = op("Gather", op("Shape", mask, dtype=DT.INT64), op.constant(1, DT.INT64))
        places = op("Mul", weights, op.cast(op("Range", 1, op("Add", length, 1), 1), DT.FLOAT))
        weights = op("Mul", weights, op.cast(op("Equal", places, op.largest(places, 1)), DT.FLOAT))
    weights = op.reshape(weights, -1, 1)
    # A product with 0 would let a NaN in the padding through.
    kept = op("Where", op("Greater", weights, 0), tokens, 0)
    return op("Div", op.total(kept, 1), op("Max", op.total(weights, 1), 1))
