"""Finds attentions, folds their biases into their queries and keys, and pads their heads.

A bias that depends on the key only through its row, or only through its column, is a short product: the query's bias
for each row, times a one-hot vector that says which row the key is in. Joined to the heads, it is never written out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, MOVEMENT_OPS, attribute, is_op, made_by, only_consumer
from pipeline.graph.forms.composition import Compute, Numbers, Step
from pipeline.graph.forms.estimates import copy_us, product_us
from pipeline.graph.forms.layers import Layer, Operands
from pipeline.graph.forms.matches import LayerMatch
from pipeline.graph.forms.reader import LayerReader
from pipeline.graph.forms.sizes import Shape, Size, fixed, product, rounded_up, timed
from pipeline.graph.forms.writer import FormWriter

_COPIES = MOVEMENT_OPS - {"Where", "Pad", "Concat"}  # their results hold only elements of their first input


@dataclass(frozen=True)
class GridBias:
    """Describes a bias that each query has for some of the axes of the grid that the keys lie on."""

    grid: tuple[int, ...]
    sizes: tuple[int, ...]  # the grid's, with 1 along each axis that it does not depend on

    def one_hot(self) -> np.ndarray:
        """Returns, for each key, which of the query's values is its bias."""
        count = math.prod(self.sizes)
        return np.eye(count)[np.broadcast_to(np.arange(count).reshape(self.sizes), self.grid).ravel()]


@dataclass(frozen=True, kw_only=True)
class AttentionOperands(Operands):
    """Holds an attention's inputs. `data` is the queries."""

    keys: ir.Value  # transposed
    values: ir.Value
    scale: float
    grid_biases: Sequence[ir.Value]
    masks: Sequence[ir.Value]  # whatever else is added to the scores
    softmax: Sequence[ir.Node]  # with any guard against NaN

    @property
    def tensors(self) -> list[ir.Value]:
        return [self.data, self.keys]


@dataclass(frozen=True)
class Attention(Layer):
    """Describes an attention whose queries have this shape."""

    key_shape: Shape  # transposed
    value_width: int
    grid_biases: tuple[GridBias, ...]
    masks: tuple[Shape, ...]

    @property
    def width(self) -> int:
        """Returns the length of a query."""
        return timed(self.shape[-1])

    @property
    def scores(self) -> Size:
        """Returns the number of scores."""
        return product((*self.shape[:-1], self.key_shape[-1]))

    @property
    def result_shape(self) -> Shape:
        return (*self.shape[:-1], self.value_width)

    @property
    def multiply_adds(self) -> Size:
        return self.scores * (self.width + self.value_width)

    def _arithmetic_us(self) -> float:
        width = rounded_up(self.width, 8)
        return product_us(self.scores * (width + self.value_width), inputs=width, outputs=64) * 1.5

    def estimate_us(self) -> float:
        # A fused kernel takes one width for queries and values. Without it the scores are written and read twice.
        passes = bool(self.grid_biases) + 2 * (self.width != self.value_width)
        return super().estimate_us() + passes * copy_us(self.scores)

    def time_to_beat_us(self) -> float:
        return self.estimate_us()

    def write(self, writer: FormWriter, operands: Operands) -> ir.Value:
        assert isinstance(operands, AttentionOperands)
        if operands.data.dtype == DT.FLOAT:
            scores = _scaled(writer, writer.add("MatMul", operands.data, operands.keys), operands)
        else:  # no range protection follows, and the unscaled product could overflow
            scores = writer.add("MatMul", _scaled(writer, operands.data, operands), operands.keys)
        biases = []
        for bias, value in zip(self.grid_biases, operands.grid_biases, strict=True):
            rows = writer.reshape(value, (product(self.shape[:-1]), *bias.sizes))
            rows = writer.add("Expand", rows, writer.integers((1, *bias.grid), "grid"))
            biases.append(writer.reshape(rows, (*self.shape[:-1], self.key_shape[-1])))
        scores, old_scores = writer.combine("Add", [scores, *biases, *operands.masks]), operands.softmax[0].inputs[0]
        assert old_scores is not None
        return writer.add_main("MatMul", writer.repeat_all(operands.softmax, old_scores, scores), operands.values)


def _scaled(writer: FormWriter, value: ir.Value, operands: AttentionOperands) -> ir.Value:
    if operands.scale == 1:
        return value
    return writer.add("Mul", value, writer.constant(np.array(operands.scale, operands.number_type), "scale"))


def _with_width(layer: Attention, width: int) -> Attention:
    key_shape = (*layer.key_shape[:-2], width, layer.key_shape[-1])
    return replace(layer, shape=(*layer.shape[:-1], width), key_shape=key_shape)


