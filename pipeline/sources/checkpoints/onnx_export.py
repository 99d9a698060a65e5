"""Traces a loaded model with `torch.export`, and writes it as ONNX."""

from __future__ import annotations

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import CORNERS, Point, Profile
from pipeline.core.units import format_shape
from pipeline.graph.edit import all_values
from pipeline.graph.files.load import INLINE_LIMIT_BYTES
from pipeline.graph.files.tensors import all_tensors
from pipeline.sources.checkpoints import guards
from pipeline.sources.checkpoints.comparison import run_checkpoint
from pipeline.sources.checkpoints.failures import first_line
from pipeline.sources.checkpoints.specs import ExportedGraph, ExportSpec
from pipeline.sources.checkpoints.torch_model import TorchModel

OPSET = 18
_LOWEST = float(np.finfo(np.float32).min)
_MASKED_SCORE = -4096
Axes = dict[str, dict[int, str]]
log = logging.getLogger(__name__)


class _Flattened(torch.nn.Module):
    """Takes and returns plain tuples of tensors, as an ONNX graph does."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        self.model, self._run, self._names = model.module, model.run, list(model.shapes)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._run(dict(zip(self._names, inputs, strict=True))).values())


def export(model: TorchModel, spec: ExportSpec, path: Path, *, strict: bool = False) -> ExportedGraph:
    """Writes the graph, and describes it. With `strict`, TorchDynamo traces it."""
    point, axes = (model.shapes, model.dynamic_axes) if model.program else _shapes_to_trace(model, spec.profiles)
    output_names = list(run_checkpoint(model, point)[1])
    with _export_errors(spec.checkpoint.name):
        program = model.program or _traced(model, point, axes, strict=strict)
    doubtful = {} if model.program else guards.doubtful_sizes(program, point, axes)
    with _export_errors(spec.checkpoint.name):
        exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False)
    assert exported
    onnx_model = ClearMetadataAndDocStringPass()(exported.model).model  # they hold this host's paths
    _name_tensors(onnx_model, list(point), output_names)
    _name_dimensions(onnx_model, axes)
    if model.masks_only_padding:
        _fit_mask_to_fp16(onnx_model.graph)
    onnx_model.metadata_props.update(model.metadata)
    weights_bytes = sum(tensor.nbytes for tensor in all_tensors(onnx_model))
    ir.save(onnx_model, path, external_data=f"{path.name}.data" if weights_bytes > INLINE_LIMIT_BYTES else None)
    inputs = tuple(
        TensorInfo(
            str(value.name),
            (value.dtype or ir.DataType.FLOAT).numpy().name,
            tuple(size if isinstance(size, int) else str(size.value) for size in value.shape or ()),
        )
        for value in onnx_model.graph.inputs
    )
    return ExportedGraph(
        model=spec.checkpoint.name,
        inputs=inputs,
        settings=model.settings,
        notes=model.notes,
        dependencies=model.dependencies,
        doubtful_sizes=doubtful,
    )


def _fit_mask_to_fp16(graph: ir.Graph) -> None:
    """Replaces the lowest float in a padding mask by a value that fp16 holds, which softmax also turns into zero.

    Otherwise every attention would have to stay in fp32, where TensorRT does not fuse it.
    """
    for value in graph.initializers.values():
        constant, users = value.const_value, {node.op_type for node in value.consumers()}
        is_mask = users <= {"Where", "Mul"}
        if is_mask and constant is not None and constant.size == 1 and constant.numpy().item() == _LOWEST:
            value.const_value = ir.tensor(np.full_like(constant.numpy(), _MASKED_SCORE), name=value.name)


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


def _traced(model: TorchModel, point: Point, axes: Axes, *, strict: bool) -> torch.export.ExportedProgram:
    inputs = model.make_inputs(point)
    dynamic = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in point)
    with torch.no_grad():
        return torch.export.export(
            _Flattened(model).eval(), tuple(inputs[name] for name in point), dynamic_shapes=(dynamic,), strict=strict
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
    """Gives the exporter's symbols the names of their axes."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        assert value.shape is not None
        for axis, name in axes.get(str(value.name), {}).items():
            if not isinstance(size := value.shape[axis], int):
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


@contextlib.contextmanager
def _export_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.info("The export failed", exc_info=True)
        raise _export_error(error, name) from error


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
