"""Recognises and decodes the layouts of detectors' outputs."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision.boxes import Boxes, from_centres
from pipeline.verify.metrics.base import OutputContext, OutputSamples

_LEAST_ANCHORS = 32
_LEAST_CUT_LIST = 10  # a shorter list is not taken to have been cut off
_SAMPLE = 4096  # rows that are looked at to tell one layout from another


@dataclass(frozen=True)
class DetectorHead(abc.ABC):
    """Describes how a detector lays out its outputs."""

    outputs: tuple[str, ...]
    centres: bool  # boxes are a centre and a size, and not corners

    @abc.abstractmethod
    def decode(self, outputs: Arrays, least: float) -> Iterator[Boxes]:
        """Returns each image's candidates that score `least` or more."""

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        """Returns the boxes as ordered corners, since suppression passes any diagonal pair through unchanged."""
        first, second = np.split(from_centres(boxes) if self.centres else boxes, 2, axis=-1)
        return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


@dataclass(frozen=True)
class YoloHead(DetectorHead):
    """Describes a YOLO head, which has everything about an anchor in one output.

    That is a box, perhaps objectness, class scores, and perhaps keypoints or mask coefficients.
    """

    in_rows: bool
    objectness: bool
    end: int  # of the scores

    @staticmethod
    def find(output: OutputSamples, context: OutputContext) -> DetectorHead | None:
        """Returns the head if the output is laid out as YOLO's, or else None."""
        if not output.is_float or len(output.shape) != 3 or not output.values[0].size:
            return None
        if head := YoloHead._as_declared(output):
            return head
        for in_rows in (output.shape[1] > output.shape[2], output.shape[1] <= output.shape[2])[: 1 + context.declared]:
            arrays = [array if in_rows else array.transpose(0, 2, 1) for array in output.values]
            anchors, width = arrays[0].shape[1:]
            if width < 5 or (anchors < _LEAST_ANCHORS and not context.declared) or arrays[0][..., 2:5].min() < 0:
                continue
            rows = np.concatenate([_sampled_rows(array, width) for array in arrays if array.shape[2] == width])
            is_score = (rows.min(axis=0) >= 0) & (rows.max(axis=0) <= 1)
            end = 4 + int(np.argmin([*is_score[4:], False]))
            joined, in_pixels = output.ending.op == "Concat", rows[:, :4].max(axis=0).min() > 2
            if end > 4 and (context.declared or joined or (in_pixels and end == width)):
                objectness = in_rows and end > 5 and _has_objectness([array[..., 4:end] for array in arrays])
                return YoloHead((output.name,), not _are_corners(rows[:, :4]), in_rows, objectness, end)
        return None

    @staticmethod
    def _as_declared(output: OutputSamples) -> DetectorHead | None:
        """Takes the layout from the file's metadata. YOLOv5 has a row for each anchor, and later versions a column."""
        declared = output.ending.declared
        if not declared or not declared.classes or output.ending.sorted:
            return None
        end = 4 + declared.objectness + declared.classes
        # An export may have been transposed since, and further values may follow the scores.
        sides = [declared.objectness, not declared.objectness]
        widths = {in_rows: output.shape[2 if in_rows else 1] for in_rows in sides}
        fitting = [in_rows for in_rows in sides if widths[in_rows] == end] or [min(sides, key=widths.__getitem__)]
        columns = [array if fitting[0] else array.transpose(0, 2, 1) for array in output.values]
        if widths[fitting[0]] < end or any(
            array[..., 4:end].min() < 0 or array[..., 4:end].max() > 1 for array in columns
        ):
            return None  # the graph was changed after its metadata was written
        return YoloHead((output.name,), True, fitting[0], declared.objectness, end)

    def rows(self, outputs: Arrays) -> np.ndarray:
        """Returns the output with one row for each anchor."""
        array = outputs[self.outputs[0]]
        return array if self.in_rows else array.transpose(0, 2, 1)

    def parts(self, width: int) -> dict[str, slice]:
        """Returns the columns that share their units."""
        first = 4 + self.objectness
        edges = {"boxes": (0, 4), "objectness": (4, first), "scores": (first, self.end), "extras": (self.end, width)}
        return {name: slice(*pair) for name, pair in edges.items() if pair[0] < pair[1]}

    def decode(self, outputs: Arrays, least: float) -> Iterator[Boxes]:
        for rows in self.rows(outputs):
            if self.objectness:
                rows = rows[rows[:, 4] >= least]
            scores = rows[:, 5 : self.end] * rows[:, 4:5] if self.objectness else rows[:, 4 : self.end]
            yield Boxes.above(self.corners(rows[:, :4]), scores, least)


