"""Traces a loaded model with `torch.export`, and writes it as ONNX."""

from __future__ import annotations

import logging
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from pipeline.core.errors import InputError, VerificationError, choices
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import CORNERS, Point, Profile
from pipeline.core.units import format_shape
from pipeline.graph.edit import all_values
from pipeline.graph.files.load import INLINE_LIMIT_BYTES
from pipeline.sources.checkpoints.comparison import run_checkpoint
from pipeline.sources.checkpoints.torch_model import TorchModel
from pipeline.sources.checkpoints.worker import ExportSpec, first_line

OPSET = 18
Axes = dict[str, dict[int, str]]
log = logging.getLogger(__name__)


class _Flattened(torch.nn.Module):
    """Takes and returns plain tuples of tensors, as an ONNX graph does."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        self.model, self._run, self._names = model.module, model.run, list(model.shapes)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._run(dict(zip(self._names, inputs, strict=True))).values())


def export(model: TorchModel, spec: ExportSpec, path: Path) -> tuple[TensorInfo, ...]:
    """Writes the graph, and returns its inputs."""
    point, axes = (model.shapes, model.dynamic_axes) if model.program else _shapes_to_trace(model, spec.profiles)
    output_names = list(run_checkpoint(model, point)[1])
    try:
        program = model.program or _traced(model, point, axes)
        exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False)
    except Exception as error:
        log.info("The export failed", exc_info=True)
        raise _export_error(error, spec.checkpoint.name) from error
    assert exported
    onnx_model = ClearMetadataAndDocStringPass()(exported.model).model  # they hold this host's paths
    _name_tensors(onnx_model, list(point), output_names)
    _name_dimensions(onnx_model, axes)
    onnx_model.metadata_props.update(model.metadata)
    weights_bytes = sum(value.const_value.nbytes for value in onnx_model.graph.initializers.values())
    ir.save(onnx_model, path, external_data=f"{path.name}.data" if weights_bytes > INLINE_LIMIT_BYTES else None)
    return tuple(
        TensorInfo(
            value.name,
            value.dtype.numpy().name,
            tuple(size if isinstance(size, int) else str(size.value) for size in value.shape),
        )
        for value in onnx_model.graph.inputs
    )


def _shapes_to_trace(model: TorchModel, profiles: Sequence[Profile]) -> tuple[Point, Axes]:
    """Returns the shapes to trace at, and the dynamic axes: the model's own, and those that the user's shapes vary."""
    if unknown := sorted({name for profile in profiles for name in profile} - model.shapes.keys()):
        raise InputError(f"the model has no input '{unknown[0]}'.", choices(unknown[0], model.shapes))
    point, axes = {}, {name: dict(model.dynamic_axes.get(name, {})) for name in model.shapes}
    for name, example in model.shapes.items():
        asked = [getattr(profile[name], which) for profile in profiles if name in profile for which in CORNERS]
        if misfit := [shape for shape in asked if len(shape) != len(example)]:
            raise InputError(
                f"{format_shape(misfit[0])} does not fit input '{name}', whose example is {format_shape(example)}.",
                f"give {len(example)} sizes.",
            )
        shape = list(example)
        for axis, sizes in enumerate(zip(*asked, strict=True)):
            if axis not in axes[name]:
                shape[axis] = sizes[1] if sizes[1] > 1 else max(sizes)  # the first opt
                if len(set(sizes)) > 1:
                    axes[name][axis] = f"{name}_{axis}"
        # torch.export takes a size of 1 for a constant.
        point[name] = tuple(max(size, 2) if axis in axes[name] else size for axis, size in enumerate(shape))
    return point, axes


def _traced(model: TorchModel, point: Point, axes: Axes) -> torch.export.ExportedProgram:
    inputs = model.make_inputs(point)
    dynamic = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in point)
    with torch.no_grad():
        return torch.export.export(
            _Flattened(model).eval(), tuple(inputs[name] for name in point), dynamic_shapes=(dynamic,), strict=False
        )


def _name_tensors(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Names the graph's inputs and outputs, and moves aside any inner tensor that has one of those names."""
    graph = model.graph
    if len(graph.outputs) != len(outputs):
        raise InputError("the model returns values that are not tensors.", "return only tensors.")
    for value in list(all_values(graph)):
        if value.name in (*inputs, *outputs):
            value.name = f"{value.name}.inner"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name


def _name_dimensions(model: ir.Model, axes: Axes) -> None:
    """Gives the exporter's symbols the names of their axes, or raises an error for an axis that tracing froze."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        assert value.shape is not None
        for axis, name in axes.get(str(value.name), {}).items():
            if isinstance(size := value.shape[axis], int):
                raise VerificationError(
                    f"tracing froze axis {axis} ('{name}') of input '{value.name}' at {size}, but it has to vary.",
                    "in the model's code, look for int(), len(), a loop or a constant that stands for that size. "
                    "Or give the input one fixed shape with shapes=.",
                )
            names.setdefault(str(size.value), name)
    for value in all_values(model.graph):
        if value.shape is not None:
            value.shape = ir.Shape(
                [
                    size
                    if isinstance(size, int) or size.value is None
                    else re.sub(r"\w+", lambda symbol: names.get(symbol[0], symbol[0]), size.value)
                    for size in value.shape
                ]
            )


def _export_error(error: BaseException, name: str) -> InputError:
    """Words the exporter's failure by its root cause, with the operator or the line of the model's code."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    if operator := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", " ".join(map(str, causes))):
        return InputError(
            f"'{name}' cannot be exported: the operator {operator[1]} has no ONNX form.",
            "compute that step with other operators, or outside the model.",
        )
    libraries = (Path(torch.__file__).parent, Path(__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(causes[-1].__traceback__)
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
    if "DataDependent" in type(causes[-1]).__name__:
        return InputError(
            f"'{name}' cannot be exported: a branch or a size{place} depends on a tensor's values.",
            "write it with torch.where or torch.cond.",
        )
    return InputError(f"'{name}' cannot be exported{place}: {first_line(causes[-1])}.", "the log has the traceback.")
