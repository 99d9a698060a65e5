"""Finds, downloads or generates the ONNX file that the `model` settings name."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import mmap
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from pipeline.cache.entries import Make, Store, read_entry
from pipeline.config.model import ModelSettings
from pipeline.core import files
from pipeline.core.credentials import USER_INFO, without_credentials, without_secrets
from pipeline.core.errors import InputError
from pipeline.core.process import Progress

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

ZOO_REVISION = 1  # raise it when a generator's output changes
_FILE = "model.onnx"
_EXTERNAL_DATA = b"\x0a\x08location"  # how protobuf writes the key that names a tensor's file
# A revision has a slash in it only where it is one of git's refs, such as refs/pr/3.
_HUB = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?/([^/].*)", re.IGNORECASE)


def model_name(model: ModelSettings) -> str:
    """Returns the name that reports show: `model.name`, or else that of the file or the generator."""
    if model.name or not model.onnx:
        return model.name or "-".join(filter(None, (model.generator, model.variant)))
    return PurePosixPath(unquote(without_credentials(model.onnx).replace("\\", "/").partition("?")[0])).stem


def model_name_from_values(group: Mapping[str, object]) -> str:
    """Returns `model_name` for the plain values of the `model` group, before they are validated."""
    name, onnx, generator, variant = (
        str(group.get(key) or "").strip() or None for key in ("name", "onnx", "generator", "variant")
    )
    return model_name(ModelSettings(name=name, onnx=onnx, generator=generator, variant=variant))


def scheme_of(model: ModelSettings) -> str:
    """Returns the URL scheme of `model.onnx`, which is empty for a local file or a generator."""
    return model.onnx.partition("://")[0].lower() if model.onnx and "://" in model.onnx else ""


def fetch(model: ModelSettings, store: Store, progress: Progress) -> tuple[Path, str]:
    """Returns the model's graph file and its sha256, after downloading or generating it if necessary."""
    if model.onnx is None:
        return _generated(model, store, progress)
    if (scheme := scheme_of(model)) == "https":
        return _downloaded(model.onnx, model.sha256, store, progress)
    if scheme == "hf":
        return _from_hub(model.onnx, model.sha256, store, progress)
    if scheme:
        raise InputError(
            f"model.onnx cannot be fetched over '{scheme}'.", "use a path, hf://owner/repo/file or https://."
        )
    return _checked(local(model.onnx), model.onnx, model.sha256)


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


def _checked(path: Path, source: str, pin: str | None) -> tuple[Path, str]:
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


def local(text: str) -> Path:
    """Returns the path of a local model file, or raises an error that lists the ONNX files near it."""
    path = files.match_case(files.user_path(text))
    if not path.is_file():
        nearby = sorted(file.name for file in (path if path.is_dir() else path.parent).glob("*.onnx"))[:8]
        raise InputError(
            f"the model file '{path}' {'is a folder' if path.is_dir() else 'does not exist'}.",
            "check model.onnx." + (f" That folder has: {', '.join(nearby)}." if nearby else ""),
        )
    return path


def _stored(store: Store, key: object, make: Make, name: str = _FILE) -> tuple[Path, str]:
    entry, _ = store.get_or_create("sources", files.fingerprint(key), make)
    return entry.folder / name, entry.manifest["files"][name]["sha256"]


def _generated(model: ModelSettings, store: Store, progress: Progress) -> tuple[Path, str]:
    generator = model.generator
    if generator is None:
        raise InputError("no model was given.", "add model.onnx=FILE, or a built-in model such as model=yolov5.")
    if model.sha256:
        raise InputError(
            f"model.sha256 is set, but {generator} is generated, so there is no file to check.",
            "add model.onnx=FILE, or set model.sha256=null.",
        )

    def make(folder: Path) -> dict[str, str]:
        from pipeline.sources import builtin_models

        progress(f"generating the untrained {generator}", 0, None)
        (folder / _FILE).write_bytes(builtin_models.generate(generator, model.width, model.variant).SerializeToString())
        return {"model": model_name(model)}

    return _stored(store, [ZOO_REVISION, generator, model.width, model.variant], make)


def _downloaded(url: str, sha256: str | None, store: Store, progress: Progress) -> tuple[Path, str]:
    shown = without_secrets(url)
    if not sha256:
        raise InputError(f"'{shown}' needs a checksum.", "add model.sha256=<the file's sha256>.")

    def make(folder: Path) -> dict[str, str]:
        _download(url, folder / _FILE, progress)
        _checked(folder / _FILE, shown, sha256)
        return {"model": shown}

    return _stored(store, sha256, make)


