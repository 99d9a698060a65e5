"""Works out which library a checkpoint belongs to and what its files hold, without importing torch."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.config.model import ModelSettings
from pipeline.core import files
from pipeline.core.errors import InputError

Digest = Callable[[Path], str]
_CONFIG_SUFFIXES = (".json", ".txt", ".model", ".codes", ".jinja", ".spm")
_TRAINING_STATE = ("trainer_state.json", "all_results.json", "train_results.json", "eval_results.json")
_MOST_LISTED = 8
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")  # the ends of their architectures' names
USE_MODULE = "load it in a function of your own, and give that as model.module=FILE.py:FUNCTION."


@dataclass(frozen=True)
class Checkpoint:
    """Names a checkpoint by its content."""

    library: str  # the loader is in `from_<library>`
    digest: str
    function: str | None = None  # of `model.module`
    name: str = field(default="", compare=False)  # as the user gave it
    path: Path | None = field(default=None, compare=False)  # None for a hub's, until it is downloaded
    weights: Path | None = field(default=None, compare=False)
    commit: str | None = field(default=None, compare=False)
    is_language_model: bool = field(default=False, compare=False)  # so it can either generate or score whole texts


def is_on_hub(model: ModelSettings) -> bool:
    """Tells whether `model.checkpoint` is an hf:// address."""
    return (model.checkpoint or "").lower().startswith("hf://")


def checkpoint_name(model: ModelSettings) -> str:
    """Returns the name of the checkpoint's repository, folder or file."""
    source = model.checkpoint or str(model.module).rpartition(":")[0]
    if is_on_hub(model):
        return source.partition("@")[0].rstrip("/").rpartition("/")[2]
    return re.sub(r"(?i)\.(pt2?|py)$", "", Path(os.path.abspath(source.replace("\\", "/"))).name)


def find_local(model: ModelSettings, digest: Digest = files.sha256_of) -> Checkpoint:
    """Describes the local folder, file or function that the settings name."""
    if model.module:
        file, _, function = model.module.rpartition(":")
        path = files.match_case(files.user_path(file))
        if not path.is_file():
            raise InputError(f"the file '{path}' does not exist.", "check model.module.")
        content = files.fingerprint([digest(path), model.weights and digest(model.weights)])
        return Checkpoint("module", content, function, name=model.module, path=path, weights=model.weights)
    name = str(model.checkpoint)
    if "://" in name:
        raise InputError(
            f"model.checkpoint cannot be fetched from '{name}'.", "write hf://owner/repo, or download it first."
        )
    path = files.match_case(files.user_path(name))
    if path.is_dir():
        return in_folder(path, name, digest)
    if not path.is_file():
        on_hub = f" For the hub's model, write model.checkpoint=hf://{name}." if name.count("/") == 1 else ""
        raise InputError(f"the checkpoint '{path}' does not exist.", f"check model.checkpoint.{on_hub}")
    return Checkpoint(_library_of_file(path), digest(path), name=name, path=path)


def _library_of_file(path: Path) -> str:
    from pipeline.sources.model_storage import contains_bytes

    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return "exported_program"
    if suffix == ".onnx":
        raise InputError(f"'{path}' is ONNX already.", "give it as model.onnx= instead of model.checkpoint=.")
    if suffix == ".pt" and contains_bytes(path, b"ultralytics.nn."):
        return "ultralytics"
    if (path.parent / "config.json").is_file():
        raise InputError(f"'{path}' is only one file of a checkpoint.", f"set model.checkpoint={path.parent}.")
    raise InputError(
        f"'{path}' is neither an exported program (.pt2) nor an Ultralytics model, so its architecture is unknown.",
        "give a state dict as model.weights=, with the code that builds the model as model.module=FILE.py:FUNCTION.",
    )


