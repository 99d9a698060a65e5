"""Replaces an operator by the function of simpler ones that ONNX defines it as."""

from __future__ import annotations

import onnx
import onnx.inliner
import onnx_ir as ir

from pipeline.graph.lowering.rule import ANY, LoweringContext, LoweringRule, Results

_DOMAIN = "lowering"


def _typed(ctx: LoweringContext, value: ir.Value | None) -> bytes:
    proto = onnx.TypeProto()
    if value is not None:
        proto = onnx.helper.make_tensor_type_proto(int(ctx.dtype(value)), ctx.analysis.shape(value))
    return proto.SerializeToString()


def _function(ctx: LoweringContext, call: onnx.NodeProto) -> onnx.FunctionProto | None:
    opset = ctx.opsets.get(call.domain, 1)
    if not onnx.defs.has(call.op_type, opset, call.domain):
        return None
    schema = onnx.defs.get_schema(call.op_type, opset, call.domain)
    for name, formal in schema.attributes.items():
        if formal.default_value.name and name not in ctx.node.attributes:
            call.attribute.append(formal.default_value)
    plain, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not (versions := sorted([*plain, *dependent])):
        return None
    version = max((since for since in versions if since <= opset), default=versions[0])
    if version in plain:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [_typed(ctx, value) for value in ctx.node.inputs]
        data = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(data) if data else None


def _expand(ctx: LoweringContext) -> Results:
    if ctx.node.op_type == "Range":  # its body is a loop of unknown length, which is harder still
        return None
    call = ir.serde.serialize_node(ctx.node)
    call.input[:] = [f"input_{index}" if name else "" for index, name in enumerate(call.input)]
    call.output[:] = [f"output_{index}" if name else "" for index, name in enumerate(call.output)]
    if (function := _function(ctx, call)) is None:
        return None
    function.domain = call.domain = _DOMAIN
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side if name] for side in (call.input, call.output))
    model = onnx.helper.make_model(
        onnx.helper.make_graph([call], "call", inputs, outputs),
        functions=[function],
        opset_imports=[*function.opset_import, onnx.helper.make_opsetid(_DOMAIN, 1)],
    )
    body = ir.serde.deserialize_graph(onnx.inliner.inline_local_functions(model).graph)
    results = iter(ctx.inline(body, [value for value in ctx.node.inputs if value is not None]))
    return [next(results) if name else None for name in call.output]


RULE = LoweringRule("function_body", "ONNX's own definition of it", {ANY: _expand})
