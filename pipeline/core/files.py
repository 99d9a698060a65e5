"""Reads files as users save them, and writes files atomically."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TextIO

import msgspec

from pipeline.core import system, yaml_text
from pipeline.core.credentials import without_secrets
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values

TEMPORARY_PREFIX = ".tmp-"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_SYSTEM_METADATA = re.compile(
    r"\.DS_Store|\._.+|\.AppleDouble|\.localized|Icon\r|__MACOSX|(eh)?thumbs\.db|desktop\.ini|.+:Zone\.Identifier"
    r"|\.directory|@eaDir|\.@__thumb",
    re.IGNORECASE,
)


def user_path(text: str) -> Path:
    """Returns an absolute path from text that may have been typed on the other OS."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if system.WINDOWS or os.path.exists(path):
        return path
    if re.match(r"[A-Za-z]:[\\/]|\\\\", text):
        raise InputError(
            f"'{text}' is a Windows drive or share, which this host does not have.",
            "give the place where it is mounted here, or a relative path, which works on both.",
        )
    return Path(os.path.abspath(os.path.expanduser(text.replace("\\", "/"))))


def match_case(path: Path) -> Path:
    """Returns the one existing path that differs only in letter case, as Windows would find it, or else the path."""
    if os.path.exists(path) or path.parent == path:
        return path
    parent = match_case(path.parent)
    matches = (
        [entry for entry in parent.iterdir() if entry.name.lower() == path.name.lower()] if parent.is_dir() else []
    )
    return matches[0] if len(matches) == 1 else path


def is_system_metadata(name: str) -> bool:
    """Tells whether a path is one of those that Finder, Explorer or a NAS leave in any folder that they show."""
    return any(_SYSTEM_METADATA.fullmatch(part) for part in name.split("/"))


def open_text(path: Path) -> TextIO:
    """Opens a user's text, which may be in UTF-8, UTF-16 or Windows-1252, with or without a BOM."""
    import chardet

    guess = chardet.detect(path.read_bytes(), max_bytes=sys.maxsize, include_encodings=_ENCODINGS)
    return open(path, encoding=guess["encoding"] or "utf-8", errors="replace")


def read_json(path: Path) -> Any:
    """Reads JSON that the pipeline wrote, even if an editor has since saved it in another Unicode encoding."""
    try:
        return json.loads(path.read_bytes(), strict=False)  # TensorRT leaves control characters in strings
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{path}' is not valid JSON: {error}.", "copy or make the file again.") from error


def check_format(record: Any, newest: int, path: Path | str) -> None:
    """Refuses a stored record that has no format version, or one from a later release."""
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"'{path}' was not written by this pipeline: it has no format version.", "check the path.")
    if version > newest:
        raise InputError(f"'{path}' has format {version}; this release reads up to {newest}.", "upgrade the pipeline.")


def plain(value: Any) -> Any:
    """Returns the value in strict JSON types. Infinity and NaN become null, which every parser reads."""
    builtins = msgspec.to_builtins(value, enc_hook=lambda leaf: str(leaf) if isinstance(leaf, Path) else leaf.item())
    return json.loads(json.dumps(builtins), parse_constant=lambda name: None)


def as_yaml(values: Values) -> str:
    """Returns a config as YAML, without the secrets in its URLs."""
    return yaml_text.dump(without_secrets(plain(values)))


def temporary_beside(path: Path) -> Path:
    """Returns an unused temporary path in the same folder, from which a rename is atomic."""
    return path.with_name(TEMPORARY_PREFIX + secrets.token_hex(6))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to fill, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        yield temporary
        flush_to_disk(temporary)
        system.replace(temporary, path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder, and deletes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="pipeline-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def flush_to_disk(path: Path) -> None:
    """Waits until a file's content is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a file atomically, and creates its folder if necessary."""
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def as_json(value: Any, *, compact: bool = False) -> bytes:
    """Encodes a value as strict JSON.

    `compact` is for what people do not read: indenting takes Python's slow encoder.
    """
    return json.dumps(plain(value), indent=None if compact else 1).encode() + b"\n"


def write_json(path: Path, value: Any, *, compact: bool = False) -> None:
    """Writes a value atomically as strict JSON."""
    write_bytes(path, as_json(value, compact=compact))


def set_aside(path: Path) -> Path:
    """Renames a damaged file or folder out of the way, and returns its new path.

    It is kept, since its owner may be able to recover it.
    """
    target = path.with_name(f"{path.name}.unreadable-{secrets.token_hex(3)}")
    with contextlib.suppress(FileNotFoundError):
        system.replace(path, target)
    return target


def sha256_of(path: Path) -> str:
    """Returns a file's sha256, without holding the file in memory."""
    digest, block = hashlib.sha256(), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    """Returns a short hash of a JSON-like value, which is the same on every OS."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:20]


def slug(text: str, limit: int = 48) -> str:
    """Reduces text to what is safe inside a file name on every OS."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:limit].strip("-") or "x"


def now() -> str:
    """Returns the current time in UTC, in ISO 8601."""
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def beside(model: Path, location: str) -> Path:
    """Returns the path of a model's weights file, which ONNX requires to be in the model's folder or below it."""
    if os.path.isabs(location) or ".." in re.split(r"[\\/]", location):
        raise InputError(
            f"'{model}' keeps weights outside its folder, in '{location}'.", "save it again with the weights beside it."
        )
    path = model.parent / location
    if not path.is_file():
        raise InputError(f"the weights file '{location}' of '{model}' is missing.", f"copy it to '{path}'.")
    return path
