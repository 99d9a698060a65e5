"""Finds the files in a user's data, orders them so that any first few are a fair sample, and opens them."""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import TypeVar

import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision import images
from pipeline.graph.vision.images import UnreadableError

T = TypeVar("T")
ARRAYS = (".npy", ".npz")
LINES = ".jsonl"  # only when named, since folders of images often keep their captions in one
TEXT = (".txt", ".csv", ".tsv")  # only when named, for the same reason
RECORDED_CALLS = "recorded_calls.json"  # marks a folder that holds the calls of one part of a model
AUDIO = (".wav", ".flac")
_OTHER_AUDIO = (".aac", ".aif", ".aiff", ".m4a", ".mp3", ".ogg", ".opus", ".wma")
# Images and arrays that cannot be read here. A run names them, since the user may think that they were checked.
_UNSUPPORTED = re.compile(
    r"\.(arw|cr2|cr3|dcm|dng|eps|exr|hdr|heic|heif|jxl|nef|nii|nii\.gz|svg"
    r"|bin|h5|hdf5?|mat|parquet|pb|pickle|pkl|pth?|raw|safetensors|tfrecords?)$",
    re.IGNORECASE,
)
_CONVERT = "Save images as PNG or JPEG, audio as WAV or FLAC, and arrays as .npy or .npz."
# What numpy and zipfile raise for a damaged file depends on where the damage is.
_DAMAGE = (ValueError, EOFError, OSError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def is_hidden(name: str) -> bool:
    """Tells whether a file or folder is hidden, or is one that an operating system or a NAS adds."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


@dataclass(frozen=True)
class DataListing:
    """Lists the files of the data at a path.

    A file that is added later is neither read nor part of the digest.
    """

    path: Path
    names: Sequence[str]  # relative to it, and in the same order on every OS; "." where it is a file itself
    unsupported: Sequence[str] = ()  # images and arrays in other formats

    @functools.cached_property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.names]

    @property
    def is_recording(self) -> bool:
        """Tells whether the data is the recorded calls of a part, which are used exactly as they are."""
        return RECORDED_CALLS in self.names

    def digest(self) -> str:
        """Returns a digest of the files.

        Names count as well as contents, since they decide which files are sampled, and what their labels are.
        """
        return files.fingerprint(list(zip(self.names, map(_content, self.files), strict=True)))

    def by_folder(self, seed: int) -> list[list[Path]]:
        """Returns each folder's files, with the files and the folders in an order that the seed decides."""
        groups: dict[str, list[Path]] = {}
        for name, file in sorted(zip(self.names, self.files, strict=True), key=lambda pair: _sort_key(seed, pair[0])):
            groups.setdefault(posixpath.dirname(name), []).append(file)
        return list(groups.values())

    def shuffled(self, seed: int) -> list[Path]:
        """Returns all files in the order in which they are sampled."""
        return interleave(self.by_folder(seed))

    def unsupported_warning(self) -> str | None:
        """Names the images and arrays that are in a format that cannot be read."""
        if not self.unsupported:
            return None
        others = f" and {len(self.unsupported) - 1:,} more files are" if self.unsupported[1:] else " is"
        return f"'{self.path / self.unsupported[0]}'{others} left out, as the format cannot be read. {_CONVERT}"


def interleave(groups: Iterable[Sequence[T]]) -> list[T]:
    """Takes the first of each group, then the second of each, and so on, so that any first few cover the groups."""
    turns = (pair for group in groups for pair in enumerate(group))
    return [member for _, member in sorted(turns, key=lambda pair: pair[0])]


def find(path: Path, without: Path | None = None) -> DataListing:
    """Lists the data at a path, but for the file `without`.

    Links are followed, and each folder is read once. Hidden files and folders are passed over, as are files that
    are not images, arrays or audio. A folder is one of audio if most of its data files are, and then holds nothing
    else: a cover is no sample among recordings, nor is a sound track among images.
    """
    if (path / RECORDED_CALLS).is_file():
        return DataListing(path, [*sorted(file.name for file in path.glob("*.npz")), RECORDED_CALLS])
    suffixes, seen = ARRAYS + images.SUFFIXES, set(path.resolve().parents)
    readable = ["."] if path.is_file() and path.suffix.lower() in (*suffixes, LINES, *TEXT, *AUDIO) else []
    unsupported, audio, other_audio, texts = [], [], [], []
    for folder, inner, names in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not is_hidden(name))
        visible = [name for name in names if not is_hidden(name)]
        if without and without.parent == Path(folder):
            visible = [name for name in visible if Path(folder, name) != without]
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(path).parts)
        for name in visible:
            if name.lower().endswith(suffixes) and os.path.isfile(os.path.join(folder, name)):
                readable.append(prefix + name)
            elif _UNSUPPORTED.search(name):
                unsupported.append(prefix + name)
            elif name.lower().endswith(AUDIO) and os.path.isfile(os.path.join(folder, name)):
                audio.append(prefix + name)
            elif name.lower().endswith(_OTHER_AUDIO):
                other_audio.append(prefix + name)
            elif name.lower().endswith((LINES, *TEXT)):
                texts.append(prefix + name)
    if len(audio) + len(other_audio) > len(readable) + len(unsupported) and (audio or not readable):
        readable, unsupported = audio, other_audio
    if not readable:
        detail = f" in a format that can be read: '{min(unsupported)}' is not" if unsupported else ""
        named = f" Text is read only from a file that is named, such as '{path / min(texts)}'." if texts else ""
        raise InputError(
            f"'{path}' holds no data{detail}.",
            "give a .npy, .npz or .jsonl file, text as .txt or .csv, or a folder of arrays, of images such as PNG and "
            f"JPEG, or of WAV or FLAC audio.{named}",
        )
    return DataListing(path, sorted(readable), sorted(unsupported))


def _content(file: Path) -> str | None:
    try:
        return files.sha256_of(file)
    except PermissionError:
        return None  # reading passes over it too


def _sort_key(seed: int, name: str) -> bytes:
    """Returns a key that shuffles names in the same way on every OS."""
    return hashlib.sha256(f"{seed} {name}".encode(errors="replace")).digest()


def random_keys(seed: int, count: int) -> np.ndarray:
    """Returns random integers that are the same in every release of numpy, whose bit streams are fixed."""
    return np.random.PCG64(seed).random_raw(count)


def load_arrays(file: Path) -> Arrays:
    """Loads the arrays of a .npz by name, or that of a .npy under the empty name."""
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return {name: np.asarray(array) for name, array in loaded.items()}
    except (*_DAMAGE, MemoryError) as error:
        raise UnreadableError(
            f"'{file}' is damaged, or holds Python objects.",
            "save plain numeric arrays with numpy.save or numpy.savez; for ragged samples, a file each or a .jsonl.",
        ) from error
