"""Picks the anchors of a YOLO head that enter suppression, and tests pairs of them for overlap."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.signature.processing import Detector
from pipeline.graph.edit import DT
from pipeline.graph.vision.writer import NodeWriter

NO_SCORE = -1
# A TopK's time grows steeply with k and with the row's length: several short ones side by side are far quicker.
_LARGEST_SINGLE_TOP_K, _LARGEST_EVEN_SHARE = 1024, 700
_COORDINATE_BITS = 12
_CLASS_SHIFT = 37  # pixels between the same spot in two classes, when candidates are sorted by position


@dataclass(frozen=True)
class Candidates:
    """Holds a fixed number of boxes for each frame. A column is fp32 [batch, count]; unused places have NO_SCORE."""

    count: int
    columns: Mapping[str, ir.Value]  # score, label, anchor, and what `overlapping` needs
    cutoff: ir.Value | None  # [batch, 1]: the best score that there was no room for; None if there is always room
    groups: int = 1  # the places are this many equal runs, among which the anchors were dealt in turn

    def __getitem__(self, name: str) -> ir.Value:
        return self.columns[name]


def best_candidates(op: NodeWriter, source: ir.Value, head: Detector) -> Candidates:
    """Returns the best anchors, in no particular order, with room for `max_candidates`."""
    count, groups, scores = head.max_candidates, 1, anchor_scores(op, source, head)
    if count <= _LARGEST_SINGLE_TOP_K:
        scores, anchors, cutoff = _best_anchors(op, scores, head)
    else:
        groups, share = _groups_and_share(head)
        scores, anchors, cutoff = _best_anchors_by_group(op, scores, head, groups=groups, share=share)
        count = groups * share
    anchors = op("Where", op("Greater", scores, head.score), anchors, 0)  # padding has no anchor to read
    columns = at_anchors(op, source, head, scores=scores, anchors=anchors, count=count).columns
    return Candidates(count, columns, cutoff, groups)


def at_anchors(
    op: NodeWriter, source: ir.Value, head: Detector, *, scores: ir.Value, anchors: ir.Value, count: int
) -> Candidates:
    """Returns the candidates at these anchors of the head."""
    values = anchor_values(op, source, anchors, head, count)

    def column(index: int) -> ir.Value:
        return op.reshape(op.slice(values, 2, index, index + 1), count)

    classes = op.slice(values, 2, head.first_class, head.first_extra)
    labels = op("ArgMax", classes, axis=2, keepdims=0, dtype=DT.INT64)
    columns = {"score": scores, "label": op.cast(labels, DT.FLOAT), "anchor": op.cast(anchors, DT.FLOAT)}
    box = [column(index) for index in range(4)]
    columns |= _gaussians(op, box, column(head.width - 1)) if head.rotated else _edges(op, box, head.iou)
    return Candidates(count, in_memory(op, columns, count), cutoff=None)


def anchor_values(op: NodeWriter, source: ir.Value, anchors: ir.Value, head: Detector, count: int) -> ir.Value:
    """Returns all of the head's values for these anchors, as fp32 [batch, count, width]."""
    if head.in_rows:
        picks = op("Expand", op.reshape(anchors, count, 1), op.integers(1, 1, head.width))
        return op.cast(op("GatherElements", source, picks, axis=1), DT.FLOAT)
    picks = op("Expand", op.reshape(anchors, 1, count), op.integers(1, head.width, 1))
    return op.cast(op("Transpose", op("GatherElements", source, picks, axis=2), perm=[0, 2, 1]), DT.FLOAT)


def anchor_scores(op: NodeWriter, source: ir.Value, head: Detector) -> ir.Value:
    """Returns [batch, anchors], with NO_SCORE for an anchor that is no candidate. That keeps NaN from TopK too."""
    axis = 2 if head.in_rows else 1
    # A maximum rounds nothing, so the whole head need not be widened for it.
    best = op.cast(op.largest(op.slice(source, axis, head.first_class, head.first_extra), axis), DT.FLOAT)
    if head.objectness:
        best = op("Mul", best, op.cast(op.slice(source, axis, 4, 5), DT.FLOAT))
    best = op.reshape(best, -1)
    return op("Where", op("Greater", best, head.score), best, NO_SCORE)


