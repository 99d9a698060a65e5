"""Handles boxes given as corners: their overlap, and the objects that a detector's candidates stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.box_overlap import iou

_MOST_CANDIDATES = 3000


@dataclass(frozen=True)
class Boxes:
    """Holds one image's candidates, a row for each box and class, surest first."""

    corners: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    cut: float = 0.0  # candidates up to this score may have been left out

    @staticmethod
    def of(corners: np.ndarray, scores: np.ndarray, labels: np.ndarray, cut: float = 0.0) -> Boxes:
        """Returns the candidates in order of falling score."""
        return Boxes(corners, scores, labels.astype(np.int64), cut).take(np.argsort(-scores, kind="stable"))

    @staticmethod
    def above(corners: np.ndarray, scores: np.ndarray, least: float) -> Boxes:
        """Returns the candidates that score `least` or more, from a score for each box and class."""
        cut = 0.0
        if np.count_nonzero(scores >= least) > _MOST_CANDIDATES:
            least = cut = float(np.partition(scores[scores >= least], -_MOST_CANDIDATES)[-_MOST_CANDIDATES])
        rows, labels = np.nonzero(scores >= least)
        return Boxes.of(corners[rows], scores[rows, labels], labels, cut)

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, which: np.ndarray | list[int] | slice) -> Boxes:
        """Returns the candidates at these indices."""
        return Boxes(self.corners[which], self.scores[which], self.labels[which], self.cut)

    def suppressed(self, max_overlap: float, most: int) -> Boxes:
        """Returns the boxes that non-maximum suppression within each class keeps."""
        alive, kept = np.ones(len(self), bool), list[int]()
        while len(kept) < most and alive.any():
            kept.append(best := int(alive.argmax()))
            alive[best] = False
            rivals = np.flatnonzero(alive & (self.labels == self.labels[best]))
            alive[rivals] = overlap(self.corners[best], self.corners[rivals]) < max_overlap
        return self.take(kept)


def from_centres(boxes: np.ndarray) -> np.ndarray:
    """Converts boxes from a centre and a size to corners."""
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def overlap(box: np.ndarray, boxes: np.ndarray, slack: float = 0.0, *, margin: np.ndarray | float = 0.0) -> np.ndarray:
    """Returns the `iou` of one box with each of the others, or 1 for an equal box, even one with no area.

    Each edge may first move `slack` towards the box's, since tiny boxes need that much to survive the rounding of
    their corners.
    """
    boxes = np.clip(box, boxes - slack, boxes + slack)
    return np.where((box == boxes).all(axis=1), 1.0, iou(box, boxes, margin))
