"""Words the error for a model that needs shapes, with an override that has been tried. Importing this loads onnx."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.overrides import override
from pipeline.core.signature.info import UNNAMED, TensorInfo
from pipeline.core.signature.shapes import MOST_LISTED, MissingShapesError
from pipeline.core.system import shell_quote
from pipeline.core.units import format_shape
from pipeline.graph.execution import working_shapes


def with_offer(error: MissingShapesError, model: ir.Model) -> InputError:
    """Returns the error with shapes at which the model runs, or as it is if none were found."""
    proposal = working_shapes.find(model, error.inputs, error.known)
    if proposal is None:
        return error
    open_inputs = [tensor for tensor in error.inputs if tensor.dynamic or tensor.is_shape_tensor]
    by_name = [tensor for tensor in open_inputs if not tensor.is_shape_tensor and UNNAMED not in tensor.shape]
    setting: object
    if by_name and (len(open_inputs) > MOST_LISTED or proposal.sums):
        listed = {
            tensor.name: format_shape(proposal.point[tensor.name]) for tensor in open_inputs if tensor not in by_name
        }
        setting = {"dims": _dims(by_name, proposal), **listed}
    else:
        entries = [f"{tensor.name}:{format_shape(proposal.point[tensor.name])}" for tensor in open_inputs]
        setting = entries[0] if len(entries) == 1 else entries
    return InputError(error.message, error.fix_with(shell_quote(override("shapes", setting))))


def _dims(inputs: list[TensorInfo], proposal: working_shapes.ShapeProposal) -> dict[str, int | str]:
    labels = dict.fromkeys(size for tensor in inputs for size in tensor.shape if isinstance(size, str))
    sums = {label: text for label, text in proposal.sums.items() if set(text.split(" + ")) <= set(labels)}
    return {label: sums.get(label, proposal.sizes[label]) for label in labels if sums.get(label) != label}