@dataclass(frozen=True)
class BoxesAndScoresHead(DetectorHead):
    """Describes an SSD or DETR head, which has boxes in one output and class scores or logits in another."""

    transposed: bool  # the scores have classes first
    activation: str  # what turns them into probabilities: softmax, sigmoid or none
    background: int | None

    @staticmethod
    def find(output: OutputSamples, context: OutputContext) -> DetectorHead | None:
        """Returns the head if this output and another are boxes and their scores, or else None."""
        for other in context.others:
            for boxes, scores in ((output, other), (other, output)):
                if head := BoxesAndScoresHead._of(boxes, scores, context.declared):
                    return head
        return None

    @staticmethod
    def _of(boxes: OutputSamples, scores: OutputSamples, declared: bool) -> DetectorHead | None:
        shape = _squeezed(boxes.shape)
        if not (boxes.is_float and scores.is_float and len(shape) == len(scores.shape) == 3 and shape[2] == 4):
            return None
        transposed = scores.shape[1] != shape[1]
        if (scores.shape[0], scores.shape[1 + transposed]) != shape[:2] or not scores.values[0].size:
            return None
        if boxes.named("logit|score|conf") or scores.named("box"):
            return None
        corners = np.concatenate([_sampled_rows(array, 4) for array in boxes.values])
        centres = not _are_corners(corners)
        if (centres and corners[:, 2:].min() < 0) or not (declared or boxes.named("box") or shape[1] >= _LEAST_ANCHORS):
            return None  # offsets from anchors that are not in the model
        classes = scores.shape[2 - transposed]
        rows = np.concatenate(
            [_sampled_rows(array.transpose(0, 2, 1) if transposed else array, classes) for array in scores.values]
        )
        winners = np.bincount(rows.argmax(axis=1), minlength=classes) / len(rows)
        edge = 0 if winners[0] >= winners[-1] else classes - 1
        names = (boxes.name, scores.name)
        if scores.within(0, 1):
            normalized = classes > 1 and np.allclose(rows.sum(axis=1), 1, atol=0.01)
            return BoxesAndScoresHead(names, centres, transposed, "none", edge if normalized else None)
        if classes > 1 and (winners[edge] > 0.5 or np.median(rows.max(axis=1)) > 0):
            return BoxesAndScoresHead(
                names, centres, transposed, "softmax", edge if winners[edge] > 0.5 else classes - 1
            )
        return BoxesAndScoresHead(names, centres, transposed, "sigmoid", None)

    def scores(self, outputs: Arrays) -> np.ndarray:
        """Returns probabilities by image, box and class; the background's are zero."""
        scores = outputs[self.outputs[1]].transpose((0, 2, 1) if self.transposed else (0, 1, 2)).astype(np.float32)
        if self.activation == "softmax":
            scores = np.exp(scores - scores.max(axis=2, keepdims=True))
            scores /= scores.sum(axis=2, keepdims=True)
        elif self.activation == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        if self.background is not None:
            scores[..., self.background] = 0
        return scores

    def decode(self, outputs: Arrays, least: float) -> Iterator[Boxes]:
        for boxes, scores in zip(outputs[self.outputs[0]], self.scores(outputs), strict=True):
            yield Boxes.above(self.corners(boxes.reshape(-1, 4)), scores, least)


