"""Finds what each tensor of a decoder depends on, and its shape in terms of the sizes of a call.

Exporters compute shapes in too many ways to match them all. So the decoder is run at two sets of sizes, and each
dimension is recognized by how it changed.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape
from pipeline.graph.edit import DT, SHAPE_OPS, Editor, all_nodes, is_op, prune, subgraphs
from pipeline.graph.execution import cpu
from pipeline.graph.generation.growing_cache import position_feeds, zero_cache
from pipeline.graph.generation.source_interface import DecoderInputs


class CannotConvertError(InputError):
    """A node of the decoder has no equal in the fixed-cache form."""

    def __init__(self, node: ir.Node, reason: str, fix: str = "") -> None:
        super().__init__(
            f"the decoder cannot be given a fixed-size cache: {node.op_type} '{node.name}' {reason}.",
            fix or "export it with plain attention, or give its checkpoint as model.checkpoint.",
        )


class Dependence(enum.IntEnum):
    """Says what a tensor's values depend on. A node's result takes the greatest among its inputs'."""

    WEIGHTS = 0
    POSITIONS = 1  # and sizes and masks
    ENCODER = 2
    TOKENS = 3


@dataclass(frozen=True)
class CallSizes:
    """Holds the sizes of one call of a decoder."""

    batch: int
    tokens: int
    past: int = 0
    encoder_length: int = 0

    @property
    def total(self) -> int:
        return self.past + self.tokens


@dataclass(frozen=True)
class Dimension:
    """Describes a dimension as a number times some attributes of `CallSizes`."""

    factor: int
    sizes: tuple[str, ...] = ()

    def at(self, call: CallSizes) -> int:
        """Returns the dimension's size in a call."""
        return self.factor * math.prod(getattr(call, name) for name in self.sizes)


BATCH, TOKENS = Dimension(1, ("batch",)), Dimension(1, ("tokens",))
SymbolicShape = tuple[Dimension, ...]


def probe_sizes(*, with_past: bool, fixed_encoder_length: int | None) -> tuple[CallSizes, CallSizes]:
    """Returns two calls between which every product of sizes grows by a ratio of its own."""
    return (
        CallSizes(batch=2, tokens=3, past=4 if with_past else 0, encoder_length=fixed_encoder_length or 7),
        CallSizes(batch=3, tokens=5, past=8 if with_past else 0, encoder_length=fixed_encoder_length or 11),
    )


def unpadded_feeds(inputs: DecoderInputs, call: CallSizes) -> cpu.Arrays:
    """Returns the masks and the positions of a call with no padding."""
    feeds = position_feeds(inputs, batch=call.batch, tokens=call.tokens, past=call.past)
    if mask := inputs.encoder_mask:
        feeds[mask.name] = np.ones((call.batch, call.encoder_length), mask.dtype)
    return feeds


def call_feeds(inputs: DecoderInputs, call: CallSizes, encoded_shapes: Mapping[str, Shape]) -> cpu.Arrays:
    """Returns every input of a call, with zeros for the tokens and the activations."""
    feeds = unpadded_feeds(inputs, call) | {inputs.token_ids.name: np.zeros((call.batch, call.tokens), np.int64)}
    feeds |= {tensor.name: zero_cache(tensor, call.batch, call.past) for tensor in inputs.past}
    for name, shape in encoded_shapes.items():
        feeds[name] = np.zeros((call.batch, *shape[1:-2], call.encoder_length, shape[-1]), np.float32)
    return feeds


def _operands(node: ir.Node) -> Iterator[ir.Value]:
    """Yields what a node reads, in its subgraphs too."""
    for reader in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))):
        yield from (value for value in reader.inputs if value is not None)


