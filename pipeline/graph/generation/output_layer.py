"""Rewrites a fixed-cache decoder's output layer, so that it is accurate in fp16 and its weights are stored once."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, LOGITS, POSITION, GenerationLayout
from pipeline.graph.edit import DT, KEEP_FP32, Editor, attribute, is_op
from pipeline.graph.execution import cpu
from pipeline.graph.files import load

_WORTH_SEPARATING = 4  # times the logits' standard deviation; a smaller offset costs less than the added nodes do
_PROBE_TOKENS = 4
_ROW_MULTIPLE = 8
_REASON = "it carries the offset that all logits share"


def separate_offset(decoder: ir.Model, layout: GenerationLayout) -> bool:
    """Takes a large part that all logits share out of the product, and adds it back in fp32. Returns whether it did.

    GPT-2's logits lie around -100 and differ by a few units. There fp16 has steps of 0.06, and a product that sums in
    fp16 errs by several of them, which changes the text. The mean row of the weights gives that shared part exactly.
    """
    head = _output_layer(decoder, layout)
    if head is None or head.outputs[0].dtype != DT.FLOAT or not _has_offset(decoder, layout):
        return False
    hidden, table = head.inputs[:2]
    assert hidden and table and table.const_value is not None
    weights, editor = table.const_value.numpy(), Editor(decoder)
    mean_row = weights.mean(axis=0, dtype=np.float64).astype(np.float32)
    mean = editor.constant(mean_row, f"{head.name}/mean_row")
    table.const_value = ir.tensor(weights - mean_row, name=table.name)
    for lookup in [node for node in table.consumers() if node is not head]:  # a tied embedding
        rows = lookup.outputs[0]
        whole = editor.add("Add", [rows, mean], rows, name=f"{lookup.name}/add_mean_row")
        editor.replace(rows, whole, keep=whole.producer())
    centred = head.outputs[0]
    terms = editor.add("Mul", [hidden, mean], centred, name=f"{head.name}/offset_terms")
    axes, attributes = editor.axes("ReduceSum", [1], f"{head.name}/axes")
    offset = editor.add("ReduceSum", [terms, *axes], terms, name=f"{head.name}/offset", **attributes)
    logits = editor.add("Add", [centred, offset], offset, name=f"{head.name}/add_offset")
    editor.replace(centred, logits, keep=logits.producer())
    for node in filter(None, (terms.producer(), offset.producer(), logits.producer())):
        node.metadata_props[KEEP_FP32] = _REASON
    return True


def pad_vocabulary(decoder: ir.Model, layout: GenerationLayout) -> None:
    """Adds rows of zeros to the weights, and drops their logits.

    For an odd number of rows TensorRT makes a padded copy, and then holds a tied embedding twice.
    """
    head, added = _output_layer(decoder, layout), -layout.vocabulary_size % _ROW_MULTIPLE
    if head is None or not added:
        return
    table, padded, editor = head.inputs[1], head.outputs[0], Editor(decoder)
    assert table and table.const_value is not None
    table.const_value = ir.tensor(np.pad(table.const_value.numpy(), [(0, added), (0, 0)]), name=table.name)
    table.shape, padded.shape = ir.Shape(table.const_value.shape.numpy()), None
    bounds = [editor.integers([bound], f"{head.name}/constant") for bound in (0, layout.vocabulary_size, 1)]
    logits = editor.add("Slice", [padded, *bounds], padded, name=f"{head.name}/drop_padding")
    editor.replace(padded, logits, keep=logits.producer())


def _output_layer(decoder: ir.Model, layout: GenerationLayout) -> ir.Node | None:
    """Returns the last product if it has a row of weights for each token, which otherwise are only looked up."""
    head = next((node for node in reversed(decoder.graph) if is_op(node, "Gemm", "MatMul")), None)
    if head is None or not attribute(head, "transB") or len(head.inputs) != 2 or not (table := head.inputs[1]):
        return None
    weights = table.const_value
    if weights is None or weights.shape[0] != layout.vocabulary_size:
        return None
    others = [node for node in table.consumers() if node is not head]
    return head if all(is_op(node, "Gather") and attribute(node, "axis", 0) == 0 for node in others) else None


def _has_offset(decoder: ir.Model, layout: GenerationLayout) -> bool:
    """Feeds a few tokens, and tells whether the mean of the logits is far from zero."""
    tokens = min(_PROBE_TOKENS, layout.chunk_size)
    feeds = {
        tensor.name: np.full(
            [size if isinstance(size, int) else 1 for size in tensor.shape], "float" not in tensor.dtype
        )
        for tensor in load.describe(decoder).inputs
    }
    feeds |= {
        INPUT_IDS: np.arange(1, tokens + 1)[None] * (layout.vocabulary_size // 128),
        POSITION: np.array([0]),
        LAST_INDEX: np.array([tokens - 1]),
    }
    with cpu.open_model(decoder) as run:
        logits = run(feeds)[LOGITS]
    return bool(abs(logits.mean()) > _WORTH_SEPARATING * logits.std())
