"""Reads ground truth from COCO's JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data import label_orders
from pipeline.data.input_cases import Case
from pipeline.graph.vision import images

_UNUSED_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)  # COCO's 80 classes have ids up to 90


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


def _id(value: object) -> str:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return str(int(text)) if text.isdecimal() else text


def _backwards(parts: Sequence[str]) -> list[str]:
    return [part.casefold() for part in reversed(parts)]
