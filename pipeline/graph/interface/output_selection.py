"""Reads `model.outputs`, and refuses inputs and outputs that no engine can have."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core import wildcards
from pipeline.core.errors import GraphRefusedError, InputError, choices
from pipeline.core.overrides import override
from pipeline.core.system import shell_quote
from pipeline.graph import edit
from pipeline.graph.edit import DT


def expand(model: ir.Model, patterns: Sequence[str]) -> tuple[str, ...]:
    """Returns the tensors that these names and wildcards select, each once.

    A wildcard selects among the model's outputs, and among its inner tensors only if it matches no output.
    """
    outputs = [str(value.name) for value in model.graph.outputs]
    inner = [str(value.name) for node in model.graph for value in node.outputs if isinstance(value.type, ir.TensorType)]
    selected: list[str] = []
    for pattern in patterns:
        if pattern in outputs or pattern in inner:
            selected.append(pattern)
        elif matches := wildcards.matching(pattern, outputs) or wildcards.matching(pattern, inner):
            selected += matches
        else:
            close = choices(pattern, inner).partition("use one of")[0]
            raise InputError(
                f"model.outputs: the model has no output '{pattern}'.",
                f"{close}name an inner tensor, or one of: {', '.join(outputs)}.",
            )
    return tuple(dict.fromkeys(selected))


def is_numeric(value: ir.Value) -> bool:
    """Tells whether a value is a tensor of numbers or booleans."""
    return isinstance(value.type, ir.TensorType) and value.dtype not in (DT.STRING, DT.UNDEFINED)


def drop_unread_non_numeric(model: ir.Model) -> None:
    """Removes the inputs that are no numeric tensors and that nothing reads, such as a key that is only passed on."""
    for value in list(model.graph.inputs):
        if not (is_numeric(value) or value.uses() or value.is_graph_output()):
            model.graph.inputs.remove(value)


def comparable(model: ir.Model, selected: Sequence[str]) -> tuple[str, ...]:
    """Returns the outputs that a check can compare. As in `selected`, none stands for all the model's own.

    A string, a sequence or a map is stood in for by the numeric tensors that it is made from.
    """
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    outputs = [values[name] for name in selected] or list(model.graph.outputs)
    if not (pending := [value for value in outputs if not is_numeric(value)]):
        return tuple(selected)
    numeric, seen = [value for value in outputs if is_numeric(value)], set(pending)
    while pending:
        producer = pending.pop().producer()
        for value in (value for value in (producer.inputs if producer else ()) if value and value not in seen):
            seen.add(value)
            if not is_numeric(value):
                pending.append(value)
            elif value.producer():
                numeric.append(value)
    if not numeric:
        raise InputError(
            "the model's outputs are made from no computed tensor of numbers, so an engine has nothing to do.",
            "run it on onnxruntime alone.",
        )
    return tuple(dict.fromkeys(str(value.name) for value in numeric))


def check_inputs(model: ir.Model, *, takes_strings: bool) -> None:
    """Refuses an input that TensorRT cannot have, and offers the outputs that would build."""
    if not model.graph.inputs:
        raise InputError("the model has no numeric input.", "export it with tensor inputs.")
    for value in model.graph.inputs:
        holds_strings = isinstance(value.type, ir.TensorType) and value.dtype == DT.STRING
        if not (is_numeric(value) or (holds_strings and takes_strings)):
            fix = _offer(model, [output for output in model.graph.outputs if is_numeric(output)])
            raise GraphRefusedError(
                f"input '{value.name}' is not a numeric tensor.",
                f"{fix}export the model with tensor inputs.",
                ([str(node.name) for node in value.consumers()] or [str(value.name)]) if holds_strings else [],
            )
        if value.shape is None:
            raise InputError(f"input '{value.name}' has no declared rank.", "export the model with input shapes.")


def check_outputs(model: ir.Model) -> None:
    """Refuses an output that TensorRT cannot have, and offers the outputs that would build."""
    for value in model.graph.outputs:
        producer = value.producer()
        if producer and producer.op_type == "ZipMap" and (scores := producer.inputs[0]):
            raise GraphRefusedError(
                f"output '{value.name}' is a list of maps, made by a ZipMap, and an engine gives only tensors.",
                f"{_offer(model, [scores])}export the model with zipmap=False.",
                [str(producer.name)],
            )
    for value in model.graph.outputs:
        if value.dtype == DT.STRING:
            fix = _offer(model, [output for output in model.graph.outputs if is_numeric(output)])
            raise GraphRefusedError(
                f"output '{value.name}' holds strings, and an engine gives only numbers.",
                f"{fix}export the model with numeric outputs.",
                [str(node.name) for node in [value.producer()] if node],
            )


def _offer(model: ir.Model, candidates: Sequence[ir.Value]) -> str:
    """Returns the start of a fix that keeps those candidates that need only numeric inputs; empty if none does."""

    def needs_only_numbers(name: str) -> bool:
        return all(is_numeric(value) for value in edit.expose(model, [name]).graph.inputs if value.uses())

    names = [str(value.name) for value in candidates if needs_only_numbers(str(value.name))]
    return f"add {shell_quote(override('model.outputs', names))}, or " if names else ""
