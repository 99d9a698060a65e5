"""Measures how much error each part of a model, quantized or rounded alone, puts into its outputs.

The error that a layer adds to its own result says little: in a trained ResNet-50, layers that are alike in that differ
fifty-fold at the output. So the whole model runs once for each. One session serves for all, as each product's weights
and a switch for its input's Q/DQ pair become inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, MOVEMENT_OPS, Editor, constant, floats, operand, prune
from pipeline.graph.execution import cpu
from pipeline.graph.execution.cpu import Arrays
from pipeline.graph.precision import rounding, weight_only
from pipeline.graph.precision.block_rounding import RoundedMatrix
from pipeline.graph.precision.calibrate import CalibrationResult
from pipeline.graph.precision.quantize import add_pair
from pipeline.graph.precision.weight_only import WeightMatrix

MOST_PARTS = 64  # more products are measured in runs of neighbours, so that the cost stays linear in the model's size
Error = Callable[[Arrays, Arrays, Arrays], Sequence[float]]


def measure(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    precision: str,
    calibrated: CalibrationResult,
    feeds: Sequence[Arrays],
    error: Error,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each product's name, and the mean `error(exact, actual, feed)` of quantizing it. The model is used up."""
    editor = Editor(model)
    switches = [_Switch(editor, node, precision, calibrated) for node in nodes]
    return _measure_switches(model, switches, feeds, error)


def measure_weights(
    model: ir.Model, rounded: Mapping[WeightMatrix, RoundedMatrix], *, feeds: Sequence[Arrays], error: Error
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each matrix's name, and the mean error of rounding its weights. The model is used up."""
    editor = Editor(model)
    switches = [_WeightSwitch(editor, matrix, rounded_matrix) for matrix, rounded_matrix in rounded.items()]
    return _measure_switches(model, switches, feeds, error)


def _measure_switches(
    model: ir.Model, switches: Sequence[_Switch | _WeightSwitch], feeds: Sequence[Arrays], error: Error
) -> Iterator[tuple[str, np.ndarray]]:
    prune(model)
    off = {name: array for switch in switches for name, array in switch.off.items()}
    size = math.ceil(len(switches) / MOST_PARTS) or 1
    with cpu.open_model(model) as run:
        exact = [run(feed | off) for feed in feeds]
        for start in range(0, len(switches), size):
            part = switches[start : start + size]
            on = off | {name: array for switch in part for name, array in switch.on().items()}
            errors = [error(expected, run(feed | on), feed) for feed, expected in zip(feeds, exact, strict=True)]
            yield from ((str(switch.node.name), np.mean(errors, axis=0) / len(part)) for switch in part)


def measure_rounding(
    model: ir.Model,
    parts: Mapping[str, Sequence[ir.Node]],
    dtype: ir.DataType,
    *,
    feeds: Sequence[Arrays],
    error: Error,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each part's name, and the mean error of storing its results as `dtype`. The fp32 model is used up."""
    editor, flags = Editor(model), {}
    for name, nodes in parts.items():
        flags[name] = editor.name("rounds")
        model.graph.inputs.append(flag := ir.val(flags[name], DT.BOOL, ir.Shape([])))
        for value in floats(value for node in nodes if node.op_type not in MOVEMENT_OPS for value in node.outputs):
            if value.dtype == DT.FLOAT and (value.uses() or value.is_graph_output()):
                narrow = editor.cast(value, dtype)
                rounded = editor.cast(narrow, DT.FLOAT)
                either = editor.add("Where", [flag, rounded, rounded], rounded, dtype=DT.FLOAT)
                editor.replace(value, either, keep=narrow.producer())
                switch = either.producer()
                assert switch is not None
                switch.replace_input_with(2, value)
    off = {flag_name: np.array(False) for flag_name in flags.values()}
    with cpu.open_model(model) as run:
        exact = [run(feed | off) for feed in feeds]
        for name, flag_name in flags.items():
            on = off | {flag_name: np.array(True)}
            errors = [error(expected, run(feed | on), feed) for feed, expected in zip(feeds, exact, strict=True)]
            yield name, np.mean(errors, axis=0)


class _WeightSwitch:
    """Makes a weight matrix exact or rounded, by what is fed."""

    def __init__(self, editor: Editor, matrix: WeightMatrix, rounded: RoundedMatrix) -> None:
        self.node, self._rounded, self._name = matrix.readers[0], rounded, editor.name("switched")
        exact = matrix.array()
        editor.model.graph.inputs.append(fed := ir.val(self._name, DT.FLOAT, ir.Shape(exact.shape)))
        weight_only.read_instead(editor, matrix, fed)
        self.off: Arrays = {self._name: exact}

    def on(self) -> Mapping[str, np.ndarray]:
        return {self._name: self._rounded.values()}


class _Switch:
    """Makes a product exact or quantized, by what is fed."""

    def __init__(self, editor: Editor, node: ir.Node, precision: str, calibrated: CalibrationResult) -> None:
        data, weights = node.inputs[0], constant(node.inputs[1])
        assert data is not None and weights is not None
        self.node, self._editor, self._precision = node, editor, precision
        self.off: Arrays = {}
        flag = self._input(np.array(False))
        stored, top = rounding.FORMATS[precision]
        scale = rounding.scale_for(calibrated.ranges[str(data.name)], top)
        either = [flag, add_pair(editor, data, scale, stored, node), data]
        node.replace_input_with(0, editor.add("Where", either, node, dtype=DT.FLOAT))
        node.replace_input_with(1, self._input(weights))
        errors = rounding.rounded_weights(node, weights, precision) - weights
        self._bias = rounding.corrected_bias(node, errors, calibrated.means.get(str(data.name)))
        if self._bias is not None:
            bias = constant(operand(node, 2))
            node.resize_inputs(3)
            node.replace_input_with(2, self._input(np.zeros_like(self._bias) if bias is None else bias))

    def _input(self, array: np.ndarray) -> ir.Value:
        name = self._editor.name("switched")
        self._editor.model.graph.inputs.append(value := ir.val(name, DT.from_numpy(array.dtype), ir.Shape(array.shape)))
        self.off[name] = array
        return value

    def on(self) -> Mapping[str, np.ndarray]:
        weights = rounding.rounded_weights(self.node, list(self.off.values())[1], self._precision)
        arrays = [np.array(True), weights, *([] if self._bias is None else [self._bias])]
        return dict(zip(self.off, arrays, strict=True))
