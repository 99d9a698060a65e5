"""Describes what an engine does around the model, with every setting resolved. Runs and exports record it."""

from __future__ import annotations

from dataclasses import dataclass

BOXES, SCORES, LABELS, COUNT, LIMITED = "boxes", "scores", "labels", "count", "limited"
EXTRAS, PROTOTYPES = "extras", "prototypes"
EMBEDDING = "embedding"
NO_LABEL = -1  # in the rows after `count`
# The bits of `limited`.
TOO_MANY_CANDIDATES, TOO_FEW_ROUNDS, TOO_MANY_DETECTIONS = 1, 2, 4
PADDING_GREY = 114
_LIMITS = {
    TOO_MANY_CANDIDATES: "faint objects may be missing (raise model.postprocess.max_candidates or score)",
    TOO_FEW_ROUNDS: "some overlapping boxes are not resolved (raise model.postprocess.rounds)",
    TOO_MANY_DETECTIONS: "there are more objects than rows (raise model.postprocess.max_detections)",
}
UNCROWDED_CANDIDATES = 512  # the most that the engine for uncrowded frames has room for
CROWDED = -1  # the count that it gives for any other frame


def describe_limits(limited: int) -> str:
    """Says what the bits of `limited` mean for a frame's objects, and which settings would help."""
    return "; ".join(text for bit, text in _LIMITS.items() if limited & bit)


@dataclass(frozen=True)
class Region:
    """Marks a rectangle of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class Frame:
    """Describes an input that takes uint8 NHWC frames: the frame's `taken` is resized to the input's `filled`."""

    input: str
    size: tuple[int, int]  # height and width
    channels: str  # rgb, bgr, rgba, bgra or grey
    resize: str
    input_size: tuple[int, int]
    taken: Region
    filled: Region
    swaps_channels: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the shape of one frame."""
        return (*self.size, 1 if self.channels == "grey" else len(self.channels))

    def describe(self) -> str:
        how = {"stretch": "stretched", "letterbox": "letterboxed"}.get(self.resize, "cropped and resized")
        return (
            f"'{self.input}' takes {self.size[0]}x{self.size[1]} uint8 {self.channels.upper()} frames (NHWC), which "
            f"are {how} to {self.input_size[0]}x{self.input_size[1]} and normalized in the engine."
        )


@dataclass(frozen=True)
class Detector:
    """Describes a YOLO head and its suppression. An anchor has a box, perhaps objectness, scores and further values."""

    output: str
    in_rows: bool  # an anchor is a row, and not a column
    width: int  # values for each anchor
    least_anchors: int
    objectness: bool
    classes: int
    in_fractions: bool
    score: float
    iou: float
    per_class: bool
    max_detections: int
    max_candidates: int
    rounds: int
    report_limits: bool
    # Older records lack the rest.
    most_anchors: int = 0
    max_survivors: int = 0  # candidates that enter the rounds, once those that are surely dropped are gone
    largest_batch: int = 1
    task: str | None = None  # detect, obb, pose or segment; None if neither the settings nor the file say
    kpt_shape: tuple[int, int] | None = None  # keypoints, and values for each
    prototypes: str | None = None  # the model's output that the mask coefficients weigh

    @property
    def first_class(self) -> int:
        return 4 + self.objectness

    @property
    def first_extra(self) -> int:
        return self.first_class + self.classes

    @property
    def extras(self) -> int:
        """The number of values that follow the class scores."""
        return self.width - self.first_extra

    @property
    def rotated(self) -> bool:
        """Whether each anchor's last value is an angle."""
        return self.task == "obb"

    def describe(self) -> str:
        parts = ["a box", "objectness"] if self.objectness else ["a box"]
        parts.append(f"{self.classes} class scores")
        if self.kpt_shape:
            parts.append(f"{self.kpt_shape[0]} keypoints")
        elif self.extras:
            parts.append("an angle" if self.rotated and self.extras == 1 else f"{self.extras} further values")
        return f"'{self.output}' is read as {', '.join(parts[:-1])} and {parts[-1]} for each anchor."


@dataclass(frozen=True)
class Ranking:
    """Describes a classifier's output, and how many of its best classes the engine lists."""

    output: str
    classes: int
    top_k: int
    softmax: bool


