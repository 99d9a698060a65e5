"""Replaces a Fourier transform of fixed length by a product with its matrix."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import LoweringContext, LoweringRule, Results


def _waves(ctx: LoweringContext, inputs: int, outputs: int, length: int, sign: int) -> np.ndarray:
    ctx.afford(16 * inputs * outputs)
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length
    return np.exp(sign * 2j * np.pi / length * np.arange(length)).astype(np.complex64)[turns]


def _times(ctx: LoweringContext, signal: ir.Value, matrix: np.ndarray, parts: int = 2) -> ir.Value:
    """Multiply [..., inputs, 1 or 2] into [..., outputs, parts]. The last axis holds real and imaginary parts."""
    (inputs, outputs), input_parts = matrix.shape, ctx.size(signal, -1)
    rows = np.stack([matrix, 1j * matrix][:input_parts], 1)
    real = np.stack([rows.real, rows.imag][:parts], -1).reshape(inputs * input_parts, outputs * parts)
    with ctx.in_fp32("is a Fourier transform, whose small terms are differences of large ones"):
        flat = ctx.cast(ctx.reshape(signal, [-1, inputs * input_parts]), DT.FLOAT)
        result = ctx.cast(ctx.op.MatMul(flat, real.astype(np.float32)), ctx.dtype(signal))
    return ctx.reshape(result, ctx.dims(signal, 0, -2), [outputs, parts])


def _dft(ctx: LoweringContext) -> Results:
    x, rank = ctx.input(0), ctx.rank(ctx.input(0))
    default = ctx.attribute("axis", -2 if ctx.opsets[""] >= 20 else 1)
    axis = int(ctx.fixed(parameter).item() if (parameter := ctx.optional(2)) else default) % rank
    size, inverse, onesided = ctx.size(x, axis), ctx.attribute("inverse"), ctx.attribute("onesided")
    to_real = inverse and onesided
    length = int(ctx.fixed(parameter).item()) if (parameter := ctx.optional(1)) else 2 * (size - 1) if to_real else size
    half = length // 2 + 1
    used = min(size, half if to_real else length)
    matrix = _waves(ctx, used, half if onesided and not inverse else length, length, 1 if inverse else -1)
    if to_real:  # each frequency stands for its mirror image too
        matrix[1 : (length + 1) // 2] *= 2
    order = [*(index for index in range(rank - 1) if index != axis), axis, rank - 1]
    signal = ctx.op.Transpose(ctx.slice(x, axis, 0, used) if used < size else x, perm=order)
    result = _times(ctx, signal, matrix / length if inverse else matrix, 1 if to_real else 2)
    return ctx.op.Transpose(result, perm=np.argsort(order).tolist())


def _stft(ctx: LoweringContext) -> Results:
    op, signal, window = ctx.op, ctx.input(0), ctx.optional(2)
    signal = op.Unsqueeze(signal, axes=[2]) if ctx.rank(signal) == 2 else signal
    parameter, step = ctx.optional(3), int(ctx.fixed(ctx.input(1)).item())
    length = int(ctx.fixed(parameter).item()) if parameter else ctx.size(window, 0) if window else ctx.size(signal, 1)
    starts = op.Range(0, op.Sub(op.Gather(op.Shape(signal), 1), length - 1), step)
    frames = op.Gather(signal, op.Add(op.Unsqueeze(starts, axes=[1]), np.arange(length)), axis=1)
    frames = op.Mul(frames, op.Unsqueeze(window, axes=[1])) if window else frames
    return _times(
        ctx, frames, _waves(ctx, length, length // 2 + 1 if ctx.attribute("onesided", 1) else length, length, -1)
    )


RULE = LoweringRule("transforms", "a product with the transform's matrix", {"DFT": _dft, "STFT": _stft})
