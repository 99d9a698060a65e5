"""Gives a graph the inputs and outputs that the user asked for."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.info import Interface
from pipeline.core.units import format_shape
from pipeline.graph import edit
from pipeline.graph.edit import Editor, prune
from pipeline.graph.files import load
from pipeline.graph.files.declared_shapes import free_zeros
from pipeline.graph.interface import cutting, free_batch, output_selection


def adapt(model: ir.Model, requested: Interface) -> ir.Model:
    """Returns the model with this interface, whose outputs have no wildcards. `model` is edited."""
    model = fix_inputs(model, requested)
    if requested.outputs:
        if inner := set(requested.outputs) - {value.name for value in model.graph.outputs}:
            cutting.declare_shapes(model, inner)
        model = edit.expose(model, output_selection.expand(model, requested.outputs))
        if requested.inputs:  # fewer outputs may need fewer of the file's inputs
            cutting.start_from(model, requested.inputs)
    if not requested.in_parts:
        output_selection.drop_unread_non_numeric(model)
    output_selection.check_inputs(model, takes_strings=requested.in_parts)
    if not requested.in_parts:
        output_selection.check_outputs(model)
    for index, value in enumerate(model.graph.outputs):
        if value.is_graph_input():  # TensorRT would rename the input
            editor = Editor(model)
            copy = model.graph.outputs[index] = editor.add("Identity", [value], model.graph)
            copy.name, copy.shape = editor.name(f"{value.name}_out"), value.shape
    return model


def fix_inputs(model: ir.Model, requested: Interface) -> ir.Model:
    """Applies the changes to the inputs: unknown sizes, constants, a cut and a freed batch."""
    if requested.free_zeros or requested.free_batch:
        free_zeros([*model.graph.inputs, *model.graph.outputs])
    if requested.constants:
        from pipeline.graph import lowering

        for name, data in constants(model, requested).items():
            editor, old = Editor(model), next(value for value in model.graph.inputs if value.name == name)
            editor.replace(old, editor.constant(data, f"{name}_fixed"))
            model.graph.inputs.remove(old)
        lowering.fold_branches(model)
        prune(model)
    if requested.inputs:
        cutting.start_from(model, requested.inputs)
    if requested.free_batch:
        free_batch.free(model, load.describe(model).inputs)
    return model


def constants(model: ir.Model, requested: Interface) -> dict[str, np.ndarray]:
    """Returns `model.constants` as arrays of the inputs' types."""
    inputs = {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}
    for name in requested.constants.keys() - inputs:
        raise InputError(f"model.constants: the model has no input '{name}'.", choices(name, inputs))
    if len(requested.constants) == len(inputs):
        raise InputError("model.constants fixes every input.", "leave at least one for the engine to take.")
    return {name: _as_input(value, inputs[name]) for name, value in requested.constants.items()}


def _as_input(setting: object, value: ir.Value) -> np.ndarray:
    """Converts a value of `model.constants` to its input's type. One number fills a fixed shape."""
    if not (value.dtype and output_selection.is_numeric(value)):
        raise InputError(f"model.constants: input '{value.name}' is not a numeric tensor.", "leave it out.")
    shape, dtype = load.dimensions(value), value.dtype.numpy()
    fix = f"give {dtype.name} values of shape {format_shape(shape)}, or one for all of them."
    try:
        data = np.asarray(setting)
        data = np.full([size if isinstance(size, int) else 1 for size in shape], data) if data.size == 1 else data
        with np.errstate(all="raise"):
            typed = data.astype(dtype)
    except (ValueError, FloatingPointError, OverflowError) as error:
        raise InputError(f"model.constants: the value of '{value.name}' is not valid: {error}.", fix) from error
    fits = data.ndim == len(shape) and all(isinstance(n, str) or n == m for n, m in zip(shape, data.shape, strict=True))
    if not fits or (not value.dtype.is_floating_point() and not np.array_equal(typed, data)):
        raise InputError(f"model.constants: {str(setting)[:80]} does not fit input '{value.name}'.", fix)
    return typed
