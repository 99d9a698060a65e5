"""Suppresses greedily in a fixed number of steps, since an If or a Loop would keep the engine out of a CUDA graph.

Greedy suppression keeps a box unless a better box that is kept overlaps it. Only one set of boxes satisfies that rule,
so a set that one more application of the rule leaves unchanged is the exact result. It is found in three steps:

1. Thinning removes most of a crowd's duplicates without comparing all pairs. Suppression within small regions nominates
   a few hundred boxes, and only those are compared with all candidates. Boxes under a surely kept nominee are removed.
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
from pipeline.graph.vision.candidates import NO_SCORE, Candidates, Pairs, by_position, in_memory, overlapping
from pipeline.graph.vision.writer import NodeWriter

_MOST_PAIRS = 2**25  # in one tensor, over the whole batch; this bounds memory where a back end does not fuse
_HOPS_PER_JUMP = 5
_REGION_SIZE = 672  # candidates
_ROUNDS_IN_REGIONS = 5
_THINNING_ROUNDS = 3


@dataclass(frozen=True)
class SuppressionResult:
    """Holds the candidates that entered the rounds, and which of them are kept."""

    candidates: Candidates  # best first
    kept: ir.Value  # 1 or 0, as fp32 [batch, count]
    unsettled: ir.Value  # 1 where one more round would change `kept`


def suppress(op: NodeWriter, candidates: Candidates, head: Detector) -> SuppressionResult:
    """Adds the operators of greedy suppression among these candidates."""
    if candidates.count > head.max_survivors:
        scores = _without_surely_dropped(op, candidates, _nominees(op, candidates, head), head)
        candidates = _survivors(op, candidates, scores, head)
    _, places = op.top(_priority(op, candidates, head), candidates.count)
    candidates = _take(op, candidates, places, candidates.count)
    return _run_rounds(op, candidates, op("Greater", candidates["score"], head.score), head)


def _pairs_in_parts(op: NodeWriter, candidates: Candidates, rivals: Candidates, batch: int) -> list[Pairs]:
    count = candidates.count
    rows = math.ceil(count / min(16, math.ceil(batch * count * rivals.count / _MOST_PAIRS)))
    return [Pairs(op, candidates, rivals, start, min(start + rows, count)) for start in range(0, count, rows)]


def _join(op: NodeWriter, parts: list[ir.Value]) -> ir.Value:
    """Joins one value for each row of each part, [batch, rows, 1], into [batch, count]."""
    return op.reshape(op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0], -1)


def _take(op: NodeWriter, candidates: Candidates, places: ir.Value, count: int) -> Candidates:
    """Returns the `count` candidates at these places."""
    columns = {name: op("GatherElements", column, places, axis=1) for name, column in candidates.columns.items()}
    return Candidates(count, in_memory(op, columns, count), candidates.cutoff)


def _is_better(pairs: Pairs) -> ir.Value:
    """Returns whether the candidate is better than its rival. Of two equal scores, the earlier anchor is better."""
    wins_tie = pairs.op("And", pairs("Equal", "score"), pairs("Less", "anchor"))
    return pairs.op("Or", pairs("Greater", "score"), wins_tie)


def is_worse(pairs: Pairs) -> ir.Value:
    """Returns whether the rival is the better one."""
    loses_tie = pairs.op("And", pairs("Equal", "score"), pairs("Greater", "anchor"))
    return pairs.op("Or", pairs("Less", "score"), loses_tie)


def _unbeaten(op: NodeWriter, beaten_by: list[tuple[Pairs, ir.Value]], rivals: ir.Value | None) -> ir.Value:
    """Returns 1 for each candidate that none of the rivals marked 1 beats, and otherwise 0. None marks them all."""
    beaten = [
        op.largest(op.cast(matrix, DT.FLOAT) if rivals is None else op("Where", matrix, pairs.columns(rivals), 0), 2)
        for pairs, matrix in beaten_by
    ]
    return op("Sub", 1, _join(op, beaten))


def _nominees(op: NodeWriter, candidates: Candidates, head: Detector) -> Candidates:
    """Returns the best of the candidates that suppression within their own region keeps, then the best of the rest."""
    regions = math.ceil(candidates.count / _REGION_SIZE)
    size = candidates.count // regions
    order = op.slice(by_position(op, candidates, head), 1, 0, regions * size)
    columns = {  # Each region becomes a frame of a larger batch.
        name: op("Reshape", op("GatherElements", column, order, axis=1), op.integers(-1, size))
        for name, column in candidates.columns.items()
    }
    region = Candidates(size, in_memory(op, columns, size), cutoff=None)
    parts = _pairs_in_parts(op, region, region, head.largest_batch * regions)
    beaten_by = [(pairs, op("And", overlapping(pairs, head), is_worse(pairs))) for pairs in parts]
    kept = _unbeaten(op, beaten_by, None)
    for _ in range(_ROUNDS_IN_REGIONS - 1):
        kept = _unbeaten(op, beaten_by, kept)
    merit = op("Reshape", op("Add", region["score"], kept), op.integers(-1, regions * size))
    count = head.max_survivors * 5 // 8  # twice the usual number of objects, as one on a border is nominated twice
    _, best = op.top(merit, count)
    return _take(op, candidates, op("GatherElements", order, best, axis=1), count)


def _without_surely_dropped(op: NodeWriter, candidates: Candidates, nominees: Candidates, head: Detector) -> ir.Value:
    """Returns the candidates' scores, with NO_SCORE for each box under a nominee that is surely kept.

    A nominee is surely kept if every better box that overlaps it is surely dropped. So a poor choice of nominees
    removes fewer boxes, but never a wrong one.
    """
    parts = _pairs_in_parts(op, nominees, candidates, head.largest_batch)
    overlaps = [(pairs, overlapping(pairs, head)) for pairs in parts]
    beaten_by = [(pairs, op("And", close, is_worse(pairs))) for pairs, close in overlaps]
    beats = [(pairs, op("And", close, _is_better(pairs))) for pairs, close in overlaps]

    remains = None
    for _ in range(_THINNING_ROUNDS):
        surely_kept = _unbeaten(op, beaten_by, remains)
        dropped = [op.largest(op("Where", matrix, pairs.rows(surely_kept), 0), 1) for pairs, matrix in beats]
        remains = op("Sub", 1, op.reshape(op("Max", *dropped) if len(dropped) > 1 else dropped[0], candidates.count))
    return op("Where", op("Greater", remains, 0.5), candidates["score"], NO_SCORE)


def _survivors(op: NodeWriter, candidates: Candidates, scores: ir.Value, head: Detector) -> Candidates:
    """Returns the best `max_survivors` candidates by these scores, in no particular order."""
    count = head.max_survivors
    ranked = min(count + 1, MOST_RANKED)
    left_out = op.slice(op.top(scores, ranked)[0], 1, ranked - 1, ranked)
    # TopK leaves open which of equal scores it takes, so a second one fills the last places by anchor.
    tied = op("Where", op("Less", scores, left_out), -head.most_anchors, op("Neg", candidates["anchor"]))
    _, places = op.top(op("Where", op("Greater", scores, left_out), 1, tied), count)
    cutoff = left_out if candidates.cutoff is None else op("Max", candidates.cutoff, left_out)
    return _take(op, Candidates(candidates.count, {**candidates.columns, "score": scores}, cutoff), places, count)


def _priority(op: NodeWriter, candidates: Candidates, head: Detector) -> ir.Value:
    """Returns how many others each candidate is better than. Unlike scores, these are equal only in unused places."""
    parts = _pairs_in_parts(op, candidates, candidates, head.largest_batch)
    return _join(op, [op.total(op.cast(_is_better(pairs), DT.FLOAT), 2) for pairs in parts])


def matrix_type(op: NodeWriter) -> ir.DataType:
    """Returns the type for matrices of ones and zeros, in which fp16 is exact. An fp32 engine stays wholly fp32."""
    return DT.FLOAT16 if any(value.dtype == DT.FLOAT16 for value in all_values(op.model.graph)) else DT.FLOAT


def next_round(pairs: Pairs, suppressors: ir.Value, in_use: ir.Value, kept: ir.Value) -> ir.Value:
    """Returns 1 for each candidate in use that none of the `kept` ones suppresses, and otherwise 0."""
    op = pairs.op
    # This is no MatMul, since TensorRT-RTX 1.4 miscompiles a chain of small vector-matrix products.
    beaten = op.largest(op("Min", suppressors, pairs.columns(kept)), 2)
    return op("Where", op("Less", op.reshape(beaten, pairs.candidates.count), 0.5), in_use, 0)


def _run_rounds(op: NodeWriter, candidates: Candidates, in_use: ir.Value, head: Detector) -> SuppressionResult:
    dtype = matrix_type(op)
    pairs, places = Pairs(op, candidates, rivals=candidates, start=0, end=candidates.count), np.arange(candidates.count)
    close = overlapping(pairs, head)
    row, column = op.constant(places.reshape(1, -1, 1)), op.constant(places.reshape(1, 1, -1))
    suppressors = op.cast(op("And", close, op("Less", column, row)), dtype)
    everything = op.cast(in_use, dtype)

    # An even number of rounds keeps too many boxes and an odd number too few, until the two agree.
    kept = everything
    guess_after = head.rounds // 2 | 1
    for number in range(1, head.rounds + 1):
        before, kept = kept, next_round(pairs, suppressors, everything, kept)
        if number == guess_after < head.rounds:
            kept = _follow_chains(pairs, op("And", close, op("Less", row, column)), surely=kept, possibly=before)
    unsettled = op("Abs", op("Sub", kept, next_round(pairs, suppressors, everything, kept)))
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
        if hops > 1:  # or else TensorRT repeats all earlier hops within each new one
            jump = in_memory(op, {"jump": jump}, count)["jump"]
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
