"""Draws one sample's boxes, masks or images, as the source model gives them and as the engine does.

Pictures are scaled to a fixed size before anything is drawn on them, so their cost and their bytes are bounded.
"""

from __future__ import annotations

import base64
import dataclasses
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from pipeline.core.record.pictures import Picture
from pipeline.core.signature.processing import EXTRAS
from pipeline.graph.execution.synthetic import Arrays, channel_axis
from pipeline.graph.vision.boxes import Boxes
from pipeline.verify.metrics.base import Metric
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.images import ImageMetric, psnr_db
from pipeline.verify.metrics.masks import MaskMetric
from pipeline.verify.metrics.postprocessed import NmsMetric
from pipeline.verify.metrics.tensor_errors import Tolerance

_LONG_SIDE = 400
_SHORT_SIDE = 16
_MOST_BOXES = 40
_MOST_LABELS = 8
_MATCHED, _UNMATCHED, _GREY = (0, 230, 230), (255, 40, 40), (90, 90, 90)
# Steps of the golden angle keep neighbouring classes far apart in hue.
_PALETTE = np.array([ImageColor.getrgb(f"hsv({(150 + 137.5 * index) % 360:.0f},80%,100%)") for index in range(64)])

Sides = tuple[Picture, Picture, Picture | None]  # the source model's, the checked one's, and their difference


@dataclass(frozen=True)
class DrawnObjects:
    """Holds one side's objects in one image."""

    boxes: Boxes
    unmatched: np.ndarray  # for each object, whether the other side lacks it
    angles: np.ndarray  # in radians; 0 for upright boxes
    largest_shift: float = 0.0  # of any edge, against the other side


@dataclass(frozen=True)
class BoxPair:
    """Holds one image's objects from the source model and from what is checked."""

    source: DrawnObjects
    checked: DrawnObjects

    @property
    def damage(self) -> float:
        """Orders samples: by objects lost or added, then by how far boxes moved. An empty scene comes last."""
        unmatched, shift = self.source.unmatched.sum() + self.checked.unmatched.sum(), self.source.largest_shift
        return float(unmatched + shift / (1 + shift) + 1e-9 * len(self.source.boxes))

    @property
    def result(self) -> str:
        """Describes in words how the two sides differ."""
        lost, added = self.source.unmatched.sum(), self.checked.unmatched.sum()
        if not (len(self.source.boxes) or len(self.checked.boxes)):
            return "neither side finds an object"
        if lost or added:
            return f"{lost} of {len(self.source.boxes)} objects lost and {added} added, drawn in red"
        return f"no object lost or added; edges move by at most {self.source.largest_shift:.2g}"

    def draw(self, scene: np.ndarray | None) -> Sides:
        """Draws each side's boxes on the input image."""
        corners = np.concatenate([self.source.boxes.corners, self.checked.boxes.corners])
        reach = float(np.abs(corners[np.isfinite(corners)]).max(initial=0))
        canvas = _canvas(scene)
        in_pixels = (reach, reach) if scene is None else (scene.shape[1], scene.shape[0])
        scale = np.divide(canvas.size, in_pixels if reach > 2 else 1)  # small values are fractions
        return _with_boxes(canvas, self.source, scale), _with_boxes(canvas, self.checked, scale), None


