"""Reading files as users save them, and writing files so that none is ever half there."""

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
_SYSTEM_LITTER = re.compile(
    r"\.DS_Store|\._.+|\.AppleDouble|\.localized|Icon\r|__MACOSX|(eh)?thumbs\.db|desktop\.ini|.+:Zone\.Identifier"
    r"|\.directory|@eaDir|\.@__thumb",
    re.IGNORECASE,
)


def user_path(text: str) -> Path:
    """An absolute path from text that may have been typed on the other OS."""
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
    """The one existing path that differs only in letter case, as Windows would find it; else the path itself."""
    if os.path.exists(path) or path.parent == path:
        return path
    parent = match_case(path.parent)
    found = [item for item in parent.iterdir() if item.name.lower() == path.name.lower()] if parent.is_dir() else []
    return found[0] if len(found) == 1 else path


def is_system_litter(name: str) -> bool:
    """Whether a path is one of those that Finder, Explorer or a NAS leave in any folder that they show."""
    return any(_SYSTEM_LITTER.fullmatch(part) for part in name.split("/"))


def open_text(path: Path) -> TextIO:
    """Open a user's text, which may be in UTF-8, UTF-16 or Windows-1252, with or without a BOM."""
    import chardet

    guess = chardet.detect(path.read_bytes(), max_bytes=sys.maxsize, include_encodings=_ENCODINGS)
    return open(path, encoding=guess["encoding"] or "utf-8", errors="replace")


def read_json(path: Path) -> Any:
    """A file that the pipeline wrote, even if an editor has since saved it in another Unicode encoding."""
    try:
        return json.loads(path.read_bytes(), strict=False)  # TensorRT leaves control characters in strings
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{path}' is not valid JSON: {error}.", "copy or make the file again.") from error


def check_format(record: Any, newest: int, path: Path | str) -> None:
    """Refuse a stored record that has no version, or one from a later release."""
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"'{path}' was not written by this pipeline: it has no format version.", "check the path.")
    if version > newest:
        raise InputError(f"'{path}' has format {version}; this release reads up to {newest}.", "upgrade the pipeline.")


def plain(value: Any) -> Any:
    """The value in strict JSON types. Infinity and NaN become null, which every parser reads."""
    builtins = msgspec.to_builtins(value, enc_hook=lambda item: str(item) if isinstance(item, Path) else item.item())
    return json.loads(json.dumps(builtins), parse_constant=lambda name: None)


def as_yaml(values: Values) -> str:
    return yaml_text.dump(without_secrets(plain(values)))


def temporary_beside(path: Path) -> Path:
    return path.with_name(TEMPORARY_PREFIX + secrets.token_hex(6))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file to fill; it takes the place of `path` only if the block succeeds."""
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
    with tempfile.TemporaryDirectory(prefix="pipeline-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def as_json(value: Any, *, compact: bool = False) -> bytes:
    """`compact` is for what people do not read: indenting takes Python's slow encoder."""
    return json.dumps(plain(value), indent=None if compact else 1).encode() + b"\n"


def write_json(path: Path, value: Any, *, compact: bool = False) -> None:
    write_bytes(path, as_json(value, compact=compact))


def set_aside(path: Path) -> Path:
    """Rename something damaged out of the way. It is kept, since its owner may be able to recover it."""
    target = path.with_name(f"{path.name}.unreadable-{secrets.token_hex(3)}")
    with contextlib.suppress(FileNotFoundError):
        system.replace(path, target)
    return target


def sha256_of(path: Path) -> str:
    digest, block = hashlib.sha256(), memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    """A short name for a JSON-like value, the same on every OS."""
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:20]


def slug(text: str, limit: int = 48) -> str:
    """Text reduced to what is safe inside a file name on every OS."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:limit].strip("-") or "x"


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


def beside(model: Path, location: str) -> Path:
    """A model's weights file, which ONNX requires to be in the model's folder or below it."""
    if os.path.isabs(location) or ".." in re.split(r"[\\/]", location):
        raise InputError(
            f"'{model}' keeps weights outside its folder, in '{location}'.", "save it again with the weights beside it."
        )
    path = model.parent / location
    if not path.is_file():
        raise InputError(f"the weights file '{location}' of '{model}' is missing.", f"copy it to '{path}'.")
    return path