@dataclass(frozen=True)
class NmsOutputHead(DetectorHead):
    """Describes finished objects: rows of box, score and label, or an output for each of those, and perhaps a count."""

    scores: str | None = None
    labels: str | None = None
    count: str | None = None

    @staticmethod
    def find(output: OutputSamples, context: OutputContext) -> DetectorHead | None:
        """Returns the head if the output belongs to a list of finished objects, or else None."""
        if output.is_float and len(output.shape) in (2, 3) and output.shape[-1] == 6:
            rows = np.concatenate([array.reshape(-1, 6) for array in output.values])
            listed = _are_whole(rows[:, 5]) and (rows[:, 4] >= 0).all() and (rows[:, 4] <= 1).all()
            if listed and (context.declared or output.ending.sorted or rows[:, 5].max(initial=0) > 1):
                return NmsOutputHead((output.name,), not _are_corners(rows[:, :4]))
        group = [output, *context.others]
        for boxes in (
            member for member in group if member.is_float and len(member.shape) in (2, 3) and member.shape[-1] == 4
        ):
            beside = [member for member in group if member.shape == boxes.shape[:-1]]
            scores = _first([member for member in beside if member.is_float and member.within(0, 1)], "score|conf")
            labels = _first(
                [member for member in beside if member is not scores and all(map(_are_whole, member.values))],
                "label|class",
            )
            images = boxes.shape[0] if len(boxes.shape) == 3 else 1
            counts = [
                member
                for member in group
                if member.shape in ((images,), (images, 1)) and member not in (scores, labels)
            ]
            count = _first([member for member in counts if all(map(_are_whole, member.values))], "count|num")
            members = [member for member in (boxes, scores, labels, count) if member]
            if (
                scores
                and output in members
                and (context.declared or labels or boxes.ending.sorted or boxes.named("box"))
            ):
                centres = not _are_corners(np.concatenate([array.reshape(-1, 4) for array in boxes.values]))
                names = labels.name if labels else None, count.name if count else None
                return NmsOutputHead(tuple(member.name for member in members), centres, scores.name, *names)
        return None

    def decode(self, outputs: Arrays, least: float) -> Iterator[Boxes]:
        rows = outputs[self.outputs[0]]
        rows = rows if rows.ndim == 3 else rows[None]
        scores = outputs[self.scores].reshape(rows.shape[:2]) if self.scores else rows[..., 4]
        labels = outputs[self.labels].reshape(rows.shape[:2]) if self.labels else 0 * scores
        labels = labels if self.scores else rows[..., 5]
        for index, boxes in enumerate(rows[..., :4]):
            count = int(outputs[self.count].reshape(-1)[index]) if self.count else len(boxes)
            cut = float(scores[index].min()) if count >= len(boxes) >= _LEAST_CUT_LIST else 0.0
            kept = np.flatnonzero(scores[index, : max(0, count)] >= least)
            yield Boxes.of(self.corners(boxes[kept]), scores[index, kept], labels[index, kept], cut)


def find_head(output: OutputSamples, context: OutputContext) -> DetectorHead | None:
    """Returns the detector head that this output belongs to, or None."""
    return (
        NmsOutputHead.find(output, context)
        or BoxesAndScoresHead.find(output, context)
        or YoloHead.find(output, context)
    )


def _first(outputs: Sequence[OutputSamples], pattern: str) -> OutputSamples | None:
    return min(outputs, key=lambda output: not output.named(pattern), default=None)


def _sampled_rows(array: np.ndarray, width: int) -> np.ndarray:
    """Returns rows from all over the array. The step is odd, so that it does not fall on one of a cell's anchors."""
    return array[:, :: (array.shape[0] * array.shape[1] // _SAMPLE) | 1].reshape(-1, width)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:2], shape[3]) if len(shape) == 4 and shape[2] == 1 else shape


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" or bool((values % 1 == 0).all())


def _are_corners(boxes: np.ndarray) -> bool:
    return not len(boxes) or float(np.mean((boxes[:, 2:] >= boxes[:, :2]).all(axis=1))) > 0.98


def _has_objectness(batches: Sequence[np.ndarray]) -> bool:
    """Returns whether the first score of each anchor is objectness.

    Without objectness, the first score is one class of many: the others are low in the background, and high where it is
    not.
    """
    best = np.concatenate([scores[..., 1:].max(axis=-1).reshape(-1) for scores in batches])
    first = np.concatenate([scores[..., 0].reshape(-1) for scores in batches])
    return bool(np.median(best) > 0.05 or (best >= 0.35).sum() <= 2 * ((best >= 0.35) & (first >= 0.2)).sum())
