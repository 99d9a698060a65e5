"""Converts a record to and from run.json.

There the four stages are under `stages`, and a step's facts stand beside its status.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.parts import PARTS
from pipeline.core.record.run import RunRecord
from pipeline.core.record.step import STAGES, Step

FORMAT = 1
RECORD = "run.json"
_STEPS = (*STAGES, "tuning", "gate", "export")
_OUTCOME = set(Step.__struct_fields__) - {"facts"}


def as_json(record: RunRecord) -> dict[str, Any]:
    """Returns a record in the form of run.json."""
    data = {"format": FORMAT, "objective": None, "profile": None} | files.plain(replace(record, parts={}))
    for name in data.keys() & _STEPS:
        data[name] |= data[name].pop("facts", {})
    stages = {name: data.pop(name) for name in STAGES}
    parts = {name: as_json(part) for name, part in record.parts.items()}
    return data | {"stages": stages} | ({"parts": parts} if parts else {})


def from_json(data: Any, path: Path) -> RunRecord:
    """Converts the content of run.json to a record, and refuses anything else."""
    files.check_format(data, FORMAT, path)
    try:
        fields = data | data["stages"]
        for name in fields.keys() & _STEPS:
            facts = {key: value for key, value in fields[name].items() if key not in _OUTCOME}
            fields[name] = {key: fields[name].get(key) for key in _OUTCOME if fields[name].get(key) is not None}
            fields[name]["facts"] = facts or None
        parts = {name: from_json(part, path) for name, part in fields.pop("parts", {}).items()}
        return replace(msgspec.convert(fields, RunRecord), parts=parts)
    except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"'{path}' is not a run record: {error}.", f"give a run folder or its {RECORD}.") from error


def read_run(location: Path) -> RunRecord:
    """Reads a record from a run's folder, or from the file itself."""
    path = location / RECORD if location.is_dir() else location
    if not path.is_file():
        raise InputError(f"'{location}' is not a run folder: it has no {RECORD}.", "give a folder from under outputs/.")
    return from_json(files.read_json(path), path)


def part_folders(folder: Path, record: RunRecord) -> dict[str, Path]:
    """Returns the run folder of each part that has one, by the part's name."""
    paths = {name: folder / PARTS / name for name in record.parts}
    return {name: path for name, path in paths.items() if path.name == name and (path / RECORD).is_file()}


def check_built(folder: Path, record: RunRecord) -> None:
    """Raises an `InputError` if a run of a model in several parts lacks any of its engines."""
    if record.build.facts is None or record.build.facts.engine_bytes is None:
        raise InputError(f"the run in '{folder}' did not build all of its parts.", "run the pipeline again.")


def engine_of(folder: Path, record: RunRecord) -> Path:
    """Returns the path of the plan file of a run or a part, and raises an `InputError` if it has none."""
    plan = record.build.facts and record.build.facts.engine
    if not plan:
        raise InputError(f"the run in '{folder}' built no engine.", "run the pipeline again.")
    if not (folder / plan).is_file():
        raise InputError(f"the engine of '{folder}' is no longer at '{plan}'.", "run the pipeline again.")
    return folder / plan
