"""Implements the engine store, where `<root>/<kind>/<key>/` holds some files and a manifest with their checksums."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from pipeline.core import files, system
from pipeline.core.errors import InputError

FORMAT = 1
MANIFEST = "manifest.json"
_DATA_CHECKSUM = "data_checksum"  # beside the fields of a Manifest; older entries have none
# These travel in bundles. The rest is quick to make again on any host.
PORTABLE_KINDS = ("plans", "graphs", "conversions", "ranges", "remedies", "winners", "multiparts")
# Entries of these kinds may be from before a manifest named its kind. Nothing is ever added here.
_FIRST_KINDS = ("plans", "graphs", "conversions", "ranges", "remedies", "sources", "models", "lowered", "framings",
                "shapes", "costs", "references", "checks", "probes", "trials")  # fmt: skip
SET_ASIDE = r"\.unreadable-[0-9a-f]{6}"
ENTRY_NAME = re.compile(rf"([0-9a-f]+-)?[0-9a-f]{{20}}({SET_ASIDE})?")

Make = Callable[[Path], dict[str, Any]]


class Checksum(TypedDict):
    """Holds the sha256 of a file and its size in bytes."""

    sha256: str
    size: int


class EntryManifest(TypedDict):
    """Holds the content of an entry's manifest.json."""

    format: int
    created: str
    host: str
    os: str
    files: dict[str, Checksum]
    data: dict[str, Any]  # typed by whoever makes this kind of entry


def checksum(path: Path) -> Checksum:
    """Reads a file, and returns its checksum and size."""
    return {"sha256": files.sha256_of(path), "size": path.stat().st_size}


@dataclass(frozen=True)
class StoreEntry:
    """Represents one folder of the store, with its manifest."""

    folder: Path
    manifest: EntryManifest

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def data(self) -> dict[str, Any]:
        return self.manifest["data"]

    @property
    def digest(self) -> str:
        """Returns a digest of the content of the entry's files."""
        return files.fingerprint(self.manifest["files"])

    @property
    def size_bytes(self) -> int:
        return sum(file["size"] for file in self.manifest["files"].values())

    @property
    def last_used(self) -> float:
        """Returns when a job last took the entry, in seconds since the epoch."""
        return (self.folder / MANIFEST).stat().st_mtime

    def damage(self) -> str | None:
        """Says which file is missing or altered, or returns None if all are whole."""
        for name, expected in self.manifest["files"].items():
            if not (self.folder / name).is_file():
                return f"{name} is missing"
            if files.sha256_of(self.folder / name) != expected["sha256"]:
                return f"{name} does not match its checksum"
        return None


def read_entry(folder: Path) -> StoreEntry | None:
    """Reads an entry's manifest, and returns None if it is missing or damaged.

    One from a later release is an error, not damage.
    """
    try:
        stored = files.read_json(folder / MANIFEST)
        if msgspec.convert(stored["format"], int) <= FORMAT:
            manifest = msgspec.convert(stored, EntryManifest)
            whole = _DATA_CHECKSUM not in stored or stored[_DATA_CHECKSUM] == files.fingerprint(manifest["data"])
            return StoreEntry(folder, manifest) if whole else None
    except (FileNotFoundError, NotADirectoryError, InputError, KeyError, TypeError, msgspec.ValidationError):
        return None
    files.check_format(stored, FORMAT, folder / MANIFEST)
    return None


def _is_kind_folder(folder: Path) -> bool:
    """Tells whether the pipeline stored entries here.

    Entries that a user copied to a folder of their own still name their original kind.
    """
    for manifest in folder.glob(f"*/{MANIFEST}"):
        with contextlib.suppress(OSError, InputError, AttributeError):
            if ENTRY_NAME.fullmatch(manifest.parent.name) and files.read_json(manifest).get("kind") == folder.name:
                return True
    return False


