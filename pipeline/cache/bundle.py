"""Writes and reads bundles: zips of engines, graphs, calibration ranges and caches, for hosts that share no drive."""

from __future__ import annotations

import contextlib
import errno
import json
import platform
import re
import shutil
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.cache import plans
from pipeline.cache.cache_folder import CACHE_KINDS, CacheFolder
from pipeline.cache.entries import MANIFEST, PORTABLE_KINDS, Checksum, Store, StoreEntry, checksum, read_entry
from pipeline.cache.selection import Selection
from pipeline.cache.timing_caches import TimingCacheOffer, scope_of
from pipeline.core import files, system
from pipeline.core.errors import InputError
from pipeline.core.units import GIB, MIB, format_size

FORMAT = 1
INDEX = "bundle.json"
MAX_BYTES = 32 * GIB
MAX_FILES = 100_000
_MAX_INDEX_BYTES = 64 * MIB
# No dots at either end, no separators, and nothing that Windows takes for a device.
_PART = r"(?!(?i:con|prn|aux|nul|com\d|lpt\d)(?:[./]|$))[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,118}[A-Za-z0-9_])?"
_MEMBER = re.compile(rf"(?:{'|'.join(PORTABLE_KINDS + CACHE_KINDS)})/{_PART}/{_PART}")


@dataclass(frozen=True)
class _Index:
    format: int
    created: str
    host: str
    os: str
    files: dict[str, Checksum]


def is_bundle(path: Path) -> bool:
    """Tells whether a file is a zip with a bundle's index in it."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return INDEX in archive.namelist()
    return False


def export(
    path: Path, chosen: Selection, caches: CacheFolder | None, single: TimingCacheOffer | None
) -> tuple[Counter[str], list[str]]:
    """Writes a bundle, and returns how many of each kind went in and what was left out as damaged.

    `single` is a timing_cache=FILE.
    """
    listed: dict[str, Checksum] = {}
    counts: Counter[str] = Counter()
    damaged = []
    with files.replacing(path) as temporary, zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive:

        def add(name: str, source: Path) -> None:
            archive.write(source, name)
            listed[name] = checksum(source)

        for entry in chosen.entries:
            if problem := _damage(entry):
                damaged.append(f"'{entry.folder}': {problem}")
                continue
            for name in (
                *entry.manifest["files"],
                MANIFEST,
                *(verdict.name for verdict in entry.folder.glob("verdict-*.json")),
            ):
                add(f"{entry.kind}/{entry.key}/{name}", entry.folder / name)
            counts[entry.kind] += 1
        with files.scratch_folder() as scratch:
            copies = CacheFolder(scratch)
            if single:
                copies.add("timing", scope_of(single.origin), single.data, single.origin, cold_s=single.cold_s)
            for cache in (
                candidate
                for folder in (caches, copies)
                if folder
                for candidate in folder.find()
                if chosen.wants(candidate) and folder.read(candidate)
            ):
                for source in (cache.path, cache.record_path):
                    add("/".join(source.parts[-3:]), source)
                counts[cache.kind] += 1
        if not counts:
            raise InputError(
                "there is nothing to export.",
                "give the engines_dir= and timing_cache= that your runs use; `cache list` shows their models and GPUs.",
            )
        index = _Index(FORMAT, files.now(), platform.node(), system.OS_NAME, listed)
        archive.writestr(INDEX, json.dumps(vars(index), indent=1))
    return counts, damaged + (caches.damaged if caches else [])


def unpack(path: Path, folder: Path, max_bytes: int = MAX_BYTES) -> None:
    """Unpacks a bundle into a scratch folder, and checks all of it.

    Nothing is installed, so a refusal changes nothing.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            for name, expected in _checked_index(archive, path, max_bytes).items():
                _extract(archive, name, folder / name, expected, path)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError) as error:
        raise _damaged(path, str(error)) from error
    except OSError as error:
        if error.errno == errno.EINVAL:  # an offset in the zip's own directory points before the file's start
            raise _damaged(path, "its list of files is damaged") from error
        error.filename = error.filename or str(folder)
        raise
    for entry_folder in (child for kind in PORTABLE_KINDS for child in (folder / kind).glob("*")):
        entry = None if "." in entry_folder.name else read_entry(entry_folder)
        whole = entry and {child.name for child in entry_folder.iterdir()} >= entry.manifest["files"].keys()
        if problem := _damage(entry) if entry and whole else "its manifest is damaged":
            raise _damaged(path, f"in its entry {entry_folder.parent.name}/{entry_folder.name}, {problem}")


