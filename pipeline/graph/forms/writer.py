"""Adds the nodes of a form to a graph."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, Editor
from pipeline.graph.forms import origins
from pipeline.graph.forms.sizes import Size, Varying, fixed, product

END = 2**31 - 1  # of an axis, for a Slice
MOST_AXES = 8  # that a tensor can have in TensorRT


class FormWriter:
    """Adds nodes in front of a site, and marks each with the nodes that it stands for.

    The first of `replaced` is the site's main node, and the usual `place`. Sizes that vary are read from `inputs`.
    """

    def __init__(
        self, editor: Editor, replaced: Sequence[ir.Node], inputs: Sequence[ir.Value], place: ir.Node | None = None
    ) -> None:
        self.editor, self.name = editor, str(replaced[0].name)
        self._main, self.place, self._inputs = replaced[0], place or replaced[0], inputs
        self._marks = origins.marks_for(replaced)
        self._computed_sizes: dict[Varying, ir.Value] = {}
        self._paddings: dict[ir.Value, tuple[ir.Value, list[Size]]] = {}  # the source and the amounts, by result
        self._reshaped: dict[ir.Value, ir.Value] = {}  # the source, by result

    def add(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node, and returns its output."""
        result = self.editor.add(op, inputs, self.place, **attributes)
        node = result.producer()
        assert node is not None
        node.metadata_props.update(self._marks)
        return result

    def add_main(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node that does the site's main work. The first takes the site's name, so that profiles show it."""
        result = self.add(op, *inputs, **attributes)
        if self._main.name == self.name and (node := result.producer()):
            node.name, self._main.name = self.name, node.name
        return result

    def repeat(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        """Adds a node with the same operator and attributes on other inputs."""
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return self.add(node.op_type, *inputs, name=str(node.name), dtype=node.outputs[0].dtype, **attributes)

    def repeat_all(self, nodes: Sequence[ir.Node], old: ir.Value, new: ir.Value) -> ir.Value:
        """Adds a copy of nodes that read `old`, constants and each other, on `new`. Returns the last result."""
        copies: dict[ir.Value | None, ir.Value] = {old: new}
        for node in nodes:
            new = copies[node.outputs[0]] = self.repeat(node, *(copies.get(value, value) for value in node.inputs))
        return new

    def constant(self, array: np.ndarray, role: str) -> ir.Value:
        """Adds a constant that is named after the site."""
        return self.editor.constant(array, f"{self.name}_{role}")

    def integers(self, sizes: Sequence[Size], name: str) -> ir.Value:
        """Returns a vector of sizes, which the graph computes if any varies."""
        if (numbers := fixed(sizes)) is not None:
            return self.editor.integers(numbers, name)
        parts = [self._size(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, name=f"{self.name}/{name}", axis=0)

    def _size(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return self.editor.integers([size], "size")
        if size not in self._computed_sizes:
            name, (left, right) = f"{self.name}/size", size.operands
            if size.op == "Shape":
                assert isinstance(left, int)
                shape = self.add("Shape", self._inputs[left], name=name, dtype=DT.INT64)
                self._computed_sizes[size] = self.add("Gather", shape, self._size(right), name=name)
            else:
                self._computed_sizes[size] = self.add(size.op, self._size(left), self._size(right), name=name)
        return self._computed_sizes[size]

    def reshape(self, source: ir.Value, shape: Sequence[Size]) -> ir.Value:
        """Adds a Reshape. Two in a row become one."""
        source = self._reshaped.get(source, source)
        if sum(isinstance(size, Varying) for size in shape) == 1:
            shape = [-1 if isinstance(size, Varying) else size for size in shape]
        result = self.add("Reshape", source, self.integers(shape, "shape"))
        self._reshaped[result] = source
        return result

    def rearrange(self, source: ir.Value, old: Sequence[str], new: Sequence[str], /, **sizes: Size) -> ir.Value:
        """Moves factors between axes, with a Reshape, a Transpose and a Reshape, of which it adds those it needs.

        `old` and `new` name the factors of each axis, as in einops: `["n", "g c"]` to `["g", "n", "c"]`.
        """
        layouts = [[axis.split() for axis in layout] for layout in (old, new)]
        whole_axes = [{axis[0] for axis in layout if len(axis) == 1} for layout in layouts]
        kept = {name for name, size in sizes.items() if size != 1} | (whole_axes[0] & whole_axes[1])
        before, after = ([[name for name in axis if name in kept] for axis in layout] for layout in layouts)
        old_order, new_order = (list(itertools.chain(*layout)) for layout in (before, after))
        if old_order != new_order:
            assert len(old_order) <= MOST_AXES
            if any(len(axis) != 1 for axis in before):
                source = self.reshape(source, [sizes[name] for name in old_order])
            source = self.add("Transpose", source, perm=[old_order.index(name) for name in new_order])
            before = [[name] for name in new_order]
        if before == after:
            return source
        return self.reshape(source, [product(sizes[name] for name in axis) for axis in after])

    def pad(self, source: ir.Value, before: Sequence[Size], after: Sequence[Size], *, fill: float = 0) -> ir.Value:
        """Adds a Pad at the two ends of each axis, unless it would add nothing. Two that add zeros become one."""
        amounts = [*before, *after]
        if all(amount == 0 for amount in amounts):
            return source
        if fill:
            assert source.dtype is not None
            filler = self.constant(np.array(fill, source.dtype.numpy()), "fill")
            return self.add("Pad", source, self.integers(amounts, "pads"), filler)
        if source in self._paddings:
            source, earlier = self._paddings[source]
            amounts = [one + other for one, other in zip(amounts, earlier, strict=True)]
        result = self.add("Pad", source, self.integers(amounts, "pads"))
        self._paddings[result] = source, amounts
        return result

    def slice(self, source: ir.Value, ranges: Mapping[int, tuple[Size, ...]]) -> ir.Value:
        """Adds a Slice, given the start, the end and perhaps the step on each axis. With no ranges it adds nothing."""
        if not ranges:
            return source
        starts, ends, steps = zip(*([*bounds, 1][:3] for bounds in ranges.values()), strict=True)
        return self.add("Slice", source, *(self.integers(part, "slice") for part in (starts, ends, [*ranges], steps)))

    def windows(self, source: ir.Value, axis: int, count: Size, stride: int, offsets: Sequence[int]) -> ir.Value:
        """Adds a Gather that replaces an axis by two: `count` windows, and the elements at these offsets in each."""
        if isinstance(count, int):
            indices = self.constant(np.arange(count)[:, None] * stride + np.array(offsets, np.int64), "windows")
        else:
            zero, step = (self.constant(np.array(number, np.int64), "range") for number in (0, stride))
            end = self.reshape(self._size(count * stride), [])
            starts = self.reshape(self.add("Range", zero, end, step, name=f"{self.name}/starts"), [count, 1])
            indices = self.add("Add", starts, self.editor.integers(offsets, "offsets"))
        return self.add("Gather", source, indices, axis=axis)

    def reduce(self, op: str, source: ir.Value, axes: Sequence[int], *, keep: bool, main: bool = True) -> ir.Value:
        """Adds a reduction, in the way that the model's opset writes it."""
        inputs, attributes = self.editor.axes(op, axes, "axes")
        return (self.add_main if main else self.add)(op, source, *inputs, **attributes, keepdims=int(keep))

    def combine(self, op: str, parts: Sequence[ir.Value]) -> ir.Value:
        """Joins tensors with an elementwise operator, from left to right."""
        total = parts[0]
        for part in parts[1:]:
            total = self.add(op, total, part, name=f"{self.name}/sum")
        return total


def slice_after(editor: Editor, source: ir.Value, axis: int, bounds: tuple[int, int, int]) -> ir.Value:
    """Adds a Slice of one axis right after `source`, given its start, end and step."""
    start, end, step = bounds
    return editor.add("Slice", [source, *(editor.integers([n], "slice") for n in (start, end, axis, step))], source)
