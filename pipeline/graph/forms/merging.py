"""Merges linear layers that read one tensor: siblings into a wider layer, and summed branches into one kernel."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import attribute, is_op, made_by, only_consumer
from pipeline.graph.forms.composition import Step
from pipeline.graph.forms.layers import Convolution, Layer, Operands, Product, Window
from pipeline.graph.forms.matches import LayerMatch
from pipeline.graph.forms.reader import LayerReader, activation_of
from pipeline.graph.forms.sizes import Shape, Size
from pipeline.graph.forms.writer import FormWriter


@dataclass(frozen=True)
class ParallelLayers(Layer):
    """Describes layers of one input by the layer that does the work of all."""

    parts: tuple[Layer, ...]
    merged: Layer

    @property
    def result_shape(self) -> Shape:
        return self.merged.result_shape

    def time_to_beat_us(self) -> float:
        return sum(part.estimate_us() for part in self.parts)

    @property
    def weight_count(self) -> int:
        return self.merged.weight_count

    @property
    def multiply_adds(self) -> Size:
        return self.merged.multiply_adds


def merge(layers: ParallelLayers) -> Step:
    """Computes the layers as one."""
    return Step(layers.merged, lambda writer, operands, compute: compute(operands))


@dataclass(frozen=True)
class SiblingsMatch(LayerMatch):
    """Holds layers of one input, whose results lie side by side in the merged layer's."""

    widths: Sequence[int]
    axis: int
    shares_activation: bool

    def activation(self) -> list[ir.Node]:
        return activation_of(self.result) if self.shares_activation else []

    def absorbed(self) -> list[ir.Node]:
        return [step for node in self.nodes for step in activation_of(node.outputs[0])]

    def replace_results(self, writer: FormWriter, new: ir.Value, *, activated: bool) -> None:
        ranges = itertools.pairwise([0, *itertools.accumulate(self.widths)])
        for node, bounds in zip(self.nodes, ranges, strict=True):
            last = activation_of(node.outputs[0])[-1] if activated else node
            writer.editor.replace(last.outputs[0], writer.slice(new, {self.axis: bounds}))


def _activation_kind(node: ir.Node) -> str:
    nodes = activation_of(node.outputs[0])
    return str([(step.op_type, [(name, attr.value) for name, attr in step.attributes.items()]) for step in nodes])


def find_siblings(reader: LayerReader, *, only_alike: bool = False) -> Iterator[SiblingsMatch]:
    """Yields each group of ungrouped convolutions, or of products, that read one tensor.

    With `only_alike`, those of a group have the same windows and activation. Layers that feed a network output are left
    out: copying their slices costs more than merging saves.
    """
    groups: dict[object, dict[ir.Node, Convolution | Product]] = defaultdict(dict)
    for node in reader.model.graph:
        layer = reader.convolution(node) or reader.product(node)
        if layer is None or layer.groups > 1:
            continue
        if not any(step.outputs[0].is_graph_output() for step in (node, *activation_of(node.outputs[0]))):
            geometry = isinstance(layer, Convolution) and (layer.windows if only_alike else _alignment(layer))
            groups[node.inputs[0], geometry, only_alike and _activation_kind(node)][node] = layer
    for group in groups.values():
        if len(group) > 1:
            yield _siblings(reader, group)


def _siblings(reader: LayerReader, group: dict[ir.Node, Convolution | Product]) -> SiblingsMatch:
    nodes, layers = list(group), tuple(group.values())
    convs, widths = [layer for layer in layers if isinstance(layer, Convolution)], [layer.outputs for layer in layers]
    merged = replace(_covering(convs) if convs else layers[0], outputs=sum(widths))

    def operands() -> Operands:
        parts = [reader.operands(node) for node in nodes]
        weights = [part.weights for part in parts]
        if isinstance(merged, Convolution):
            weights = [_placed(array, conv, merged) for array, conv in zip(weights, convs, strict=True)]
        bias = np.concatenate([part.bias for part in parts])
        return Operands(parts[0].data, np.concatenate(weights, axis=0 if convs else 1), bias)

    return SiblingsMatch(
        "siblings",
        nodes,
        layer=ParallelLayers(merged.shape, layers, merged),
        operands=operands,
        result=nodes[0].outputs[0],
        widths=widths,
        axis=1 if convs else -1,
        shares_activation=len(set(map(_activation_kind, nodes))) == 1,
    )


def _alignment(conv: Convolution) -> tuple[tuple[int, int], ...]:
    """Returns what convolutions of one tensor must share for their results to lie on one grid."""
    return tuple((window.stride, window.before + window.after - window.span) for window in conv.windows)