class Store:
    """Finds and creates the entries under one root folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.damaged: list[str] = []  # what `get` has set aside, for the run to report
        self.checked: dict[Path, str] = {}  # the sha256 of each file that `get` has read, to spare a second reading

    def peek(self, kind: str, key: str) -> StoreEntry | None:
        """Returns the entry with its files unchecked, for a caller that reads only the manifest."""
        entry = read_entry(self.root / kind / key)
        with contextlib.suppress(OSError):  # a read-only store still serves
            os.utime(self.root / kind / key / MANIFEST)
        return entry

    def get(self, kind: str, key: str) -> StoreEntry | None:
        """Returns the entry if its checksums hold. A damaged one is set aside, and counts as absent."""
        folder = self.root / kind / key
        if not folder.is_dir():
            return None
        entry = self.peek(kind, key)
        if problem := entry.damage() if entry else "its manifest is unreadable":
            self.damaged.append(f"'{folder}' was damaged ({problem}), and is now '{files.set_aside(folder).name}'.")
            return None
        assert entry
        self.checked |= {folder / name: file["sha256"] for name, file in entry.manifest["files"].items()}
        return entry

    def get_or_create(self, kind: str, key: str, make: Make) -> tuple[StoreEntry, bool]:
        """Returns the entry, and whether it was already there.

        If not, `make` fills a folder and returns the manifest's data.

        Processes on one host wait for each other. Hosts do not: the first rename wins, and either result serves.
        """
        if entry := self.get(kind, key):
            return entry, True
        with system.host_lock(str(self.root.resolve() / kind / key)):
            if entry := self.get(kind, key):
                return entry, True
            with self.staging(kind, key) as folder:
                data = make(folder)
                written = sorted(file for file in folder.rglob("*") if file.is_file())
                checksums = {file.relative_to(folder).as_posix(): checksum(file) for file in written}
                manifest = {"format": FORMAT, "created": files.now(), "host": platform.node(), "os": system.OS_NAME}
                manifest |= {"kind": kind, "files": checksums, "data": data, _DATA_CHECKSUM: files.fingerprint(data)}
                files.write_json(folder / MANIFEST, manifest)
                self.publish(folder, kind, key)
        entry = read_entry(self.root / kind / key)
        if entry is None:
            raise InputError(f"'{self.root / kind / key}' vanished as it was stored.", "run again, without pruning.")
        return entry, False

    @contextlib.contextmanager
    def staging(self, kind: str, key: str) -> Iterator[Path]:
        """Yields a temporary folder in the store to fill and publish, and removes whatever is left of it."""
        folder = files.temporary_beside(self.root / kind / key)
        folder.mkdir(parents=True)
        try:
            yield folder
        except OSError as error:
            error.filename = error.filename or str(self.root)
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, folder: Path, kind: str, key: str) -> None:
        """Renames a staged folder into place. If another host has stored the same key first, its entry stays."""
        for path in folder.rglob("*"):
            if path.is_file():
                files.flush_to_disk(path)
        target = self.root / kind / key
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            system.replace(folder, target)
        except OSError:
            if not target.is_dir():
                raise

    def kinds(self) -> list[str]:
        """Returns the kinds of entry in this store. Each entry names its kind, so a new kind needs no listing."""
        others = (folder for folder in self.root.glob("*") if folder.name not in _FIRST_KINDS and folder.is_dir())
        return [*_FIRST_KINDS, *sorted(folder.name for folder in others if _is_kind_folder(folder))]

    def folders(self, kind: str, prefix: str = "") -> list[Path]:
        """Lists the folders of entries, without temporary ones and those set aside."""
        return sorted(path for path in (self.root / kind).glob(f"{prefix}*") if "." not in path.name and path.is_dir())

    def entries(self, kind: str, prefix: str = "") -> list[StoreEntry]:
        """Lists the entries of a kind, newest first.

        Checksums are not checked.
        """
        entries = [entry for folder in self.folders(kind, prefix) if (entry := read_entry(folder))]
        return sorted(entries, key=lambda entry: entry.manifest["created"], reverse=True)

    def remove(self, folder: Path) -> None:
        """Deletes an entry's folder."""
        renamed = files.temporary_beside(folder)  # so that no reader finds half an entry
        with contextlib.suppress(FileNotFoundError):
            system.replace(folder, renamed)
        shutil.rmtree(renamed, ignore_errors=True)