class DecoderTrace:
    """Holds a decoder with the dependence of each tensor, and the shapes of those that hold activations."""

    def __init__(
        self,
        model: ir.Model,
        inputs: DecoderInputs,
        probes: tuple[CallSizes, CallSizes],
        encoded_shapes: Mapping[str, Shape],
    ) -> None:
        """Runs the decoder. `encoded_shapes` are those of the inputs that the encoder fills, at any size."""
        self.model, self.inputs, self.probes, self._encoded_shapes = model, inputs, probes, encoded_shapes
        self._dependences = self._find_dependences()
        self._shapes = self._measure_shapes()
        first, second = probes
        names = ["batch", "tokens", *(("past", "total") if first.past else ()), "encoder_length"]
        varying = [name for name in names if getattr(first, name) != getattr(second, name)]
        self._products = [sizes for count in range(4) for sizes in itertools.combinations(varying, count)]

    def dependence(self, value: ir.Value | None) -> Dependence:
        """Returns what a value of the traced graph depends on."""
        return self._dependences.get(value, Dependence.WEIGHTS) if value else Dependence.WEIGHTS

    def activations(self, node: ir.Node) -> list[ir.Value]:
        """Returns the node's inputs that depend on the tokens or on the encoder."""
        return [value for value in node.inputs if value and self.dependence(value) >= Dependence.ENCODER]

    def shape(self, value: ir.Value) -> SymbolicShape:
        """Returns an activation's shape."""
        first, second = self._shapes[str(value.name)]
        shape = self.fit(first, second)
        if shape is None:
            node = value.producer() or value.consumers()[0]
            raise CannotConvertError(node, "has a size that does not follow from the batch and the lengths")
        return shape

    def fit(self, first: Shape, second: Shape) -> SymbolicShape | None:
        """Returns the shape that has these sizes at the two probes, or None if there is none."""
        shape = []
        for pair in zip(first, second, strict=False):
            units = (Dimension(1, sizes) for sizes in self._products)
            candidates = (Dimension(pair[0] // unit.at(self.probes[0]), unit.sizes) for unit in units)
            matches = (one for one in candidates if tuple(map(one.at, self.probes)) == pair)
            if (dimension := next(matches, None)) is None:
                return None
            shape.append(dimension)
        return tuple(shape) if len(first) == len(second) else None

    def _find_dependences(self) -> dict[ir.Value, Dependence]:
        of_tokens = {tensor.name for tensor in (self.inputs.token_ids, *self.inputs.past)}
        by_name = dict.fromkeys(of_tokens, Dependence.TOKENS) | dict.fromkeys(self._encoded_shapes, Dependence.ENCODER)
        dependences = {value: by_name.get(str(value.name), Dependence.POSITIONS) for value in self.model.graph.inputs}
        for node in self.model.graph:
            greatest = max((dependences.get(value, 0) for value in _operands(node)), default=0)
            if is_op(node, *SHAPE_OPS):
                greatest = min(greatest, Dependence.POSITIONS)
            dependences |= dict.fromkeys(node.outputs, Dependence(greatest))
        return dependences

    def _measure_shapes(self) -> dict[str, tuple[Shape, ...]]:
        names = [str(value.name) for value, kind in self._dependences.items() if kind >= Dependence.ENCODER]
        copy = self.model.clone()
        editor, values = Editor(copy), ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
        used = [name for name in names if name and (values[name].uses() or values[name].is_graph_output())]
        tensors = [name for name in used if not isinstance(values[name].type, ir.SequenceType)]
        copy.graph.outputs.clear()
        copy.graph.outputs.extend(editor.add("Shape", [values[name]], values[name], dtype=DT.INT64) for name in tensors)
        prune(copy)
        with cpu.open_model(copy) as run:
            try:
                results = [run(call_feeds(self.inputs, call, self._encoded_shapes)) for call in self.probes]
            except cpu.CannotRunError as error:
                raise InputError(
                    f"the decoder does not run on a batch of prompts: {error.message}",
                    "export it for any batch size and any number of tokens, or give the merged decoder.",
                ) from error
        return {
            name: tuple(tuple(result[str(shape.name)].tolist()) for result in results)
            for name, shape in zip(tensors, copy.graph.outputs, strict=True)
        }
