"""Reads ground truth, and measures accuracy against that in a folder for each class or in a .npy file."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.verify import Score
from pipeline.core.signature.info import TensorInfo
from pipeline.core.units import format_shape
from pipeline.data import coco_annotations, data_files, label_orders
from pipeline.data.input_cases import Case
from pipeline.data.label_files import _distinct, is_coco, load_labels
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision.images import ImageInput
from pipeline.verify.ground_truth import coco, label_fit
from pipeline.verify.ground_truth.scorers import Scorer, mean_score
from pipeline.verify.metrics.base import Metric
from pipeline.verify.metrics.classes import ClassificationMetric
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.masks import MaskMetric

Truth = Callable[[Case], list[Any]]  # the label of each of a case's fresh samples
_UNLABELLED_PIXEL = 255  # as in Pascal VOC and Cityscapes
_PIXELS_TO_FIT = 4096  # of each batch


@dataclass(frozen=True)
class Dataset:
    """Holds the data and the model's facts that labels are matched to."""

    files: Sequence[Path]
    inputs: Sequence[TensorInfo]
    image: Callable[[], ImageInput]  # the input whose pixels boxes are in
    # The source model's outputs for the fresh samples of each drawn case
    source_results: Callable[[], Iterable[tuple[Case, Arrays]]] = tuple
    class_names: Mapping[int, str] = field(default_factory=dict)


def read(path: Path, dataset: Dataset, metrics: Sequence[Metric], example: Arrays) -> tuple[Truth, Scorer | None]:
    """Returns the labels, and a scorer for the first output that they suit. `example` is one case's outputs."""
    if is_coco(path):
        annotations = coco_annotations.Annotations.read(path, dataset.files)
        if (detector := next((metric for metric in metrics if isinstance(metric, DetectionMetric)), None)) is None:
            return annotations.of, None
        unnumbered = coco.MeanAveragePrecision(detector, annotations, dataset.image())
        return annotations.of, unnumbered.fitted(dataset.source_results(), dataset.class_names)
    scorers: list[_LabelScorer]
    if path.is_dir():
        classes = next(
            (
                metric
                for metric in metrics
                if isinstance(metric, ClassificationMetric) and metric.task == ClassificationMetric.task
            ),
            None,
        )
        readings = _from_folders(path, dataset, classes.class_count(example) if classes else None)
        scorers = [_Accuracy(readings[0], classes)] if classes else []
        fix = "name each folder by the number that the model gives its class"
    elif path.suffix.lower() == ".npy":
        readings = _from_array(path, dataset)
        scorers = [
            _Accuracy(readings[0], metric)
            if isinstance(metric, ClassificationMetric)
            else _MeanIou(readings[0], metric)
            for metric in metrics
            if isinstance(metric, ClassificationMetric | MaskMetric)
        ]
        fix = "save the model's class numbers, in the order of the data files' names"
    else:
        raise InputError(f"'{path}' is no kind of labels.", "give a folder for each class, a .npy file or COCO JSON.")
    if not scorers:
        return readings[0], None
    scorer, problem = _best_fitting([replace(scorers[0], truth=truth) for truth in readings], dataset)
    if problem:
        raise InputError(
            f"verify.labels='{path}' do not fit the model: {problem}. No loss of accuracy could show against them.",
            f"{fix}; and check that model.preprocess is what the model was trained with.",
        )
    return scorer.truth, scorer


def class_folders(root: Path) -> list[str]:
    """Lists the names of the class folders under a root, without hidden ones."""
    return sorted(path.name for path in root.iterdir() if path.is_dir() and not data_files.is_hidden(path.name))


def _best_fitting(scorers: Sequence[_LabelScorer], dataset: Dataset) -> tuple[_LabelScorer, str | None]:
    """Returns the reading of the labels that the source model gets most right, and why even that does not fit."""
    pairs: list[list[np.ndarray]] = [[] for _ in scorers]
    for case, outputs in dataset.source_results():
        for scorer, collected in zip(scorers, pairs, strict=True):
            collected.append(np.stack(scorer.pairs(case, outputs)).astype(np.int64))
    if not pairs[0]:
        return scorers[0], None
    tables = [np.concatenate(collected, axis=1) for collected in pairs]
    best = int(np.argmax([np.count_nonzero(labels == answers) for labels, answers in tables]))
    return scorers[best], label_fit.misfit(*tables[best])


def _from_folders(root: Path, dataset: Dataset, classes: int | None) -> list[Truth]:
    """Returns a reading of the labels for each way in which the folders may be numbered."""
    for file in dataset.files:
        if root not in file.parent.parents:
            raise InputError(
                f"'{file}' is in no class folder of verify.labels='{root}'.",
                "keep each sample in the folder of its class, and leave verify.data out or give the same path.",
            )
    names = class_folders(root)
    if not (numberings := label_orders.folder_numberings(names, classes, dataset.class_names)):
        raise InputError(
            f"'{root}' has {len(names)} class folders, but the model has {classes} classes.",
            "name each folder by its class number, or add empty folders for the classes that are missing.",
        )

    def reading(numbers: dict[str, int]) -> Truth:
        return lambda case: [numbers[origin.file.relative_to(root).parts[0]] for origin in case.origins]

    return [reading(numbers) for numbers in _distinct(numberings)]


