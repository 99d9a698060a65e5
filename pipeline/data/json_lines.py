"""Reads chosen lines of a .jsonl file without parsing the others, or holding the file in memory."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from pipeline.core.errors import InputError
from pipeline.graph.execution.synthetic import Arrays

_BLOCK_BYTES = 1 << 22
_NEWLINE, _RETURN, _SPACE = 10, 13, 32
_CODE_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}
_BAD_LINE = (ValueError, TypeError, RecursionError, OverflowError)


class JsonLines:
    """Reads a file with a sample on each line: an object with a list for each input.

    Other keys and blank lines are ignored.
    """

    def __init__(self, file: Path, names: Sequence[str], optional: Sequence[str] = ()) -> None:
        self._file, self._names, self._optional = file, names, optional
        with file.open("rb") as stream:
            # Past any byte order mark, the zero bytes beside JSON's ASCII characters show how wide a character is.
            self._encoding = json.detect_encoding(stream.read(8)[4:])
            self._unit = np.dtype(_CODE_UNITS.get(self._encoding, "u1"))
            self._spans = self._find_lines(stream)
        if not len(self._spans):
            raise InputError(f"'{file}' is empty.", self._expected_form())

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, row: int) -> Arrays:
        with self._file.open("rb") as stream:
            try:
                return {name: np.array(value) for name, value in self._parse(stream, row).items()}
            except _BAD_LINE as error:
                raise self._bad_line(row, error) from error

    def stacks(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Yields every line once, as row numbers and arrays in which lines of one shape are stacked."""
        blocks = np.flatnonzero(np.diff(self._spans[:, 0] // _BLOCK_BYTES)) + 1
        with self._file.open("rb") as stream:
            for block in np.split(np.arange(len(self)), blocks):
                by_length: dict[object, dict[int, dict[str, Any]]] = {}
                for row in block.tolist():
                    try:
                        values = self._parse(stream, row)
                    except _BAD_LINE as error:
                        raise self._bad_line(row, error) from error
                    lengths = tuple(
                        (name, len(value) if isinstance(value, list) else -1) for name, value in values.items()
                    )
                    by_length.setdefault(lengths, {})[row] = values
                for lines in by_length.values():
                    yield from self._stacked(lines)

    def _stacked(self, lines: dict[int, dict[str, Any]]) -> Iterator[tuple[np.ndarray, Arrays]]:
        try:
            columns = {name: np.array([line[name] for line in lines.values()]) for name in next(iter(lines.values()))}
        except ValueError:  # they differ in an inner dimension
            for row in lines:
                yield np.array([row]), {name: array[None] for name, array in self[row].items()}
        else:
            yield np.array(list(lines)), columns

    def _find_lines(self, stream: BinaryIO) -> np.ndarray:
        """Returns the first and the end byte of each line that is not blank."""
        step, offset, breaks, nonblank = self._unit.itemsize, 0, [], []
        stream.seek(0)
        while block := stream.read(_BLOCK_BYTES):
            units = np.frombuffer(block, self._unit, len(block) // step)
            places = np.flatnonzero((units == _NEWLINE) | (units == _RETURN))
            # A line without printable ASCII holds at most spaces or a byte order mark.
            starts = np.concatenate([[0], places + 1])
            printable = np.append((units > _SPACE) & (units < 127), False)
            nonblank.append(offset + starts[np.logical_or.reduceat(printable, starts)] * step)
            breaks.append(offset + places * step)
            offset += len(block)
        ends = np.concatenate([*breaks, [offset]]).astype(np.int64)
        spans = np.stack([np.concatenate([[0], ends[:-1] + step]), ends], axis=1)
        return spans[np.unique(np.searchsorted(ends, np.concatenate([*nonblank, []])))]

    def first_record(self) -> object:
        """Returns the first line's JSON value, whatever it holds."""
        with self._file.open("rb") as stream:
            try:
                return self._record(stream, 0)
            except _BAD_LINE as error:
                raise self._bad_line(0, error) from error

    def place(self, row: int) -> str:
        """Names a sample's line for a message. It reads the file up to there."""
        number, left = 1, int(self._spans[row, 0])
        with self._file.open("rb") as stream:
            while left and (block := stream.read(min(left, _BLOCK_BYTES))):
                number += int(np.count_nonzero(np.frombuffer(block, self._unit) == _NEWLINE))
                left -= len(block)
        return f"line {number} of '{self._file}'"

    def _record(self, stream: BinaryIO, row: int) -> object:
        start, end = self._spans[row].tolist()
        stream.seek(start)
        line = stream.read(end - start)
        text = line.decode(self._encoding, errors="replace").removeprefix("\ufeff")
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:  # Python's slower parser also takes the NaN that Python writes
            return json.loads(text)

    def _parse(self, stream: BinaryIO, row: int) -> dict[str, Any]:
        record = self._record(stream, row)
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        if missing := [name for name in self._names if name not in record and name not in self._optional]:
            raise ValueError(f"it has no key {' and no key '.join(map(repr, missing))}")
        return {name: record[name] for name in self._names if name in record}

    def _bad_line(self, row: int, error: Exception) -> InputError:
        message = f"{self.place(row)} is not a sample: {str(error).rstrip('.')}."
        return InputError(message, self._expected_form())

    def _expected_form(self) -> str:
        needed = [name for name in self._names if name not in self._optional]
        return f"write an object on each line, with a list of numbers for each of: {', '.join(needed)}."
