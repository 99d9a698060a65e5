"""Brings a model into the one form that the other passes expect, without changing what it computes.

That form has no local functions, unique names, constants as initializers of the main graph, and typed values.
onnx-ir's passes for names and constants would give other names and another order, and so other keys to stored engines.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.core.errors import InputError
from pipeline.core.signature.info import UNNAMED
from pipeline.graph.analysis.type_inference import holds_map, infer_missing_types, is_standard
from pipeline.graph.edit import (
    KEEP_FP32,
    NOISE_NAME,
    STANDS_FOR,
    Editor,
    all_graphs,
    all_nodes,
    all_values,
    prune,
    set_attribute,
    skeleton,
    subgraphs,
)
from pipeline.graph.files import large_files, load
from pipeline.graph.files.declared_shapes import free_zeros

log = logging.getLogger(__name__)


def load_normalized(path: Path) -> ir.Model:
    """Reads a model and normalizes it."""
    return normalize(load.load(path))


def normalize(model: ir.Model) -> ir.Model:
    """Normalizes the model in place, and returns it."""
    graph = model.graph
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 4)  # older versions want weights listed as inputs
    try:
        if model.functions:
            passes.InlinePass()(model)
        graph.sort()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"the graph is not valid: {error}", "export the model again.") from error
    _name_everything(model)
    _gather_constants(model)
    large_files.map_only_while_used(model)
    _free_dimensions(model)
    prune(model)
    infer_types(model)
    for node in all_nodes(graph):
        if node.op_type == "CastLike" and (like := node.inputs[1]) and like.dtype:
            node.op_type = "Cast"
            node.resize_inputs(1)
            set_attribute(node, "to", int(like.dtype))
    return model


def _name_everything(model: ir.Model) -> None:
    editor = Editor(model)
    seen: set[str | None] = set()
    for index, node in enumerate(all_nodes(model.graph)):
        if not node.name or node.name in seen:
            node.name = editor.name(f"{node.op_type}_{index}")
        seen.add(node.name)
    interface = {*model.graph.inputs, *model.graph.outputs}
    seen = {value.name for value in interface}
    for value in list(all_values(model.graph)):
        if value.name and value not in interface and value.name in seen:
            value.name = editor.name(value.name)
        seen.add(value.name)


def _gather_constants(model: ir.Model) -> None:
    editor = Editor(model)
    for graph in all_graphs(model.graph):
        constants = (
            [] if graph is model.graph else [(value, value.const_value) for value in graph.initializers.values()]
        )
        for node in graph:
            if node.op_type == "Constant":
                constants.append((node.outputs[0], ir.convenience.get_const_tensor(node.outputs[0])))
        for value, tensor in constants:
            assert tensor is not None
            name, is_output = value.name, value.is_graph_output()
            editor.replace(value, gathered := editor.constant(tensor, f"{name}_const"))
            if not is_output:  # messages name constants, and users look for those names in their own file
                value.name = editor.name(f"{name}_unused")
                gathered.name = name
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        value.type, value.shape = ir.TensorType(value.const_value.dtype), ir.Shape(value.const_value.shape.numpy())


def _free_dimensions(model: ir.Model) -> None:
    loose = load.loose_names(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([None if size == UNNAMED else size for size in load.dimensions(value, loose)])
    if not any(0 in (value.shape or ()) for value in model.graph.inputs):
        free_zeros(model.graph.outputs)  # exporters write 0 for an output's size that they do not know


def _typed(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from graph.value_info
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from (*attribute.g.input, *attribute.g.output, *_typed(attribute.g))


def infer_types(model: ir.Model) -> None:
    """Give every value its element type. Declared types are trusted only for operators that onnx does not know."""
    inner = {value.name: value for node in all_nodes(model.graph) for value in node.outputs}
    for value in inner.values():
        producer = value.producer()
        if producer and not value.is_graph_output():
            value.shape = None
            if is_standard(producer, model.opset_imports):
                value.type = None
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton(model))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        log.info("Type inference stopped: %s", error)
        return
    values = {value.name: value for value in all_values(model.graph)}
    for typed in _typed(inferred.graph):
        if typed.name in values and values[typed.name].type is None and not holds_map(typed.type):
            values[typed.name].type = ir.serde.deserialize_type_proto_for_type(typed.type)
    _infer_the_rest(model.graph, model.opset_imports)


def _infer_the_rest(graph: ir.Graph, opsets: dict[str, int]) -> None:
    """Infers the missing types node by node.

    onnx stops at an operator that it does not know, and leaves everything after it without a type.
    """
    for node in graph:
        for body in subgraphs(node):
            _copy_types(reversed(body.inputs), reversed(node.inputs))
            _infer_the_rest(body, opsets)
            _copy_types(reversed(node.outputs), reversed(body.outputs))
        if not subgraphs(node):
            infer_missing_types(node, opsets)


def _copy_types(targets: Iterable[ir.Value], sources: Iterable[ir.Value | None]) -> None:
    for target, source in zip(targets, sources, strict=False):
        if target.type is None and source is not None:
            target.type = source.type


def at_opset(model: ir.Model, opset: int, purpose: str) -> ir.Model:
    """Returns the model at this opset or a later one."""
    current = model.opset_imports.get("", 0)
    if current >= opset:
        return model

    def refusal(reason: object) -> InputError:
        return InputError(
            f"{purpose} needs opset {opset}, and this opset {current} model cannot be upgraded: {reason}",
            f"export the model at opset {opset} or later.",
        )

    if current < 9 and any(node.op_type == "Scan" for node in all_nodes(model.graph)):
        raise refusal("its Scan would lose the batch dimension.")
    try:
        proto = onnx.version_converter.convert_version(skeleton(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise refusal(error) from error
    upgraded = ir.serde.deserialize_model(proto)
    upgraded.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
    for value in upgraded.graph.inputs:
        if (weight := model.graph.initializers.get(str(value.name))) is not None:
            value.const_value = weight.const_value
            upgraded.graph.register_initializer(value)
    ours = {KEEP_FP32, NOISE_NAME, STANDS_FOR}
    notes = {node.name: node.metadata_props for node in all_nodes(model.graph) if ours & node.metadata_props.keys()}
    for node in all_nodes(upgraded.graph):
        node.metadata_props.update(notes.get(node.name, {}))
    return normalize(upgraded)
