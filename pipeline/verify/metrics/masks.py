"""Checks segmentation by the IoU of each class, so that a small class cannot vanish beside the background."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.graph.execution.synthetic import Arrays, channel_axis
from pipeline.verify.metrics.base import DECIDING_OPS, Metric, MetricState, OutputContext, OutputSamples, ignored_key
from pipeline.verify.metrics.images import LEAST_SIDE, psnr_db
from pipeline.verify.metrics.tensor_errors import Comparison, Tolerance, difference, magnitude, mismatches

_NAMES = "mask|seg|logit|class|label"
_MASK_NAMES = r"(mask|seg|segment|segmentation)s?(.logits)?[\W\d_]*$"  # the name ends so, unlike "seg_flow"
_PICKING_OPS = frozenset({"Where", "Mod", "TopK", "GatherElements"})
_MOST_GREYS = 48  # with more values, an 8-bit map of unknown origin is a picture
_LEAST_AREA = 200  # pixels; a class counts as at least this large, since a speck comes and goes with rounding
_LEAST_IOU = 0.98
_LEAST_OBJECT_AREA = 4  # pixels; anything smaller is no object, however often it is lost


@dataclass(frozen=True)
class MaskMetric(Metric):
    """Reads a map of classes, a score for each class along `axis`, or one score to hold against `threshold`."""

    axis: int | None = None
    threshold: float | None = None
    scale: float = 1.0

    task = "masks"
    limits = ("min_agreement", "labels")
    answers_are_areas = True

    @classmethod
    def find(cls, output: OutputSamples, context: OutputContext) -> Metric | None:
        shape, ending = output.shape, output.ending
        if len(shape) < (2 if context.declared else 3) or not output.values[0].size:
            return None
        if not output.is_float:
            is_map = context.declared or _is_class_map(output)
            return cls((output.name,), guessed=ending.op not in DECIDING_OPS) if is_map else None
        axis = _class_axis(shape, context.feeds)
        classes = 1 if axis is None else shape[axis]
        sides = [size for index, size in enumerate(shape) if index not in (0, axis)]
        chances = output.within(0, 1)
        normalized = axis is not None and classes > 1 and output.sums_to_one(axis)
        if not context.declared:
            named = output.named(_NAMES)
            head = ending.per_pixel and classes != 3 and _covers_the_input(sides, context.feeds)
            scored = classes > 1 or ending.op == "Sigmoid" or not output.within(0, np.inf)
            binary = classes <= 2 and chances and ending.op == "Sigmoid" and not _takes_grey(context.feeds)
            if len(sides) < 2 or min(sides[-2:]) < LEAST_SIDE or (axis is None and not named):
                return None
            if not (
                named or normalized or binary or (head and scored and (classes > 1 or not _takes_grey(context.feeds)))
            ):
                return None
        scale = magnitude(*output.values)
        guessed = not (normalized or (chances and ending.op == "Sigmoid") or output.named(_MASK_NAMES))
        if classes == 1 or ending.op == "Sigmoid":  # each channel is a mask of its own
            return cls((output.name,), axis, 0.5 if chances else 0.0, scale, guessed=guessed)
        return cls((output.name,), axis, None, scale, guessed=guessed)

    def class_maps(self, array: np.ndarray) -> np.ndarray:
        """Returns classes by sample, layer and position. There is one layer, unless masks may overlap."""
        array = array[None] if array.ndim == 2 else array
        if self.axis is None and array.ndim == 4 and 1 in (array.shape[1], array.shape[3]):
            array = array.squeeze(1 if array.shape[1] == 1 else 3)
        layers = array[:, None] if self.axis is None else np.moveaxis(array, self.axis, 1)
        if self.threshold is not None:
            return layers > self.threshold
        return layers if self.axis is None else layers.argmax(axis=1)[:, None]

    def count_batch(self, expected: Arrays, actual: Arrays, feeds: Arrays, tolerance: Tolerance) -> MetricState:
        (name,) = self.outputs
        sides, is_map = [expected[name], actual[name]], self.axis is None and self.threshold is None
        if not is_map and (ignored := expected.get(ignored_key(name))) is not None:  # what is ignored must not win
            sides = [np.where(ignored, -np.inf, side) for side in sides]
        expected_maps, actual_maps = map(self.class_maps, sides)
        changed = expected_maps != actual_maps
        if is_map:
            state = MetricState.of(mismatches(name, expected[name], actual[name], 1.0))
        else:
            state = MetricState.of(difference(name, expected[name], actual[name], self.scale))
            state.counts.update(batches=1, total_db=psnr_db(expected[name], actual[name], self.scale))
            changed[changed] = self._gaps(sides[0], actual_maps, changed) > tolerance.tie * self.scale
        for sample, layer in np.ndindex(expected_maps.shape[:2]):
            only = layer + 1 if self.threshold is not None else None
            _count_survivors(state, expected_maps[sample, layer], changed[sample, layer], only)
        if tolerance.min_agreement is not None and "min_agreement" not in tolerance.asked:
            # Rounding moves borders. That is held to a share of all pixels, and the rest to each class's area.
            state.differences.append(_too_many(name, changed, tolerance))
            changed &= ~(_borders(expected_maps) | _borders(actual_maps)) if changed.any() else False
        state.counts["masks"] = len(expected_maps)
        for sample, layer in np.ndindex(expected_maps.shape[:2]):
            at = sample, layer
            _count(
                state,
                expected_maps[at],
                actual_maps[at],
                changed[at],
                layer + 1 if self.threshold is not None else None,
            )
        return state

    def _gaps(self, scores: np.ndarray, actual_maps: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Returns how far the source model was from giving the other answer, at each changed pixel."""
        scores = scores[None] if scores.ndim == 2 else scores
        scores = scores[:, None] if self.axis is None else np.moveaxis(scores, self.axis, 1)
        if self.threshold is not None:
            return np.abs(scores[changed] - self.threshold)
        rows = np.moveaxis(scores, 1, -1)[changed[:, 0]]
        return rows.max(axis=1) - rows[np.arange(len(rows)), actual_maps[changed]]

    def least_agreement(self, tolerance: Tolerance) -> float | None:
        least = tolerance.min_agreement
        return least if least is None or "min_agreement" in tolerance.asked else min(least, _LEAST_IOU)

    def group_loss_limit(self, tolerance: Tolerance) -> float:
        return max(0.5, super().group_loss_limit(tolerance))  # specks come and go with rounding

    def shortfall(self, state: MetricState) -> str | None:
        return self.caveat(state)

    def slack(self, tolerance: Tolerance) -> float:
        return 1.0 if tolerance.budget else tolerance.detector_slack

    def summary(self, state: MetricState) -> str:
        count, by_class = int(state.counts["masks"]), _ious(state)
        masks = f"{count} mask{'s' if count != 1 else ''}"
        if not by_class:
            return f"nothing marked in {masks}"
        worst = min(state.answers, key=lambda kind: (state.answers[kind][0] / state.answers[kind][1], by_class[kind]))
        mean = f"mean IoU {np.mean(list(by_class.values())):.3f} on {masks}"
        return mean + (
            f", {by_class[worst]:.3f} for {worst}" if min(by_class.values()) < 0.9995 and len(by_class) > 1 else ""
        )

    def figures(self, state: MetricState) -> Mapping[str, float]:
        figures = {"iou": float(np.mean(list(_ious(state).values()) or [1.0]))}
        return figures | (
            {"psnr_db": state.counts["total_db"] / state.counts["batches"]} if "batches" in state.counts else {}
        )

    def caveat(self, state: MetricState) -> str | None:
        if len(state.answers) > (self.threshold is None):
            return None
        return f"the source model marks nothing in '{self.outputs[0]}' on these inputs"


