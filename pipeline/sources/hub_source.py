"""Downloads the model that an hf:// address names, with its external weights."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pipeline.cache.entries import Store, read_entry
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.sources.model_storage import (
    check_pin,
    combined_sha256,
    is_disk_error,
    stored_model,
    weights_files,
)

# A revision has a slash in it only where it is one of git's refs, such as refs/pr/3.
_HUB = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?/([^/].*)", re.IGNORECASE)


def _is_inside(name: str) -> bool:
    return not {"..", ""} & set(re.split(r"[\\/:]", name))


def _hub_file(source: str) -> tuple[str, str, str]:
    """Returns the repository, the revision and the file that an hf:// address names."""
    if not (match := _HUB.fullmatch(source)) or not _is_inside(match[3]):
        raise InputError(
            f"'{source}' is not a Hugging Face file.", "write hf://owner/repo/file or hf://owner/repo@revision/file."
        )
    return match[1], unquote(match[2] or "main"), match[3]


def repository_of(source: str) -> str | None:
    """Returns the address of the repository and revision that a file is in, or None if it is not on the hub."""
    return source[: match.start(3) - 1] if (match := _HUB.fullmatch(source)) else None


def _hub_key(source: str, pin: str | None) -> list[str | None]:
    repository, revision, name = _hub_file(source)
    return ["hf", repository.lower(), revision, name, pin]


def stored_hub_sha256(source: str, store: Store) -> str | None:
    """Returns the checksum of the store's unpinned download of an hf:// model, if it has one. Nothing is written."""
    if (entry := read_entry(store.root / "sources" / files.fingerprint(_hub_key(source, None)))) is None:
        return None
    checksums = {name: checksum["sha256"] for name, checksum in entry.manifest["files"].items()}
    return combined_sha256(checksums.pop(f"hub/{PurePosixPath(_hub_file(source)[2])}"), checksums)


def fetch_hub_file(source: str, pin: str | None, store: Store, progress: Progress) -> tuple[Path, str]:
    """Returns the downloaded graph file and its sha256."""
    repository, revision, name = _hub_file(source)

    def make(folder: Path) -> dict[str, str]:
        progress(f"downloading from {repository}", 0, None)
        _download_from_hub(repository, revision, name, folder / "hub")
        for weights in filter(_is_inside, weights_files(folder / "hub" / name)):
            _download_from_hub(repository, revision, str(PurePosixPath(name).parent / weights), folder / "hub")
        shutil.rmtree(folder / "hub" / ".cache", ignore_errors=True)
        check_pin(folder / "hub" / name, source, pin)
        return {"model": source}

    if pin and (entry := store.get("sources", files.fingerprint(_hub_key(source, None)))):
        with contextlib.suppress(InputError):  # the branch may have moved since that download
            return check_pin(entry.folder / "hub" / name, source, pin)
    path, graph_sha256 = stored_model(store, _hub_key(source, pin), make, f"hub/{PurePosixPath(name)}")
    # A stored download may have been made under a pin of its graph alone.
    return check_pin(path, source, pin) if pin == graph_sha256 and weights_files(path) else (path, graph_sha256)


def _download_from_hub(repository: str, revision: str, name: str, folder: Path) -> None:
    """Puts a real file in the folder, since ONNX refuses the hub cache's links for external data."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        hf_hub_download(repository, name, revision=revision, local_dir=folder)
    except Exception as error:  # the client's errors come from whichever HTTP library it uses
        is_offline = isinstance(error, LocalEntryNotFoundError)
        if is_offline and isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cached, folder / name)
            return
        if is_disk_error(error):
            raise
        reason = re.sub(r"\?\S+", "", " ".join(str(error).split()))[:300]
        raise InputError(
            f"cannot download '{name}' from {repository}@{revision}: {reason}",
            "check the name and the network; private files need HF_TOKEN.",
        ) from error
