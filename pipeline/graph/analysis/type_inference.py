"""Infers the types, and where possible the shapes, of one node's outputs.

onnx knows the standard operators. onnxruntime knows its own, such as com.microsoft's, and tells once it has loaded one.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir

Types = Mapping[str, onnx.TypeProto]
_STANDARD_ERRORS = (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def is_standard(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Tells whether the model's opset defines this node's operator.

    onnxruntime writes some operators into opsets that do not have them yet.
    """
    return not node.domain and onnx.defs.has(node.op_type, opsets.get("", 1))


def holds_map(declared: onnx.TypeProto) -> bool:
    """Tells whether this is a type that onnx-ir cannot read: a map, or a sequence of maps."""
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return holds_map(getattr(declared, kind).elem_type)
    return kind == "map_type"


def infer_missing_types(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Gives a type to each output that has none. That needs no sizes, so it works behind a data-dependent size too."""
    untyped = [value for value in node.outputs if value.name and value.type is None]
    if not untyped:
        return
    types: dict[str, onnx.TypeProto] = {}
    for value in filter(None, node.inputs):
        if value.type is None:
            return
        ir.serde.serialize_type_into(types.setdefault(str(value.name), onnx.TypeProto()), value.type)
    inferred = output_types(node, types, {}, opsets)
    for value in untyped:
        if value.name in inferred and not holds_map(inferred[str(value.name)]):
            value.type = ir.serde.deserialize_type_proto_for_type(inferred[str(value.name)])


def output_types(node: ir.Node, types: Types, data: Mapping[str, onnx.TensorProto], opsets: Mapping[str, int]) -> Types:
    """Returns the outputs' types by name, from the inputs' types and any of their values.

    What nobody can tell is left out.
    """
    proto = ir.serde.serialize_node(node)
    if node.domain.startswith("com.microsoft") or not (node.domain or is_standard(node, opsets)):
        return _of_contrib(proto, types, data, opsets)
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        return onnx.shape_inference.infer_node_outputs(schema, proto, dict(types), dict(data))
    except _STANDARD_ERRORS:
        return {}


def _of_contrib(
    node: onnx.NodeProto, types: Types, data: Mapping[str, onnx.TensorProto], opsets: Mapping[str, int]
) -> Types:
    """Asks onnxruntime for the output types of one of its own operators.

    The node is asked about under plain names, so that the like nodes of each layer share one answer.
    """
    inputs = {name: f"in{index}" for index, name in enumerate(node.input) if name}
    outputs = {name: f"out{index}" for index, name in enumerate(node.output) if name}
    alone = onnx.helper.make_node(
        node.op_type,
        [inputs.get(name, "") for name in node.input],
        [outputs.get(name, "") for name in node.output],
        domain=node.domain,
    )
    alone.attribute.extend(node.attribute)
    graph = onnx.GraphProto(name="alone", node=[alone], output=[{"name": name} for name in outputs.values()])
    for name, plain in inputs.items():
        if name in data and data[name].data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
            graph.initializer.add().CopyFrom(data[name])
            graph.initializer[-1].name = plain
        else:
            graph.input.add(name=plain, type=types[name])
    imports = [onnx.helper.make_opsetid(domain, opsets.get(domain, 1)) for domain in sorted({"", node.domain})]
    inferred = _ask_onnxruntime(onnx.helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString())
    return {name: inferred[plain] for name, plain in outputs.items() if plain in inferred}


@functools.lru_cache(maxsize=256)
def _ask_onnxruntime(model: bytes) -> Types:
    import onnxruntime as ort  # slow to import, and few graphs have such nodes

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        outputs = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]).get_outputs()
    except Exception:  # onnxruntime's exception types share no base of their own
        return {}
    return {
        # It gives an unknown rank as it gives a scalar, so neither is taken for a shape.
        output.name: onnx.helper.make_tensor_type_proto(
            int(ir.DataType[output.type[7:-1].upper()]), output.shape or None
        )
        for output in outputs
        if output.type.startswith("tensor(")
    }
