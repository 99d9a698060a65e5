"""Defines the form in which a kind of lowering is registered."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.lowering.context import LoweringContext, Results

ANY = "*"
Replacement = Callable[[LoweringContext], Results]


@dataclass(frozen=True)
class LoweringRule:
    name: str
    becomes: str  # completes "it was replaced by ..."
    rules: Mapping[str, Replacement]  # by operator, with its domain in front; ANY for a rule that looks at every node
    # Whether a node must go although the back end has not named it, given the names that it has.
    claims: Callable[[ir.Node, Collection[str]], bool] | None = None


def operator_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Return the node that makes a value, if it is one of these operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and operator_of(node) in ops else None
