"""Lets noise be drawn before the tensor whose shape it takes, so that the draw does not cut an engine in two."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import DT, Editor, is_op, prune, set_attribute
from pipeline.graph.interface import cutting


def take_shapes_from_inputs(model: ir.Model, corners: Sequence[Point]) -> None:
    """Gives each draw its shape from constants and the model's inputs, in place, where those are known to give it."""
    draws = {
        node: like
        for node in model.graph
        if is_op(node, "RandomNormalLike", "RandomUniformLike") and (like := node.inputs[0]) and like.producer()
    }
    if not draws:
        return
    analysis, editor = ShapeAnalysis.of_main_graph(model, corners, frozenset()), Editor(model)
    cutting.declare_shapes(model, [str(like.name) for like in draws.values() if not like.is_graph_output()])
    input_axes = {
        size.value: (value, axis)
        for value in model.graph.inputs
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, ir.SymbolicDim) and size.value
    }
    for node, like in draws.items():
        fixed = analysis.shape(like) or ()
        named = [getattr(size, "value", "") for size in like.shape or [None] * len(fixed)]
        sources = [input_axes.get(name) if size is None else size for size, name in zip(fixed, named, strict=False)]
        if not sources or None in sources:
            continue
        sizes = [
            editor.integers([source], "size") if isinstance(source, int) else _size_of(editor, node, *source)
            for source in sources
            if source is not None
        ]
        shape = editor.add("Concat", sizes, node, name=f"{node.name}/shape", axis=0)
        node.replace_input_with(0, editor.add("ConstantOfShape", [shape], node, dtype=DT.FLOAT))
        set_attribute(node, "dtype", int(node.outputs[0].dtype or DT.FLOAT))
    prune(model)


def _size_of(editor: Editor, place: ir.Node, value: ir.Value, axis: int) -> ir.Value:
    return editor.add(
        "Gather", [editor.add("Shape", [value], place, dtype=DT.INT64), editor.integers([axis], "axis")], place
    )