def _covering(convs: Sequence[Convolution]) -> Convolution:
    """Returns the convolution whose window holds the taps of all these, which have one alignment."""
    windows = []
    for along in zip(*(conv.windows for conv in convs), strict=True):
        before, after = max(window.before for window in along), max(window.after for window in along)
        offsets = [before - window.before + offset for window in along for offset in window.offsets]
        dilation = int(np.gcd.reduce(offsets)) or 1
        windows.append(Window(max(offsets) // dilation + 1, along[0].stride, dilation, before, after))
    return replace(convs[0], windows=tuple(windows), groups=int(np.gcd.reduce([conv.groups for conv in convs])))


def _placed(weights: np.ndarray, conv: Convolution, covering: Convolution) -> np.ndarray:
    """Returns a convolution's weights in the window and the groups of one that covers it."""
    placed = np.zeros((conv.outputs, covering.group_inputs, *covering.kernel), weights.dtype)
    taps = [
        [(wide.before - window.before + offset) // wide.dilation for offset in window.offsets]
        for window, wide in zip(conv.windows, covering.windows, strict=True)
    ]
    for group in range(conv.groups):
        rows = np.arange(conv.group_outputs) + group * conv.group_outputs
        columns = (np.arange(conv.group_inputs) + group * conv.group_inputs) % covering.group_inputs
        placed[np.ix_(rows, columns, *map(np.array, taps))] = weights[rows]
    return placed


@dataclass(frozen=True)
class _Branch:
    """Holds a term of a sum that is a convolution of `source`, a BatchNormalization, both, or `source` itself."""

    source: ir.Value
    convolution: ir.Node | None
    normalization: ir.Node | None

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for node in (self.convolution, self.normalization) if node]


def _branch(reader: LayerReader, term: ir.Value) -> _Branch:
    normalization = made_by(term, "BatchNormalization") if only_consumer(term) else None
    if normalization and len(normalization.outputs) == 1 and all(map(reader.is_constant, normalization.inputs[1:])):
        term = normalization.inputs[0] or term
    else:
        normalization = None
    conv = term.producer() if only_consumer(term) and reader.convolution(term.producer()) else None
    return _Branch((conv and conv.inputs[0]) or term, conv, normalization)


def _terms(node: ir.Node) -> tuple[list[ir.Node], list[ir.Value]]:
    """Returns the Adds that make one sum, the last first, and its terms."""
    adds, terms = [node], list[ir.Value]()
    for value in filter(None, node.inputs):
        if only_consumer(value) and (inner := made_by(value, "Add")):
            more_adds, more_terms = _terms(inner)
            adds, terms = adds + more_adds, terms + more_terms
        else:
            terms.append(value)
    return adds, terms


@dataclass(frozen=True)
class BranchesMatch(LayerMatch):
    """Holds a sum in which some terms are convolutions of one tensor."""

    terms: Sequence[tuple[ir.Node, int]]  # where the others are read, as an Add and the index of its input

    def activation(self) -> list[ir.Node]:
        return [] if self.terms else super().activation()

    def replace_results(self, writer: FormWriter, new: ir.Value, *, activated: bool) -> None:
        others = [value for node, index in self.terms if (value := node.inputs[index])]
        super().replace_results(writer, writer.combine("Add", [new, *others]), activated=activated)


def find_branches(reader: LayerReader) -> Iterator[BranchesMatch]:
    """Yields each sum of convolutions of one tensor and perhaps the tensor itself, such as a 3x3 beside a 1x1."""
    for node in reader.model.graph:
        if not is_op(node, "Add") or is_op(only_consumer(node.outputs[0]), "Add"):
            continue
        adds, terms = _terms(node)
        branches = {term: _branch(reader, term) for term in terms}
        convs = [(b, conv) for b in branches.values() if (conv := reader.convolution(b.convolution))]
        if not convs or len(branches) < len(terms):
            continue
        sources = [branch.source for branch in branches.values()]
        first, like = max(convs, key=lambda pair: sources.count(pair[0].source))
        identity = replace(like, windows=(Window(),) * len(like.windows), outputs=like.channels, groups=like.channels)
        layers = {term: reader.convolution(branch.convolution) or identity for term, branch in branches.items()}
        merged = {
            term: layer
            for term, layer in layers.items()
            if branches[term].source is first.source
            and (layer.outputs, _alignment(layer)) == (like.outputs, _alignment(like))
        }
        if len(merged) > 1:
            yield _summed(reader, adds, {branches[term]: layer for term, layer in merged.items()}, set(merged))


def _summed(
    reader: LayerReader, adds: Sequence[ir.Node], layers: dict[_Branch, Convolution], terms: set[ir.Value]
) -> BranchesMatch:
    merged = _covering(list(layers.values()))

    def operands() -> Operands:
        main = reader.operands(next(branch.convolution for branch in layers if branch.convolution))
        total, total_bias = np.zeros(()), np.zeros(merged.outputs)
        for branch, conv in layers.items():
            weights, bias = np.ones((conv.outputs, 1, *conv.kernel)), np.zeros(conv.outputs)
            if branch.convolution:
                own = reader.operands(branch.convolution)
                weights, bias = own.weights.astype(float), own.bias.astype(float)
            if node := branch.normalization:
                scale, shift, mean, variance = (reader.constant(value).astype(float) for value in node.inputs[1:])
                scale = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
                weights, bias = (weights.T * scale).T, (bias - mean) * scale + shift
            total, total_bias = total + _placed(weights, conv, merged), total_bias + bias
        return Operands(main.data, total.astype(main.weights.dtype), total_bias.astype(main.weights.dtype))

    inner = terms | {node.outputs[0] for node in adds}
    return BranchesMatch(
        "branches",
        [*adds, *(node for branch in layers for node in branch.nodes)],
        layer=ParallelLayers(merged.shape, tuple(layers.values()), merged),
        operands=operands,
        result=adds[0].outputs[0],
        terms=[(node, index) for node in adds for index, value in enumerate(node.inputs) if value not in inner],
    )
