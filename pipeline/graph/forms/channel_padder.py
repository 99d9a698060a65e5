"""Pads the output channels of convolutions with zeros, and carries the padding from layer to layer.

It passes through activations, pools, normalizations, depthwise convolutions and concatenations into the next
convolution, whose weights ignore it. Splits and shuffles of channels then move no data: they only change which weights
read which channel. Any other reader gets the true channels back.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import Sizes
from pipeline.graph.edit import Editor, attribute, constant, made_by, only_consumer, operand
from pipeline.graph.forms.layers import Convolution, Operands
from pipeline.graph.forms.padded_channels import PaddedChannels, Slots, scatter_channels
from pipeline.graph.forms.reader import ACTIVATIONS, LayerReader, resize_inputs, resizes_space
from pipeline.graph.forms.writer import FormWriter

_ELEMENTWISE = ACTIVATIONS | {"Add", "Sub", "Mul", "Div", "Min", "Max", "Clip", "PRelu", "Erf", "Identity"}
_ZERO_AT_ZERO = ACTIVATIONS - {"Sigmoid", "HardSigmoid", "Softplus"}
_POOLS = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
_NORMALIZATIONS = frozenset({"BatchNormalization", "InstanceNormalization"})
_ALWAYS = _ELEMENTWISE | {"Conv"}  # padded even with no Conv ahead, since they fuse with the one behind
_CARRIERS = _ALWAYS | _POOLS | _NORMALIZATIONS | {"ReduceMean", "Resize", "Concat", "Slice", "Split"}
_CARRIERS |= {"Reshape", "Transpose"}


def pad_channels(reader: LayerReader, width_for: Callable[[int], int], *, pad_entries: bool) -> bool:
    """Pads each Conv's outputs to the width for their number, and returns whether anything changed.

    With `pad_entries`, a tensor that comes from any other node is padded too, where a Conv or a padded tensor meets it.
    """
    padder, useful = _ChannelPadder(reader, width_for, pad_entries), _ahead_of_a_conv(reader.model)
    changed = [padder.widen(node) for node in list(reader.model.graph) if node in useful or node.op_type in _ALWAYS]
    return any(changed)


def _ahead_of_a_conv(model: ir.Model) -> set[ir.Node]:
    """Returns the nodes from which padding can reach an ungrouped Conv. Carrying it anywhere else is only more work."""
    nodes: set[ir.Node] = set()
    for node in reversed(model.graph):
        dense = node.op_type == "Conv" and attribute(node, "group", 1) == 1
        if dense or (node.op_type in _CARRIERS and nodes.intersection(node.successors())):
            nodes.add(node)
    return nodes


class _ChannelPadder:
    def __init__(self, reader: LayerReader, width_for: Callable[[int], int], pad_entries: bool) -> None:
        self._reader, self._analysis, self._editor = reader, reader.analysis, Editor(reader.model)
        self._width_for, self._pads_entries = width_for, pad_entries
        self._padded: dict[ir.Value | None, PaddedChannels] = {}
        self._entries: dict[ir.Value, PaddedChannels] = {}
        self._writer: FormWriter  # for the node that is being widened

    def widen(self, node: ir.Node) -> bool:
        """Makes a node work on padded tensors if it can, and returns whether it did."""
        self._writer = FormWriter(self._editor, [node], [])
        paddings = [] if node.domain else self._results(node)
        for value, padding in zip(node.outputs, paddings, strict=False):
            narrow = padding.narrow(self._writer)
            self._editor.replace(value, narrow)
            self._analysis.share(value, narrow)
            if narrow is not padding.wide:
                self._padded[narrow] = padding
        return bool(paddings)

    def _results(self, node: ir.Node) -> list[PaddedChannels]:
        first = self._padded.get(operand(node, 0))
        result = None
        if conv := self._reader.convolution(node):
            result = self._dense(node, conv) if conv.groups == 1 else first and self._depthwise(node, conv, first)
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
            result = replace(first, wide=self._writer.repeat(node, first.wide, *inputs))
        return [result] if result else []

    def _shape(self, value: ir.Value | None) -> Sizes:
        return self._analysis.shape(value) or ()

    def _channels(self, value: ir.Value | None) -> PaddedChannels | None:
        """Returns where a tensor's channels lie. Those of an image that is not padded lie in the image itself."""
        if value is None or value in self._padded:
            return self._padded.get(value)
        shape = self._shape(value)
        count = shape[1] if len(shape) > 2 else None
        return PaddedChannels(value, tuple(range(count)), count, len(shape)) if count else None

    def _entry(self, value: ir.Value | None) -> PaddedChannels | None:
        """Returns a tensor's padded twin. Where entries are padded, it adds a Pad for one that has none."""
        if value is None or value in self._padded or not self._pads_entries:
            return self._padded.get(value)
        plain = self._channels(value)
        if value not in self._entries and plain and (spare := self._width_for(plain.width) - plain.width):
            wide = self._writer.pad(value, [0] * plain.rank, [0, spare, *[0] * (plain.rank - 2)])
            self._entries[value] = replace(plain, wide=wide, width=plain.width + spare)
        return self._entries.get(value)

    def _dense(self, node: ir.Node, conv: Convolution) -> PaddedChannels | None:
        source, width = self._entry(node.inputs[0]), self._width_for(conv.outputs)
        if not source and conv.outputs == width:
            return None
        operands = self._reader.operands(node)
        if source:
            weights = scatter_channels(operands.weights, 1, source.slots, source.width)
            operands = Operands(source.wide, weights, operands.bias)
        return self._convolve(conv, operands, tuple(range(conv.outputs)), width)

    def _depthwise(self, node: ir.Node, conv: Convolution, source: PaddedChannels) -> PaddedChannels | None:
        if not conv.groups == conv.outputs == len(source.slots):
            return None
        operands = self._reader.operands(node).on(source.wide)
        return self._convolve(replace(conv, groups=source.width), operands, source.slots, source.width)

    def _convolve(self, conv: Convolution, operands: Operands, slots: Slots, width: int) -> PaddedChannels:
        weights, bias = (scatter_channels(array, 0, slots, width) for array in (operands.weights, operands.bias))
        wide = conv.write(self._writer, Operands(operands.data, weights, bias))
        return PaddedChannels(wide, slots, width, len(conv.shape))

    def _elementwise(self, node: ir.Node) -> PaddedChannels | None:
        paddings = [self._padded[value] for value in node.inputs if value in self._padded]
        like = max(paddings, key=lambda padding: len(padding.slots))
        axis, inputs = 1 - like.rank, list[ir.Value | None]()
        for index, value in enumerate(node.inputs):
            array = constant(value)
            shape, divisor = self._shape(value), node.op_type == "Div" and index == 1
            is_like = len(shape) == like.rank and shape[1] == len(like.slots) and array is None
            padding = self._entry(value) if is_like else self._padded.get(value)
            if padding and replace(padding, wide=like.wide) == like and not divisor:
                inputs.append(padding.wide)
            elif value is None or (array is not None and array.ndim < -axis):
                inputs.append(value)
            elif -axis <= len(shape) <= like.rank and shape[axis] == 1:
                inputs.append(value)  # the same for every channel
            elif array is not None and array.ndim <= like.rank and array.shape[axis] == len(like.slots):
                array = scatter_channels(array, axis, like.slots, like.width, fill=divisor)
                inputs.append(self._editor.constant(array, f"{value.name}_padded"))
            else:
                return None
        return replace(like, wide=self._writer.repeat(node, *inputs)) if like.wide in inputs else None

    def _other_inputs(self, node: ir.Node, source: PaddedChannels) -> list[ir.Value | None] | None:
        """Returns what a node that treats each channel alone takes after the padded tensor; None for any other node."""
        others = list(node.inputs[1:])
        if node.op_type in _NORMALIZATIONS and all(map(self._reader.is_constant, others)):
            fills = (0, 0, 0, 1)  # the last is the variance
            arrays = zip(map(self._reader.constant, others), fills, strict=False)
            wide = (scatter_channels(array, 0, source.slots, source.width, fill) for array, fill in arrays)
            return [self._writer.constant(array, "padded") for array in wide]
        if node.op_type == "ReduceMean":
            spatial = min(self._analysis.reduced_axes(node, source.rank)) > 1
            return others if spatial and attribute(node, "keepdims", 1) else None
        if resizes_space(self._reader, node):
            return resize_inputs(self._reader, self._writer, node, source.width - len(source.slots))
        return others if node.op_type in _POOLS else None

    def _parts(self, node: ir.Node, source: PaddedChannels) -> list[PaddedChannels]:
        if node.op_type == "Slice":
            axis_slice = self._analysis.one_axis_slice(node)
            parts = [source.select(axis_slice[1])] if axis_slice and axis_slice[0] % source.rank == 1 else []
        else:
            sizes = [shape[1] or 0 for value in node.outputs if (shape := self._shape(value))]
            whole = attribute(node, "axis", 0) % source.rank == 1 and sum(sizes) == len(source.slots)
            ends = itertools.pairwise([0, *itertools.accumulate(sizes)]) if whole else ()
            parts = [source.select(slice(*pair)) for pair in ends]
        return parts if all(part.slots for part in parts) else []

    def _shuffle(self, last: ir.Node) -> PaddedChannels | None:
        """Handles a channel shuffle, which is a Reshape, a Transpose and a Reshape that interleave the groups."""
        middle = made_by(last.inputs[0], "Transpose")
        split = middle.inputs[0] if middle else None
        if not middle or not (first := made_by(split, "Reshape")) or not (source := self._channels(first.inputs[0])):
            return None
        values = [first.inputs[0], split, last.outputs[0]]
        if attribute(middle, "perm") != [0, 2, 1, *range(3, source.rank + 1)]:
            return None
        if not all(self._shape(value) for value in values) or not (groups := self._shape(split)[1]):
            return None
        for corner in self._analysis.corners:
            before, between, after = (corner[value].shape for value in values if value)
            if before != after or (between[0], *between[3:]) != (before[0], *before[2:]):
                return None
        return source.select(np.arange(len(source.slots)).reshape(groups, -1).T.ravel())

    def _concat(self, node: ir.Node) -> PaddedChannels | None:
        parts = [part for value in node.inputs if (part := self._channels(value))]
        if len(parts) < len(node.inputs) or attribute(node, "axis") % parts[0].rank != 1:
            return None
        if len(parts) == 2 and (joined := self._in_place(node, parts)):
            return joined
        starts = [0, *itertools.accumulate(part.width for part in parts)]
        slots = tuple(start + slot for start, part in zip(starts, parts, strict=False) for slot in part.slots)
        own_widths = sum(self._width_for(len(part.slots)) for part in parts)
        if starts[-1] > max(own_widths, 1.25 * len(slots) + 8 * len(parts)):  # shares of wider tensors would pile up
            return None
        wide = self._writer.repeat(node, *(part.wide for part in parts))
        return PaddedChannels(wide, slots, starts[-1], parts[0].rank)

    def _in_place(self, node: ir.Node, parts: list[PaddedChannels]) -> PaddedChannels | None:
        """Joins two parts by writing the second Conv's channels into the free slots of the first part."""
        for index, (kept, computed) in enumerate((parts, parts[::-1])):
            free, value = kept.free[: len(computed.slots)], node.inputs[1 - index]
            if len(free) < len(computed.slots) or not value or not only_consumer(value):
                continue
            if moved := self._moved(computed, free, kept.width):
                ones = np.ones((len(kept.slots), *[1] * (kept.rank - 2)), Operands(moved).number_type)
                mask = self._editor.constant(scatter_channels(ones, 0, kept.slots, kept.width), "kept")
                joined = self._writer.add("Add", moved, self._writer.add("Mul", kept.wide, mask), name=str(node.name))
                return replace(kept, wide=joined, slots=free + kept.slots if index else kept.slots + free)
        return None

    def _moved(self, padding: PaddedChannels, slots: Slots, width: int) -> ir.Value | None:
        """Repeats a Conv and its activation, with their channels in these slots and zeros in the others."""
        activation = made_by(padding.wide, *_ZERO_AT_ZERO)
        result = activation.inputs[0] if activation else padding.wide
        node = result.producer() if result else None
        if node is None or not (conv := self._reader.convolution(node)) or conv.groups > 1:
            return None
        operands, rows = self._reader.operands(node), list(padding.slots)
        weights, bias = (scatter_channels(array[rows], 0, slots, width) for array in (operands.weights, operands.bias))
        writer = FormWriter(self._editor, [node, *filter(None, [activation])], [], place=self._writer.place)
        result = conv.write(writer, Operands(operands.data, weights, bias))
        return writer.repeat(activation, result) if activation else result
