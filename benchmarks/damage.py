"""Damages a model or its outputs by seed, and measures how much of the task's answer changed.

That share is worked out here from each model's published way of use, with none of the pipeline's measures.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.graph.execution.synthetic import Arrays

Rng = np.random.Generator
Spoil = Callable[[Arrays, Rng], None]
_CLEAR_LEAD = 0.5  # logits; a closer runner-up is no different answer
_VISIBLE_DB = 28.0


def damage_weights(source: Path, target: Path, rng: Rng) -> str:
    """Spoils one layer's weights, as a wrong kernel, layout or scale would.

    Returns what was done.
    """
    model = onnx.load(source)
    used = {name for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul") for name in node.input[1:2]}
    layers = [tensor for tensor in model.graph.initializer if tensor.name in used]
    layer = layers[rng.integers(len(layers))]
    weights = numpy_helper.to_array(layer)
    kept = (rng.random(len(weights)) > 0.3).reshape(-1, *[1] * (weights.ndim - 1))
    limit = np.quantile(np.abs(weights), 0.6)
    ways = {
        "channels zeroed": lambda: weights * kept,
        "scaled": lambda: weights * rng.choice([0.3, 2.5]),
        "clipped": lambda: np.clip(weights, -limit, limit),
        "channels shifted": lambda: np.roll(weights, 1, axis=0),
        "noise": lambda: weights + rng.normal(0, rng.uniform(0.3, 1) * weights.std(), weights.shape),
    }
    way = str(rng.choice(list(ways)))
    layer.CopyFrom(numpy_helper.from_array(ways[way]().astype(weights.dtype), layer.name))
    onnx.save(model, target)
    return f"{way} in {layer.name}"


def _swap_best(rank: int) -> Spoil:
    def spoil(outputs: Arrays, rng: Rng) -> None:
        for row in outputs["logits"].reshape(-1, outputs["logits"].shape[-1]):
            pair = np.argsort(-row)[[0, rank]]
            row[pair] = row[pair[::-1]] if rng.random() < 0.6 else row[pair]

    return spoil


def _favour_a_class(outputs: Arrays, rng: Rng) -> None:
    logits = outputs["logits"]
    logits[..., rng.integers(logits.shape[-1])] = logits.max() + 0.1


def _scale(name: str, columns: slice, factor: float) -> Spoil:
    def spoil(outputs: Arrays, rng: Rng) -> None:
        outputs[name][..., columns] *= factor

    return spoil


def _roll(name: str, columns: slice) -> Spoil:
    def spoil(outputs: Arrays, rng: Rng) -> None:
        outputs[name][..., columns] = np.roll(outputs[name][..., columns], 1, axis=-1)

    return spoil


def _lose_best_class(outputs: Arrays, rng: Rng) -> None:
    rows = outputs["output0"][0]
    rows[:, 5 + rows[rows[:, 4].argmax(), 5:].argmax()] *= 0.1


def _lose_best_query(outputs: Arrays, rng: Rng) -> None:
    rows = outputs["logits"][0]
    rows[(rows[:, :-1].max(axis=1) - rows[:, -1]).argmax(), -1] += 30


def _lose_part_of_the_person(outputs: Arrays, rng: Rng) -> None:
    """Removes the top or the left 9% of the mask, by the least change to the scores that does it."""
    scores = outputs["segment:0"][0]
    scores = scores.transpose(1, 0, 2) if rng.random() < 0.5 else scores
    rows, columns = (where[: round(0.09 * len(where))] for where in np.nonzero(scores.argmax(axis=2)))
    scores[rows, columns, 1] = scores[rows, columns, 0] - 0.01


def _shift(name: str, axis: int, pixels: int) -> Spoil:
    def spoil(outputs: Arrays, rng: Rng) -> None:
        outputs[name][...] = np.roll(outputs[name], rng.integers(pixels, 2 * pixels), axis)

    return spoil


def _blank_a_tile(outputs: Arrays, rng: Rng) -> None:
    top, left = rng.integers(0, 500, 2)
    outputs["output"][..., top : top + 96, left : left + 96] = 0


_ALL = slice(None)
_CLASSES = {
    "best and second swapped": _swap_best(1),
    "best and fifth swapped": _swap_best(4),
    "a class favoured": _favour_a_class,
}
SPOILS: dict[str, dict[str, Spoil]] = {
    "resnet50": _CLASSES,
    "distilgpt2": _CLASSES,
    "yolov5n": {
        "objectness zeroed": _scale("output0", slice(4, 5), 0),
        "boxes halved": _scale("output0", slice(2, 4), 0.5),
        "classes shifted": _roll("output0", slice(5, None)),
        "best class lost": _lose_best_class,
    },
    "ultraface": {
        "scores lowered": _scale("scores", slice(1, 2), 0.3),
        "boxes moved": _scale("boxes", _ALL, 1.25),
        "answers flipped": _roll("scores", _ALL),
    },
    "detr": {
        "boxes halved": _scale("pred_boxes", slice(2, 4), 0.5),
        "classes shifted": _roll("logits", slice(None, -1)),
        "best object lost": _lose_best_query,
    },
    "mediapipe": {
        "9% of the mask lost": _lose_part_of_the_person,
        "mask moved": _shift("segment:0", 2, 5),
        "answers flipped": _roll("segment:0", _ALL),
    },
    "super_resolution": {
        "moved": _shift("output", 3, 4),
        "darkened": _scale("output", _ALL, 0.88),
        "a tile blank": _blank_a_tile,
    },
}


def changed_share(model: str, expected: Sequence[Arrays], actual: Sequence[Arrays]) -> float:
    """Returns the share of classes, tokens, objects or images that changed; for masks, 1 less the mean IoU."""
    compare = _ORACLES[model]
    changed, total = np.sum([compare(*pair) for pair in zip(expected, actual, strict=True)], axis=0)
    return float(changed / total) if total else 0.0


def _best_class(expected: Arrays, actual: Arrays) -> tuple[float, float]:
    reference, checked = (side["logits"].reshape(-1, side["logits"].shape[-1]) for side in (expected, actual))
    lead = reference.max(axis=1) - reference[np.arange(len(reference)), checked.argmax(axis=1)]
    return float((lead > _CLEAR_LEAD).sum()), len(reference)


def _person(expected: Arrays, actual: Arrays) -> tuple[float, float]:
    reference, checked = (side["segment:0"].argmax(axis=3) == 1 for side in (expected, actual))
    return float((reference ^ checked).sum() / max(1, (reference | checked).sum())), 1


def _picture(expected: Arrays, actual: Arrays) -> tuple[float, float]:
    return float(np.mean((expected["output"] - actual["output"]) ** 2) > 10 ** (-_VISIBLE_DB / 10)), 1


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(axis=1)
    return shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared + 1e-12)


def _objects(
    decode: Callable[[Arrays], tuple[np.ndarray, np.ndarray]], sure: float
) -> Callable[..., tuple[float, float]]:
    """Returns a function that counts objects that are sure on one side, and not half as sure on the other."""

    def compare(expected: Arrays, actual: Arrays) -> tuple[float, float]:
        sides, changed, total = (decode(expected), decode(actual)), 0, 0
        for (boxes, scores), (others, other_scores) in (sides, sides[::-1]):
            left = np.flatnonzero(scores.max(axis=1) >= sure)
            while left.size:
                best = left[scores[left].max(axis=1).argmax()]
                near = _iou(boxes[best], others[other_scores[:, scores[best].argmax()] >= sure / 2])
                changed, total = changed + (near.max(initial=0) < 0.45), total + 1
                left = left[(_iou(boxes[best], boxes[left]) < 0.45) & (left != best)]
        return changed, total

    return compare


def _yolo(outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    rows = outputs["output0"][0]
    return _corners(rows[:, :4]), rows[:, 4:5] * rows[:, 5:]


def _detr(outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    odds = np.exp(outputs["logits"][0].astype(np.float64))
    return _corners(outputs["pred_boxes"][0]), (odds / odds.sum(axis=1, keepdims=True))[:, :-1]


_ORACLES: dict[str, Callable[[Arrays, Arrays], tuple[float, float]]] = {
    "resnet50": _best_class,
    "distilgpt2": _best_class,
    "yolov5n": _objects(_yolo, 0.45),
    "ultraface": _objects(lambda outputs: (outputs["boxes"][0], outputs["scores"][0, :, 1:]), 0.7),
    "detr": _objects(_detr, 0.8),
    "mediapipe": _person,
    "super_resolution": _picture,
}
