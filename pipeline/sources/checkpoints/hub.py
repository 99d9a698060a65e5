"""Downloads a checkpoint's configuration and weights from Hugging Face, into the hub client's own cache."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

from pipeline.cache.entries import Store, read_entry
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.sources.checkpoints import checkpoint as checkpoints
from pipeline.sources.checkpoints.checkpoint import Checkpoint
from pipeline.sources.model_storage import is_disk_error

REPOSITORY = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?/?", re.IGNORECASE)
_KIND = "hub_checkpoints"


def _repository(address: str) -> tuple[str, str]:
    if match := REPOSITORY.fullmatch(address):
        return match[1], unquote(match[2] or "main")
    if address.lower().endswith(".onnx"):
        fix = f"give an ONNX file as model.onnx={address}."
    elif address.lower().endswith((".pt", ".pt2")):
        fix = "a .pt or .pt2 file can run code as it loads, so download it if you trust it, and give its path."
    else:
        fix = "write hf://owner/repo or hf://owner/repo@revision."
    raise InputError(f"'{address}' is not a Hugging Face repository.", fix)


def _key(address: str) -> str:
    repository, revision = _repository(address)
    return files.fingerprint([repository.lower(), revision])


@contextlib.contextmanager
def _hub_errors(address: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(f"'{address}' is gated.", "accept its terms on its page, and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"the revision of '{address}' does not exist.", "check what follows the @.") from error
    except Exception as error:  # the client's errors come from whichever HTTP library it uses
        if is_disk_error(error):
            raise
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise InputError(
                f"'{address}' does not exist, or you have no access to it.",
                "check the name; a private model needs HF_TOKEN.",
            ) from error
        reason = re.sub(r"\?\S+", "", " ".join(str(error).split()))[:200].rstrip(".")
        raise InputError(
            f"cannot reach Hugging Face for '{address}': {reason}.",
            "check the network, or copy the model's folder here and give its path.",
        ) from error


def list_files(address: str) -> tuple[str, list[str]]:
    """Returns the commit that an address stands for, and the names of its files."""
    from huggingface_hub import HfApi

    repository, revision = _repository(address)
    with _hub_errors(address):
        listing = HfApi().model_info(repository, revision=revision, timeout=30)
    return str(listing.sha), [file.rfilename for file in listing.siblings or ()]


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _download(address: str, progress: Progress, check_library: Callable[[str], object]) -> Path:
    """Returns the folder of the download. The weights come last, once the configuration is seen to be usable."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, revision = _repository(address)
    try:
        _, names = list_files(address)
    except InputError:
        with contextlib.suppress(InputError):
            if cached := _cached_snapshot(repository, revision):
                checkpoints.needed_files([path.name for path in cached.iterdir()], address)
                return cached
        raise
    needed = checkpoints.needed_files(names, address)
    progress(f"downloading {repository}", 0, None)
    disable_progress_bars()
    with _hub_errors(address):
        configuration = [name for name in needed if name.endswith(".json")]
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=configuration))
        check_library(checkpoints.library_of_folder(folder, address))
        return Path(snapshot_download(repository, revision=folder.name, allow_patterns=needed))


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
    address = f"hf://{_repository(checkpoint.name)[0]}@{checkpoint.commit}"
    return dataclasses.replace(checkpoint, path=_download(address, progress, lambda library: None))


def stored_digest(address: str, store: Store) -> str | None:
    """Returns the digest of the checkpoint that the store has under this address, if any. Nothing is written."""
    entry = read_entry(store.root / _KIND / _key(address))
    return entry.data["digest"] if entry else None
