"""Scores the source model and what is checked by the user's own metric, in which higher is better."""

from __future__ import annotations

import abc
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.verify import Score
from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays

_FORM = "write it as def metric(expected, actual): both map output names to one batch's arrays, and higher is better."


class Scorer(abc.ABC):
    """Scores outputs against ground truth or by the user's metric."""

    @abc.abstractmethod
    def mark(self, case: Case, expected: Arrays, actual: Arrays) -> Any:
        """Returns what the final score needs of one batch.

        The arrays hold only the case's fresh samples.
        """

    @abc.abstractmethod
    def score(self, marks: Sequence[tuple[Any, Any]]) -> Score:
        """Returns the score from each batch's marks: the source model's, then the other side's."""


def mean_score(name: str, marks: Sequence[tuple[tuple[float, int], tuple[float, int]]]) -> Score:
    """Returns the mean score from marks that are a sum and a count."""
    (source, count), (checked, _) = np.sum(marks, axis=0).tolist()
    return Score(name, source / (count or 1), checked / (count or 1) if math.isfinite(checked) else None, int(count))


@dataclass(frozen=True)
class UserMetric(Scorer):
    """Scores outputs with a function that the user wrote.

    The source model's figure is its result for the source model against itself.
    """

    name: str
    function: Callable[..., Any]
    truth: Callable[[Case], Sequence[Any]] | None

    @staticmethod
    def load(name: str, truth: Callable[[Case], Sequence[Any]] | None) -> UserMetric:
        """Imports the user's function.

        This runs the user's code, so `name` must come from the settings of the run being started.
        """
        module_name, _, attribute = name.rpartition(":")
        try:
            module = (
                _from_file(files.match_case(files.user_path(module_name)))
                if module_name.lower().endswith(".py")
                else _from_module(module_name)
            )
            function = getattr(module, attribute)
            parameters = inspect.signature(function).parameters
        except (Exception, SystemExit) as error:  # whatever the user's module raises
            raise InputError(
                f"verify.metric={name} cannot be loaded: {type(error).__name__}: {error}.",
                "give FILE.py:FUNCTION, or MODULE:FUNCTION for a module that Python can import.",
            ) from error
        if truth is None and "labels" in parameters and parameters["labels"].default is inspect.Parameter.empty:
            raise InputError(f"verify.metric={name} takes labels, and there are none.", "add verify.labels=PATH.")
        return UserMetric(name, function, truth if "labels" in parameters else None)

    def mark(self, case: Case, expected: Arrays, actual: Arrays) -> tuple[float, int]:
        extras: dict[str, Any] = {"labels": self.truth(case)} if self.truth else {}
        if "inputs" in inspect.signature(self.function).parameters:
            extras["inputs"] = _copies(
                {
                    name: array[: case.fresh] if array.shape[:1] == (case.samples,) else array
                    for name, array in case.feeds.items()
                }
            )
        try:
            value = float(self.function(_copies(expected), _copies(actual), **extras))
        except (Exception, SystemExit) as error:
            raise InputError(f"verify.metric={self.name} failed: {type(error).__name__}: {error}.", _FORM) from error
        if actual is expected and not math.isfinite(value):
            raise InputError(
                f"verify.metric={self.name} gives {value} for the source model.", "return a finite number."
            )
        return value * case.fresh, case.fresh

    def score(self, marks: Sequence[tuple[Any, Any]]) -> Score:
        return mean_score("metric", marks)


def _copies(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def _from_file(path: Path) -> Any:
    """Loads a module from a file's text, since cached bytecode can miss an edit that keeps its size and time."""
    name = f"_metric_{files.fingerprint(path)}"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _from_module(name: str) -> Any:
    """Imports a module by name. The working folder is searched too, as `python -m` would."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(name)