@dataclass(frozen=True)
class Pooling:
    """Describes how an output becomes one vector for each sample."""

    output: str
    width: int
    method: str | None  # mean, cls or last; None where the output has a vector for each sample already
    mask: str | None  # the input that is 0 for padding
    normalize: bool

    def describe(self) -> str:
        """Says what the embedding is."""
        parts = {"mean": "the mean of the tokens of ", "cls": "the first token of ", "last": "the last token of "}
        masked = f" that '{self.mask}' keeps" if self.mask else ""
        scaled = ", scaled to unit length" if self.normalize else ""
        return f"{parts.get(self.method or '', '')}'{self.output}'{masked}{scaled}"


@dataclass(frozen=True)
class PrePostProcessing:
    """Holds all the preprocessing and postprocessing that is in the engine."""

    frames: tuple[Frame, ...] = ()
    detector: Detector | None = None
    ranking: Ranking | None = None
    pooling: Pooling | None = None

    def __bool__(self) -> bool:
        return bool(self.frames or self.outputs)

    @property
    def boxes_frame(self) -> Frame | None:
        """The frame whose pixels the boxes are in."""
        return self.frames[0] if self.frames else None

    @property
    def outputs(self) -> tuple[str, ...]:
        """Returns the names of the outputs that replace the model's own; none if it keeps them."""
        if head := self.detector:
            optional = {LIMITED: head.report_limits, EXTRAS: head.extras, PROTOTYPES: head.prototypes}
            return (BOXES, SCORES, LABELS, COUNT, *(name for name, present in optional.items() if present))
        if self.pooling:
            return (EMBEDDING,)
        return (SCORES, LABELS) if self.ranking else ()

    def meaning(self) -> dict[str, str]:
        """Says in words what each of `outputs` holds."""
        if self.pooling:
            return {EMBEDDING: self.pooling.describe()}
        if self.ranking:
            kind = "probabilities" if self.ranking.softmax else "scores, as the model gives them"
            return {SCORES: f"the best classes' {kind}, in falling order", LABELS: "those classes"}
        turned = ", before it is turned about its centre" if self.detector and self.detector.rotated else ""
        meanings = {
            BOXES: f"x1, y1, x2, y2 of each object, in {self._box_units}{turned}",
            SCORES: "each object's score, in falling order",
            LABELS: f"each object's class, and {NO_LABEL} in the other rows",
            COUNT: "how many rows, from the first, are objects",
            LIMITED: "0 if the list is exact and complete; otherwise the sum of 1 for too many candidates, 2 for too "
            "few rounds, and 4 for too many objects",
            EXTRAS: self._extras_meaning,
            PROTOTYPES: "masks over the model's input; an object's mask is their sum, weighted by its `extras`",
        }
        return {name: meanings[name] for name in self.outputs}

    @property
    def _extras_meaning(self) -> str:
        head = self.detector
        if head and head.kpt_shape:
            points, values = head.kpt_shape
            each = "x, y and visibility" if values == 3 else "x and y"
            return f"{each} of each of an object's {points} keypoints, in {self._box_units}"
        if head and head.rotated:
            return "each object's angle in radians, clockwise on the image, as the last value"
        if head and head.task == "segment":
            return "each object's mask coefficients"
        return "each object's values after the class scores, as the model gives them"

    @property
    def _box_units(self) -> str:
        if self.frames:
            return "frame pixels"
        return "fractions of the input" if self.detector and self.detector.in_fractions else "pixels of the input"

    def describe(self) -> list[str]:
        """A sentence for each input that takes frames, and one for the outputs."""
        lines = [frame.describe() for frame in self.frames]
        if head := self.detector:
            lines.append(
                f"The first `count` rows of `boxes` (x1, y1, x2, y2 in {self._box_units}), "
                f"`scores` and `labels` are the objects, best first: at most {head.max_detections}, scoring over "
                f"{head.score:g}, suppressed above an IoU of {head.iou:g}. {head.describe()}"
            )
            if head.extras:
                lines.append(f"`extras` holds {self._extras_meaning}.")
        if ranking := self.ranking:
            softmax = ", after a softmax" if ranking.softmax else ""
            lines.append(
                f"`labels` and `scores` are the best {ranking.top_k} of the {ranking.classes} classes in "
                f"'{ranking.output}'{softmax}, best first."
            )
        if self.pooling:
            lines.append(f"`embedding` is {self.pooling.describe()}.")
        return lines
