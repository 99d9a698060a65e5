"""Finds the samples of rare classes, of which a random draw holds too few to show that a class was lost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.data.data_files import interleave

SAMPLES_OF_A_CLASS = 32
_MOST_FLAGS = 128
_RARE_FLAG = 0.1  # the share of samples under which a raised flag is rare


def is_table(shape: Sequence[int | str]) -> bool:
    """Tells whether an output has one number or one vector for each sample, as labels and class scores do."""
    return bool(shape) and all(size == 1 for size in shape[2:])


def compact(output: np.ndarray) -> np.ndarray:
    """Reduces a batch of a table to what `answer_groups` needs: a row of up to 128 scores, or else the best class."""
    rows = output.reshape(len(output), -1)
    return rows.copy() if rows.shape[1] <= _MOST_FLAGS else rows.argmax(axis=1)[:, None]


def answer_groups(table: np.ndarray) -> list[np.ndarray]:
    """Returns the rows of each rare answer in a table with a row for each sample.

    The task is not known yet, so scores are read both as classes and as flags. A wrong reading only adds samples.
    """
    if table.dtype.kind in "biu":
        return class_groups(table[:, 0])
    with np.errstate(invalid="ignore"):
        raised = table > (0.5 if ((table >= 0) & (table <= 1)).all() else 0)
    flags = [np.flatnonzero(column) for column in raised.T if 0 < column.mean() < _RARE_FLAG]
    return class_groups(table.argmax(axis=1) if table.shape[1] > 1 else raised[:, 0]) + flags


def class_groups(classes: np.ndarray) -> list[np.ndarray]:
    """Returns the rows of each class that has under half as many as the average class."""
    order = np.argsort(classes, kind="stable")
    groups = np.split(order, np.flatnonzero(classes[order][1:] != classes[order][:-1]) + 1)
    return [rows for rows in groups if 2 * len(rows) * len(groups) < len(classes)]


def chosen_rows(groups: Iterable[np.ndarray]) -> list[int]:
    """Takes the first rows of each group in turn, starting with the rarest."""
    return list(dict.fromkeys(interleave(rows[:SAMPLES_OF_A_CLASS].tolist() for rows in sorted(groups, key=len))))
