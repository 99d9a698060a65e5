"""Finds, downloads or generates the ONNX file that the `model` settings name."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from pipeline.cache.entries import Store
from pipeline.config.model import ModelSettings
from pipeline.core import files
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import InputError
from pipeline.core.process import Progress
from pipeline.sources.checkpoints.checkpoint import checkpoint_name
from pipeline.sources.checkpoints.mistaken_for_onnx import refuse_checkpoint
from pipeline.sources.https_source import fetch_url
from pipeline.sources.hub_source import fetch_hub_file
from pipeline.sources.model_storage import MODEL_FILE, check_pin, stored_model

ZOO_REVISION = 1  # raise it when a generator's output changes
# Each takes the address, `model.sha256`, the store and a progress callback, and returns the graph file and its sha256.
DOWNLOADERS = {"hf": fetch_hub_file, "https": fetch_url}


def model_name(model: ModelSettings) -> str:
    """Returns the name that reports show: `model.name`, or else that of the file or the generator."""
    if model.needs_converting:
        return model.name or checkpoint_name(model)
    if model.part_files:
        return model.name or "+".join(model.part_files)
    if model.name or not model.onnx:
        return model.name or "-".join(filter(None, (model.generator, model.variant)))
    return PurePosixPath(unquote(without_credentials(model.onnx).replace("\\", "/").partition("?")[0])).stem


def model_name_from_values(group: Mapping[str, object]) -> str:
    """Returns `model_name` for the plain values of the `model` group, before they are validated."""
    keys = ("name", "onnx", "checkpoint", "module", "generator", "variant")
    texts: dict[str, Any] = {key: str(group.get(key) or "").strip() or None for key in keys}
    parts = group.get("parts")
    if isinstance(parts, Mapping) and not any(texts[key] for key in ("name", "onnx", "checkpoint", "module")):
        return "+".join(str(name) for name, part in parts.items() if part is not None)
    return model_name(ModelSettings(**texts))


def scheme_of(model: ModelSettings) -> str:
    """Returns the URL scheme of `model.onnx`, which is empty for a local file or a generator."""
    return model.onnx.partition("://")[0].lower() if model.onnx and "://" in model.onnx else ""


def fetch(model: ModelSettings, store: Store, progress: Progress) -> tuple[Path, str]:
    """Returns the model's graph file and its sha256, after downloading or generating it if necessary."""
    if model.onnx is None:
        return _generated(model, store, progress)
    if (checked := store.checked.get(Path(model.onnx))) and not model.sha256:  # a checkpoint's conversion
        return Path(model.onnx), checked
    refuse_checkpoint(model.onnx)
    if (scheme := scheme_of(model)) in DOWNLOADERS:
        return DOWNLOADERS[scheme](model.onnx, model.sha256, store, progress)
    if scheme:
        raise InputError(
            f"model.onnx cannot be fetched over '{scheme}'.", "use a path, hf://owner/repo/file or https://."
        )
    return check_pin(local(model.onnx), model.onnx, model.sha256)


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


def _generated(model: ModelSettings, store: Store, progress: Progress) -> tuple[Path, str]:
    generator = model.generator
    if generator is None:
        raise InputError(
            "no model was given.",
            "add model.onnx=FILE, model.checkpoint=hf://owner/repo, or a built-in model such as model=yolov5.",
        )
    if model.sha256:
        raise InputError(
            f"model.sha256 is set, but {generator} is generated, so there is no file to check.",
            "add model.onnx=FILE, or set model.sha256=null.",
        )

    def make(folder: Path) -> dict[str, str]:
        from pipeline.sources import builtin_models

        progress(f"generating the untrained {generator}", 0, None)
        (folder / MODEL_FILE).write_bytes(
            builtin_models.generate(generator, model.width, model.variant).SerializeToString()
        )
        return {"model": model_name(model)}

    return stored_model(store, [ZOO_REVISION, generator, model.width, model.variant], make)
