"""A view of a convolution for the rewrites that change its weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Editor, attribute, operand, weights_of

# Elementwise, with no second operand, and finite at 0.
ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Selu", "HardSigmoid", "HardSwish", "Softplus", "Gelu", "Mish"}
)
MULTIPLE = 8  # of channels, which fp16 tensor cores load in one piece


@dataclass(frozen=True)
class Conv:
    """An ungrouped, undilated 2-D Conv or ConvTranspose with constant weights and known padding."""

    node: ir.Node
    source: ir.Value
    weights: np.ndarray
    bias: np.ndarray
    strides: tuple[int, ...]
    pads: tuple[int, ...]  # top, left, bottom, right

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weights.shape[2:]


def view(node: ir.Node | None, op: str = "Conv") -> Conv | None:
    if node is None or node.op_type != op or node.domain or attribute(node, "group", 1) != 1:
        return None
    source, weights, bias = node.inputs[0], weights_of(node.inputs[1]), weights_of(operand(node, 2))
    if source is None or weights is None or weights.ndim != 4 or (bias is None and operand(node, 2) is not None):
        return None
    if attribute(node, "dilations", [1, 1]) != [1, 1] or attribute(node, "output_shape"):
        return None
    strides, padding = tuple(attribute(node, "strides", [1, 1])), attribute(node, "auto_pad", "NOTSET")
    pads = tuple(attribute(node, "pads", [0] * 4))
    if padding.startswith("SAME"):
        if strides != (1, 1) or not all(size % 2 for size in weights.shape[2:]):
            return None
        pads = tuple(size // 2 for size in weights.shape[2:]) * 2
    if bias is None:
        bias = np.zeros(weights.shape[0 if op == "Conv" else 1], weights.dtype)
    return Conv(node, source, weights, bias, strides, pads)


def convs(model: ir.Model, op: str = "Conv") -> Iterator[Conv]:
    """Each is viewed only when its turn comes, so it shows what earlier edits made of its input."""
    return (found for node in list(model.graph) if (found := view(node, op)))


def add_conv(
    editor: Editor,
    old: Conv,
    source: ir.Value,
    weights: np.ndarray,
    bias: np.ndarray,
    pads: tuple[int, ...],
    strides: tuple[int, ...] = (1, 1),
) -> ir.Value:
    """A Conv in front of `old`, under its name, so that pins and profiles still find it."""
    name = str(old.node.name)
    inputs = [source, editor.constant(weights, f"{name}_weights"), editor.constant(bias, f"{name}_bias")]
    result = editor.add(
        "Conv", inputs, old.node, kernel_shape=list(weights.shape[2:]), pads=list(pads), strides=list(strides)
    )
    made = result.producer()
    assert made is not None
    made.name, old.node.name = name, made.name
    return result


def add_slice(
    editor: Editor, source: ir.Value, before: ir.Node | ir.Value, axes: list[int], start: int, end: int
) -> ir.Value:
    bounds = [editor.integers(values, "slice") for values in ([start] * len(axes), [end] * len(axes), axes)]
    return editor.add("Slice", [source, *bounds], before)


def padded(array: np.ndarray, axis: int) -> np.ndarray:
    """With zeros along the axis, up to the next multiple."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % MULTIPLE)
    return np.pad(array, widths)
