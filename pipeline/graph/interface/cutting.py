"""Cuts a model at inner tensors, to start from them or to end at them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx
import onnx_ir as ir

from pipeline.core.errors import InputError, choices
from pipeline.graph.edit import Editor, floats, prune, skeleton, with_inner


def _reads(node: ir.Node) -> list[ir.Value]:
    return [value for member in with_inner(node) for value in member.inputs if value is not None]


def cut_before(model: ir.Model, refused: Collection[str]) -> list[str]:
    """Returns the outputs of the largest model without these nodes or what follows them, if anything is left."""
    computed: set[ir.Value] = set()  # from the inputs, by nodes that stay
    tail: dict[ir.Node, None] = {}
    for node in model.graph:
        reads = _reads(node)
        if any(member.name in refused for member in with_inner(node)) or any(
            operand.producer() in tail for operand in reads
        ):
            tail[node] = None
        elif any(value in computed or value in model.graph.inputs for value in reads):
            computed.update(node.outputs)
    needed = (*model.graph.outputs, *(value for node in tail for value in _reads(node)))
    cut = list(dict.fromkeys(value for value in needed if value in computed))
    return [str(value.name) for value in cut] if tail and floats(cut) else []


def declare_shapes(model: ir.Model, names: Collection[str]) -> None:
    """Give these inner tensors the shapes that onnx infers, so that they can be inputs or outputs."""
    inferred = onnx.shape_inference.infer_shapes(skeleton(model), data_prop=True).graph.value_info
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for typed in inferred:
        if typed.name in names:
            values[typed.name].shape = ir.serde.deserialize_type_proto_for_shape(typed.type)


def start_from(model: ir.Model, ranks: Mapping[str, int | None]) -> None:
    """Makes these inner tensors inputs, in place, and drops the nodes and inputs that only they needed.

    A tensor's rank is used where onnx cannot infer its shape.
    """
    graph, editor = model.graph, Editor(model)
    values = {str(value.name): value for node in graph for value in node.outputs if value.name}
    kept = [value for value in graph.inputs if value.name in ranks]
    inner = [name for name in ranks if all(value.name != name for value in kept)]
    for name in inner:
        if name not in values or values[name].is_graph_output():
            close = choices(name, values.keys() - {name}).partition("use one of")[0]
            raise InputError(
                f"model.inputs: the model has no inner tensor '{name}'.",
                f"{close}name the output of a node that is no output of the model.",
            )
    declare_shapes(model, inner)
    starts = [_as_input(values[name], ranks[name], editor) for name in inner]
    prune(model)
    for value in (value for value in starts if not value.uses()):
        raise InputError(
            f"model.inputs: nothing reads '{value.name}' once the model is cut at the other tensors.", "leave it out."
        )
    inputs = [*starts, *(value for value in graph.inputs if value.uses() or value.is_graph_output() or value in kept)]
    graph.inputs.clear()
    graph.inputs.extend(inputs)


def _as_input(old: ir.Value, rank: int | None, editor: Editor) -> ir.Value:
    """Lets the readers of a tensor read a new value of its name, and returns that."""
    name, shape = old.name, old.shape
    if old.dtype is None:
        raise InputError(f"model.inputs: the type of '{name}' cannot be inferred.", "cut at another tensor.")
    if shape is None and rank is None:
        raise InputError(
            f"model.inputs: the shape of '{name}' cannot be inferred.", "give it in shapes= or in model.profiles."
        )
    # onnx invents names for the sizes that it cannot follow, and users could not know those.
    sizes = [None] * (rank or 0) if shape is None else [None if "unk__" in str(size) else size for size in shape]
    old.name = editor.name(f"{name}_cut")
    editor.replace(old, new := ir.val(name, type=old.type, shape=ir.Shape(sizes)))
    return new


def remainder(model: ir.Model, cut: Sequence[str]) -> ir.Model | None:
    """Returns the model that makes the other outputs from these tensors, or None if none needs them."""
    rest = model.clone()
    graph, editor = rest.graph, Editor(rest)
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    others = [value for value in graph.outputs if value.name not in cut]
    graph.outputs.clear()
    graph.outputs.extend(others)
    new_inputs = []
    for name in (name for name in cut if values[name].producer()):
        old = values[name]
        old.name = editor.name(f"{name}_cut")
        new_inputs.append(ir.val(name, type=old.type, shape=old.shape))
        editor.replace(old, new_inputs[-1])
    prune(rest)
    read = [value for value in (*new_inputs, *graph.inputs) if value.uses()]
    graph.inputs.clear()
    graph.inputs.extend(read)
    return rest if any(value.uses() for value in new_inputs) else None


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
