"""Finds a transformer's residual streams: chains of Adds, to each of which a layer's last product contributes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.edit import MOVEMENT_OPS, MULTIPLY_ADD_OPS, all_nodes, floats, is_op, weights_of

_AFTER_A_PRODUCT = MOVEMENT_OPS | {"Add", "Mul", "Cast", "Dropout"}  # with constants, as for a bias or a layer scale


@dataclass(frozen=True)
class ResidualSum:
    """Holds one Add of a stream, and the nodes from a product up to it."""

    add: ir.Node
    contribution: tuple[ir.Node, ...]  # the product first

    @property
    def weight_shape(self) -> tuple[int, ...] | None:
        """Returns the shape of the product's weights, which tells a feed-forward layer from an attention."""
        weights = weights_of(self.contribution[0].inputs[1])
        return None if weights is None else weights.shape


def find(model: ir.Model) -> list[list[ResidualSum]]:
    """Returns each stream's sums in order. A normalization or an activation between two Adds ends a stream."""
    streams: list[list[ResidualSum]] = []
    stream_of: dict[ir.Value, list[ResidualSum]] = {}
    for node in all_nodes(model.graph):
        terms = _computed_inputs(node) if is_op(node, "Add") else []
        if len(terms) != 2:
            continue
        so_far, added = sorted(terms, key=lambda term: (term not in stream_of, bool(_from_product(term))))
        if contribution := _from_product(added):
            if (stream := stream_of.get(so_far)) is None:
                streams.append(stream := [])
            stream.append(ResidualSum(node, contribution))
            stream_of[node.outputs[0]] = stream
    return [stream for stream in streams if len(stream) > 1]


def _computed_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in floats(node.inputs) if value.const_value is None]


def _from_product(value: ir.Value) -> tuple[ir.Node, ...]:
    """Returns the nodes from a product to this value, or none if another computed tensor goes into it on the way."""
    path: list[ir.Node] = []
    while node := value.producer():
        path.append(node)
        if node.op_type in MULTIPLY_ADD_OPS and len(node.inputs) > 1:
            return tuple(reversed(path))
        if node.op_type not in _AFTER_A_PRODUCT or len(sources := _computed_inputs(node)) != 1:
            break
        (value,) = sources
    return ()
