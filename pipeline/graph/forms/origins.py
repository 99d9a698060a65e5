"""Remembers which of the model's nodes a form's nodes stand for, so that settings which name them still apply."""

from __future__ import annotations

import json
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.graph.edit import KEEP_FP32, STANDS_FOR, all_nodes, identities


def marks_for(replaced: Sequence[ir.Node]) -> dict[str, str]:
    """Returns the metadata for a node that stands for these."""
    marks = {STANDS_FOR: json.dumps([pair for node in replaced for pair in identities(node)])}
    reasons = [reason for node in replaced if (reason := node.metadata_props.get(KEEP_FP32))]
    return marks | {KEEP_FP32: reasons[0]} if reasons else marks


def forget(model: ir.Model) -> None:
    """Removes the record of origins, which TensorRT has no use for."""
    for node in all_nodes(model.graph):
        node.metadata_props.pop(STANDS_FOR, None)
