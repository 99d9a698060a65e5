"""Gives a Resize other forms, and moves a pointwise convolution to the smaller side of a Resize or an average pool."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Editor, attribute, is_float, is_op, made_by, only_consumer, operand
from pipeline.graph.forms.composition import Compute, Step, Transformation
from pipeline.graph.forms.estimates import copy_us
from pipeline.graph.forms.folding import UpsampledConvolution
from pipeline.graph.forms.layers import Convolution, Layer, Operands
from pipeline.graph.forms.matches import LayerMatch, LocalMatch
from pipeline.graph.forms.reader import ACTIVATIONS, LayerReader, resize_inputs, resizes_space
from pipeline.graph.forms.sizes import Shape, fixed, largest, product, with_entry
from pipeline.graph.forms.writer import MOST_AXES, FormWriter

_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@dataclass(frozen=True)
class Resampling(Layer):
    """Describes a Resize of the spatial axes that is linear, or that repeats each position."""

    space: Shape  # of the result
    coordinates: str | None = None  # how a linear one maps positions
    factors: tuple[int, ...] = ()  # how often one that is not linear repeats

    @property
    def result_shape(self) -> Shape:
        return (*self.shape[:2], *self.space)


def as_copies(layer: Resampling) -> Step | None:
    """Repeats positions with an Expand, which fuses with the addition that often follows."""
    if not layer.factors or 2 + 2 * len(layer.factors) > MOST_AXES:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data = writer.reshape(operands.data, (*layer.shape[:2], *(n for size in layer.shape[2:] for n in (size, 1))))
        copies = writer.integers((1, 1, *(n for factor in layer.factors for n in (1, factor))), "copies")
        return writer.reshape(writer.add_main("Expand", data, copies), layer.result_shape)

    return Step(None, write, copy_us(product(layer.result_shape)), only_moves=False)


def as_products(layer: Resampling) -> Step | None:
    """Interpolates along each axis with a matrix product."""
    old, new, coordinates = fixed(layer.shape[2:]), fixed(layer.space), layer.coordinates
    if not coordinates or not old or not new:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        data, shape = operands.data, layer.shape
        for axis in reversed([axis for axis in range(len(old)) if old[axis] != new[axis]]):
            matrix = _interpolation(old[axis], new[axis], coordinates).astype(operands.number_type)
            if axis == len(old) - 1:
                data = writer.add_main("MatMul", data, writer.constant(matrix.T, "interpolation"))
            else:
                data = writer.reshape(data, (*shape[: 3 + axis], product(shape[3 + axis :])))
                data = writer.add_main("MatMul", writer.constant(matrix, "interpolation"), data)
            shape = with_entry(shape, 2 + axis, new[axis])
        return writer.reshape(data, shape)

    return Step(None, write, 2 * copy_us(product(layer.result_shape)), only_moves=False, elements=max(old) * max(new))


def _interpolation(old: int, new: int, coordinates: str) -> np.ndarray:
    """Returns the weight of each old position in each new one."""
    places = np.arange(new, dtype=float)
    if coordinates == "align_corners":
        places *= (old - 1) / max(new - 1, 1)
    elif coordinates == "asymmetric":
        places *= old / new
    elif coordinates == "half_pixel" or new > 1:
        places = (places + 0.5) * old / new - 0.5
    return np.maximum(0, 1 - np.abs(places.clip(0, old - 1)[:, None] - np.arange(old)))


def resampling(reader: LayerReader, node: ir.Node | None) -> Resampling | None:
    """Describes a Resize, if it is one of the two kinds."""
    if node is None or not resizes_space(reader, node) or not is_float(node.inputs[0]):
        return None
    shape, result = reader.shape(node.inputs[0]), reader.shape(node.outputs[0])
    assert shape and result
    pairs = list(zip(*(reader.analysis.at_corners(value) for value in (node.inputs[0], node.outputs[0])), strict=True))
    ratios = {tuple(np.divide(new.shape[2:], old.shape[2:]).tolist()) for old, new in pairs}
    scales = None if operand(node, 3) else reader.analysis.fixed(operand(node, 2))
    # Positions follow the scales that were given, which a rounded size may not reflect.
    is_exact = scales is not None and set(ratios) == {tuple(scales[-len(shape[2:]) :].tolist())}
    if len(ratios) > 1 or not (is_exact or (operand(node, 3) and fixed(shape[2:]) and fixed(result[2:]))):
        return None
    mode, coordinates = (
        attribute(node, "mode", "nearest"),
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
    )
    if mode == "linear" and coordinates in _COORDINATE_MODES and not attribute(node, "antialias"):
        return Resampling(shape, result[2:], coordinates)
    rounds = attribute(node, "nearest_mode", "round_prefer_floor").startswith("round")
    floors = attribute(node, "nearest_mode") == "floor"
    repeats = (coordinates == "asymmetric" and floors) or (coordinates in _COORDINATE_MODES[:2] and rounds)
    factors = tuple(map(int, ratio := ratios.pop()))
    if mode != "nearest" or not repeats or factors != ratio:
        return None
    return Resampling(shape, tuple(size * n for size, n in zip(shape[2:], factors, strict=True)), factors=factors)


def find_upsampled(reader: LayerReader) -> Iterator[LayerMatch]:
    """Yields each convolution that alone reads a DepthToSpace or repeated positions, perhaps through an activation."""
    for node in reader.model.graph:
        if not (conv := reader.convolution(node)) or not (value := node.inputs[0]) or not only_consumer(value):
            continue
        between = [step] if (step := made_by(value, *ACTIVATIONS)) and only_consumer(step.inputs[0] or value) else []
        upsampling = made_by(between[0].inputs[0] if between else value, "DepthToSpace", "Resize")
        if upsampling is None or not (shape := reader.shape(upsampling.inputs[0])):
            continue
        factors: tuple[int, ...]
        if upsampling.op_type == "DepthToSpace":
            factors, mode = (attribute(upsampling, "blocksize"),) * 2, attribute(upsampling, "mode", "DCR")
        else:
            factors, mode = resize.factors if (resize := resampling(reader, upsampling)) else (), "nearest"
        if factors:
            space = (size * factor for size, factor in zip(shape[2:], factors, strict=True))
            layer = UpsampledConvolution(shape, replace(conv, shape=(shape[0], conv.channels, *space)), factors, mode)
            nodes = [node, upsampling, *between]
            yield UpsampledMatch("upsampled", nodes, layer, partial(reader.operands, node), node.outputs[0])


@dataclass(frozen=True)
class UpsampledMatch(LayerMatch):
    """Holds a convolution, the upsampling before it, and any activation between the two."""

    def start(self, editor: Editor, replaced: Sequence[ir.Node]) -> tuple[FormWriter, Operands]:
        _, upsampling, *between = self.nodes
        data = upsampling.inputs[0]
        assert data is not None
        writer = FormWriter(editor, replaced, [data])
        return writer, self.operands().on(writer.repeat_all(between, upsampling.outputs[0], data))


@dataclass(frozen=True)
class CommutedMatch(LocalMatch):
    """Holds a pointwise convolution that can run on a smaller map, on the other side of Resizes or of a pool."""

    reader: LayerReader
    conv: Convolution
    resamplings: Sequence[ir.Node]
    shapes: Sequence[Shape]  # of the smaller maps
    widths: Sequence[int] = ()  # of the parts of a Concat that the convolution reads

    @property
    def _is_first(self) -> bool:
        return self.resamplings[0].inputs[0] is self.nodes[0].outputs[0]

    def describe(self) -> str:
        steps = [(node.op_type, attribute(node, "mode")) for node in self.resamplings]
        return f"{self.conv!r} {steps} {list(self.shapes)} {list(self.widths)}"

    def forms(self, transformations: Sequence[Transformation]) -> list[str]:
        return ["commute"]

    def apply(self, editor: Editor, form: str, transformations: Sequence[Transformation]) -> bool:
        if form != "commute":
            return False
        operands = self.reader.operands(self.nodes[0])
        if self._is_first:
            (step,) = self.resamplings
            writer = FormWriter(editor, self.nodes, [], place=step)
            small = self._resample(writer, step, operands.data, self.conv.channels - self.conv.outputs)
            editor.replace(step.outputs[0], self.conv.write(writer, operands.on(small)))
        else:
            editor.replace(self.nodes[0].outputs[0], self._convolve_parts(FormWriter(editor, self.nodes, []), operands))
        return True

    def _resample(self, writer: FormWriter, step: ir.Node, data: ir.Value, more_channels: int) -> ir.Value:
        others = (
            resize_inputs(self.reader, writer, step, more_channels) if step.op_type == "Resize" else step.inputs[1:]
        )
        return writer.repeat(step, data, *others)

    def _convolve_parts(self, writer: FormWriter, operands: Operands) -> ir.Value:
        """Convolves each part of the input with its own share of the weights, and adds the results."""
        values = list(filter(None, self.nodes[1].inputs)) if self.widths else [operands.data]
        shares = np.split(operands.weights, list(itertools.accumulate(self.widths))[:-1], axis=1)
        terms, bias = [], operands.bias
        for value, weights in zip(values, shares, strict=True):
            if (step := value.producer()) and step in self.resamplings and (small := step.inputs[0]):
                term = self.conv.write(writer, Operands(small, weights, bias))
                terms.append(self._resample(writer, step, term, len(weights) - weights.shape[1] * self.conv.groups))
            else:
                terms.append(self.conv.write(writer, Operands(value, weights, bias)))
            bias = np.zeros_like(bias)
        return writer.combine("Add", terms)


def find_commuting(reader: LayerReader) -> Iterator[CommutedMatch]:
    """Yields each pointwise convolution that is followed by a shrinking mean, or reads enlarged maps."""
    for node in reader.model.graph:
        if not (conv := reader.convolution(node)) or not conv.is_pointwise or not (data := node.inputs[0]):
            continue
        after = only_consumer(node.outputs[0])
        small = reader.shape(after.outputs[0]) if after and _takes_means(reader, after) else None
        if after and small and largest(product(small)) < largest(product(conv.result_shape)):
            yield CommutedMatch("resampled", [node, after], reader, conv, resamplings=[after], shapes=[small])
            continue
        joined = made_by(data, "Concat") if conv.groups == 1 and only_consumer(data) else None
        if joined and attribute(joined, "axis") % len(conv.shape) != 1:
            continue
        parts = list(joined.inputs) if joined else [data]
        widths = fixed([shape[1] for part in parts if (shape := reader.shape(part))])
        enlarging = {
            step: shape
            for part in parts
            if part and only_consumer(part) and (step := part.producer()) and resizes_space(reader, step)
            if (shape := reader.shape(step.inputs[0])) and largest(product(shape[2:])) < largest(product(conv.space))
        }
        if enlarging and widths and len(widths) == len(parts):
            nodes, shapes = [node, *filter(None, [joined]), *enlarging], list(enlarging.values())
            yield CommutedMatch(
                "resampled",
                nodes,
                reader,
                conv,
                resamplings=list(enlarging),
                shapes=shapes,
                widths=widths if joined else (),
            )


def _takes_means(reader: LayerReader, node: ir.Node) -> bool:
    """Tells whether each result is a mean of positions in one channel, so that a bias passes through unchanged."""
    if is_op(node, "AveragePool"):
        return (pool := reader.pool(node)) is not None and not pool.counts_padding
    return is_op(node, "GlobalAveragePool") or resizes_space(reader, node)
