"""Computes what symmetric int8 and fp8 make of weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, attribute, constant, operand

FORMATS = {"int8": (DT.INT8, 127.0), "fp8": (DT.FLOAT8E4M3FN, 448.0)}


def scale_for(largest: np.ndarray | float, top: float) -> np.ndarray:
    """Returns the scale for a range, rounded up to fp16 so that converting the rest of the graph changes no scale."""
    exact = np.where(np.asarray(largest) > 0, np.asarray(largest, np.float64) / top, 1.0)
    half = exact.astype(np.float16)
    return np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half).astype(np.float32)


def output_axis(node: ir.Node, rank: int) -> int:
    """Returns the axis of a product's weights that runs over its output channels."""
    if node.op_type == "Gemm":
        return 0 if attribute(node, "transB") else 1
    return {"Conv": 0, "ConvTranspose": 1}.get(node.op_type, rank - 1)


def largest_by_channel(array: np.ndarray, axis: int) -> np.ndarray:
    """Finds the largest magnitude at each index of an axis."""
    return np.abs(array).max(axis=tuple(index for index in range(array.ndim) if index != axis))


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshapes a vector so that it broadcasts along an axis."""
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def through(array: np.ndarray, scale: np.ndarray, stored: ir.DataType) -> np.ndarray:
    """Computes what a Q/DQ pair makes of the array, in fp32."""
    steps = array.astype(np.float32) / scale
    if stored == DT.INT8:
        return np.clip(np.rint(steps), -128, 127) * scale
    return np.clip(steps, -448, 448).astype(stored.numpy()).astype(np.float32) * scale


def rounded_weights(node: ir.Node, weights: np.ndarray, precision: str) -> np.ndarray:
    """Rounds a product's weights to fp16, and then through Q/DQ with a scale for each output channel."""
    (stored, top), axis = FORMATS[precision], output_axis(node, weights.ndim)
    scale = along(scale_for(largest_by_channel(weights, axis), top), axis, weights.ndim)
    return through(weights.astype(np.float16), scale, stored)


def corrected_bias(node: ir.Node, weight_errors: np.ndarray, means: Sequence[float] | None) -> np.ndarray | None:
    """Takes the mean error of the rounded weights out of a convolution's bias. Returns None if that is unknown.

    Inputs are mostly positive after an activation, so the weights' errors do not cancel.
    """
    groups, bias = attribute(node, "group", 1), operand(node, 2)
    known = np.zeros(len(weight_errors), np.float32) if bias is None else constant(bias)
    if node.op_type != "Conv" or known is None or means is None or len(means) != groups * weight_errors.shape[1]:
        return None
    by_channel = weight_errors.reshape(groups, -1, weight_errors.shape[1], weight_errors[0, 0].size).sum(axis=3)
    shift = (by_channel * np.reshape(means, (groups, 1, -1))).sum(axis=2)
    return (known - shift.reshape(-1)).astype(np.float32)
