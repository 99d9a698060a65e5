"""Checks a model's files against `model.sha256`, and keeps fetched models in the store."""

from __future__ import annotations

import errno
import hashlib
import mmap
from collections.abc import Mapping
from pathlib import Path

from pipeline.cache.entries import Make, Store
from pipeline.core import files
from pipeline.core.errors import InputError

MODEL_FILE = "model.onnx"
_EXTERNAL_DATA = b"\x0a\x08location"  # how protobuf writes the key that names a tensor's file


def combined_sha256(graph_sha256: str, weights_sha256: Mapping[str, str] | None) -> str:
    """Returns one checksum for a graph and its external weights.

    It is the hash of each file's hash on a line, with the graph first and the rest by name.
    """
    if not weights_sha256:
        return graph_sha256
    lines = [graph_sha256, *(weights_sha256[name] for name in sorted(weights_sha256))]
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()


def contains_bytes(path: Path, *patterns: bytes) -> bool:
    """Tells whether any of these byte strings occurs in the file.

    This answers some questions about a model without loading onnx.
    """
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(text) >= 0 for text in patterns)


def weights_files(path: Path) -> tuple[str, ...]:
    """Returns the names of the files that hold the model's external weights."""
    if not contains_bytes(path, _EXTERNAL_DATA):
        return ()
    from pipeline.graph.files import load

    return load.external_files(load.parse(path))


def check_pin(path: Path, source: str, pin: str | None) -> tuple[Path, str]:
    """Returns the graph file with its sha256, once the pin is seen to be that of the graph and all its weights."""
    graph_sha256 = files.sha256_of(path)
    if pin is None:
        return path, graph_sha256
    weights = {name: files.sha256_of(files.beside(path, name)) for name in weights_files(path)}
    if (whole := combined_sha256(graph_sha256, weights)) == pin:
        return path, graph_sha256
    if pin == graph_sha256:
        raise InputError(
            f"model.sha256 pins only the graph of '{source}', so its weights in {', '.join(weights)} could change.",
            f"set model.sha256={whole}, which covers them too.",
        )
    raise InputError(
        f"'{source}' has sha256 {whole}{' with its external weights' if weights else ''}, but model.sha256 is {pin}.",
        "check the source; if the file was meant to change, update model.sha256.",
    )


def stored_model(store: Store, key: object, make: Make, name: str = MODEL_FILE) -> tuple[Path, str]:
    """Returns the path and sha256 of a stored model's file. `make` fills the entry if the store lacks it."""
    entry, _ = store.get_or_create("sources", files.fingerprint(key), make)
    return entry.folder / name, entry.manifest["files"][name]["sha256"]


def is_disk_error(error: Exception) -> bool:
    """Tells whether an error comes from the local disk and not from the network.

    Network errors are OSErrors too. An HTTP error has the URL for a file name, but no number.
    """
    return isinstance(error, OSError) and bool(
        error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (error.errno and error.filename)
    )