def _download(url: str, path: Path, progress: Progress) -> None:
    """Downloads a URL to a file.

    urllib trusts the system's certificates and proxies, as a company's network needs. Clients on requests do not.
    """
    import http.client

    address = quote(without_credentials(url), safe="%/:=&?~#+!$,;'@()*[]")
    try:
        with _opener(url).open(address, timeout=30) as response, path.open("wb") as file:
            total = response.length
            while file.write(response.read(1 << 20)):
                progress(f"downloading from {urlsplit(address).hostname}", file.tell(), total)
            if response.length:
                raise ConnectionError(f"the download was cut short after {file.tell()} of {total} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if _is_disk_error(error):
            raise
        cut_short = isinstance(error, http.client.IncompleteRead)
        reason = re.sub(r"\?\S+", "", "the download was cut short" if cut_short else str(error))
        # Not chained, since a logged cause could hold a signed URL's query.
        raise InputError(
            f"cannot download '{without_secrets(url)}': {reason}.", "check the URL and the network, and try again."
        ) from None


def _opener(url: str) -> OpenerDirector:
    """Returns a client that sends the URL's user and password to that URL's host and port, and to no other."""
    import urllib.request

    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    if match := USER_INFO.match(url, len("https")):
        user, _, password = map(unquote, match[2].partition(":"))
        parts = urlsplit(without_credentials(url))
        # Without a port, the password would follow a redirect to plain HTTP on the same host.
        origin = f"https://{parts.netloc}{'' if parts.port else ':443'}/"
        passwords.add_password(None, origin, user, password, is_authenticated=True)
    return urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))


def _is_disk_error(error: Exception) -> bool:
    """Tells whether an error comes from the local disk and not from the network.

    Network errors are OSErrors too. An HTTP error has the URL for a file name, but no number.
    """
    return isinstance(error, OSError) and bool(
        error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (error.errno and error.filename)
    )


def _is_inside(name: str) -> bool:
    return not {"..", ""} & set(re.split(r"[\\/:]", name))


def _hub_file(source: str) -> tuple[str, str, str]:
    """Returns the repository, the revision and the file that an hf:// address names."""
    if not (match := _HUB.fullmatch(source)) or not _is_inside(match[3]):
        raise InputError(
            f"'{source}' is not a Hugging Face file.", "write hf://owner/repo/file or hf://owner/repo@revision/file."
        )
    return match[1], unquote(match[2] or "main"), match[3]


def _hub_key(source: str, pin: str | None) -> list[str | None]:
    repository, revision, name = _hub_file(source)
    return ["hf", repository.lower(), revision, name, pin]


def stored_hub_sha256(source: str, store: Store) -> str | None:
    """Returns the checksum of the store's unpinned download of an hf:// model, if it has one. Nothing is written."""
    if (entry := read_entry(store.root / "sources" / files.fingerprint(_hub_key(source, None)))) is None:
        return None
    checksums = {name: checksum["sha256"] for name, checksum in entry.manifest["files"].items()}
    return combined_sha256(checksums.pop(f"hub/{PurePosixPath(_hub_file(source)[2])}"), checksums)


def _from_hub(source: str, pin: str | None, store: Store, progress: Progress) -> tuple[Path, str]:
    repository, revision, name = _hub_file(source)

    def make(folder: Path) -> dict[str, str]:
        progress(f"downloading from {repository}", 0, None)
        _download_from_hub(repository, revision, name, folder / "hub")
        for weights in filter(_is_inside, weights_files(folder / "hub" / name)):
            _download_from_hub(repository, revision, str(PurePosixPath(name).parent / weights), folder / "hub")
        shutil.rmtree(folder / "hub" / ".cache", ignore_errors=True)
        _checked(folder / "hub" / name, source, pin)
        return {"model": source}

    if pin and (entry := store.get("sources", files.fingerprint(_hub_key(source, None)))):
        with contextlib.suppress(InputError):  # the branch may have moved since that download
            return _checked(entry.folder / "hub" / name, source, pin)
    path, graph_sha256 = _stored(store, _hub_key(source, pin), make, f"hub/{PurePosixPath(name)}")
    # A stored download may have been made under a pin of its graph alone.
    return _checked(path, source, pin) if pin == graph_sha256 and weights_files(path) else (path, graph_sha256)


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
        if _is_disk_error(error):
            raise
        reason = re.sub(r"\?\S+", "", " ".join(str(error).split()))[:300]
        raise InputError(
            f"cannot download '{name}' from {repository}@{revision}: {reason}",
            "check the name and the network; private files need HF_TOKEN.",
        ) from error
