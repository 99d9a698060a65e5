"""Suppresses exactly among the few candidates of an uncrowded frame, and says when a frame has too many.

So few need no sorting and no thinning, which are most of the time that `suppression.py` takes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.signature.processing import UNCROWDED_CANDIDATES, Detector
from pipeline.graph.edit import DT
from pipeline.graph.vision.candidates import NO_SCORE, Candidates, Pairs, anchor_scores, at_anchors, overlapping
from pipeline.graph.vision.suppression import is_worse, matrix_type, next_round
from pipeline.graph.vision.writer import NodeWriter

_ROUNDS = 6
_ROW_LENGTH = 128  # anchors


@dataclass(frozen=True)
class UncrowdedResult:
    """Lists the kept candidates from the best down. It holds only for frames that are not `crowded`."""

    candidates: Candidates
    places: ir.Value  # among the candidates, [batch, max_detections]
    count: ir.Value  # fp32 [batch, 1]
    crowded: ir.Value  # bool [batch, 1]


def suppress_few(op: NodeWriter, source: ir.Value, head: Detector) -> UncrowdedResult:
    """Adds the operators that pick a head's candidates and suppress among them."""
    room, dtype = min(UNCROWDED_CANDIDATES, head.most_anchors), matrix_type(op)
    all_scores = anchor_scores(op, source, head)
    anchors, total = _first_anchors(op, op.cast(op("Greater", all_scores, head.score), DT.FLOAT), head, room)
    in_use = op("Greater", total, _between(room).reshape(1, -1))
    anchors = op.cast(op("Where", in_use, anchors, 0), DT.INT32)
    scores = op("Where", in_use, op("GatherElements", all_scores, anchors, axis=1), NO_SCORE)
    candidates = at_anchors(op, source, head, scores=scores, anchors=anchors, count=room)

    pairs = Pairs(op, candidates, rivals=candidates, start=0, end=room)
    rival_is_better = is_worse(pairs)
    suppressors = op.cast(op("And", overlapping(pairs, head), rival_is_better), dtype)
    before = kept = everything = op.cast(op("Greater", candidates["score"], head.score), dtype)
    for _ in range(_ROUNDS):
        before, kept = kept, next_round(pairs, suppressors, everything, kept)
    changes = op.total(op.cast(op("Abs", op("Sub", kept, before)), DT.FLOAT), 1)

    kept = op.cast(kept, DT.FLOAT)
    count = op.total(kept, 1)
    too_many = op("Or", op("Greater", total, room), op("Greater", count, head.max_detections))
    crowded = op("Or", too_many, op("Greater", changes, 0))
    return UncrowdedResult(candidates, _best_first(pairs, rival_is_better, kept, head.max_detections), count, crowded)


def _between(count: int) -> np.ndarray:
    """Returns 0.5, 1.5 and so on, which no whole number equals."""
    return np.arange(count) + 0.5


def _first_anchors(op: NodeWriter, flags: ir.Value, head: Detector, room: int) -> tuple[ir.Value, ir.Value]:
    """Returns the first `room` anchors that are flagged 1, and how many are flagged in all.

    The n-th flagged anchor is the number of anchors at which the running total is still below n. The total is taken in
    two levels, over rows of anchors and within a row.
    """
    rows = math.ceil(head.most_anchors / _ROW_LENGTH)
    padded = op.slice(op.pad(flags, rows * _ROW_LENGTH - head.least_anchors, 0), 1, 0, rows * _ROW_LENGTH)
    grid, wanted = op.reshape(padded, rows, _ROW_LENGTH), op.constant(_between(room).reshape(1, -1, 1))
    per_row = op.reshape(op.total(grid, 2), 1, rows)
    row_ends = op.reshape(op.total(op("Mul", per_row, np.tri(rows)[None]), 2), 1, rows)
    is_earlier = op.cast(op("Less", row_ends, wanted), DT.FLOAT)
    row, skipped = op("Min", op.total(is_earlier, 2), rows - 1), op.total(op("Mul", is_earlier, per_row), 2)
    dtype = matrix_type(op)
    running = op("MatMul", op.cast(grid, dtype), op.constant(np.tri(_ROW_LENGTH).T, dtype))
    picks = op("Expand", op.cast(row, DT.INT32), op.integers(1, 1, _ROW_LENGTH))
    in_row = op.cast(op("GatherElements", running, picks, axis=1), DT.FLOAT)
    column = op.total(op.cast(op("Less", in_row, op("Sub", wanted, skipped)), DT.FLOAT), 2)
    return op.reshape(op("Add", op("Mul", row, _ROW_LENGTH), column), room), op.reshape(op.total(per_row, 2), 1)


def _best_first(pairs: Pairs, rival_is_better: ir.Value, kept: ir.Value, rows: int) -> ir.Value:
    """Returns the places of the kept candidates in order. One's row is the number of kept ones that are better."""
    op, count = pairs.op, pairs.candidates.count
    better = op.reshape(op.total(op("Where", rival_is_better, pairs.columns(kept), 0), 2), count)
    row = op("Where", op("Greater", kept, 0.5), better, -1)
    is_in_row = op("Equal", pairs.columns(row), np.arange(rows).reshape(1, -1, 1))
    places = op.largest(op("Where", is_in_row, np.arange(count).reshape(1, 1, -1), 0), 2)
    return op.cast(op.reshape(places, rows), DT.INT32)