def _transposed(writer: FormWriter, value: ir.Value, rank: int) -> ir.Value:
    return writer.add("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2])


def fold_bias(layer: Attention) -> Step | None:
    """Joins the grid biases to the queries, and each key's place on the grid to the keys."""
    if not layer.grid_biases:
        return None
    counts, rank = [math.prod(bias.sizes) for bias in layer.grid_biases], len(layer.key_shape)
    inner = replace(_with_width(layer, layer.width + sum(counts)), grid_biases=())

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        assert isinstance(operands, AttentionOperands)
        biases = [writer.reshape(v, (*layer.shape[:-1], n)) for v, n in zip(operands.grid_biases, counts, strict=True)]
        queries = writer.add("Concat", _scaled(writer, operands.data, operands), *biases, axis=-1)
        places = np.concatenate([bias.one_hot() for bias in layer.grid_biases], axis=1).astype(operands.number_type)
        copies = writer.integers((*layer.key_shape[:-2], 1, 1), "heads")
        keys = _transposed(writer, operands.keys, rank)
        keys = writer.add("Concat", keys, writer.add("Expand", writer.constant(places, "places"), copies), axis=-1)
        return compute(replace(operands, data=queries, keys=_transposed(writer, keys, rank), scale=1, grid_biases=()))

    return Step(inner, write, copy_us(product(inner.shape)))


def _widened(writer: FormWriter, value: ir.Value, rank: int, amount: int) -> ir.Value:
    return writer.pad(value, (0,) * rank, (*(0,) * (rank - 1), amount))


def pad_heads(layer: Attention, multiple: int) -> Step | None:
    """Pads the queries and keys with zeros, to a multiple."""
    width, rank = rounded_up(layer.width, multiple), len(layer.shape)
    if width == layer.width:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        assert isinstance(operands, AttentionOperands)
        queries = _widened(writer, operands.data, rank, width - layer.width)
        keys = _widened(writer, _transposed(writer, operands.keys, rank), rank, width - layer.width)
        return compute(replace(operands, data=queries, keys=_transposed(writer, keys, rank)))

    return Step(_with_width(layer, width), write, copy_us(product(layer.shape)) / 4)


def multiples_for_heads(layer: Attention) -> list[Numbers]:
    """Lists the width of the values, which a fused kernel wants the queries to share, and the widths of its tiles."""
    return [(layer.value_width,), (32,)]


def pad_values(layer: Attention) -> Step | None:
    """Pads the values to the width of the queries, since fused kernels take one width for both."""
    if layer.value_width >= layer.width:
        return None

    def write(writer: FormWriter, operands: Operands, compute: Compute) -> ir.Value:
        assert isinstance(operands, AttentionOperands)
        values = _widened(writer, operands.values, len(layer.shape), layer.width - layer.value_width)
        return writer.slice(compute(replace(operands, values=values)), {-1: (0, layer.value_width)})

    return Step(replace(layer, value_width=layer.width), write, copy_us(product(layer.shape)) / 4)


Use = tuple[ir.Node, int]  # a node and the index of its input, which stays right when the input is replaced


def _read(use: Use) -> ir.Value:
    value = use[0].inputs[use[1]]
    assert value is not None
    return value


def _is_alone(value: ir.Value) -> bool:
    """Tells whether one node reads a value's data."""
    return sum(node.op_type != "Shape" for node, _ in value.uses()) == 1 and not value.is_graph_output()


def _addends(
    reader: LayerReader, use: Use, last_add: Use | None, nodes: list[ir.Node]
) -> Iterator[tuple[Use, Use | None]]:
    """Yields the terms of a sum that may be reshaped on the way, each with where the Add that broadcasts it is read.

    The nodes on the way are added to `nodes`.
    """
    value = _read(use)
    node = made_by(value, "Add", "Reshape") if _is_alone(value) and not reader.is_constant(value) else None
    sizes = [[tensor.size for tensor in reader.analysis.at_corners(v)] for v in (value, _read(last_add or use))]
    if node is None or sizes[0] != sizes[1]:
        yield use, last_add
        return
    nodes.append(node)
    if node.op_type == "Reshape":
        yield from _addends(reader, (node, 0), None, nodes)
    else:
        for index in range(2):
            yield from _addends(reader, (node, index), use, nodes)


def _unscaled(reader: LayerReader, use: Use, nodes: list[ir.Node]) -> tuple[Use, float]:
    """Returns what a value is a fixed multiple of, and the factor."""
    if (node := made_by(_read(use), "Mul", "Div")) and _is_alone(_read(use)):
        for index in (1, 0) if node.op_type == "Mul" else (1,):
            number = reader.analysis.fixed(node.inputs[index])
            if number is not None and number.size == 1 and number.ndim <= 1 and number.item():
                nodes.append(node)
                inner, factor = _unscaled(reader, (node, 1 - index), nodes)
                return inner, factor * float(number.item()) ** (1 if node.op_type == "Mul" else -1)
    return use, 1.0


def _makers(value: ir.Value | None) -> list[ir.Node]:
    """Returns the nodes that only copy elements on the way to a value, the last first, and the node before them."""
    node = value.producer() if value else None
    return [] if node is None else [node, *_makers(node.inputs[0])] if is_op(node, *_COPIES) else [node]


def _is_finite(reader: LayerReader, value: ir.Value) -> bool:
    """Tells whether a term cannot be a mask of -inf, whose product with a one-hot vector's zeros would be NaN."""
    if reader.is_constant(value):
        return bool(np.isfinite(reader.constant(value)).all())
    return any(is_op(node, "MatMul", "Einsum", "Gemm") for node in _makers(value))


@dataclass(frozen=True)
class AttentionMatch(LayerMatch):
    """Holds an attention, and the nodes that show its grid biases to be finite."""

    bias_makers: Sequence[ir.Node]

    @property
    def sample(self) -> Sequence[ir.Node]:
        return [*self.nodes, *self.bias_makers]


def _grid_bias(reader: LayerReader, term: ir.Value, total: ir.Value, key_count: Size) -> GridBias | None:
    shape, whole = reader.shape(term), reader.shape(total)
    if not shape or not whole or len(shape) != len(whole):
        return None
    first = next((axis for axis in range(len(whole)) if product(whole[axis:]) == key_count), None)
    if first is None or shape[:first] != whole[:first] or shape == whole or not _is_finite(reader, term):
        return None
    grid, sizes = fixed(whole[first:]), fixed(shape[first:])
    return GridBias(grid, sizes) if grid and sizes else None


def _softmax_nodes(reader: LayerReader, weights: ir.Value | None) -> list[ir.Node]:
    """Returns a Softmax over the last axis, and the copies and the guard against NaN that lead from it to `weights`."""
    nodes: list[ir.Node] = []
    while weights is not None and (node := made_by(weights, "Softmax", "Cast", "Identity", "Where")):
        test = made_by(node.inputs[0], "IsNaN") if node.op_type == "Where" else None
        if (set(weights.consumers()) - set(nodes) and nodes) or weights.is_graph_output():
            break
        nodes.insert(0, node)
        if node.op_type == "Softmax":
            rank = len(reader.shape(weights) or ())
            is_last = attribute(node, "axis", -1 if reader.model.opset_imports[""] >= 13 else 1) in (-1, rank - 1)
            return nodes if is_last else []
        if node.op_type == "Where":
            if not test or test.inputs[0] is not node.inputs[2] or not reader.is_constant(node.inputs[1]):
                break
            nodes.insert(0, test)
        weights = node.inputs[-1]
    return []


def find_attentions(reader: LayerReader) -> Iterator[LayerMatch]:
    """Yields each attention that is written as two products with a Softmax between them."""
    for node in reader.model.graph:
        weights = node.inputs[0] if is_op(node, "MatMul") else None
        softmax = _softmax_nodes(reader, weights) if weights and only_consumer(weights) else []
        if softmax and (match := _attention(reader, node, softmax)):
            yield match


def _attention(reader: LayerReader, last: ir.Node, softmax: list[ir.Node]) -> LayerMatch | None:
    nodes, scores = [last, *softmax], reader.shape(softmax[0].inputs[0])
    terms = dict(_addends(reader, (softmax[0], 0), None, nodes))
    for term in terms:
        scaling: list[ir.Node] = []
        use, scale = _unscaled(reader, term, scaling)
        if (first := made_by(_read(use), "MatMul")) and _is_alone(_read(use)) and reader.shape(_read(use)) == scores:
            break
    else:
        return None
    del terms[term]
    (queries, query_scale), (keys, key_scale) = (_unscaled(reader, (first, index), scaling) for index in range(2))
    shape, key_shape, values = reader.shape(_read(queries)), reader.shape(_read(keys), 1), reader.shape(last.inputs[1])
    if not (scores and shape and key_shape and values) or not 2 <= len(shape) == len(key_shape) == len(values):
        return None
    if shape[:-1] != scores[:-1] or not fixed((shape[-1], values[-1])) or _read(queries).dtype != last.outputs[0].dtype:
        return None
    biases, masks = {}, {}
    for term, total in terms.items():
        if total and (bias := _grid_bias(reader, _read(term), _read(total), key_shape[-1])):
            biases[term] = bias
        elif reader.shape(_read(total or term)) == scores:
            masks[term] = reader.shape(_read(term)) or ()
        else:
            return None
    layer = Attention(shape, key_shape, timed(values[-1]), tuple(biases.values()), tuple(masks.values()))
    uses = [queries, keys, (last, 1)]
    operands = partial(_operands, uses, list(biases), list(masks), softmax, scale=scale * query_scale * key_scale)
    makers = [node for use in biases if not reader.is_constant(_read(use)) for node in _makers(_read(use))]
    return AttentionMatch("attention", [*nodes, first, *scaling], layer, operands, last.outputs[0], bias_makers=makers)


def _operands(
    inputs: Sequence[Use], biases: Sequence[Use], masks: Sequence[Use], softmax: Sequence[ir.Node], *, scale: float
) -> AttentionOperands:
    queries, keys, values = map(_read, inputs)
    grid_biases, added = list(map(_read, biases)), list(map(_read, masks))
    return AttentionOperands(
        queries, keys=keys, values=values, scale=scale, grid_biases=grid_biases, masks=added, softmax=softmax
    )