def _count(
    state: MetricState, expected_map: np.ndarray, actual_map: np.ndarray, changed: np.ndarray, only: int | None
) -> None:
    """Adds one map.

    `only` is the class that a map of yes and no stands for.
    """
    differ = expected_map != actual_map
    areas, gained, wrong, faults = (
        _areas(*pieces)
        for pieces in (
            [expected_map],
            [actual_map[differ]],
            [expected_map[differ], actual_map[differ]],
            [expected_map[changed], actual_map[changed]],
        )
    )
    for label in areas.keys() | gained.keys() if only is None else {1} & (areas.keys() | gained.keys()):
        kind, union = f"class {only or label}", areas.get(label, 0) + gained.get(label, 0)
        state.answer(kind, 1 - faults.get(label, 0) / max(union, min(_LEAST_AREA, expected_map.size // 8)), 1)
        state.counts[f"union of {kind}"] += union
        state.counts[f"wrong in {kind}"] += wrong.get(label, 0)


def _count_survivors(state: MetricState, expected_map: np.ndarray, changed: np.ndarray, only: int | None) -> None:
    """Counts whether each class keeps half its pixels in one map. The IoU excuses thin and small classes."""
    lost = _areas(expected_map[changed])
    for label, area in _areas(expected_map).items():
        if area >= _LEAST_OBJECT_AREA and (only is None or label == 1):
            state.count_group(f"the masks of class {only or label}", int(2 * lost.get(label, 0) <= area), 1)


def _areas(*pieces: np.ndarray) -> dict[int, int]:
    values = np.concatenate([piece.reshape(-1) for piece in pieces]).astype(np.int64, copy=False)
    if values.size and values.min() >= 0 and values.max() < 1 << 16:
        return {label: count for label, count in enumerate(np.bincount(values).tolist()) if count}
    return dict(zip(*(array.tolist() for array in np.unique(values, return_counts=True)), strict=True))


def _ious(state: MetricState) -> dict[str, float]:
    return {kind: 1 - state.counts[f"wrong in {kind}"] / state.counts[f"union of {kind}"] for kind in state.answers}


def _too_many(name: str, changed: np.ndarray, tolerance: Tolerance) -> Comparison:
    share, limit = float(changed.mean()) if changed.size else 0.0, tolerance.mismatches
    problem = f"changes class at {share:.2%} of its pixels, limit {limit:.2%}" if share > limit else None
    return Comparison(name, problem, limit="min_agreement")


def _borders(maps: np.ndarray) -> np.ndarray:
    """Returns the pixels that have a neighbour of another class."""
    borders = np.zeros(maps.shape, bool)
    for axis in range(2, maps.ndim):
        values, marks = np.moveaxis(maps, axis, 0), np.moveaxis(borders, axis, 0)
        steps = values[1:] != values[:-1]
        marks[1:] |= steps
        marks[:-1] |= steps
    return borders


def _is_class_map(output: OutputSamples) -> bool:
    side, op, named = sorted(output.shape[1:])[-2], output.ending.op, output.named(_NAMES)
    if side < (4 if named or op in DECIDING_OPS else LEAST_SIDE):
        return False
    if op in DECIDING_OPS or (output.values[0].dtype != np.uint8 and named):
        return True
    flat = sum(size > 1 for size in output.shape[1:]) == 2
    if output.values[0].dtype != np.uint8:
        return flat
    greys = len(_areas(*output.values))
    if op and op not in _PICKING_OPS:  # rounded from floats, as a picture or a soft matte is
        return flat and greys <= 2
    return named or (flat and (greys <= _MOST_GREYS or len(output.shape) == 3))


def _pictures(feeds: Arrays) -> list[tuple[int, list[int]]]:
    """Returns the channels, and the height and width, of each input that is a batch of images."""
    return [
        (array.shape[axis], [array.shape[index] for index in (1, 2, 3) if index != axis])
        for array in feeds.values()
        if (axis := channel_axis(array.shape))
    ]


def _class_axis(shape: tuple[int, ...], feeds: Arrays) -> int | None:
    """Returns the axis of the classes: 1, unless only the axes before the last have the proportions of an input."""
    if len(shape) != 4:
        return 1 if len(shape) > 4 else None
    for _, (height, width) in _pictures(feeds):
        first, last = shape[2] * width == shape[3] * height, shape[1] * width == shape[2] * height
        if first != last:
            return 1 if first else 3
    return 3 if shape[3] < min(shape[1], LEAST_SIDE) else 1


def _covers_the_input(sides: list[int], feeds: Arrays) -> bool:
    """Returns whether a map is from a quarter of an input image's size to the whole of it.

    A detector's raw heads are coarser, and an upscaler's picture is finer.
    """
    return any(size[0] <= 4 * sides[0] <= 4 * size[0] for _, size in _pictures(feeds))


def _takes_grey(feeds: Arrays) -> bool:
    return any(channels == 1 for channels, _ in _pictures(feeds))
