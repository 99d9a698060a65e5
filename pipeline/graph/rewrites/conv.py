"""Provides a view of a convolution for the rewrites that change its weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Editor, attribute, only_consumer, operand, weights_of

# Elementwise, with no second operand, and finite at 0.
ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Selu", "HardSigmoid", "HardSwish", "Softplus", "Gelu", "Mish"}
)
MULTIPLE = 8  # of channels, which fp16 tensor cores load in one piece
_TILE = 64
END = 2**31 - 1  # of an axis, for a Slice


@dataclass(frozen=True)
class Conv:
    """Describes a 2-D Conv or ConvTranspose with constant weights and known padding."""

    node: ir.Node
    source: ir.Value
    weights: np.ndarray
    bias: np.ndarray
    strides: tuple[int, ...]
    pads: tuple[int, ...]  # top, left, bottom, right
    dilations: tuple[int, ...]
    groups: int

    @property
    def result(self) -> ir.Value:
        """Returns the node's output."""
        return self.node.outputs[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        """Returns the kernel's height and width."""
        return self.weights.shape[2:]

    @property
    def is_pointwise(self) -> bool:
        """Returns whether this is a 1x1 convolution with no stride or padding."""
        return self.kernel == self.strides == (1, 1) and not any(self.pads)


def any_conv(node: ir.Node | None, op: str = "Conv") -> Conv | None:
    """Returns a view of the node if it is such a convolution, or else None."""
    if node is None or node.op_type != op or node.domain or attribute(node, "output_shape"):
        return None
    source, weights, bias = node.inputs[0], weights_of(node.inputs[1]), weights_of(operand(node, 2))
    if source is None or weights is None or weights.ndim != 4 or (bias is None and operand(node, 2) is not None):
        return None
    strides, dilations = (tuple(attribute(node, name, [1, 1])) for name in ("strides", "dilations"))
    pads, groups = tuple(attribute(node, "pads", [0] * 4)), attribute(node, "group", 1)
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        if strides != (1, 1) or not all(size % 2 for size in weights.shape[2:]):
            return None
        pads = tuple(size // 2 * step for size, step in zip(weights.shape[2:], dilations, strict=True)) * 2
    if bias is None:
        bias = np.zeros(len(weights) if op == "Conv" else weights.shape[1] * groups, weights.dtype)
    return Conv(node, source, weights, bias, strides=strides, pads=pads, dilations=dilations, groups=groups)


def plain_conv(node: ir.Node | None, op: str = "Conv") -> Conv | None:
    """Returns a view of the node if it is an ungrouped, undilated convolution, or else None."""
    conv = any_conv(node, op)
    return conv if conv and conv.groups == 1 and conv.dilations == (1, 1) else None


def convs(model: ir.Model, op: str = "Conv") -> Iterator[Conv]:
    """Yields a view of each ungrouped, undilated convolution, made late so that it shows earlier edits."""
    return (conv for node in list(model.graph) if (conv := plain_conv(node, op)))


def activation_of(conv: Conv) -> list[ir.Node]:
    """Returns the nodes of the activation that alone follows the Conv: one, or Sigmoid and Mul for SiLU."""
    if (user := only_consumer(conv.result)) and user.op_type in ACTIVATIONS:
        return [user]
    users = sorted(conv.result.consumers(), key=lambda node: node.op_type, reverse=True)
    silu = [node.op_type for node in users] == ["Sigmoid", "Mul"] and only_consumer(users[0].outputs[0]) is users[1]
    return users if silu and not conv.result.is_graph_output() else []


def add_activation(editor: Editor, nodes: Sequence[ir.Node], source: ir.Value) -> ir.Value:
    """Adds a copy of an activation's nodes after `source`."""
    value = source
    for node in nodes:
        value = editor.repeat(node, [source, value] if node.op_type == "Mul" else [value], value)
    return value


def add_conv(
    editor: Editor,
    old: Conv,
    source: ir.Value,
    weights: np.ndarray,
    bias: np.ndarray,
    pads: tuple[int, ...],
    strides: tuple[int, ...] = (1, 1),
    **more: object,
) -> ir.Value:
    """Adds a Conv with these weights in front of `old`, and under its name."""
    name = str(old.node.name)
    inputs = [source, editor.constant(weights, f"{name}_weights"), editor.constant(bias, f"{name}_bias")]
    geometry = {"kernel_shape": list(weights.shape[2:]), "pads": list(pads), "strides": list(strides)}
    return add_named(editor, old, "Conv", inputs, **geometry, **more)


def add_window(
    editor: Editor, source: ir.Value, before: ir.Node | ir.Value, ranges: Mapping[int, tuple[int, ...]]
) -> ir.Value:
    """Adds a Slice, given the start, end and perhaps step on each axis."""
    bounds = [[*axis_range, 1][:3] for axis_range in ranges.values()]
    starts, ends, steps = zip(*bounds, strict=True)
    inputs = [editor.integers(values, "slice") for values in (starts, ends, list(ranges), steps)]
    return editor.add("Slice", [source, *inputs], before)


def add_slice(
    editor: Editor, source: ir.Value, before: ir.Node | ir.Value, axes: list[int], start: int, end: int
) -> ir.Value:
    """Adds a Slice with the same start and end on each of these axes."""
    return add_window(editor, source, before, dict.fromkeys(axes, (start, end)))


def add_pad(editor: Editor, source: ir.Value, before: Sequence[int], after: Sequence[int]) -> ir.Value:
    """Adds a Pad with this many zeros at the two ends of each axis, unless all are 0."""
    if not any((*before, *after)):
        return source
    return editor.add("Pad", [source, editor.integers([*before, *after], "pads")], source)


def add_reshape(editor: Editor, source: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Adds a Reshape right after `source`."""
    return editor.add("Reshape", [source, editor.integers(shape, "shape")], source)


def add_named(editor: Editor, old: Conv, op: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
    """Adds a node in front of `old` and under its name, so that settings and profiles still find it."""
    result = editor.add(op, inputs, old.node, **attributes)
    node = result.producer()
    assert node is not None
    node.name, old.node.name = old.node.name, node.name
    return result


def aligned(channels: int) -> int:
    """Returns the next multiple of 8, or of 64 (the width of a tile) where padding to that costs little more."""
    if not channels % MULTIPLE:
        return channels
    return channels + (-channels % _TILE if -channels % _TILE <= channels // 8 else -channels % MULTIPLE)


def padded(array: np.ndarray, axis: int) -> np.ndarray:
    """Returns the array with zeros added along the axis, until it is aligned."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, aligned(array.shape[axis]) - array.shape[axis])
    return np.pad(array, widths)
