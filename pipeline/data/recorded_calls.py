"""Saves and loads the inputs that a part was called with while its whole model ran.

A folder of them serves as `verify.data` or `calibration.data`. Each call is used exactly as it was recorded, and no
synthetic one is added, since an inner tensor's first axis need not be a batch and most of its values would be invalid.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.data import data_files
from pipeline.data.input_cases import Case
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays

_FORMAT = 1


@dataclass(frozen=True)
class RecordedCall:
    """Holds the inputs of one call of a part."""

    label: str  # for messages, as in "prompt 2, step 5"
    feeds: Arrays
    real: bool  # whether the whole model was running on the user's data
    samples: int = 1
    fresh: int = 1  # as in `Case`


class _CallEntry(msgspec.Struct, frozen=True):
    label: str
    names: tuple[str, ...]  # of the arrays in its file, in order; a tensor's name may not suit a zip file
    real: bool
    samples: int
    fresh: int


class _CallIndex(msgspec.Struct, frozen=True):
    format: int
    calls: list[_CallEntry]


class CallWriter:
    """Writes calls to a new folder as they come, so that they need not all fit in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entries = folder, list[_CallEntry]()
        folder.mkdir(parents=True)

    def add(self, call: RecordedCall) -> None:
        """Saves one call."""
        np.savez(self._folder / f"{len(self._entries)}.npz", *call.feeds.values())
        self._entries.append(_CallEntry(call.label, tuple(call.feeds), call.real, call.samples, call.fresh))

    def finish(self) -> None:
        """Writes the list of the calls."""
        files.write_json(self._folder / data_files.RECORDED_CALLS, _CallIndex(_FORMAT, self._entries), compact=True)


def read_calls(folder: Path) -> Iterator[RecordedCall]:
    """Yields the calls in a folder, in the order in which they were made."""
    path = folder / data_files.RECORDED_CALLS
    files.check_format(saved := files.read_json(path), _FORMAT, path)
    try:
        entries = msgspec.convert(saved, _CallIndex).calls
    except msgspec.ValidationError as error:
        raise InputError(f"'{path}' is damaged: {error}.", "run the whole model again.") from error
    for number, entry in enumerate(entries):
        arrays = data_files.load_arrays(folder / f"{number}.npz")
        feeds = {name: arrays[f"arr_{index}"] for index, name in enumerate(entry.names)}
        yield RecordedCall(entry.label, feeds, entry.real, entry.samples, entry.fresh)


def recorded_cases(folder: Path, inputs: Sequence[TensorInfo]) -> Iterator[Case]:
    """Yields a case for each call in a folder, for a model with these inputs."""
    for call in read_calls(folder):
        if missing := [tensor.name for tensor in inputs if tensor.name not in call.feeds]:
            raise InputError(
                f"the calls in '{folder}' have no data for: {', '.join(missing)}.",
                "give the calls that were recorded for this part.",
            )
        feeds = {tensor.name: call.feeds[tensor.name] for tensor in inputs}
        point = synthetic.shapes_of(inputs, feeds)
        yield Case(call.label, point, feeds, call.real, samples=call.samples, fresh=call.fresh, recorded=True)
