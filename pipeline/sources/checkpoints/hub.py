"""Downloads a checkpoint's configuration and weights from Hugging Face, into the hub client's own cache."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from pipeline.cache.entries import Store, read_entry
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.sources import hub_client
from pipeline.sources.checkpoints import checkpoint as checkpoints
from pipeline.sources.checkpoints.checkpoint import Checkpoint

_KIND = "hub_checkpoints"


def _repository(address: str) -> hub_client.Repository:
    repository, file = hub_client.split(address)
    if repository and not file:
        return repository
    if address.lower().endswith(".onnx"):
        fix = f"give an ONNX file as model.onnx={address}."
    elif address.lower().endswith((".pt", ".pt2")):
        fix = "a .pt or .pt2 file can run code as it loads, so download it if you trust it, and give its path."
    else:
        fix = "write hf://owner/repo or hf://owner/repo@revision."
    raise InputError(f"'{address}' is not a Hugging Face repository.", fix)


def _key(address: str) -> str:
    repository = _repository(address)
    return files.fingerprint([repository.name.lower(), repository.revision])


def _cached_snapshot(repository: hub_client.Repository) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository.name, "config.json", revision=repository.revision)
    return Path(config).parent if isinstance(config, str) else None


def _download(address: str, progress: Progress, check_library: Callable[[str], object]) -> Path:
    """Returns the folder of the download. The weights come last, once the configuration is seen to be usable."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository = _repository(address)
    try:
        names = hub_client.list_files(repository)
    except InputError:
        with contextlib.suppress(InputError):
            if cached := _cached_snapshot(repository):
                checkpoints.needed_files([path.name for path in cached.iterdir()], address)
                return cached
        raise
    needed = checkpoints.needed_files(names, address)
    progress(f"downloading {repository.name}", 0, None)
    disable_progress_bars()
    with hub_client.explained_errors(address):
        configuration = [name for name in needed if name.endswith(".json")]
        folder = Path(snapshot_download(repository.name, revision=repository.revision, allow_patterns=configuration))
        check_library(checkpoints.library_of_folder(folder, address))
        return Path(snapshot_download(repository.name, revision=folder.name, allow_patterns=needed))


def find(address: str, store: Store, progress: Progress, check_library: Callable[[str], object]) -> Checkpoint:
    """Describes a hub's checkpoint. The store remembers its commit and digest, so later runs need no network."""

    def make(_: Path) -> dict[str, object]:
        folder = _download(address, progress, check_library)
        checkpoint = checkpoints.in_folder(folder, address)
        return {
            "model": address,
            "commit": folder.name,
            "library": checkpoint.library,
            "digest": checkpoint.digest,
            "is_language_model": checkpoint.is_language_model,
        }

    known = store.get_or_create(_KIND, _key(address), make)[0].data
    return Checkpoint(
        known["library"],
        known["digest"],
        name=address,
        commit=known["commit"],
        is_language_model=known.get("is_language_model", True),
    )


def with_files(checkpoint: Checkpoint, progress: Progress) -> Checkpoint:
    """Returns a hub's checkpoint with the folder of its files, which are downloaded if the cache lacks them."""
    address = f"hf://{_repository(checkpoint.name).name}@{checkpoint.commit}"
    return dataclasses.replace(checkpoint, path=_download(address, progress, lambda library: None))


def stored_digest(address: str, store: Store) -> str | None:
    """Returns the digest of the checkpoint that the store has under this address, if any. Nothing is written."""
    entry = read_entry(store.root / _KIND / _key(address))
    return entry.data["digest"] if entry else None
