"""Reads ground truth in COCO's JSON, and computes mean average precision against it with pycocotools."""

from __future__ import annotations

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from pipeline.checks import label_orders
from pipeline.checks.boxes import Boxes, overlap
from pipeline.checks.cases import Case
from pipeline.checks.measures.detections import Detections
from pipeline.checks.scores import Scorer
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.graph import images
from pipeline.graph.synthetic import Arrays
from pipeline.record.verify import Score

_LEAST_SCORE = 0.001  # low, as is usual for mAP, which is the area under the whole curve
_UNUSED_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)  # COCO's 80 classes have ids up to 90
_SURE_SCORE = 0.25  # from which the source model's objects show how it numbers the categories
_SAME_OBJECT = 0.5  # IoU
_LEAST_OBJECTS_TO_REFUSE = 8
Marks = dict[int, Boxes]  # by image id, in the image's own pixels


@dataclass(frozen=True)
class Annotations:
    """Holds the labelled objects of a COCO file, matched to the user's image files."""

    path: Path
    images: dict[Path, int]
    objects: dict[int, list[dict[str, Any]]]  # by image id
    categories: dict[int, str]  # their names by id, in the file's order

    @staticmethod
    def read(path: Path, samples: Sequence[Path]) -> Annotations:
        """Reads the file. A sample is the image whose `file_name` ends as its own path does, for the most folders.

        Ids may be numbers or text, and 7 is the same as "7". Images, and categories whose ids are not numbers, are
        numbered in the file's order.
        """
        try:
            with files.open_text(path) as file:
                record = json.load(file)
            image_ids = {_id(image["id"]): number for number, image in enumerate(record["images"], 1)}
            named: dict[str, list[tuple[list[str], int]]] = {}
            for image in record["images"]:
                parts = _backwards(PureWindowsPath(image["file_name"]).parts)
                named.setdefault(parts[0], []).append((parts, image_ids[_id(image["id"])]))
            names = {
                _id(category["id"]): str(category.get("name", category["id"])) for category in record["categories"]
            }
            numbered = all(key.isdecimal() for key in names)
            category_ids = {key: int(key) if numbered else place for place, key in enumerate(names)}
            categories = {category_ids[key]: name for key, name in names.items()}
            objects: dict[int, list[dict[str, Any]]] = {number: [] for number in image_ids.values()}
            for annotation in record["annotations"]:
                if (category := category_ids.get(_id(annotation["category_id"]))) is None:
                    continue  # as pycocotools does, so that a file can be cut down to some of its categories
                *_, width, height = box = np.array(annotation["bbox"], float).reshape(4).tolist()
                area, crowd = float(annotation.get("area") or width * height), int(annotation.get("iscrowd") or 0)
                labelled = {"category_id": category, "bbox": box, "iscrowd": crowd, "area": area}
                objects[image_ids[_id(annotation["image_id"])]].append(labelled)
        except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
            raise InputError(
                f"'{path}' is not COCO's JSON: {type(error).__name__}: {error}.",
                "give a file with images, annotations that have a bbox, and categories.",
            ) from error
        ids = {}
        for sample in samples:
            sample_parts = _backwards(sample.parts)
            if sample.suffix.lower() not in images.SUFFIXES or sample_parts[0] not in named:
                raise InputError(f"'{path}' has no image named '{sample.name}'.", "give verify.data its images alone.")
            ids[sample] = max(named[sample_parts[0]], key=lambda pair: sum(map(str.__eq__, pair[0], sample_parts)))[1]
        return Annotations(path, ids, objects, categories)

    def of(self, case: Case) -> list[Any]:
        """Returns the labelled objects of each of a case's samples."""
        return [self.objects[self.images[origin.file]] for origin in case.origins]

    def rare_categories(self, samples: Sequence[Path]) -> list[np.ndarray]:
        """Returns which samples show each category that is in under half as many as the average category."""
        rows: dict[int, list[int]] = {}
        for row, sample in enumerate(samples):
            for category in sorted({labelled["category_id"] for labelled in self.objects[self.images[sample]]}):
                rows.setdefault(category, []).append(row)
        total = sum(map(len, rows.values()))
        return [np.array(group) for group in rows.values() if 2 * len(group) * len(rows) < total]

    def numberings(self, class_names: Mapping[int, str]) -> list[dict[int, int]]:
        """Returns the ways in which a model's classes may stand for the categories, the most usual first."""
        used = {labelled["category_id"] for objects in self.objects.values() for labelled in objects}
        ids = sorted(self.categories)
        # Roboflow starts with a category for the whole set, which has no objects and may share a real one's name.
        real = [number for number in ids if number in used or number != ids[0]]
        matched = label_orders.match_names(list(self.categories.values()), class_names)
        by_name = {matched[self.categories[number]]: number for number in real if self.categories[number] in matched}
        complete = used <= set(by_name.values()) or len(by_name) == len(class_names)
        if by_name and complete and not any(self.categories[number].isdecimal() for number in by_name.values()):
            return [by_name]
        alphabetical = sorted(real, key=self.categories.__getitem__)
        eighty = [number for number in range(1, 91) if number not in _UNUSED_IDS]
        orders = (ids, real, list(self.categories), alphabetical)
        counted = [dict(enumerate(order, first)) for order in orders for first in (0, 1)]
        return [*counted, {number: number for number in ids}, dict(enumerate(eighty)), by_name]


@dataclass(frozen=True)
class MeanAveragePrecision(Scorer):
    """Scores a detector by mAP at IoU 0.5 to 0.95, as COCO does."""

    measure: Detections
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
        for origin, candidates in zip(case.origins, self.measure.head.decode(outputs, least_score), strict=False):
            boxes = self.measure.objects(candidates, least_score)
            in_fractions = len(boxes) and np.median(np.abs(boxes.corners[:, 2:])) <= 1
            corners = boxes.corners * ([self.image.width, self.image.height] * 2 if in_fractions else 1)
            corners = self.image.in_file(corners.reshape(-1, 2), origin.file).reshape(-1, 4)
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


def _id(value: object) -> str:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return str(int(text)) if text.isdecimal() else text


def _backwards(parts: Sequence[str]) -> list[str]:
    return [part.casefold() for part in reversed(parts)]
