"""Turns a YOLO head into a list of objects: boxes, scores, labels and each box's further values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.core.signature import processing
from pipeline.core.signature.processing import Detector, Frame
from pipeline.graph.edit import DT
from pipeline.graph.vision.candidates import NO_SCORE, Candidates, anchor_values, best_candidates
from pipeline.graph.vision.suppression import SuppressionResult, suppress
from pipeline.graph.vision.uncrowded import suppress_few
from pipeline.graph.vision.writer import NodeWriter, Sizes


@dataclass(frozen=True)
class _Listing:
    """Says which candidates fill the rows of the outputs."""

    candidates: Candidates
    places: ir.Value
    used: ir.Value  # whether each row holds an object
    count: Callable[[], ir.Value]
    limited: Callable[[], ir.Value]


def _of_any_frame(op: NodeWriter, source: ir.Value, head: Detector) -> _Listing:
    result = suppress(op, best_candidates(op, source, head), head)
    ranks = np.arange(result.candidates.count, 0, -1).reshape(1, -1)
    order, places = op.top(op("Mul", result.kept, ranks), head.max_detections)
    used = op("Greater", order, 0)
    return _Listing(
        result.candidates, places, used, lambda: op.total(op.cast(used, DT.FLOAT), 1), lambda: _limits(op, result, head)
    )


def _of_uncrowded_frame(op: NodeWriter, source: ir.Value, head: Detector) -> _Listing:
    result = suppress_few(op, source, head)
    return _Listing(
        result.candidates,
        result.places,
        used=op("Greater", result.count, np.arange(head.max_detections).reshape(1, -1) + 0.5),
        count=lambda: op("Where", result.crowded, processing.CROWDED, result.count),
        limited=lambda: op.cast(op.reshape(result.crowded), DT.INT32),
    )


def detect(model: ir.Model, head: Detector, frame: Frame | None, *, uncrowded: bool = False) -> None:
    """Replaces the model's outputs with the finished detections.

    With `uncrowded`, suppression is quicker, and gives the count `CROWDED` for a frame that it has no room for.
    """
    op, most = NodeWriter(model, "postprocess", model.graph), head.max_detections
    source = op.output(head.output)
    listing = (_of_uncrowded_frame if uncrowded else _of_any_frame)(op, source, head)
    candidates, places, used = listing.candidates, listing.places, listing.used

    def listed(name: str, otherwise: int) -> ir.Value:
        return op("Where", used, op("GatherElements", candidates[name], places, axis=1), otherwise)

    def in_used_rows(rows: ir.Value) -> ir.Value:
        return op("Where", op.reshape(used, most, 1), rows, 0)

    values = anchor_values(op, source, op.cast(listed("anchor", 0), DT.INT32), head, most)
    outputs: dict[str, tuple[ir.Value, Sizes]] = {
        processing.BOXES: (in_used_rows(_boxes(op, values, head, frame)), [most, 4]),
        processing.SCORES: (listed("score", 0), [most]),
        processing.LABELS: (op.cast(listed("label", processing.NO_LABEL), DT.INT32), [most]),
        processing.COUNT: (op.cast(op.reshape(listing.count()), DT.INT32), []),
    }
    if head.report_limits:
        outputs[processing.LIMITED] = listing.limited(), []
    if head.extras:
        outputs[processing.EXTRAS] = in_used_rows(_extras(op, values, head, frame)), [most, head.extras]
    if head.prototypes:
        masks = op.output(head.prototypes)
        sizes = list(masks.shape)[1:] if masks.shape else [head.extras, None, None]
        outputs[processing.PROTOTYPES] = op("Identity", op.cast(masks, DT.FLOAT)), sizes
    op.give(source, outputs)


def _boxes(op: NodeWriter, values: ir.Value, head: Detector, frame: Frame | None) -> ir.Value:
    centres, halves = op.slice(values, 2, 0, 2), op("Mul", op.slice(values, 2, 2, 4), 0.5)
    corners = op("Concat", op("Sub", centres, halves), op("Add", centres, halves), axis=2)
    if frame is None:
        return corners
    step, start = _to_frame(head, frame)
    moved = op("Add", op("Mul", corners, np.tile(step, 2)), np.tile(start, 2))
    # Clipping a rotated box's corners would move its centre.
    return moved if head.rotated else op("Min", op("Relu", moved), np.tile(frame.size[::-1], 2))


def _extras(op: NodeWriter, values: ir.Value, head: Detector, frame: Frame | None) -> ir.Value:
    extras = op.slice(values, 2, head.first_extra, head.width)
    if frame is None or head.kpt_shape is None:
        return extras
    points, values_per_point = head.kpt_shape

    def for_each_point(x_and_y: np.ndarray, visibility: float) -> np.ndarray:
        return np.tile([*x_and_y, visibility][:values_per_point], points)

    step, start = _to_frame(head, frame)
    moved = op("Add", op("Mul", extras, for_each_point(step, 1)), for_each_point(start, 0))
    unbounded = float(np.finfo(np.float32).max)
    moved = op("Max", moved, for_each_point(np.zeros(2), -unbounded))
    return op("Min", moved, for_each_point(np.array(frame.size[::-1]), unbounded))


def _to_frame(head: Detector, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Returns the factors and the offsets that take the model's x and y to frame pixels."""
    taken, filled = frame.taken, frame.filled
    step = np.array([taken.width / filled.width, taken.height / filled.height])
    start = np.array([taken.left, taken.top]) - np.array([filled.left, filled.top]) * step
    return step * (frame.input_size[::-1] if head.in_fractions else (1, 1)), start


def _limits(op: NodeWriter, result: SuppressionResult, head: Detector) -> ir.Value:
    """Returns `limited`. Candidates that were left out do not count if better objects overfill the list anyway."""

    def bit(value: int, is_set: ir.Value) -> ir.Value:
        return op("Mul", op.cast(is_set, DT.FLOAT), value)

    def overfill(ones: ir.Value) -> ir.Value:
        return op("Greater", op.total(ones, 1), head.max_detections)

    limited = op(
        "Add",
        bit(processing.TOO_FEW_ROUNDS, op("Greater", op.total(result.unsettled, 1), 0)),
        bit(processing.TOO_MANY_DETECTIONS, overfill(result.kept)),
    )
    if (cutoff := result.candidates.cutoff) is not None:
        certain = op("Where", op("Less", result.candidates["score"], cutoff), 0, result.kept)
        matters = op("And", op("Greater", cutoff, NO_SCORE), op("Not", overfill(certain)))
        limited = op("Add", limited, bit(processing.TOO_MANY_CANDIDATES, matters))
    return op.cast(op.reshape(limited), DT.INT32)
