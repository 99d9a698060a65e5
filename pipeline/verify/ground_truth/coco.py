"""Reads ground truth in COCO's JSON, and computes mean average precision against it with pycocotools."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.verify import Score
from pipeline.data.coco_annotations import Annotations
from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision import images
from pipeline.graph.vision.boxes import Boxes, overlap
from pipeline.verify.ground_truth.scorers import Scorer
from pipeline.verify.metrics.detections import DetectionMetric

_LEAST_SCORE = 0.001  # low, as is usual for mAP, which is the area under the whole curve
_SURE_SCORE = 0.25  # from which the source model's objects show how it numbers the categories
_SAME_OBJECT = 0.5  # IoU
_LEAST_OBJECTS_TO_REFUSE = 8
Marks = dict[int, Boxes]  # by image id, in the image's own pixels


@dataclass(frozen=True)
class MeanAveragePrecision(Scorer):
    """Scores a detector by mAP at IoU 0.5 to 0.95, as COCO does."""

    metric: DetectionMetric
    annotations: Annotations
    image: images.ImageInput  # whose pixels the boxes are in
    category_ids: Mapping[int, int] = field(default_factory=dict)  # by the model's class

    def __post_init__(self) -> None:
        try:
            import_module("pycocotools")
        except ImportError as error:
            raise InputError("mAP needs pycocotools, which is not installed.", "pip install pycocotools") from error

    def fitted(self, results: Iterable[tuple[Case, Arrays]], class_names: Mapping[int, str]) -> MeanAveragePrecision:
        """Returns a scorer with the numbering of categories that the source model's results fit best."""
        marks = {
            key: boxes for case, outputs in results for key, boxes in self._boxes(case, outputs, _SURE_SCORE).items()
        }
        pairs = Counter[tuple[int, int]]()  # a class, and the category of the labelled object at the same place
        for key, boxes in marks.items():
            for labelled in self.annotations.objects[key] if len(boxes) else ():
                left, top, width, height = labelled["bbox"]
                overlaps = overlap(np.array([left, top, left + width, top + height]), boxes.corners)
                if (near := np.flatnonzero(overlaps >= _SAME_OBJECT)).size:
                    pairs[int(boxes.labels[near[0]]), labelled["category_id"]] += 1

        def agreeing(ids: Mapping[int, int]) -> int:
            return sum(count for (label, category), count in pairs.items() if ids.get(label) == category)

        best, placed = max(self.annotations.numberings(class_names), key=agreeing), pairs.total()
        detected_count, labelled_count = (
            sum(map(len, marks.values())),
            sum(len(self.annotations.objects[key]) for key in marks),
        )
        start = f"verify.labels='{self.annotations.path}' do not fit the model:"
        if min(detected_count, labelled_count) >= _LEAST_OBJECTS_TO_REFUSE and 10 * placed < min(
            detected_count, labelled_count
        ):
            raise InputError(
                f"{start} of the source model's {detected_count} objects, {placed} are where a labelled box is.",
                "give each bbox as [left, top, width, height] in its image's pixels, and check model.preprocess.",
            )
        if placed >= _LEAST_OBJECTS_TO_REFUSE and 2 * agreeing(best) <= placed:
            raise InputError(
                f"{start} the source model finds {placed} of the labelled objects, but gives only {agreeing(best)} "
                "their category.",
                "give the categories the model's class numbers as ids, or the names that its metadata has.",
            )
        return replace(self, category_ids=best)

    def mark(self, case: Case, expected: Arrays, actual: Arrays) -> Marks:
        """Returns the detections in `actual`, by image."""
        return self._boxes(case, actual, _LEAST_SCORE)

    def _boxes(self, case: Case, outputs: Arrays, least_score: float) -> Marks:
        marks = {}
        for origin, candidates in zip(case.origins, self.metric.head.decode(outputs, least_score), strict=False):
            boxes = self.metric.objects(candidates, least_score)
            in_fractions = bool(len(boxes) and np.median(np.abs(boxes.corners[:, 2:])) <= 1)
            points = boxes.corners.reshape(-1, 2)
            corners = self.image.in_file(points, origin.file, in_fractions=in_fractions).reshape(-1, 4)
            marks[self.annotations.images[origin.file]] = Boxes(corners, boxes.scores, boxes.labels)
        return marks

    def score(self, marks: Sequence[tuple[Any, Any]]) -> Score:
        """Returns the mAP of the source model and of the model that it is compared with."""
        source, other = (
            {key: boxes for mark in side for key, boxes in mark.items()} for side in zip(*marks, strict=True)
        )
        return Score("mAP", self._evaluate(source), self._evaluate(other), len(source))

    def _evaluate(self, marks: Marks) -> float:
        ids = self.category_ids

        def index(objects: list[dict[str, Any]]) -> Any:
            dataset = import_module("pycocotools.coco").COCO()
            dataset.dataset = {
                "images": [{"id": key} for key in marks],
                "categories": [{"id": number} for number in self.annotations.categories],
                "annotations": [box | {"id": number} for number, box in enumerate(objects, 1)],
            }
            dataset.createIndex()
            return dataset

        labelled = [box | {"image_id": key} for key in marks for box in self.annotations.objects[key]]
        detected = [
            {"image_id": key, "category_id": ids[label], "score": score, "area": (right - left) * (bottom - top)}
            | {"bbox": [left, top, right - left, bottom - top]}
            for key, boxes in marks.items()
            for (left, top, right, bottom), score, label in zip(
                boxes.corners.tolist(), boxes.scores.tolist(), boxes.labels.tolist(), strict=True
            )
            if label in ids
        ]
        with contextlib.redirect_stdout(io.StringIO()):  # it prints as it goes
            evaluation = import_module("pycocotools.cocoeval").COCOeval(index(labelled), index(detected), "bbox")
            for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
                step()
        return max(0.0, float(evaluation.stats[0]))  # -1 where no image has an object
