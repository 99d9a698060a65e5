"""Suppresses greedily in a fixed number of steps, since an If or a Loop would keep the engine out of a CUDA graph.

Greedy suppression keeps a box unless a better box that is kept overlaps it. Only one set of boxes satisfies that rule,
so a set that one more application of the rule leaves unchanged is the exact result. It is found in three steps:

1. A box that no better one overlaps is surely kept, so the boxes that it overlaps are surely dropped. Removing those
   leaves few enough of a crowd's candidates for the other steps.
2. The rule is applied to the rest in rounds, each of which settles one more link of every chain of overlapping boxes.
3. Halfway through the rounds, chains are followed to their ends by pointer jumping. That is a guess, which the later
   rounds correct where it is wrong.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.config.postprocess import MOST_RANKED
from pipeline.core.signature.processing import Detector
from pipeline.graph.edit import DT, all_values
from pipeline.graph.vision.candidates import NO_SCORE, Candidates, Pairs, in_memory, overlapping
from pipeline.graph.vision.writer import NodeWriter

_MOST_PAIRS = 2**25  # in one tensor, over the whole batch; this bounds memory where a back end does not fuse
_HOPS_PER_JUMP = 5


@dataclass(frozen=True)
class SuppressionResult:
    """Holds the candidates that entered the rounds, and which of them are kept."""

    candidates: Candidates  # best first
    kept: ir.Value  # 1 or 0, as fp32 [batch, count]
    unsettled: ir.Value  # 1 where one more round would change `kept`


def suppress(op: NodeWriter, candidates: Candidates, head: Detector) -> SuppressionResult:
    """Adds the operators of greedy suppression among these candidates."""
    priority = _priority(op, candidates, head)
    if candidates.count <= head.max_survivors:
        candidates, priority = _best(op, candidates, priority, candidates.count)
    for count in (min(2 * head.max_survivors, MOST_RANKED), head.max_survivors):
        if candidates.count > count:
            candidates, priority = _best(op, candidates, _without_surely_dropped(op, candidates, priority, head), count)
    return _run_rounds(op, candidates, op("Greater", priority, 0), head)


def _pairs_in_parts(op: NodeWriter, candidates: Candidates, head: Detector) -> list[Pairs]:
    count = candidates.count
    rows = math.ceil(count / min(16, math.ceil(head.largest_batch * count**2 / _MOST_PAIRS)))
    return [Pairs(op, candidates, start, min(start + rows, count)) for start in range(0, count, rows)]


def _join(op: NodeWriter, parts: list[ir.Value]) -> ir.Value:
    """Joins one value for each row of each part, [batch, rows, 1], into [batch, count]."""
    return op.reshape(op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0], -1)


def _priority(op: NodeWriter, candidates: Candidates, head: Detector) -> ir.Value:
    """Returns a number that is larger for a better candidate and 0 for an unused place.

    Equal scores are common in fp16, and TopK leaves their order open. Here the earlier anchor is the better.
    """
    parts = []
    for pairs in _pairs_in_parts(op, candidates, head):
        wins_tie = op("And", pairs("Equal", "score"), pairs("Less", "anchor"))
        parts.append(op.total(op.cast(op("Or", pairs("Greater", "score"), wins_tie), DT.FLOAT), 2))
    return op("Where", op("Greater", candidates["score"], head.score), op("Add", _join(op, parts), 1), 0)


def _without_surely_dropped(op: NodeWriter, candidates: Candidates, priority: ir.Value, head: Detector) -> ir.Value:
    """Returns `priority`, with 0 for each box that is overlapped by a box that no better one overlaps."""
    priority = in_memory(op, {"priority": priority}, candidates.count)["priority"]
    overlaps = [(pairs, overlapping(pairs, head)) for pairs in _pairs_in_parts(op, candidates, head)]

    def unless_beaten_by(rivals: ir.Value) -> ir.Value:
        best_rival = [op.largest(op("Where", close, pairs.columns(rivals), 0), 2) for pairs, close in overlaps]
        return op("Where", op("Greater", _join(op, best_rival), priority), 0, priority)

    return unless_beaten_by(unless_beaten_by(priority))


def _best(op: NodeWriter, candidates: Candidates, priority: ir.Value, count: int) -> tuple[Candidates, ir.Value]:
    """Returns the best `count` candidates in order, and their priorities."""
    ranked = min(count + 1, candidates.count, MOST_RANKED)
    priority, places = op.top(priority, ranked)
    cutoff = candidates.cutoff
    if count < candidates.count:
        last_priority, last_place = (op.slice(value, 1, ranked - 1, ranked) for value in (priority, places))
        last_score = op("GatherElements", candidates["score"], last_place, axis=1)
        left_out = op("Where", op("Greater", last_priority, 0), last_score, NO_SCORE)
        cutoff = left_out if cutoff is None else op("Max", cutoff, left_out)
        priority, places = op.slice(priority, 1, 0, count), op.slice(places, 1, 0, count)
    columns = {name: op("GatherElements", column, places, axis=1) for name, column in candidates.columns.items()}
    columns = in_memory(op, columns | {"priority": priority}, count)
    priority = columns.pop("priority")
    return Candidates(count, columns, cutoff), priority


def _run_rounds(op: NodeWriter, candidates: Candidates, in_use: ir.Value, head: Detector) -> SuppressionResult:
    # The matrix holds only ones and zeros, so fp16 is exact. An fp32 engine stays wholly fp32.
    dtype = DT.FLOAT16 if any(value.dtype == DT.FLOAT16 for value in all_values(op.model.graph)) else DT.FLOAT
    pairs, places = Pairs(op, candidates, 0, candidates.count), np.arange(candidates.count)
    close = overlapping(pairs, head)
    row, column = op.constant(places.reshape(1, -1, 1)), op.constant(places.reshape(1, 1, -1))
    suppressors = op.cast(op("And", close, op("Less", column, row)), dtype)
    everything = op.cast(in_use, dtype)

    def next_round(kept: ir.Value) -> ir.Value:
        # This is no MatMul, since TensorRT-RTX 1.4 miscompiles a chain of small vector-matrix products.
        beaten = op.largest(op("Min", suppressors, pairs.columns(kept)), 2)
        return op("Where", op("Less", op.reshape(beaten, candidates.count), 0.5), everything, 0)

    # An even number of rounds keeps too many boxes and an odd number too few, until the two agree.
    kept = everything
    guess_after = head.rounds // 2 | 1
    for number in range(1, head.rounds + 1):
        before, kept = kept, next_round(kept)
        if number == guess_after < head.rounds:
            kept = _follow_chains(pairs, op("And", close, op("Less", row, column)), surely=kept, possibly=before)
    unsettled = op("Abs", op("Sub", kept, next_round(kept)))
    return SuppressionResult(candidates, op.cast(kept, DT.FLOAT), op.cast(unsettled, DT.FLOAT))


def _follow_chains(pairs: Pairs, suppresses: ir.Value, *, surely: ir.Value, possibly: ir.Value) -> ir.Value:
    """Returns a guess of the kept boxes: those that are `surely` kept, and their successors along each chain.

    A box's successor is the best box that it does not suppress itself, but that the best or the worst of the boxes
    under it would have suppressed. Box 0 stands for "none", which is harmless as it is always kept.
    """
    op, count, dtype = pairs.op, pairs.candidates.count, surely.dtype
    assert dtype is not None
    places = np.arange(count).reshape(1, 1, -1)

    def last(chosen: ir.Value) -> ir.Value:
        return op.cast(op.largest(op("Where", chosen, places, 0), 2), DT.INT32)

    def first(chosen: ir.Value) -> ir.Value:
        from_end = op.largest(op("Where", chosen, count - places, 0), 2)
        return op.cast(op("Where", op("Greater", from_end, 0), op("Sub", count, from_end), 0), DT.INT32)

    matrix = op.cast(suppresses, dtype)
    under = [
        op("GatherElements", matrix, op("Expand", pick(suppresses), op.integers(1, 1, count)), axis=1)
        for pick in (first, last)
    ]
    freed = op("Greater", op("Min", op("Max", *under), pairs.columns(possibly)), matrix)
    has_any = op("Greater", last(suppresses), 0)
    jump = op.reshape(op("Where", has_any, first(freed), 0), count)
    kept, hops = op.cast(surely, DT.FLOAT), 1
    while hops < count / 2:  # at most every other box of a chain is kept
        reached = [jump]
        while len(reached) < _HOPS_PER_JUMP:
            reached.append(op("GatherElements", jump, reached[-1], axis=1))
        is_kept = op("Greater", kept, 0.5)
        targets = op("Concat", *(op("Where", is_kept, place, 0) for place in reached[:-1]), axis=1)
        ones = op("Min", op("Add", op.cast(targets, DT.FLOAT), 1), 1)
        roomy = op.pad(kept, count * (_HOPS_PER_JUMP - 2), 0)  # TensorRT takes no more indices than there are places
        kept = op.slice(op("ScatterElements", roomy, targets, ones, axis=1), 1, 0, count)
        jump, hops = reached[-1], hops * _HOPS_PER_JUMP
    return op("Min", op.cast(kept, dtype), possibly)
