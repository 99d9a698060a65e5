"""Reads a file of labels, and finds the samples of its rare classes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.core.units import format_shape
from pipeline.data import batching, coco_annotations, data_files, label_orders, rare_classes


def rare_samples(path: Path, reader: batching.DataLoader) -> list[batching.SampleOrigin]:
    """Returns samples of the classes that are rare in a file of labels, taking the classes in turn."""
    files = reader.listing.shuffled(reader.seed)
    if is_coco(path):
        groups = coco_annotations.Annotations.read(path, files).rare_categories(files)
        return [batching.SampleOrigin(files[row], 0) for row in rare_classes.chosen_rows(groups)]
    if path.suffix.lower() != ".npy":
        return []
    labels, starts = load_labels(path, reader.listing.files, reader.inputs)
    if labels.dtype.kind not in "biuf" or not rare_classes.is_table(labels.shape) or not labels.size:
        return []  # masks, whose classes are not a sample's
    order = np.argsort(data_files.random_keys(reader.seed, len(labels)), kind="stable")
    table = rare_classes.compact(labels)[order]
    groups = (
        rare_classes.class_groups(table[:, 0])
        if table.shape[1] == 1
        else rare_classes.answer_groups(table.astype(np.float32))
    )
    rows = order[rare_classes.chosen_rows(groups)]

    def origins(first_rows: dict[Path, int]) -> list[batching.SampleOrigin]:
        names, firsts = list(first_rows), np.array(list(first_rows.values()))
        numbers = np.searchsorted(firsts, rows, side="right") - 1
        return [
            batching.SampleOrigin(names[n], int(row - firsts[n])) for n, row in zip(numbers.tolist(), rows, strict=True)
        ]

    return list(dict.fromkeys(data_files.interleave(map(origins, starts))))


def is_coco(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".json"


def load_labels(
    path: Path, files: Sequence[Path], inputs: Sequence[TensorInfo]
) -> tuple[np.ndarray, list[dict[Path, int]]]:
    """Returns an array of labels, and where each file's labels start in it for each usual order of the files."""
    labels = next(iter(data_files.load_arrays(path).values()), np.zeros(0))
    counts = {file: batching.sample_count(file, inputs) for file in files}
    if labels.shape[:1] != (total := sum(counts.values()),):
        raise InputError(
            f"'{path}' holds {format_shape(labels.shape)} labels, but the data has {total} samples.",
            "save a label for each sample along the first axis, in the order of the files' names.",
        )

    def first_rows(key: Callable[[str], Any]) -> dict[Path, int]:
        order = sorted(files, key=lambda file: key(file.as_posix()))
        return dict(zip(order, itertools.accumulate(map(counts.__getitem__, order), initial=0), strict=False))

    return labels, list(_distinct([first_rows(key) for key in label_orders.SORT_KEYS]))


def _distinct(mappings: Sequence[dict[Any, int]]) -> Iterator[dict[Any, int]]:
    return (mapping for place, mapping in enumerate(mappings) if mapping not in mappings[:place])
