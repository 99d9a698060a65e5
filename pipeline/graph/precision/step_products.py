"""Gives each linear layer of a fixed-cache decoder a second form, a Mul and a ReduceSum, for steps of one token.

A step is bound by launching kernels, and TensorRT-RTX fuses this form with the normalization or activation before it.
It is far slower for a prompt. So the graph has both forms on one copy of the weights, and each gets a slice of the
tokens: all or none. A profile fixes the number of tokens, so TensorRT compiles only the form that is not empty.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX
from pipeline.core.signature.shapes import Profile
from pipeline.graph.edit import DT, Editor, attribute, is_op, made_by, operand, prune

_MOST_ROWS = 8  # each row of a batch reads the weights again, so beyond this a product wins
_ROWS_BY_WEIGHTS = "btk,nk->btn"


def suits(profiles: Sequence[Profile]) -> bool:
    """Tells whether each profile fixes the number of tokens, and the steps have small batches."""
    spans = [profile[INPUT_IDS] for profile in profiles]
    steps = [span for span in spans if span.max[1] == 1]
    return (
        all(span.min[1] == span.max[1] for span in spans)
        and 0 < max((s.max[0] for s in steps), default=0) <= _MOST_ROWS
    )


def add(model: ir.Model) -> None:
    """Gives the second form to each 16-bit Gemm with plain weights that runs on every token."""
    inputs = {value.name: value for value in model.graph.inputs}
    of_last_token, gemms = {inputs[LAST_INDEX]}, []
    for node in model.graph:
        if not of_last_token.isdisjoint(node.inputs):
            of_last_token.update(node.outputs)
        elif _is_plain_gemm(node):
            gemms.append(node)
    editor = Editor(model)
    tokens = editor.add("Shape", [inputs[INPUT_IDS]], inputs[INPUT_IDS], dtype=DT.INT64, start=1, end=2)
    is_step = editor.add("Equal", [tokens, editor.integers([1], "one")], tokens, dtype=DT.BOOL)
    step_tokens = editor.cast(is_step, DT.INT64)
    for gemm in gemms:
        _split(editor, gemm, tokens=tokens, step_tokens=step_tokens)
    prune(model)


def _is_plain_gemm(node: ir.Node) -> bool:
    weights = node.inputs[1] if is_op(node, "Gemm") and not operand(node, 2) else None
    is_plain = attribute(node, "transB") and set(node.attributes) == {"transB"}
    return bool(weights and is_plain and weights.const_value is not None and weights.dtype in (DT.FLOAT16, DT.BFLOAT16))


def _split(editor: Editor, gemm: ir.Node, *, tokens: ir.Value, step_tokens: ir.Value) -> None:
    (rows, weights), result, name = gemm.inputs, gemm.outputs[0], str(gemm.name)
    assert rows and weights and weights.shape
    outputs, depth = weights.shape.numpy()

    def node(op: str, *operands: ir.Value | list[int], **attributes: int | str) -> ir.Value:
        values = [editor.integers(one, f"{name}/constant") if isinstance(one, list) else one for one in operands]
        return editor.add(op, values, gemm, name=f"{name}/{op}", dtype=None, **attributes)

    by_token = node("Reshape", rows, node("Concat", [-1], tokens, [depth], axis=0))
    step, prompt = node("Slice", by_token, [0], step_tokens, [1]), node("Slice", by_token, step_tokens, tokens, [1])
    summed = node("ReduceSum", node("Mul", node("Unsqueeze", step, [2]), weights), [3], keepdims=0)
    multiplied = node("Einsum", prompt, weights, equation=_ROWS_BY_WEIGHTS)
    both = node("Reshape", node("Concat", summed, multiplied, axis=1), [-1, outputs])
    editor.replace(result, both)
    einsum = multiplied.producer()
    assert einsum is not None
    # Reports and the search for a fault find a layer and its result by their names.
    einsum.name, gemm.name = name, einsum.name
    both.name, result.name = result.name, both.name


def remove(model: ir.Model) -> None:
    """Makes each layer that has both forms one Gemm again, as a CPU or a count of multiply-adds needs it."""
    layers = [layer for node in model.graph if (layer := _both_forms(node))]
    if not layers:
        return
    editor = Editor(model)
    for einsum, rows, result in layers:
        name, einsum.name = einsum.name, editor.name(f"{einsum.name}/Einsum")
        product = editor.add("Gemm", [rows, einsum.inputs[1]], result, transB=1)
        editor.replace(result, product)
        gemm = product.producer()
        assert gemm is not None
        gemm.name, product.name, result.name = name, result.name, product.name
    prune(model)


def _both_forms(reshape: ir.Node) -> tuple[ir.Node, ir.Value, ir.Value] | None:
    """Returns the Einsum, the input and the result of a layer that `add` wrote, given its last node."""
    join = made_by(reshape.inputs[0], "Concat") if is_op(reshape, "Reshape") else None
    einsum = made_by(join.inputs[-1], "Einsum") if join and len(join.inputs) == 2 else None
    if not (join and einsum and attribute(einsum, "equation") == _ROWS_BY_WEIGHTS):
        return None

    def before(value: ir.Value | None, *ops: str) -> ir.Value | None:
        for op in ops:
            value = node.inputs[0] if (node := made_by(value, op)) else None
        return value

    terms, rows = made_by(before(join.inputs[0], "ReduceSum"), "Mul"), before(einsum.inputs[0], "Slice", "Reshape")
    if not (rows and terms and terms.inputs[1] is einsum.inputs[1]):
        return None
    return (
        (einsum, rows, reshape.outputs[0]) if before(terms.inputs[0], "Unsqueeze", "Slice", "Reshape") is rows else None
    )
