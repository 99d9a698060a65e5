"""Manages a run's folder.

It may be used again, and may hold the user's files, so it keeps a list of what runs wrote.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.parts import PARTS
from pipeline.core.record.stored import RECORD, read_run

LOG, REPORT, CONFIG = "run.log", "report.html", "config.yaml"
PROGRESS = "progress.json"  # the record so far; there only while a sweep's job is going on
_LIST = ".written.jsonl"  # lines are only added, so it holds even if the run is killed
_FORMAT = 1
_CONFIGS = ("conf/experiment/repaired.yaml", "conf/experiment/tuned.yaml")  # a later run may be started from them
_NAMES = (RECORD, LOG, REPORT, CONFIG, PROGRESS, "samples.csv", "times.json", "profile.json", "layers.json",
          "kernels.json", "costs.json", "ranges.json", "failing_inputs.npz", "remainder.onnx", "remainder.onnx.data",
          "pictures.json", "junit.xml", "summary.md", *_CONFIGS)  # fmt: skip


class RunFolder:
    """Writes a run's files, and removes only those that a run wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inputs: set[str] = set()

    def clear(self, values: object) -> None:
        """Removes an earlier run's results, but not those that this config reads.

        Refuses before touching anything.
        """
        self._check(values)
        self.clear_parts(values)
        present, written = self._present(), self._written()
        self.path.mkdir(parents=True, exist_ok=True)
        kept = [name for name in present if name in (*self._inputs, *_CONFIGS)]
        for name in set(present) - set(kept):
            (self.path / name).unlink()
        left_in_parts = [name for name in written if _is_part(name) and (self.path / name).exists()]
        (self.path / _LIST).unlink(missing_ok=True)
        for name in (name for name in (*kept, *left_in_parts) if name in written):
            self.claim(name, written[name])

    def of_part(self, name: str) -> RunFolder:
        """Returns the folder for the job of one of the model's parts, and lists it as this run's."""
        return RunFolder(self.claim(f"{PARTS}/{name}"))

    def clear_parts(self, values: object) -> None:
        """Removes the results of the parts' jobs, and each part's folder if nothing else is in it."""
        for part in self._parts():
            part.clear(values)
            for folder in (part.path, part.path.parent):
                with contextlib.suppress(OSError):  # it is not empty
                    folder.rmdir()

    def _parts(self) -> list[RunFolder]:
        paths = (self.path / name for name in self._written() if _is_part(name))
        return [RunFolder(path) for path in paths if path.is_dir()]

    def _present(self) -> list[str]:
        return [name for name in _NAMES if (self.path / name).exists()]

    def _check(self, values: object) -> None:
        """Finds the files that this config reads, and refuses any other that a run did not write and may overwrite."""
        present = self._present()
        written = self._written()
        read = set(_paths_in(values)) if present else set()
        self._inputs = {name for name in present if self._is_read(name, read)}
        for name in present:
            path = self.path / name
            is_from_a_run = name in written and path.is_file() and written[name] in (None, files.sha256_of(path))
            if not is_from_a_run and name not in self._inputs:
                raise InputError(
                    f"'{path}' was {'changed since' if name in written else 'not written by'} a run, and this run may "
                    "overwrite it.",
                    "move it, or choose another hydra.run.dir.",
                )
        for part in self._parts():
            part._check(values)

    def claim(self, name: str, sha256: str | None = None) -> Path:
        """Lists a file as written by this run, and returns its path. With no checksum, it may hold anything later."""
        with (self.path / _LIST).open("a", encoding="utf-8") as file:
            print(json.dumps({"format": _FORMAT, "name": name, "sha256": sha256}), file=file)
        return self.path / name

    def write(self, name: str, data: bytes) -> None:
        """Writes one of the run's files, unless the run reads it as an input."""
        assert name in _NAMES, f"{name} would not be cleared by the next run"
        if name not in self._inputs:
            self.path.mkdir(parents=True, exist_ok=True)
            checksum = None if name in (RECORD, PROGRESS) else hashlib.sha256(data).hexdigest()
            files.write_bytes(self.claim(name, checksum), data)

    def _is_read(self, name: str, read: set[Path]) -> bool:
        path = (self.path / name).resolve()
        return name.endswith((".npz", ".onnx", ".data", "ranges.json")) and (
            not read.isdisjoint((path, path.with_suffix(""))) or (path.suffix == ".npz" and path.parent in read)
        )

    def _written(self) -> dict[str, str | None]:
        if not (self.path / _LIST).exists():
            return dict.fromkeys(_implied_by_record(self.path) if self._present() else ())
        checksums = {}
        for line in (self.path / _LIST).read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that a killed run left half written
                checksums[json.loads(line)["name"]] = json.loads(line)["sha256"]
        return checksums


def _is_part(name: str) -> bool:
    return re.fullmatch(rf"{PARTS}/[\w-]+", name) is not None


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(element)
    elif isinstance(value, str):
        with contextlib.suppress(InputError, ValueError, OSError):  # reading the settings reports it
            yield files.match_case(files.user_path(value.strip())).resolve()


def _implied_by_record(folder: Path) -> list[str]:
    """Lists the files of a run whose folder has no list, as the first release left them."""
    try:
        record = read_run(folder)
    except InputError:
        return []
    built, verified, timed = record.build.facts, record.verify.facts, record.benchmark.facts
    options = record.config.get("benchmark") or {}
    wrote = {
        (RECORD, LOG, REPORT, CONFIG): True,
        ("costs.json",): (built and built.onnx) or record.build.status == "failed",
        ("ranges.json",): record.config.get("precision") in ("int8", "fp8"),
        ("failing_inputs.npz",): verified and verified.cases,
        ("samples.csv",): timed,
        ("profile.json", "layers.json"): timed and options.get("layers"),
        ("times.json",): timed and options.get("export_times"),
        ("junit.xml", "summary.md"): record.config.get("baseline"),
        _CONFIGS[:1]: record.error and "experiment=repaired" in record.error.fix,
        _CONFIGS[1:]: record.tuning,
    }
    return [name for names, was_written in wrote.items() if was_written for name in names]