def _from_array(path: Path, dataset: Dataset) -> list[Truth]:
    """Returns a reading of the labels for each order in which the data files may be meant."""
    labels, starts = load_labels(path, dataset.files, dataset.inputs)

    def reading(first_rows: dict[Path, int]) -> Truth:
        return lambda case: [np.asarray(labels[first_rows[origin.file] + origin.row]) for origin in case.origins]

    return [reading(first_rows) for first_rows in starts]


@dataclass(frozen=True)
class _LabelScorer(Scorer):
    truth: Truth

    @abc.abstractmethod
    def pairs(self, case: Case, outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Returns a case's labels and the model's answers beside them, to test whether the two belong together."""


@dataclass(frozen=True)
class _Accuracy(_LabelScorer):
    """Scores accuracy on classes or tokens.

    A negative label marks a position that does not count.
    """

    metric: ClassificationMetric

    def pairs(self, case: Case, outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        labels, answers = np.array(self.truth(case)).reshape(case.fresh, -1), self.metric.predictions(outputs)
        classes = self.metric.class_count(outputs)
        if answers.size == case.fresh and labels.shape[1] == classes:  # one-hot
            labels = labels.argmax(axis=1)[:, None]
        elif answers.size > case.fresh and answers.size % case.fresh == 0:  # ragged sequences have their labels padded
            length = answers.size // case.fresh
            if labels.shape[1] > 1 and (labels[:, length:] < 0).all():
                labels = np.pad(labels[:, :length], [(0, 0), (0, max(0, length - labels.shape[1]))], constant_values=-1)
        if labels.size != answers.size:
            raise _misfit(
                f"{labels.shape[1]} labels for a sample, and the model gives {answers.size / case.fresh:g} answers"
            )
        _check_range(labels, classes)
        known = labels.reshape(-1) >= 0
        return labels.reshape(-1)[known], answers[known]

    def mark(self, case: Case, expected: Arrays, actual: Arrays) -> tuple[float, int]:
        labels, answers = self.pairs(case, actual)
        return int((labels == answers).sum()), len(labels)

    def score(self, marks: Sequence[tuple[Any, Any]]) -> Score:
        return mean_score("accuracy", marks)


@dataclass(frozen=True)
class _MeanIou(_LabelScorer):
    metric: MaskMetric

    def pairs(self, case: Case, outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        labels, answers = self._pixels(case, outputs)
        step = len(labels) // _PIXELS_TO_FIT | 1  # odd, so that it does not keep to a few columns
        return labels[::step], answers[::step]

    def mark(self, case: Case, expected: Arrays, actual: Arrays) -> tuple[Counter[int], Counter[int], int]:
        """Counts the pixels that each class has in common with its labels, and those that the two have in all."""
        labels, answers = self._pixels(case, actual)
        return (
            _areas(answers[labels == answers]),
            _areas(np.concatenate([labels, answers[labels != answers]])),
            case.fresh,
        )

    def _pixels(self, case: Case, outputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Returns the label and the answer of each pixel that has a label."""
        labels, answers = np.array(self.truth(case)), self.metric.class_maps(outputs[self.metric.outputs[0]])
        if labels.squeeze().shape != answers.squeeze().shape:
            raise _misfit(
                f"masks of {format_shape(labels.shape[1:])}, and the model gives {format_shape(answers.shape[2:])}"
            )
        labels, answers = labels.reshape(-1), answers.reshape(-1).astype(np.int64)
        if self.metric.threshold is not None:
            labels = labels > 0  # black and white, however white is written
        _check_range(labels, None)
        known = (labels >= 0) & (labels.astype(np.int64) != _UNLABELLED_PIXEL)
        return labels[known].astype(np.int64), answers[known]

    def score(self, marks: Sequence[tuple[Any, Any]]) -> Score:
        means = []
        for side in zip(*marks, strict=True):
            shared, union = (sum((mark[part] for mark in side), Counter[int]()) for part in (0, 1))
            means.append(sum(shared[label] / area for label, area in union.items()) / (len(union) or 1))
        return Score("mIoU", means[0], means[1], sum(source[2] for source, _ in marks))


def _areas(labels: np.ndarray) -> Counter[int]:
    return Counter(dict(zip(*(array.tolist() for array in np.unique(labels, return_counts=True)), strict=True)))


def _check_range(labels: np.ndarray, classes: int | None) -> None:
    if labels.dtype.kind not in "biuf" or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
        raise _misfit("values that are not class numbers")
    if classes and labels.max(initial=0) >= classes:
        raise _misfit(f"class {labels.max():g}, and the model's classes are 0 to {classes - 1}")


def _misfit(what: str) -> InputError:
    return InputError(f"verify.labels holds {what}.", "give labels for this model, as class numbers from 0.")
