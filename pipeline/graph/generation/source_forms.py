"""Brings an exported decoder into the one form that tracing expects: no branches, and attention as plain operators."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.signature.info import Interface
from pipeline.core.signature.shapes import Point
from pipeline.graph import edit, lowering
from pipeline.graph.analysis.type_inference import is_standard
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.generation.source_interface import DecoderInputs, logits_of
from pipeline.graph.generation.tracing import CannotConvertError
from pipeline.graph.interface.adapting import fix_inputs

_OPSET = 24  # the first with TensorScatter
_SET_ASIDE = "set.aside"
_FUSED_ATTENTIONS = ("Attention", "MultiHeadAttention")


def at_cache_opset(model: ir.Model) -> ir.Model:
    """Returns a copy of the model at an opset that has an operator for updating a cache."""
    model = model.clone()
    # onnxruntime's exporters put operators of their own in the standard domain, where onnx refuses to upgrade them.
    for node in edit.all_nodes(model.graph):
        if not node.domain and not is_standard(node, model.opset_imports):
            node.domain = _SET_ASIDE
            model.opset_imports[_SET_ASIDE] = 1
    model = at_opset(model, _OPSET, "a fixed-size cache")
    for node in edit.all_nodes(model.graph):
        node.domain = "" if node.domain == _SET_ASIDE else node.domain
    model.opset_imports.pop(_SET_ASIDE, None)
    return model


def logits_alone(decoder: ir.Model, inputs: DecoderInputs) -> ir.Model:
    """Returns a copy that computes only the logits.

    Of a merged decoder it keeps the branch with no cache, since only that one masks a prompt and reads the encoder.
    """
    model = edit.expose(decoder, [logits_of([str(value.name) for value in decoder.graph.outputs])])
    if switch := inputs.use_cache_branch:
        model = fix_inputs(model, Interface(constants={switch.name: False}))
    if rounding := next((node for node in model.graph if node.op_type.startswith("DynamicQuantize")), None):
        raise CannotConvertError(
            rounding,
            "rounds each token by the range of all the tokens in a call",
            "give the file that is not quantized, and set precision=int4 or precision=int8.",
        )
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    model.graph.outputs[0].shape = None
    return at_cache_opset(model)


def with_plain_attention(model: ir.Model, points: Sequence[Point]) -> ir.Model:
    """Replaces each attention operator that has no cache of its own by products and a softmax."""

    def fused(candidate: ir.Model) -> list[str]:
        return [str(node.name) for node in candidate.graph if node.op_type in _FUSED_ATTENTIONS]

    if not fused(model):
        return model
    result = lowering.lower(model, points, frozenset(), fused)
    for refused in result.remaining:
        node = next(node for node in result.model.graph if node.name == refused.refused_as)
        raise CannotConvertError(node, f"cannot be written as plain operators: {refused.reason}")
    return result.model