def _damage(entry: StoreEntry) -> str | None:
    claims_a_plan = entry.kind == "plans" and entry.data.keys() & {"recipe", "about"}
    return "its manifest is damaged" if claims_a_plan and not plans.describe(entry) else entry.damage()


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"'{path}' is not a whole bundle: {reason}. Nothing was imported.", "export or copy it again.")


def _checked_index(archive: zipfile.ZipFile, path: Path, max_bytes: int) -> dict[str, Checksum]:
    members = [member for member in archive.infolist() if member.filename != INDEX]
    if strays := [member.filename for member in members if not _MEMBER.fullmatch(member.filename)]:
        raise InputError(
            f"'{path}' holds '{strays[0]}', which is not a place in the store. Nothing was imported.",
            "import only bundles that `cache export` made.",
        )
    if (size_bytes := sum(member.file_size for member in members)) > max_bytes or len(members) > MAX_FILES:
        raise InputError(
            f"'{path}' unpacks to {format_size(size_bytes)} in {len(members)} files, over the limit of "
            f"{format_size(max_bytes)} and {MAX_FILES} files. Nothing was imported.",
            "if you trust it, raise the size with --max-size.",
        )
    if INDEX not in archive.namelist() or archive.getinfo(INDEX).file_size > _MAX_INDEX_BYTES:
        raise _damaged(path, f"it has no usable {INDEX}")
    index = json.loads(archive.read(INDEX))
    files.check_format(index, FORMAT, path)
    listed = msgspec.convert(index, _Index).files
    if sorted(listed) != sorted(member.filename for member in members):
        raise _damaged(path, f"its files are not those that {INDEX} lists")
    return listed


def _extract(archive: zipfile.ZipFile, name: str, target: Path, expected: Checksum, path: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(name) as member, target.open("wb") as file:  # zipfile stops at the size that was checked
        shutil.copyfileobj(member, file, MIB)
    if checksum(target) != expected:
        raise _damaged(path, f"{name} does not match its checksum")


def install(folder: Path, store: Store, caches: CacheFolder | None) -> Counter[str]:
    """Adds what an unpacked bundle has and this host lacks.

    Returns how many of each kind that was.
    """
    counts: Counter[str] = Counter()
    for entry in (unpacked for kind in PORTABLE_KINDS for unpacked in Store(folder).entries(kind)):
        if present := store.get(entry.kind, entry.key):
            for verdict in entry.folder.glob("verdict-*.json") if present.digest == entry.digest else ():
                if not (present.folder / verdict.name).exists():
                    files.write_bytes(present.folder / verdict.name, verdict.read_bytes())
            continue
        with store.staging(entry.kind, entry.key) as staged:
            for file in entry.folder.iterdir():
                shutil.move(file, staged / file.name)
            store.publish(staged, entry.kind, entry.key)
        counts[entry.kind] += 1
    for cache in CacheFolder(folder).find():
        target = caches.root / cache.path.relative_to(folder) if caches else None
        if target and cache.path.exists() and not target.with_suffix(".json").exists():
            files.write_bytes(target, cache.path.read_bytes())
            files.write_bytes(target.with_suffix(".json"), cache.record_path.read_bytes())
            counts[cache.kind] += 1
    return counts
