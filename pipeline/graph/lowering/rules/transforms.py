"""Replaces a Fourier transform of fixed length by a product with its matrix."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.context import LoweringContext, Results
from pipeline.graph.lowering.rule import LoweringRule


def _waves(site: LoweringContext, inputs: int, outputs: int, length: int, sign: int) -> np.ndarray:
    site.afford(16 * inputs * outputs)
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length
    return np.exp(sign * 2j * np.pi / length * np.arange(length)).astype(np.complex64)[turns]


def _times(site: LoweringContext, signal: ir.Value, matrix: np.ndarray, parts: int = 2) -> ir.Value:
    """Multiply [..., inputs, 1 or 2] into [..., outputs, parts]. The last axis holds real and imaginary parts."""
    (inputs, outputs), input_parts = matrix.shape, site.size(signal, -1)
    rows = np.stack([matrix, 1j * matrix][:input_parts], 1)
    real = np.stack([rows.real, rows.imag][:parts], -1).reshape(inputs * input_parts, outputs * parts)
    with site.in_fp32("is a Fourier transform, whose small terms are differences of large ones"):
        flat = site.cast(site.reshape(signal, [-1, inputs * input_parts]), DT.FLOAT)
        result = site.cast(site.op.MatMul(flat, real.astype(np.float32)), site.dtype(signal))
    return site.reshape(result, site.dims(signal, 0, -2), [outputs, parts])


def _dft(site: LoweringContext) -> Results:
    x, rank = site.input(0), site.rank(site.input(0))
    default = site.attribute("axis", -2 if site.opsets[""] >= 20 else 1)
    axis = int(site.fixed(parameter).item() if (parameter := site.optional(2)) else default) % rank
    size, inverse, onesided = site.size(x, axis), site.attribute("inverse"), site.attribute("onesided")
    to_real = inverse and onesided
    length = (
        int(site.fixed(parameter).item()) if (parameter := site.optional(1)) else 2 * (size - 1) if to_real else size
    )
    half = length // 2 + 1
    used = min(size, half if to_real else length)
    matrix = _waves(site, used, half if onesided and not inverse else length, length, 1 if inverse else -1)
    if to_real:  # each frequency stands for its mirror image too
        matrix[1 : (length + 1) // 2] *= 2
    order = [*(index for index in range(rank - 1) if index != axis), axis, rank - 1]
    signal = site.op.Transpose(site.slice(x, axis, 0, used) if used < size else x, perm=order)
    result = _times(site, signal, matrix / length if inverse else matrix, 1 if to_real else 2)
    return site.op.Transpose(result, perm=np.argsort(order).tolist())


def _stft(site: LoweringContext) -> Results:
    op, signal, window = site.op, site.input(0), site.optional(2)
    signal = op.Unsqueeze(signal, axes=[2]) if site.rank(signal) == 2 else signal
    parameter, step = site.optional(3), int(site.fixed(site.input(1)).item())
    length = (
        int(site.fixed(parameter).item()) if parameter else site.size(window, 0) if window else site.size(signal, 1)
    )
    starts = op.Range(0, op.Sub(op.Gather(op.Shape(signal), 1), length - 1), step)
    frames = op.Gather(signal, op.Add(op.Unsqueeze(starts, axes=[1]), np.arange(length)), axis=1)
    frames = op.Mul(frames, op.Unsqueeze(window, axes=[1])) if window else frames
    return _times(
        site, frames, _waves(site, length, length // 2 + 1 if site.attribute("onesided", 1) else length, length, -1)
    )


RULE = LoweringRule("transforms", "a product with the transform's matrix", {"DFT": _dft, "STFT": _stft})
