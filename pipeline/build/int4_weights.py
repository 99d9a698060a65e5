"""Carries out precision=int4: chooses each weight matrix's width, and rounds it. Importing this loads onnx."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.build import calibration
from pipeline.build.graph_spec import GraphSpec
from pipeline.cache import keys
from pipeline.graph.precision import block_rounding, input_moments, mixed, weight_only
from pipeline.graph.precision.block_rounding import RoundedMatrix
from pipeline.graph.precision.weight_only import WeightMatrix
from pipeline.job_context import JobContext


def quantize(model: ir.Model, spec: GraphSpec, pinned: Collection[ir.Node], context: JobContext) -> tuple[str, ...]:
    """Quantizes the model's weights in place, and names the nodes that read them.

    Weights that several nodes share get the most bits that any of them asks for.
    """
    assert spec.int4
    unquantized = {*pinned, *mixed.named(model, spec.skip_nodes, "calibration.skip_nodes")}
    eight_bit = set(mixed.named(model, spec.int4.int8_nodes, "calibration.int8_nodes"))
    matrices = [matrix for matrix in weight_only.find(model) if unquantized.isdisjoint(matrix.readers)]
    rounded = in_4_bits(model, [matrix for matrix in matrices if eight_bit.isdisjoint(matrix.readers)], spec, context)
    rounded |= {matrix: block_rounding.to_int8(matrix.array()) for matrix in matrices if matrix not in rounded}
    weight_only.store(model, {matrix: rounded[matrix] for matrix in matrices})
    return tuple(str(node.name) for matrix in matrices for node in matrix.readers)


def in_4_bits(
    model: ir.Model, matrices: Sequence[WeightMatrix], spec: GraphSpec, context: JobContext
) -> dict[WeightMatrix, RoundedMatrix]:
    """Rounds these matrices of the float model. The job keeps the results, as each trial of a search needs them."""
    assert spec.int4
    block_size, data = spec.int4.block_size, spec.int4.data
    known = context.rounded_weights.setdefault(keys.key_of((spec.base, block_size, data)), {})
    missing = [matrix for matrix in matrices if matrix.name not in known]
    measured: Iterable[tuple[WeightMatrix, np.ndarray | None]] = ((matrix, None) for matrix in missing)
    if data and missing:
        context.progress("calibrating", 0, None)
        batches = functools.partial(calibration.read_batches, spec.source, data, context.warn)
        measured = input_moments.measure(model, missing, batches)
    for done, (matrix, moments) in enumerate(measured):
        context.progress("rounding weights to 4 bits", done, len(missing))
        known[matrix.name] = block_rounding.to_int4(matrix.array(), block_size, moments)
    return {matrix: known[matrix.name] for matrix in matrices}
