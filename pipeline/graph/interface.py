"""Changes what a graph takes and gives. None happens unless the user asks."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor, prune, skeleton
from pipeline.graph.images import ImageInput


def expose(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """Returns a copy whose outputs are these main-graph tensors, without the nodes that they do not need."""
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in names)
    prune(copy)
    return copy


def take_pixels(model: ir.Model, name: str, image: ImageInput) -> None:
    """Make the input uint8 NHWC, and normalize it in the graph: a quarter of the bytes to copy."""
    editor, graph = Editor(model), model.graph
    index, old = next((index, value) for index, value in enumerate(graph.inputs) if value.name == name)
    assert old.shape is not None and old.dtype is not None
    order = (0, 2, 3, 1) if image.channels_first else (0, 1, 2, 3)
    old.name = editor.name(f"{name}_float")
    pixels = graph.inputs[index] = ir.val(name, DT.UINT8, ir.Shape([old.shape[axis] for axis in order]))
    value = editor.cast(pixels, old.dtype)
    for op, numbers in (("Mul", image.gain), ("Add", image.offset)):
        value = editor.add(op, [value, editor.constant(numbers.astype(old.dtype.numpy()), f"{name}_{op}")], value)
    if image.channels_first:
        value = editor.add("Transpose", [value], value, perm=[0, 3, 1, 2])
    editor.replace(old, value)


def cut_out(model: ir.Model, names: set[str]) -> bool:
    """Turn these nodes' results into inputs, so that a parser that stopped at them can go on. False if it cannot."""
    nodes = [node for node in model.graph if node.name in names]
    results = [value for node in nodes for value in node.outputs if value.uses() or value.is_graph_output()]
    inferred = onnx.shape_inference.infer_shapes(skeleton(model)).graph
    known = {
        typed.name: ir.serde.deserialize_type_proto_for_shape(typed.type)
        for typed in (*inferred.value_info, *inferred.output)
    }
    if not nodes or any(value.type is None or known.get(str(value.name)) is None for value in results):
        return False
    editor = Editor(model)
    for value in results:
        stand_in = ir.val(editor.name("cut"), value.dtype, known[str(value.name)])
        model.graph.inputs.append(stand_in)
        editor.replace(value, stand_in)
    model.graph.remove(nodes, safe=True)
    return True
