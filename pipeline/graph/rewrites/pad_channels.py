"""Pads a Conv's output channels with zeros to a multiple of 8, which fp16 tensor cores load in one piece.

The padding is carried through activations, pools, depthwise convolutions and concatenations into the next Conv, whose
weights ignore it. Splits and shuffles of channels then move no data: they only change which weights read which channel.
Any other reader gets the true channels back.
"""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis, Sizes
from pipeline.graph.edit import Editor, attribute, constant, only_consumer, operand
from pipeline.graph.rewrites.conv import ACTIVATIONS, MULTIPLE, Conv, add_conv, aligned, any_conv
from pipeline.graph.rewrites.padded_channels import PaddedChannels, Slots, scatter_channels

_ELEMENTWISE = ACTIVATIONS | {"Add", "Sub", "Mul", "Div", "Min", "Max", "Clip", "PRelu", "Erf", "Identity"}
_ZERO_AT_ZERO = ACTIVATIONS - {"Sigmoid", "HardSigmoid", "Softplus"}
_SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Resize"})
_ALWAYS = _ELEMENTWISE | {"Conv"}  # padded even with no Conv ahead, since they fuse with the one behind
_CARRIERS = _ELEMENTWISE | _SPATIAL | {"Conv", "BatchNormalization", "Concat", "Slice", "Split", "Reshape", "Transpose"}


def rewrite(model: ir.Model, analysis: ShapeAnalysis) -> bool:
    """Pads each Conv that needs it and the nodes that follow, and returns whether any changed."""
    padder, useful = _Padder(model, analysis), _ahead_of_a_conv(model)
    changed = [padder.widen(node) for node in list(model.graph) if node in useful or node.op_type in _ALWAYS]
    return any(changed)


def _ahead_of_a_conv(model: ir.Model) -> set[ir.Node]:
    """Returns the nodes from which padding can reach an ungrouped Conv. Carrying it anywhere else is only more work."""
    nodes: set[ir.Node] = set()
    for node in reversed(model.graph):
        dense = node.op_type == "Conv" and attribute(node, "group", 1) == 1
        if dense or (node.op_type in _CARRIERS and nodes.intersection(node.successors())):
            nodes.add(node)
    return nodes


