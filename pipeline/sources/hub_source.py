"""Downloads the model that an hf:// address names, with its external weights."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path, PurePosixPath

from pipeline.cache.entries import Store, read_entry
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.sources import hub_client
from pipeline.sources.model_storage import (
    check_pin,
    combined_sha256,
    stored_model,
    weights_files,
)


def _is_inside(name: str) -> bool:
    return not {"..", ""} & set(re.split(r"[\\/:]", name))


def _hub_file(source: str) -> tuple[hub_client.Repository, str]:
    """Returns the repository and the file that an hf:// address names."""
    repository, name = hub_client.split(source)
    if not (repository and name and _is_inside(name)):
        raise InputError(
            f"'{source}' is not a Hugging Face file.", "write hf://owner/repo/file or hf://owner/repo@revision/file."
        )
    return repository, name


def _hub_key(source: str, pin: str | None) -> list[str | None]:
    repository, name = _hub_file(source)
    return ["hf", repository.name.lower(), repository.revision, name, pin]


def stored_hub_sha256(source: str, store: Store) -> str | None:
    """Returns the checksum of the store's unpinned download of an hf:// model, if it has one. Nothing is written."""
    if (entry := read_entry(store.root / "sources" / files.fingerprint(_hub_key(source, None)))) is None:
        return None
    checksums = {name: checksum["sha256"] for name, checksum in entry.manifest["files"].items()}
    return combined_sha256(checksums.pop(f"hub/{PurePosixPath(_hub_file(source)[1])}"), checksums)


def fetch_hub_file(source: str, pin: str | None, store: Store, progress: Progress) -> tuple[Path, str]:
    """Returns the downloaded graph file and its sha256."""
    repository, name = _hub_file(source)

    def make(folder: Path) -> dict[str, str]:
        progress(f"downloading from {repository.name}", 0, None)
        hub_client.download_file(repository, name, folder / "hub")
        for weights in filter(_is_inside, weights_files(folder / "hub" / name)):
            hub_client.download_file(repository, str(PurePosixPath(name).parent / weights), folder / "hub")
        check_pin(folder / "hub" / name, source, pin)
        return {"model": source}

    if pin and (entry := store.get("sources", files.fingerprint(_hub_key(source, None)))):
        with contextlib.suppress(InputError):  # the branch may have moved since that download
            return check_pin(entry.folder / "hub" / name, source, pin)
    path, graph_sha256 = stored_model(store, _hub_key(source, pin), make, f"hub/{PurePosixPath(name)}")
    # A stored download may have been made under a pin of its graph alone.
    return check_pin(path, source, pin) if pin == graph_sha256 and weights_files(path) else (path, graph_sha256)
