"""Gives the inputs and outputs that hold a decoder's keys and values the type that they are used in.

Other inputs and outputs keep the source's types and are cast. TensorRT updates a cache in place only with no Cast on
either side of the TensorScatter, and a Cast of cross-attention's keys and values would run again in every step.
"""

from __future__ import annotations

import json

import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, floats, is_op, made_by, prune

_SHARED_TYPES = "pipeline.shared_types"  # a key of a model's metadata: the type of some inputs or outputs, by name
_COMPUTES_IN = {"fp32": DT.FLOAT, "tf32": DT.FLOAT, "bf16": DT.BFLOAT16}


def share_type(decoder: ir.Model, encoder: ir.Model, decoder_precision: str) -> None:
    """Notes in both models the type in which the encoder's engine will hand its results to the decoder's."""
    dtype = None if decoder_precision == "native" else _COMPUTES_IN.get(decoder_precision, DT.FLOAT16)
    types = {value.name: (dtype or value.dtype or DT.FLOAT).name for value in floats(encoder.graph.outputs)}
    decoder.metadata_props[_SHARED_TYPES] = encoder.metadata_props[_SHARED_TYPES] = json.dumps(types)


def apply(model: ir.Model, *, owns_caches: bool) -> None:
    """Retypes the tensors of a converted model that `share_type` noted, and its caches if the pipeline owns them.

    A cache that the user's code passes in keeps its type, like any other input.
    """
    graph = model.graph
    types: dict[str | None, ir.DataType | None] = {}
    for node in graph if owns_caches else ():
        if is_op(node, "TensorScatter") and (cache := _before_cast(node.inputs[0])).is_graph_input():
            outputs = [value for value in graph.outputs if _before_cast(value) is node.outputs[0]]
            types |= {value.name: node.outputs[0].dtype for value in (cache, *outputs)}
    types |= {
        name: getattr(DT, dtype) for name, dtype in json.loads(model.metadata_props.get(_SHARED_TYPES, "{}")).items()
    }
    if not types:
        return
    editor = Editor(model)
    for value in [*graph.inputs, *graph.outputs]:
        if (dtype := types.get(value.name)) and dtype != value.dtype:
            (_retype_input if value.is_graph_input() else _retype_output)(editor, value, dtype)
    prune(model)


def _before_cast(value: ir.Value | None) -> ir.Value:
    source = cast.inputs[0] if (cast := made_by(value, "Cast")) else value
    assert source is not None
    return source


def _retype_input(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    as_before, value.type = editor.cast(value, value.dtype or dtype), ir.TensorType(dtype)
    for node, index in list(value.uses()):
        if not is_op(node, "Cast"):
            node.replace_input_with(index, as_before)
        elif node.outputs[0].dtype == dtype:
            editor.replace(node.outputs[0], value)


def _retype_output(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    source = _before_cast(value)
    reusable = source.dtype == dtype and not (source.is_graph_output() or source.is_graph_input())
    editor.take_output(value, source if reusable else editor.cast(source, dtype))
