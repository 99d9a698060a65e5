"""Finds or downloads the processor that `model.processor` names."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.cache.entries import Store
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.data.processor import FILE_NAMES, Processor
from pipeline.sources import hub_client

_FOLDER = "processor"
_PROCESSOR_FILES = ("tokenizer.json", "generation_config.json", "preprocessor_config.json")


class NoProcessorError(InputError):
    """A hub's repository has none of a processor's files."""


def fetch(source: str, store: Store, progress: Progress) -> Processor:
    """Returns the processor in a folder or in a hub repository, of which no weights are downloaded."""
    if "://" not in source:
        return _local(source)
    repository, file = hub_client.split(source)
    if not repository or file:
        raise InputError(
            f"model.processor='{source}' is not a Hugging Face repository.",
            "write hf://owner/repo or hf://owner/repo@revision, or give a folder.",
        )

    def make(folder: Path) -> dict[str, str]:
        progress(f"downloading the processor of {repository.name}", 0, None)
        _download(repository, folder / _FOLDER)
        return {"model": source}

    key = files.fingerprint(["processor", repository.name.lower(), repository.revision, FILE_NAMES])
    entry, _ = store.get_or_create("sources", key, make)
    return Processor.load(entry.folder / _FOLDER)


def beside(model_file: str) -> Processor | None:
    """Returns the processor that was saved beside a local ONNX file, if there is one."""
    if "://" in model_file:
        return None
    folder = files.match_case(files.user_path(model_file)).parent
    # A hub's repository keeps its graphs in onnx/, and a copy of one does too.
    folders = filter(_has_processor, [folder, *([folder.parent] if folder.name.lower() == "onnx" else [])])
    return next(map(Processor.load, folders), None)


def _has_processor(folder: Path) -> bool:
    """Tells whether transformers saved something here. Any program may have a config.json."""
    if any((folder / name).is_file() for name in _PROCESSOR_FILES):
        return True
    return (config := folder / "config.json").is_file() and b'"model_type"' in config.read_bytes()


def identity(source: str | None) -> object:
    """Returns what `status` compares: a hub name as it is, and a folder by its content."""
    return source if source is None or "://" in source else {"content": _local(source).digest}


def _local(source: str) -> Processor:
    folder = files.match_case(files.user_path(source))
    if folder.is_dir():
        return Processor.load(folder)
    if folder.is_file():
        raise InputError(f"model.processor='{source}' is a file.", f"give its folder, '{folder.parent}'.")
    hub_name = source if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) else "owner/repo"
    raise InputError(
        f"the processor's folder '{folder}' does not exist.",
        f"check model.processor. For a model on Hugging Face, write model.processor=hf://{hub_name}.",
    )


def _download(repository: hub_client.Repository, folder: Path) -> None:
    """Lists the repository first, since a mirror's answer for a missing file looks like a failed connection."""
    if not (names := sorted(set(hub_client.list_files(repository)) & set(FILE_NAMES))):
        raise NoProcessorError(
            f"'{repository.address}' has no tokenizer.json, preprocessor_config.json or config.json.",
            "set model.processor to the repository that the model was exported from.",
        )
    for name in names:
        hub_client.download_file(repository, name, folder)
