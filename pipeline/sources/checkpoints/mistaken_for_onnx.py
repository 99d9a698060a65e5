"""Gives the right command for a checkpoint that was given as `model.onnx`, before anything large is downloaded."""

from __future__ import annotations

import contextlib
import re

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.system import shell_quote

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pt2", ".pth", ".ckpt", "pytorch_model.bin")
_HUB_NAME = re.compile(r"(?:hf://|https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+(?:@[^/]+)?)(/.*)?", re.IGNORECASE)


def refuse_checkpoint(source: str) -> None:
    """Raises an error if `model.onnx` names a hub's repository, a checkpoint's folder or a file of weights."""
    if source.lower().endswith(".onnx"):
        return
    is_weights, on_hub = source.lower().endswith(_WEIGHTS_SUFFIXES), _HUB_NAME.fullmatch(source.rstrip("/"))
    if "://" in source:
        if on_hub and (is_weights or not on_hub[2]):
            raise _hub_error(source, f"hf://{on_hub[1]}")
        return
    path = files.match_case(files.user_path(source))
    folder = path if path.is_dir() else path.parent
    has_weights = is_weights or (
        path.is_dir() and any(file.name.endswith(_WEIGHTS_SUFFIXES) for file in path.iterdir())
    )
    if path.exists() and has_weights:
        if path.suffix.lower() in (".pt", ".pt2") or (folder / "config.json").is_file():
            checkpoint = path if path.suffix.lower() in (".pt", ".pt2") else folder
            fix = f"use {shell_quote(f'model.checkpoint={checkpoint}')}."
        else:
            fix = "give a state dict as model.weights=, with its code as model.module=FILE.py:FUNCTION."
        graphs = ", ".join(sorted(file.name for file in path.glob("*.onnx")))
        raise InputError(
            f"'{path}' is a PyTorch checkpoint, not ONNX.", f"{fix} That folder also has: {graphs}." if graphs else fix
        )
    if on_hub and not on_hub[2] and not is_weights and not path.parent.exists():
        raise InputError(
            f"the model file '{path}' does not exist.",
            f"check model.onnx. For the hub's model of that name, use model.checkpoint=hf://{on_hub[1]}.",
        )


def _hub_error(source: str, address: str) -> InputError:
    from pipeline.sources import hub_client
    from pipeline.sources.checkpoints import checkpoint

    fix = f"use model.checkpoint={address}, or name an ONNX file as hf://owner/repo/file."
    with contextlib.suppress(InputError):  # the advice holds without the list
        repository, _ = hub_client.split(address)
        names = hub_client.list_files(repository) if repository else []
        if offer := checkpoint.offer_onnx_files(names, address):
            has_weights = any(name.endswith(_WEIGHTS_SUFFIXES) for name in names)
            fix = f"use model.checkpoint={address}, or {offer}" if has_weights else offer
    return InputError(f"'{source}' is not a Hugging Face file of ONNX.", fix)