def in_folder(folder: Path, name: str, digest: Digest = files.sha256_of) -> Checkpoint:
    """Describes a folder that transformers, sentence-transformers or timm saved."""
    names = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
    needed = needed_files([file for file in names if (folder / file).is_file()], name)
    content = files.fingerprint({file: digest(folder / file) for file in needed})
    library = library_of_folder(folder, name)
    architectures = read_config(folder / "config.json").get("architectures") or ()
    is_language_model = library == "transformers" and any(str(kind).endswith(LANGUAGE_MODELS) for kind in architectures)
    return Checkpoint(library, content, name=name, path=folder, is_language_model=is_language_model)


def needed_files(names: Collection[str], checkpoint: str) -> list[str]:
    """Picks the configuration and one form of the weights from a checkpoint's files. Code is never among them."""
    needed: list[str] = []
    paths = [PurePosixPath(name) for name in sorted(names) if not files.is_system_metadata(name)]
    # sentence-transformers keeps each module in a numbered folder, such as 1_Pooling.
    for folder in {path.parent for path in paths if len(path.parts) == 1 or path.parts[0].split("_")[0].isdecimal()}:
        inside = [path for path in paths if path.parent == folder and path.name not in _TRAINING_STATE]
        weights = [path for path in inside if path.match("model*.safetensors")] or [
            path for path in inside if path.match("pytorch_model*.bin")
        ]
        needed += map(str, (*weights, *(path for path in inside if path.suffix in _CONFIG_SUFFIXES)))
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in needed)
    if has_weights and {"config.json", "modules.json"} & set(needed):
        return sorted(needed)
    lacks = "config.json" if has_weights else "model.safetensors or pytorch_model.bin"
    if offer := offer_onnx_files(names, checkpoint):
        fix = offer
    elif any(name.endswith((".pt", ".pt2")) for name in names):
        fix = "a .pt or .pt2 file can run code as it loads, so name one that you trust by its own local path."
    else:
        fix = "name a model that transformers, sentence-transformers or timm saved."
    raise InputError(f"'{checkpoint}' is not a PyTorch checkpoint: it has no {lacks}.", fix)


def offer_onnx_files(names: Collection[str], checkpoint: str) -> str:
    """Returns a fix that lists the ONNX files among these, which is empty if there are none."""
    graphs = sorted((name for name in names if name.lower().endswith(".onnx")), key=lambda name: (len(name), name))
    if not graphs:
        return ""
    others = f" Its other ONNX files: {', '.join(graphs[1:_MOST_LISTED])}." if graphs[1:] else ""
    return f"use model.onnx={checkpoint.rstrip('/')}/{graphs[0]}.{others}"


def read_config(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files. A missing file counts as an empty one."""
    config = files.read_json(path) if path.is_file() else {}
    if not isinstance(config, dict):
        raise InputError(f"'{path}' does not hold a JSON object.", "save or download the checkpoint again.")
    return config


def library_of_folder(folder: Path, name: str) -> str:
    """Returns the library that loads a folder. It reads only the configuration, so the weights may be absent."""
    if (folder / "modules.json").is_file():
        kind = read_config(folder / "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        modules = [str(module.get("type")) for module in files.read_json(folder / "modules.json")]
        if foreign := [module for module in modules if not module.startswith("sentence_transformers.")]:
            raise InputError(
                f"'{name}' needs its own code, {foreign[0]}, and a checkpoint's code is never run.", USE_MODULE
            )
        if kind == "SentenceTransformer":
            return "sentence_transformers"
        if kind != "CrossEncoder" or len(modules) > 1:
            raise InputError(f"'{name}' is a {kind} whose modules cannot be converted.", USE_MODULE)
    config = read_config(folder / "config.json")
    if "model_type" in config:
        return "transformers"
    if "architecture" in config:
        return "timm"
    raise InputError(f"the architecture of '{name}' is unknown: its config.json has no model_type.", USE_MODULE)


def changed_dependencies(
    checkpoint: Checkpoint, dependencies: Mapping[str, str], digest: Digest = files.sha256_of
) -> list[str]:
    """Returns which of the files that a `model.module` read when it was converted have changed since."""
    folder = checkpoint.path.parent if checkpoint.path else Path()
    paths = {name: Path(os.path.normpath(folder / name)) for name in dependencies}
    return [name for name, path in paths.items() if not path.is_file() or digest(path) != dependencies[name]]
