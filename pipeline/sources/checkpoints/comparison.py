"""Compares an ONNX graph with the checkpoint that it was exported from, both in fp32 on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pipeline.core.errors import InputError, VerificationError
from pipeline.core.record.parse import CheckpointComparison
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Point
from pipeline.core.units import format_shape
from pipeline.graph.execution import cpu
from pipeline.sources.checkpoints.failures import failing_as
from pipeline.sources.checkpoints.torch_model import TorchModel

LIMIT = 2e-3  # the two sum in different orders, which deep models amplify to about a tenth of this
Arrays = dict[str, np.ndarray]
_FROZEN = (
    "tracing keeps one side of each Python branch, and any size that became a plain number. Rewrite that part with "
    "tensor operations or torch.cond, or keep the shapes to a range that takes one path."
)


def run_checkpoint(model: TorchModel, point: Point) -> tuple[Arrays, Arrays]:
    """Runs the checkpoint at these shapes, and returns its inputs and outputs."""
    fix = "keep shapes=, batch= and model.profiles to sizes that the model takes."
    with torch.no_grad(), failing_as(f"the checkpoint itself cannot run at {shapes.describe(point)}", fix):
        inputs = model.make_inputs(point)
        feeds = {name: tensor.numpy().copy() for name, tensor in inputs.items()}  # the model may write to its inputs
        return feeds, {name: tensor.detach().numpy() for name, tensor in model.run(inputs).items()}


def compare(model: TorchModel, graph: Path, points: Sequence[Point]) -> tuple[CheckpointComparison, ...]:
    """Returns the error at each of these shapes, or raises an error that names the first at which the two differ."""
    comparisons, scales = [], dict[str, float]()
    with cpu.open_file(graph) as run_graph:
        for point in points:
            where = shapes.describe(point)
            feeds, expected = run_checkpoint(model, point)
            try:
                actual = run_graph(feeds)
            except InputError as error:
                raise VerificationError(
                    f"the checkpoint runs at {where}, but its ONNX graph does not: {error.message}", _FROZEN
                ) from error
            if actual.keys() != expected.keys():
                raise VerificationError(f"at {where} the checkpoint has other outputs than its ONNX graph.", _FROZEN)
            errors = {}
            for name, reference in expected.items():
                if actual[name].shape != reference.shape:
                    raise VerificationError(
                        f"at {where}, output '{name}' is {format_shape(reference.shape)} from the checkpoint but "
                        f"{format_shape(actual[name].shape)} from its ONNX graph.",
                        _FROZEN,
                    )
                scales[name] = max(scales.get(name, 0), _scale(reference))
                errors[name] = _error(actual[name], reference, scales[name])
            worst = max(errors, key=errors.__getitem__)
            if errors[worst] > LIMIT:
                raise VerificationError(
                    f"at {where}, output '{worst}' of the ONNX graph differs from the checkpoint's by "
                    f"{errors[worst]:.2g} of its scale (limit {LIMIT:g}).",
                    _FROZEN
                    if _is_repeatable(model, point, expected)
                    else "the model is random: export it in eval mode.",
                )
            comparisons.append(CheckpointComparison(point, errors[worst]))
    return tuple(comparisons)


def _is_repeatable(model: TorchModel, point: Point, outputs: Arrays) -> bool:
    again = run_checkpoint(model, point)[1]
    return all(_error(again[name], values, _scale(values)) <= LIMIT for name, values in outputs.items())


def _scale(values: np.ndarray) -> float:
    """Returns the size of an output's larger values. The very largest may be a mask's, and would hide any error."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float32))
    sizes = sizes[sizes < 1e4] if (sizes < 1e4).any() else sizes
    return float(np.quantile(sizes, 0.99)) if sizes.size else 0.0


def _error(actual: np.ndarray, reference: np.ndarray, scale: float) -> float:
    """Returns the largest error relative to the scale, or for integers the share of values that differ."""
    differs = (actual != reference) & ~(np.isnan(actual) & np.isnan(reference))
    if not differs.any():
        return 0.0
    if reference.dtype.kind != "f":
        return float(differs.mean())
    actual, reference = actual[differs], reference[differs]
    if not (np.isfinite(actual).all() and np.isfinite(reference).all()):
        return math.inf
    return float((np.abs(actual - reference) / np.maximum(np.abs(reference), scale or 1.0)).max())
