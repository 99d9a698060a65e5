"""Finds what a model's file holds, and what TensorRT's parser and the profiles' shapes make of it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Interface, ModelInfo
from pipeline.core.units import format_shape
from pipeline.job_context import JobContext
from pipeline.sources.source_model import OnnxFile, SourceModel
from pipeline.trt import library
from pipeline.trt.environment import Backend

REMAINDER = "remainder.onnx"


@dataclass(frozen=True)
class ParserIdentity:
    """Identifies the parser that is asked about a model."""

    backend: Backend
    plugins: tuple[str, ...]  # their checksums


@dataclass(frozen=True)
class InspectionSpec:
    """Holds everything that an inspection depends on."""

    file: OnnxFile
    interface: Interface
    parser: ParserIdentity | None  # None where it cannot be asked


@dataclass(frozen=True)
class Inspection:
    """Describes a model with the interface that was asked for, and says whether the parser takes it."""

    info: ModelInfo
    accepted: bool  # by TensorRT as it is. If not, which inputs are shape tensors is not known yet
    outputs: tuple[str, ...] = ()  # those that were asked for, with wildcards expanded


def inspect(spec: InspectionSpec, context: JobContext) -> Inspection:
    """Reads the model and asks the parser about it, unless the store has the answer."""
    return keys.get_or_create(context.store, "models", spec, Inspection, lambda folder: _inspect(spec, context)).value


def _inspect(spec: InspectionSpec, context: JobContext) -> Inspection:
    if spec.parser:
        context.child.post(library.load, context.target(gpu=False))  # loads while we read the model
    from pipeline.graph import lowering, noise
    from pipeline.graph.analysis import branch_inputs, input_ranges
    from pipeline.graph.edit import all_nodes
    from pipeline.graph.files import load, normalize
    from pipeline.graph.interface import adapting, output_selection
    from pipeline.sources import refusals

    context.progress("reading the model", 0, None)
    saved = load.load(spec.file.path)
    info, complaint = load.describe(saved), load.complaint(saved)
    returned = [
        str(value.name) for value in saved.graph.outputs if value.is_graph_input() and not value.is_initializer()
    ]
    spec.file.loaded[:] = [normalize.normalize(saved)]
    selected = output_selection.expand(saved, spec.interface.outputs)
    if spec.interface.in_parts:
        selected = output_selection.comparable(saved, selected)
    model = adapting.adapt(spec.file.copy(), dataclasses.replace(spec.interface, outputs=selected))
    taken = {*(value.name for value in model.graph.inputs), *spec.interface.constants}
    adapted, asked = load.describe(model), selected or [tensor.name for tensor in info.outputs]
    outputs = {tensor.name: tensor for tensor in info.outputs} | dict(zip(asked, adapted.outputs, strict=True))
    claimed = lowering.is_claimed(model)
    parsed = refusals.ask(model, context) if spec.parser and not claimed else None
    deciding = {name for setting in branch_inputs.settings(model) for name in setting}
    inputs = [
        dataclasses.replace(
            input_ranges.with_domain(model, tensor),
            is_shape_tensor=parsed is not None and tensor.name in parsed.shape_tensors,
            unread=not value.uses(),
            picks_branch=tensor.name in deciding,
        )
        for tensor, value in zip(adapted.inputs, model.graph.inputs, strict=True)
    ]
    info = dataclasses.replace(
        info,
        inputs=tuple(inputs),
        outputs=tuple(outputs.values()),
        renamed={name: outputs[name].name for name in returned if outputs[name].name != name},
        dropped=tuple(tensor.name for tensor in info.inputs if tensor.name not in taken),
        has_if=any(node.op_type == "If" for node in all_nodes(model.graph)),
        draws_noise=noise.draws_noise(model),
        warnings=(f"onnx's checker objects to this model: {complaint}",) if complaint else (),
    )
    return Inspection(info, not claimed and not (parsed and parsed.refusals), selected)


@dataclass(frozen=True)
class _RemainderSpec:
    file: OnnxFile
    interface: Interface


def remainder(source: SourceModel, context: JobContext) -> list[Path]:
    """Returns the files of the model that finishes the job, where the engine's outputs are inner tensors."""

    def make(folder: Path) -> _Nothing:
        from pipeline.graph.files import load
        from pipeline.graph.interface import adapting, cutting

        model = adapting.fix_inputs(source.file.copy(), source.interface)
        if inner := set(source.interface.outputs) - {value.name for value in model.graph.outputs}:
            cutting.declare_shapes(model, inner)
            if rest := cutting.remainder(model, source.interface.outputs):
                load.save(rest, folder / REMAINDER)
        return _Nothing()

    if not source.interface.outputs or source.interface.in_parts:
        return []
    entry = keys.get_or_create(
        context.store, "lowered", _RemainderSpec(source.file, source.interface), _Nothing, make
    ).entry
    return [entry.folder / name for name in entry.manifest["files"]]


@dataclass(frozen=True)
class _Nothing:
    pass


@dataclass(frozen=True)
class _Activations:
    peak_bytes: int


def peak_bytes(source: SourceModel, context: JobContext) -> int:
    """Returns the most memory that activations take.

    Finding it follows each corner of the profiles through the graph.
    """
    return keys.get_or_create(
        context.store, "shapes", source, _Activations, lambda folder: _follow(source)
    ).value.peak_bytes


def _follow(source: SourceModel) -> _Activations:
    from pipeline.graph.analysis import cost, static_shapes

    model, peak = source.graph(), 0
    for point in shapes.all_corners(source.profiles):
        try:
            peak = max(peak, cost.peak_bytes(model, static_shapes.propagate(model, point, source.shape_tensors)))
        except static_shapes.ReshapeError as error:
            size = shapes.batch_size(source.info.inputs, point)
            fixed_batch = size > 1 and math.prod(error.source) == size * math.prod(error.result)
            offer = "add model.free_batch=true, " if fixed_batch and not source.interface.free_batch else ""
            raise InputError(
                f"the {'batch' if fixed_batch else 'size'} is fixed inside the graph: at {shapes.describe(point)}, "
                f"Reshape '{error.node}' would turn {format_shape(error.source)} into {format_shape(error.result)}.",
                f"{offer}export the model with -1 for that dimension in the Reshape, or keep to the size that it was "
                "exported with.",
            ) from None
    return _Activations(peak)