class _Padder:
    def __init__(self, model: ir.Model, analysis: ShapeAnalysis) -> None:
        self._editor, self._analysis = Editor(model), analysis
        self._padded: dict[ir.Value | None, PaddedChannels] = {}
        self._replaced: dict[ir.Value | None, ir.Value] = {}  # the analysis knows a tensor only by its first value

    def widen(self, node: ir.Node) -> bool:
        """Makes a node work on padded tensors if it can, and returns whether it did."""
        paddings = [] if node.domain else self._results(node)
        for value, padding in zip(node.outputs, paddings, strict=False):
            narrow = padding.narrow(self._editor, node)
            self._editor.replace(value, narrow)
            self._replaced[narrow] = value
            if narrow is not padding.wide:
                self._padded[narrow] = padding
        return bool(paddings)

    def _results(self, node: ir.Node) -> list[PaddedChannels]:
        first = self._padded.get(operand(node, 0))
        result = None
        if conv := any_conv(node):
            result = self._dense(conv, first) if conv.groups == 1 else first and self._depthwise(conv, first)
        elif node.op_type == "Reshape":
            result = self._shuffle(node)
        elif not any(value in self._padded for value in node.inputs):
            return []
        elif node.op_type in _ELEMENTWISE:
            result = self._elementwise(node)
        elif node.op_type == "Concat":
            result = self._concat(node)
        elif first and node.op_type in ("Slice", "Split"):
            return self._parts(node, first)
        elif first and len(node.outputs) == 1 and (inputs := self._other_inputs(node, first)) is not None:
            result = PaddedChannels(self._editor.repeat(node, [first.wide, *inputs], node), first.slots, first.width)
        return [result] if result else []

    def _shape(self, value: ir.Value | None) -> Sizes:
        return self._analysis.shape(self._replaced.get(value, value)) or ()

    def _channels(self, value: ir.Value | None) -> PaddedChannels | None:
        """Returns where a tensor's channels lie. Those of an image that is not padded lie in the image itself."""
        if value is None or value in self._padded:
            return self._padded.get(value)
        shape = self._shape(value)
        return PaddedChannels(value, tuple(range(shape[1])), shape[1]) if len(shape) == 4 and shape[1] else None

    def _dense(self, conv: Conv, source: PaddedChannels | None) -> PaddedChannels | None:
        slots, width = tuple(range(len(conv.weights))), aligned(len(conv.weights))
        if not source and len(slots) == width:
            return None
        weights = scatter_channels(conv.weights, 1, source.slots, source.width) if source else conv.weights
        return self._conv(conv, source.wide if source else conv.source, weights, conv.bias, slots=slots, width=width)

    def _depthwise(self, conv: Conv, source: PaddedChannels) -> PaddedChannels | None:
        if not conv.groups == len(conv.weights) == len(source.slots):
            return None
        return self._conv(conv, source.wide, conv.weights, conv.bias, slots=source.slots, width=source.width)

    def _conv(
        self, old: Conv, source: ir.Value, weights: np.ndarray, bias: np.ndarray, slots: Slots, width: int
    ) -> PaddedChannels:
        weights, bias = (scatter_channels(array, 0, slots, width) for array in (weights, bias))
        more = {"dilations": list(old.dilations), "group": 1 if old.groups == 1 else width}
        return PaddedChannels(
            add_conv(self._editor, old, source, weights, bias, pads=old.pads, strides=old.strides, **more), slots, width
        )

    def _elementwise(self, node: ir.Node) -> PaddedChannels | None:
        paddings = [self._padded[value] for value in node.inputs if value in self._padded]
        like = max(paddings, key=lambda padding: len(padding.slots))
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(node.inputs):
            padding, array, shape = self._padded.get(value), constant(value), self._shape(value)
            divisor = node.op_type == "Div" and index == 1
            if padding and (padding.slots, padding.width) == (like.slots, like.width) and not divisor:
                inputs.append(padding.wide)
            elif value is None or (array is not None and array.ndim < 3) or (len(shape) in (3, 4) and shape[-3] == 1):
                inputs.append(value)  # the same for every channel
            elif array is not None and array.ndim <= 4 and array.shape[-3] == len(like.slots):
                array = scatter_channels(array, -3, like.slots, like.width, fill=divisor)
                inputs.append(self._editor.constant(array, f"{value.name}_padded"))
            else:
                return None
        if like.wide not in inputs:
            return None
        return PaddedChannels(self._editor.repeat(node, inputs, node), like.slots, like.width)

    def _other_inputs(self, node: ir.Node, source: PaddedChannels) -> list[ir.Value | None] | None:
        """Returns what a node that treats each channel alone takes after the padded tensor; None for any other node."""
        others = list(node.inputs[1:])
        if node.op_type == "BatchNormalization":
            arrays = [array for value in others if (array := constant(value)) is not None]
            fills = (0, 0, 0, 1)  # the last is the variance
            wide = [
                scatter_channels(array, 0, source.slots, source.width, fill)
                for array, fill in zip(arrays, fills, strict=False)
            ]
            return [self._editor.constant(array, f"{node.name}_padded") for array in wide] if len(wide) == 4 else None
        if node.op_type == "ReduceMean":
            spatial = self._analysis.reduced_axes(node, 4) <= {2, 3}
            return others if spatial and attribute(node, "keepdims", 1) else None
        if node.op_type == "Resize":
            return self._resize_inputs(node, source)
        return others if node.op_type in _SPATIAL else None

    def _resize_inputs(self, node: ir.Node, source: PaddedChannels) -> list[ir.Value | None] | None:
        scales, sizes = (self._analysis.fixed(operand(node, index)) for index in (2, 3))
        plain = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch" and not attribute(node, "axes")
        if not plain or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            return None
        if sizes is not None and sizes.size and sizes[1] == len(source.slots):
            return [*node.inputs[1:3], self._editor.integers([sizes[0], source.width, *sizes[2:]], "sizes")]
        return list(node.inputs[1:]) if scales is not None and scales.size and scales[1] == 1 else None

    def _parts(self, node: ir.Node, source: PaddedChannels) -> list[PaddedChannels]:
        if node.op_type == "Slice":
            axis_slice = self._analysis.one_axis_slice(node)
            parts = [source.select(axis_slice[1])] if axis_slice and axis_slice[0] % 4 == 1 else []
        else:
            sizes = [shape[1] or 0 for value in node.outputs if (shape := self._shape(value))]
            whole = attribute(node, "axis", 0) % 4 == 1 and sum(sizes) == len(source.slots)
            ends = itertools.pairwise([0, *itertools.accumulate(sizes)]) if whole else ()
            parts = [source.select(slice(*pair)) for pair in ends]
        return parts if all(part.slots for part in parts) else []

    def _shuffle(self, last: ir.Node) -> PaddedChannels | None:
        """Handles a channel shuffle, which is a Reshape, a Transpose and a Reshape that interleave the groups."""
        middle = last.inputs[0].producer() if last.inputs[0] else None
        if not middle or middle.op_type != "Transpose" or attribute(middle, "perm") != [0, 2, 1, 3, 4]:
            return None
        split = middle.inputs[0]
        first = split.producer() if split else None
        if not first or first.op_type != "Reshape" or not (source := self._channels(first.inputs[0])):
            return None
        values = [self._replaced.get(first.inputs[0], first.inputs[0]), split, last.outputs[0]]
        if not all(self._shape(value) for value in values) or not (groups := self._shape(split)[1]):
            return None
        for corner in self._analysis.corners:
            before, between, after = (corner[value].shape for value in values if value)
            if before != after or (between[0], *between[3:]) != (before[0], *before[2:]):
                return None
        return source.select(np.arange(len(source.slots)).reshape(groups, -1).T.ravel())

    def _concat(self, node: ir.Node) -> PaddedChannels | None:
        parts = [part for value in node.inputs if (part := self._channels(value))]
        if attribute(node, "axis") % 4 != 1 or len(parts) < len(node.inputs):
            return None
        if len(parts) == 2 and (joined := self._in_place(node, parts)):
            return joined
        starts = [0, *itertools.accumulate(part.width for part in parts)]
        slots = tuple(start + slot for start, part in zip(starts, parts, strict=False) for slot in part.slots)
        if starts[-1] > 1.25 * len(slots) + MULTIPLE * len(parts):  # shares of wider tensors would pile up
            return None
        return PaddedChannels(self._editor.repeat(node, [part.wide for part in parts], node), slots, starts[-1])

    def _in_place(self, node: ir.Node, parts: list[PaddedChannels]) -> PaddedChannels | None:
        """Joins two parts by writing the second Conv's channels into the free slots of the first part."""
        for index, (kept, computed) in enumerate((parts, parts[::-1])):
            free, value = kept.free[: len(computed.slots)], node.inputs[1 - index]
            if len(free) < len(computed.slots) or not value or not only_consumer(value):
                continue
            if moved := self._moved(computed, free, kept.width):
                assert moved.dtype is not None
                mask = scatter_channels(
                    np.ones((len(kept.slots), 1, 1), moved.dtype.numpy()), 0, kept.slots, kept.width
                )
                masked = self._editor.add("Mul", [kept.wide, self._editor.constant(mask, "kept")], node)
                joined = self._editor.add("Add", [moved, masked], node, name=str(node.name))
                return PaddedChannels(joined, free + kept.slots if index else kept.slots + free, kept.width)
        return None

    def _moved(self, padding: PaddedChannels, slots: Slots, width: int) -> ir.Value | None:
        """Repeats a Conv and its activation, with their channels in these slots and zeros in the others."""
        last = padding.wide.producer()
        activation = last if last and last.op_type in _ZERO_AT_ZERO and last.inputs[0] else None
        conv = any_conv(activation.inputs[0].producer() if activation and activation.inputs[0] else last)
        if conv is None or conv.groups > 1:
            return None
        rows = list(padding.slots)
        result = self._conv(conv, conv.source, conv.weights[rows], conv.bias[rows], slots=slots, width=width).wide
        return self._editor.repeat(activation, [result], result) if activation else result