@dataclass(frozen=True)
class MaskPair:
    """Holds one sample's class map from the source model and from what is checked."""

    source: np.ndarray  # classes, by row and column
    checked: np.ndarray

    @property
    def damage(self) -> float:
        """Returns the share of pixels that change class."""
        return float(np.mean(self.source != self.checked))

    @property
    def result(self) -> str:
        """Describes in words how the two sides differ."""
        return f"{np.count_nonzero(self.source != self.checked):,} of {self.source.size:,} pixels change class"

    def draw(self, scene: np.ndarray | None) -> Sides:
        """Draws each side's classes over the input image, and the pixels that changed."""
        size = _fitted(self.source.shape)
        below = np.asarray(_canvas(scene, size), np.float32)

        def overlaid(classes: np.ndarray) -> Picture:
            scaled = np.asarray(Image.fromarray(classes.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
            tinted = 0.4 * below + 0.6 * _PALETTE[scaled % len(_PALETTE)]
            return _encoded(np.where(scaled[..., None] == 0, below, tinted))

        changed = _scaled_by_maximum(self.source != self.checked, size)[..., None] > 0
        difference = _encoded(np.where(changed, _UNMATCHED, 0.3 * below), "changed pixels, in red")
        return overlaid(self.source), overlaid(self.checked), difference


@dataclass(frozen=True)
class ImagePair:
    """Holds one output image from the source model and from what is checked."""

    source: np.ndarray  # by row, column and channel
    checked: np.ndarray
    peak: float

    @property
    def damage(self) -> float:
        """Returns a number that grows as the PSNR falls."""
        return -psnr_db(self.source, self.checked, self.peak) if np.isfinite(self.checked).all() else math.inf

    @property
    def result(self) -> str:
        """Describes in words how the two sides differ."""
        if not_finite := np.count_nonzero(~np.isfinite(self.checked)):
            return f"{not_finite:,} values are NaN or infinite"
        return "no difference" if np.array_equal(self.source, self.checked) else f"PSNR {-self.damage:.1f} dB"

    def draw(self, scene: np.ndarray | None) -> Sides:
        """Draws both images and their difference."""
        size, (low, high) = _fitted(self.source.shape), _display_range(self.source)
        source, checked = (_encoded(_resized(_to_rgb(side, low, high), size)) for side in (self.source, self.checked))
        errors = np.nan_to_num(np.abs(self.checked - self.source), nan=high - low, posinf=high - low).max(axis=2)
        if not (largest := float(errors.max())):
            return source, checked, None
        brightness = _scaled_by_maximum(errors, size)[..., None]
        return source, checked, _encoded(_to_rgb(brightness, 0, largest), f"white is {largest:.3g}")


Pair = BoxPair | MaskPair | ImagePair


def pairs(metric: Metric, expected: Arrays, actual: Arrays, tolerance: Tolerance) -> Iterator[Pair]:
    """Yields both sides of each sample in a batch. It yields nothing for a task that cannot be drawn."""
    name = metric.outputs[0]
    if isinstance(metric, DetectionMetric):
        yield from _box_pairs(metric, expected, actual, tolerance)
    elif isinstance(metric, MaskMetric):
        for layers in zip(metric.class_maps(expected[name]), metric.class_maps(actual[name]), strict=True):
            yield _most_changed_plane(*map(_merged_layers, layers))
    elif isinstance(metric, ImageMetric):
        for images in zip(_as_images(expected[name]), _as_images(actual[name]), strict=True):
            yield ImagePair(images[0], images[1], metric.peak)


def scene_of(feeds: Arrays, sample: int, *, bgr: bool) -> np.ndarray | None:
    """Returns a sample's input image as RGB pixels, or None if the model takes no images."""
    batch = next((array for array in feeds.values() if channel_axis(array.shape) and sample < len(array)), None)
    if batch is None:
        return None
    (image,) = _as_images(batch[sample : sample + 1])
    pixels = _to_rgb(image, *_display_range(image))
    return pixels[..., ::-1] if bgr else pixels


def _box_pairs(metric: DetectionMetric, expected: Arrays, actual: Arrays, tolerance: Tolerance) -> Iterator[BoxPair]:
    """Matches objects as the verdict does, so that a picture and the verdict agree on what was lost."""
    detector = metric.detector if isinstance(metric, NmsMetric) else None

    def side(outputs: Arrays, sample: int, boxes: Boxes, other: Boxes) -> DrawnObjects:
        objects = metric.objects(boxes, metric.confident)
        if detector:  # a finished list holds nothing under its threshold
            other = dataclasses.replace(other, cut=max(other.cut, detector.score))
        matches = list(metric.matches(objects, other, tolerance))
        shifts = [float(np.abs(both[0, :4] - both[1, :4]).max()) for _, both in matches if both is not None]
        is_rotated = detector is not None and detector.rotated  # such rows are in order of score, as `objects` is
        angles = outputs[EXTRAS][sample, : len(objects), -1] if is_rotated else np.zeros(len(objects))
        unmatched = np.array([outcome == "lost" for outcome, _ in matches], bool)
        return DrawnObjects(objects, unmatched, angles, max(shifts, default=0.0))

    least = metric.confident * tolerance.score_kept
    candidates = zip(metric.head.decode(expected, least), metric.head.decode(actual, least), strict=False)
    for sample, (expected_boxes, actual_boxes) in enumerate(candidates):
        yield BoxPair(
            side(expected, sample, expected_boxes, actual_boxes), side(actual, sample, actual_boxes, expected_boxes)
        )


def _outlines(objects: DrawnObjects) -> np.ndarray:
    """Returns the four corners (x, y) of each box, turned clockwise about its centre."""
    first, second = objects.boxes.corners[:, None, :2], objects.boxes.corners[:, None, 2:]
    x, y = np.moveaxis((second - first) / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]), -1, 0)
    cos, sin = np.cos(objects.angles)[:, None], np.sin(objects.angles)[:, None]
    return (first + second) / 2 + np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def _with_boxes(canvas: Image.Image, objects: DrawnObjects, scale: np.ndarray) -> Picture:
    image, boxes = canvas.copy(), objects.boxes
    pen = ImageDraw.Draw(image)
    outlines = np.clip(np.nan_to_num(_outlines(objects) * scale), -_LONG_SIDE, 2 * _LONG_SIDE).round()
    shown = np.argsort(~objects.unmatched, kind="stable")[:_MOST_BOXES]  # the unmatched, and then the surest
    for rank, index in reversed(list(enumerate(shown))):
        corners, colour = outlines[index], _UNMATCHED if objects.unmatched[index] else _MATCHED
        pen.line([*corners.ravel().tolist(), *corners[0].tolist()], fill=colour, width=2)
        if rank < _MOST_LABELS:
            left, top = corners.min(axis=0).tolist()
            label, at = f"{boxes.labels[index]}: {boxes.scores[index]:.2f}", (max(0, left + 1), max(0, top - 12))
            pen.rectangle(pen.textbbox(at, label), fill=colour, outline=colour, width=2)
            pen.text(at, label, fill="black")
    count = "1 object" if len(boxes) == 1 else f"{len(boxes)} objects"
    return _encoded(np.asarray(image), count if len(shown) == len(boxes) else f"{len(shown)} of {count}")


