"""Writes a decoder's linear layers in the form in which its profiles share one copy of the weights.

For a single token TensorRT stores weights with the outputs first, and for more tokens as the graph has them. It also
joins the products of one input, and not alike in each profile. An engine keeps every layout that some profile uses. So
each layer becomes a Gemm whose weights have the outputs first, and the products of one input are joined beforehand.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, attribute, constant, is_float, is_op, operand, prune, weights_of


@dataclass(frozen=True)
class _Linear:
    """Describes a product with a constant matrix."""

    node: ir.Node
    weights: np.ndarray  # [outputs, depth]; a view, so that nothing is copied until the model is saved
    bias: ir.Value | None = None


def as_joined_gemms(model: ir.Model) -> None:
    """Rewrites the linear layers in place. An output layer that is tied to the embedding reads that table."""
    siblings: dict[ir.Value, list[_Linear]] = defaultdict(list)
    for node in model.graph:
        if (linear := _as_linear(node)) and node.inputs[0]:
            siblings[node.inputs[0]].append(linear)
    tables = [node.inputs[0] for node in model.graph if is_op(node, "Gather") and is_float(node.inputs[0])]
    editor = Editor(model)
    for layers in siblings.values():
        tied = (table for table in tables if len(layers) == 1 and _holds(table, layers[0].weights))
        _write_gemm(editor, layers, next(tied, None) or _joined_weights(editor, layers))
    prune(model)


def _as_linear(node: ir.Node) -> _Linear | None:
    weights = weights_of(node.inputs[1]) if is_op(node, "MatMul", "Gemm") and is_float(node.outputs[0]) else None
    scaled = attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1
    computed_bias = operand(node, 2) and constant(operand(node, 2)) is None
    if weights is None or weights.ndim != 2 or scaled or computed_bias or attribute(node, "transA"):
        return None
    return _Linear(node, weights if attribute(node, "transB") else weights.T, operand(node, 2))


def _holds(table: ir.Value | None, weights: np.ndarray) -> bool:
    rows = constant(table)
    return rows is not None and rows.shape == weights.shape and np.array_equal(rows, weights)


def _joined_weights(editor: Editor, layers: list[_Linear]) -> ir.Value:
    parts = [layer.weights for layer in layers]
    shape, dtype = (sum(map(len, parts)), parts[0].shape[1]), parts[0].dtype
    lazy = ir.LazyTensor(
        lambda: ir.tensor(np.concatenate(parts, out=np.empty(shape, dtype))), DT.from_numpy(dtype), ir.Shape(shape)
    )
    return editor.constant(lazy, f"{layers[0].node.name}/weights")


def _write_gemm(editor: Editor, layers: list[_Linear], weights: ir.Value) -> None:
    """Replaces the layers by one Gemm, which takes the first one's name."""
    first, name = layers[0].node, str(layers[0].node.name)
    data = first.inputs[0]  # which may have been replaced since the layers were listed
    assert data is not None
    edges = [0, *itertools.accumulate(len(layer.weights) for layer in layers)]

    def add(op: str, *inputs: ir.Value | list[int], dtype: ir.DataType | None = None, **attributes: int) -> ir.Value:
        values = [editor.integers(one, f"{name}/constant") if isinstance(one, list) else one for one in inputs]
        return editor.add(op, values, first, name=f"{name}/{op}", dtype=dtype, **attributes)

    joined = add("Gemm", add("Reshape", data, [-1, layers[0].weights.shape[1]]), weights, transB=1)
    gemm = joined.producer()
    assert gemm is not None
    first.name, gemm.name = gemm.name, name
    joined = add("Reshape", joined, add("Concat", add("Shape", data, end=-1, dtype=DT.INT64), edges[-1:], axis=0))
    for layer, (start, end) in zip(layers, itertools.pairwise(edges), strict=True):
        result = joined if len(layers) == 1 else add("Slice", joined, [start], [end], [-1])
        editor.replace(layer.node.outputs[0], add("Add", result, layer.bias) if layer.bias else result)
