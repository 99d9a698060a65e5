"""Shows on a CPU what low precision does to a graph.

onnxruntime's CPU provider computes fp16 graphs in fp32 and so hides overflow. The simulation computes in fp32 and
rounds each low-precision tensor through a pair of Casts. That models storage, not fusion or accumulators.
"""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import DT, MOVEMENT_OPS, Editor, all_nodes, floats
from pipeline.graph.precision.retype import own_type, retype

_LOW = (DT.FLOAT16, DT.BFLOAT16)


def simulation(model: ir.Model) -> ir.Model:
    """An fp32 copy, inputs and outputs included, that rounds wherever the model stores a narrower float."""
    copy = model.clone()
    made = [value for node in all_nodes(copy.graph) if node.op_type not in MOVEMENT_OPS for value in node.outputs]
    rounded = {value: value.dtype for value in floats([*copy.graph.inputs, *made]) if value.dtype in _LOW}
    if not rounded and not any(own_type(node) in _LOW for node in all_nodes(copy.graph)):
        return copy
    retype(copy, lambda node: DT.FLOAT, io=DT.FLOAT, keep_casts=True)
    editor = Editor(copy)
    for value, dtype in rounded.items():
        if dtype and value.dtype == DT.FLOAT and (value.uses() or value.is_graph_output()):
            narrow = editor.cast(value, dtype)
            editor.replace(value, editor.cast(narrow, DT.FLOAT), keep=narrow.producer())
    return copy
