"""Adds the operators that list a classifier's best classes."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.core.signature.processing import LABELS, SCORES, Ranking
from pipeline.graph.edit import DT
from pipeline.graph.vision.writer import NodeWriter


def rank(model: ir.Model, ranking: Ranking) -> None:
    """Replaces the model's outputs with the best scores and their labels."""
    op = NodeWriter(model, "postprocess", model.graph)
    source = op.output(ranking.output)
    rows = op.reshape(op.cast(source, DT.FLOAT), ranking.classes)
    scores, labels = op.top(op("Softmax", rows, axis=1) if ranking.softmax else rows, ranking.top_k)
    op.give(source, {SCORES: (scores, [ranking.top_k]), LABELS: (op.cast(labels, DT.INT32), [ranking.top_k])})
