"""Reads hf:// addresses, and lists and downloads Hugging Face's files with errors that name the fix."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pipeline.core.errors import InputError
from pipeline.sources.model_storage import is_disk_error

# A revision has a slash in it only where it is one of git's refs, such as refs/pr/3.
_ADDRESS = re.compile(
    r"(hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?)(?:/([^/].*)?)?", re.IGNORECASE
)


@dataclass(frozen=True)
class Repository:
    """Names one revision of a repository on the hub."""

    address: str  # as the user wrote it
    name: str
    revision: str


def split(address: str) -> tuple[Repository | None, str | None]:
    """Returns the repository of an hf:// address and the file in it. Either is None if the address has none."""
    if not (match := _ADDRESS.fullmatch(address)):
        return None, None
    return Repository(match[1], match[2], unquote(match[3] or "main")), match[4]


@contextlib.contextmanager
def explained_errors(address: str) -> Iterator[None]:
    """Turns the errors of the hub's client into input errors about this address."""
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
            f"cannot download '{address}' from Hugging Face: {reason}.",
            "check the network and the name, or copy the model here and give its path.",
        ) from error


def list_files(repository: Repository) -> list[str]:
    """Returns the names of a repository's files."""
    from huggingface_hub import HfApi

    with explained_errors(repository.address):
        listing = HfApi().model_info(repository.name, revision=repository.revision, timeout=30)
    return [file.rfilename for file in listing.siblings or ()]


def download_file(repository: Repository, name: str, folder: Path) -> None:
    """Puts a real file in the folder, since ONNX refuses the hub cache's links. With no network, that cache serves."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    with explained_errors(f"{repository.address}/{name}"):
        try:
            hf_hub_download(repository.name, name, revision=repository.revision, local_dir=folder)
        except LocalEntryNotFoundError:
            cached = try_to_load_from_cache(repository.name, name, revision=repository.revision)
            if not isinstance(cached, str):
                raise
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cached, folder / name)
    shutil.rmtree(folder / ".cache", ignore_errors=True)  # the client's own notes