def _merged_layers(layers: np.ndarray) -> np.ndarray:
    """Turns masks that may overlap into one map, in which 0 is no mask."""
    return layers[0] if len(layers) == 1 else np.where(layers.any(axis=0), layers.argmax(axis=0) + 1, 0)


def _most_changed_plane(source: np.ndarray, checked: np.ndarray) -> MaskPair:
    """Picks the slice of a volume that differs most. A plain map has only one."""
    source, checked = (np.atleast_2d(side) for side in (source, checked))
    source, checked = (side.reshape(-1, *side.shape[-2:]) for side in (source, checked))
    plane = int((source != checked).sum(axis=(1, 2)).argmax())
    return MaskPair(source[plane], checked[plane])


def _as_images(batch: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each sample by row, column and channel. Of a video or a volume, it takes the first plane."""
    for sample in batch if batch.ndim > 2 else [batch]:
        if batch.ndim == 4:
            image = sample if channel_axis(batch.shape) == 3 else np.moveaxis(sample, 0, -1)
        else:
            image = sample.reshape(-1, *sample.shape[-2:])[0, ..., None]
        yield image.astype(np.float32)


def _display_range(image: np.ndarray) -> tuple[float, float]:
    """Chooses the values for black and white: those of ordinary pixels where they fit, or else the image's own."""
    finite = image[np.isfinite(image)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    for white in (1.0, 255.0):
        if low >= -0.2 * white and white / 10 <= high <= 1.2 * white:
            return 0.0, white
    return low, high if high > low else low + 1


def _to_rgb(image: np.ndarray, low: float, high: float) -> np.ndarray:
    channels = image[..., :3] if image.shape[2] >= 3 else np.repeat(image[..., :1], 3, axis=2)
    return (np.clip(np.nan_to_num(channels, nan=low), low, high) - low) * (255 / (high - low))


def _fitted(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the width and height at which an image of these rows and columns is shown."""
    width, height = (max(_SHORT_SIDE, round(side * _LONG_SIDE / max(shape[:2]))) for side in (shape[1], shape[0]))
    return width, height


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    method = Image.Resampling.BOX if size[0] < pixels.shape[1] else Image.Resampling.NEAREST
    return np.asarray(Image.fromarray(np.rint(pixels).astype(np.uint8)).resize(size, method))


def _scaled_by_maximum(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes a map so that one wrong pixel still shows."""
    for axis, count in enumerate(reversed(size)):
        values = np.maximum.reduceat(values, np.arange(count) * values.shape[axis] // count, axis)
    return values


def _canvas(scene: np.ndarray | None, size: tuple[int, int] | None = None) -> Image.Image:
    if scene is None:
        return Image.new("RGB", size or (_LONG_SIDE, _LONG_SIDE), _GREY)
    return Image.fromarray(_resized(scene, size or _fitted(scene.shape)))


def _encoded(pixels: np.ndarray, caption: str = "") -> Picture:
    file = io.BytesIO()
    Image.fromarray(np.rint(pixels).astype(np.uint8)).save(file, "JPEG", quality=80, subsampling=0)
    return Picture(base64.b64encode(file.getvalue()).decode("ascii"), caption)
