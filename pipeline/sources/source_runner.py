"""Runs the user's own file on the CPU, behind the interface that was asked of the engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from pipeline.core.signature import shapes
from pipeline.graph import edit
from pipeline.graph.execution import cpu
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.files import load
from pipeline.graph.files.declared_shapes import free_zeros
from pipeline.graph.interface import adapting, cutting, free_batch
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel


@contextlib.contextmanager
def open_source(source: SourceModel, context: JobContext) -> Iterator[cpu.CpuRunner]:
    """Opens the user's file without our edits: constants are fed to it, and a fixed batch is run in pieces."""
    if source.joined_from:
        with _open_in_turn(source) as runner:
            yield runner
        return
    requested, path = source.interface, source.file.path
    is_adapted = requested.outputs or requested.constants or requested.free_batch or source.info.dropped
    saved = source.file.copy() if is_adapted or requested.inputs else None
    if saved and (requested.free_zeros or requested.free_batch):
        free_zeros(saved.graph.inputs)
    fixed = adapting.constants(saved, requested) if saved and requested.constants else {}
    if saved and requested.inputs:
        cutting.start_from(saved, requested.inputs)
    cut = _cut(saved, source) if saved else None
    with cpu.open_model(cut) if cut else cpu.open_file(path) as runner:

        def run(feeds: Mapping[str, np.ndarray]) -> Arrays:
            results = runner({**feeds, **fixed})
            return {source.info.renamed.get(name, name): results[name] for name in requested.outputs or results}

        if saved and requested.free_batch:
            inputs = [tensor for tensor in load.describe(saved).inputs if tensor.name not in fixed]
            yield dataclasses.replace(
                runner, call=functools.partial(_in_pieces, run, source, *free_batch.saved_batch(inputs))
            )
        else:
            yield dataclasses.replace(runner, call=run)


@contextlib.contextmanager
def _open_in_turn(source: SourceModel) -> Iterator[cpu.CpuRunner]:
    """Opens the files of a chain, to run each on the model's inputs and the outputs of those before it."""
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(cpu.open_file(file.path)) for file in source.joined_from]

        def run(feeds: Mapping[str, np.ndarray]) -> Arrays:
            tensors = dict(feeds)
            for runner in runners:
                tensors |= runner(tensors)
            return {tensor.name: tensors[tensor.name] for tensor in source.info.outputs}

        yield cpu.CpuRunner(run)


def _cut(model: ir.Model, source: SourceModel) -> ir.Model | None:
    """Returns the part that makes the outputs that were asked for, or None where the whole file serves.

    It does not serve where the model is cut at inner tensors, or where it would read an input that the engine ignores.
    """
    names, declared = source.interface.outputs, [str(value.name) for value in model.graph.outputs]
    reads_more = bool(names) and any(tensor.unread for tensor in source.info.inputs)
    if set(names) <= set(declared) and not (reads_more or source.info.dropped or source.interface.inputs):
        return None
    part = edit.expose(model, names or declared)
    for value in [value for value in part.graph.inputs if value.name in source.info.dropped]:
        part.graph.inputs.remove(value)
    return part


def _in_pieces(
    run: cpu.Run, source: SourceModel, axes: dict[str, int], size: int, feeds: Mapping[str, np.ndarray]
) -> Arrays:
    count = next(feeds[name].shape[axis] for name, axis in axes.items())
    pieces = []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)  # the last sample fills up the last piece
        pieces.append(
            run({name: array.take(rows, axes[name]) if name in axes else array for name, array in feeds.items()})
        )
    joined = dict(pieces[0])
    for name, axis in shapes.batch_axes(source.info.outputs).items():
        if name in joined:
            whole = np.concatenate([piece[name] for piece in pieces], axis)
            joined[name] = whole.take(range(pieces[0][name].shape[axis] * count // size), axis)
    return joined