def _best_anchors(op: NodeWriter, scores: ir.Value, head: Detector) -> tuple[ir.Value, ir.Value, ir.Value | None]:
    """Returns the best `max_candidates` scores, their anchors, and the cutoff."""
    count = head.max_candidates
    ranked = count + (head.most_anchors > count)
    best, anchors = op.top(op.pad(scores, ranked - head.least_anchors, NO_SCORE), ranked)
    cutoff = op.slice(best, 1, count, ranked) if ranked > count else None
    return op.slice(best, 1, 0, count), op.slice(anchors, 1, 0, count), cutoff


def _best_anchors_by_group(
    op: NodeWriter, scores: ir.Value, head: Detector, *, groups: int, share: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Deals the anchors into groups in turn, and returns the best `share` of each, with the highest cutoff."""
    length = max(share + 1, math.ceil(head.most_anchors / groups))
    scores = op.slice(op.pad(scores, length * groups - head.least_anchors, NO_SCORE), 1, 0, length * groups)
    best, places = op.top(op("Transpose", op.reshape(scores, length, groups), perm=[0, 2, 1]), share + 1, axis=2)
    anchors = op("Add", op("Mul", op.slice(places, 2, 0, share), groups), np.arange(groups).reshape(1, -1, 1))
    cutoff = op.reshape(op.largest(op.slice(best, 2, share, share + 1), 1), 1)
    return op.reshape(op.slice(best, 2, 0, share), groups * share), op.reshape(anchors, groups * share), cutoff


def _groups_and_share(head: Detector) -> tuple[int, int]:
    """Returns how many groups to select from, and how many candidates each has room for.

    The number of groups is prime, so that no stride of a feature map favours one. Each has room for four standard
    deviations above an even share.
    """
    groups = next(prime for prime in (3, 7, 13, 29) if head.max_candidates / prime <= _LARGEST_EVEN_SHARE)
    if head.most_anchors <= head.max_candidates:
        return groups, math.ceil(head.most_anchors / groups)
    even = head.max_candidates / groups
    return groups, 32 * math.ceil((even + 4 * math.sqrt(even)) / 32)


def _edges(op: NodeWriter, box: list[ir.Value], iou: float) -> dict[str, ir.Value]:
    x, y, width, height = box
    half_width, half_height = op("Mul", width, 0.5), op("Mul", height, 0.5)
    return {
        "left": op("Sub", x, half_width),
        "right": op("Add", x, half_width),
        "top": op("Sub", y, half_height),
        "bottom": op("Add", y, half_height),
        "area_times_iou": op("Mul", op("Mul", op("Relu", width), op("Relu", height)), iou),
    }


def _gaussians(op: NodeWriter, box: list[ir.Value], angle: ir.Value) -> dict[str, ir.Value]:
    """Returns the mean of each rotated box and 12 times its covariance, as for points spread evenly over it."""
    x, y, width, height = box
    cos, sin = op("Cos", angle), op("Sin", angle)
    along, across = op("Mul", width, width), op("Mul", height, height)
    excess = op("Sub", along, across)
    return {
        "x": x,
        "y": y,
        "xx": op("Add", across, op("Mul", excess, op("Mul", cos, cos))),
        "yy": op("Add", across, op("Mul", excess, op("Mul", sin, sin))),
        "xy": op("Mul", excess, op("Mul", cos, sin)),
        "double_area": op("Mul", op("Mul", op("Relu", width), op("Relu", height)), 2),
    }


def by_position(op: NodeWriter, candidates: Candidates, head: Detector) -> ir.Value:
    """Returns all places, [batch, count], in an order in which boxes that lie together mostly follow each other.

    Each group is sorted along a Z-order curve. Groups are alike, so taking one from each in turn nearly merges them.
    """
    count, groups = candidates.count, candidates.groups
    if head.rotated:
        x, y = candidates["x"], candidates["y"]
    else:
        x = op("Mul", op("Add", candidates["left"], candidates["right"]), 0.5)
        y = op("Mul", op("Add", candidates["top"], candidates["bottom"]), 0.5)
    if head.in_fractions:
        x, y = op("Mul", x, 1024), op("Mul", y, 1024)
    if head.per_class:
        x = op("Add", x, op("Mul", candidates["label"], _CLASS_SHIFT))
    # Summed with these weights, the right shifts of a number give its bits with a zero between each two.
    bits = np.arange(_COORDINATE_BITS).reshape(1, 1, -1)
    weights = np.maximum(1, 4.0**bits / 2)
    x, y = (op("Floor", op("Mul", op.reshape(value, count, 1), 0.5**bits)) for value in (x, y))
    key = op.reshape(op.total(op("Mul", op("Add", x, op("Mul", y, 2)), weights), 2), count)
    lowest = float(np.finfo(np.float32).min)
    usable = op("And", op("Greater", candidates["score"], head.score), op("Greater", key, lowest))  # not NaN
    share = count // groups
    _, places = op.top(op.reshape(op("Where", usable, key, lowest), groups, share), share, axis=2)
    places = op("Add", places, share * np.arange(groups).reshape(1, -1, 1))
    return op.reshape(op("Transpose", places, perm=[0, 2, 1]), count)


@dataclass(frozen=True)
class Pairs:
    """Broadcasts the candidates from `start` to `end` against all rivals, to [batch, end - start, rivals]."""

    op: NodeWriter
    candidates: Candidates
    rivals: Candidates
    start: int
    end: int

    def rows(self, column: ir.Value) -> ir.Value:
        whole = self.end - self.start == self.candidates.count
        return self.op.reshape(column if whole else self.op.slice(column, 1, self.start, self.end), -1, 1)

    def columns(self, column: ir.Value) -> ir.Value:
        return self.op.reshape(column, 1, self.rivals.count)

    def __call__(self, operator: str, name: str) -> ir.Value:
        return self.op(operator, self.rows(self.candidates[name]), self.columns(self.rivals[name]))


def overlapping(pairs: Pairs, head: Detector) -> ir.Value:
    """Returns whether the better box of each pair, if it is kept, suppresses the other."""
    close = _rotated_overlap(pairs, head.iou) if head.rotated else _upright_overlap(pairs, head.iou)
    return pairs.op("And", close, pairs("Equal", "label")) if head.per_class and head.classes > 1 else close


def _upright_overlap(pairs: Pairs, iou: float) -> ir.Value:
    """Tests shared / (area + other area - shared) > iou without dividing."""
    op = pairs.op
    width = op("Relu", op("Sub", pairs("Min", "right"), pairs("Max", "left")))
    height = op("Sub", pairs("Min", "bottom"), pairs("Max", "top"))
    return op("Greater", op("Mul", op("Mul", width, height), 1 + iou), pairs("Add", "area_times_iou"))


def _rotated_overlap(pairs: Pairs, iou: float) -> ir.Value:
    """Tests ProbIoU > iou, where ProbIoU is 1 - sqrt(1 - the Bhattacharyya coefficient of the two Gaussians)."""
    op = pairs.op
    xx, yy, xy = (pairs("Add", name) for name in ("xx", "yy", "xy"))
    dx, dy, areas = pairs("Sub", "x"), pairs("Sub", "y"), pairs("Mul", "double_area")
    # The determinant is never below `areas`, except by rounding.
    determinant = op("Max", op("Sub", op("Mul", xx, yy), op("Mul", xy, xy)), areas)
    straight = op("Add", op("Mul", yy, op("Mul", dx, dx)), op("Mul", xx, op("Mul", dy, dy)))
    distance = op("Div", op("Sub", straight, op("Mul", op("Mul", xy, 2), op("Mul", dx, dy))), determinant)
    coefficient_squared = op("Mul", op("Exp", op("Mul", distance, -6)), op("Div", areas, determinant))
    return op("Greater", coefficient_squared, (1 - (1 - iou) ** 2) ** 2)


def in_memory(op: NodeWriter, columns: Mapping[str, ir.Value], count: int) -> dict[str, ir.Value]:
    """Returns the same columns from behind an operator that TensorRT does not fuse.

    Otherwise it computes each column anew for every pair of candidates. The scatter writes one value onto itself.
    """
    table = op("Concat", *columns.values(), axis=1)
    first = op.slice(table, 1, 0, 1)
    table = op("ScatterElements", table, op.cast(op("Less", first, first), DT.INT32), first, axis=1)
    return {name: op.slice(table, 1, index * count, (index + 1) * count) for index, name in enumerate(columns)}
