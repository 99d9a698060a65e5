"""Passes an If's results out of its branches as vectors, and gives them their shapes again behind it.

TensorRT-RTX fails with an internal error on a result of which several axes vary, such as the attention weights of a
merged decoder. It builds vectors. No shape tensor may leave an If, so each size leaves as the length of a vector.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, subgraphs
from pipeline.graph.lowering.known import Known

OPSET = 14  # the first whose Reshape takes a size of 0 literally
BECOMES = "itself, with results that leave its branches as vectors"


def flatten(model: ir.Model, node: ir.Node, known: Known) -> bool:
    """Edits an If in place. Returns whether it had a result of which several axes vary."""
    editor, changed = Editor(model), False
    for index in range(len(node.outputs)):
        one, other = (known.shape(branch.outputs[index]) for branch in subgraphs(node))
        if one is None or other is None or len(one) != len(other) or None not in (*one, *other):
            continue
        sizes = [size if size == same else None for size, same in zip(one, other, strict=True)]
        if sizes.count(None) > 1:
            _flatten_result(editor, node, index, sizes)
            changed = True
    return changed


def _flatten_result(editor: Editor, node: ir.Node, index: int, sizes: list[int | None]) -> None:
    result = node.outputs[index]
    open_axes = [axis for axis, size in enumerate(sizes) if size is None]
    for branch in subgraphs(node):
        whole = branch.outputs[index]
        branch.outputs[index] = editor.add("Reshape", [whole, editor.integers([-1], "flat")], branch)
        shape = editor.add("Shape", [whole], branch, dtype=DT.INT64)
        for axis in open_axes:
            length = editor.add("Gather", [shape, editor.integers([axis], "axis")], branch)
            branch.outputs.append(editor.add("ConstantOfShape", [length], branch, dtype=DT.FLOAT))
    node.resize_outputs(len(node.outputs) + len(open_axes))
    vectors = dict(zip(open_axes, node.outputs[-len(open_axes) :], strict=True))
    last, parts = result, []
    for axis, size in enumerate(sizes):
        if size is None:
            vectors[axis].name, vectors[axis].dtype = editor.name(f"{result.name}/axis_{axis}"), DT.FLOAT
            parts.append(last := editor.add("Shape", [vectors[axis]], last, dtype=DT.INT64))
        else:
            parts.append(editor.integers([size], f"{result.name}/size"))
    shape = editor.add("Concat", parts, last, axis=0)
    restored = editor.add("Reshape", [result, shape], shape, allowzero=1)
    editor.replace(result, restored, keep=restored.producer())
    result.shape = None
