"""Defines the model's settings: where it is, its shapes and its own defaults."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.options import checksum, existing_path, flag, group, many, number, one_of, option, path, text
from pipeline.config.parts import PartSettings, read_parts
from pipeline.config.postprocess import PostprocessSettings
from pipeline.config.precision import PRECISIONS
from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.shapes import ProfileSetting, read_profile
from pipeline.core.units import parse_size


def _constants(value: object) -> dict[str, object]:
    def numeric(entry: object) -> bool:
        return all(map(numeric, entry)) if isinstance(entry, list | tuple) else isinstance(entry, int | float)

    if not (isinstance(value, dict) and all(map(numeric, value.values()))):
        raise ValueError("a number, true, false or a list for each input, as in {sr: 16000}")
    return {str(name): entry for name, entry in value.items()}


def _function_in_file(value: Any) -> str:
    if not re.fullmatch(r"(?i).+\.py:[^\W\d]\w*", name := text(value)):
        raise ValueError("FILE.py:FUNCTION")
    return name


@dataclass(frozen=True)
class ModelSettings:
    """Holds the `model.*` settings."""

    name: str | None = option(None, text, "Shown in reports; the generator's or the file's name if null")
    onnx: str | None = option(None, text, "A path, `hf://owner/repo/file`, or an https URL")
    checkpoint: str | None = option(
        None, text, "`hf://owner/repo[@revision]`, a folder, a `.pt2` file or an Ultralytics `.pt`"
    )
    module: str | None = option(
        None, _function_in_file, "`FILE.py:FUNCTION`, which returns an `nn.Module` and example inputs"
    )
    parts: dict[str, PartSettings] | None = option(
        None, read_parts, "For a [model in several parts](parts.md), each part's own `onnx`, `precision` and `profiles`"
    )
    weights: Path | None = option(None, existing_path, "A state dict for `model.module`")
    processor: str | None = option(
        None, text, "The folder or `hf://owner/repo[@revision]` of a tokenizer or feature extractor"
    )
    keep_defaults: tuple[str, ...] = option(
        (), many(text), "Keys that a checkpoint must not fill in; those on the command line are added"
    )
    sha256: str | None = option(
        None, checksum, "The model's checksum, which covers external weights; required for a URL"
    )
    generator: str | None = option(None, text, "The untrained built-in graph to use when `model.onnx` is null")
    width: float = option(1.0, number(0.001, 16), "Scales a built-in graph's channels")
    variant: str | None = option(None, text, "For `dual_input`: `single`, `dual`, `shared` or `concat`")
    profiles: tuple[ProfileSetting, ...] = option((), many(read_profile), "Optimization profiles, all in one engine")
    inputs: tuple[str, ...] = option((), many(text), "Inner tensors to start from; the nodes before them are left out")
    outputs: tuple[str, ...] = option((), many(text), "Keep only these outputs, or inner tensors; wildcards work")
    constants: dict[str, object] | None = option(None, _constants, "Inputs to fix and remove, as in `{sr: 16000}`")
    free_batch: bool = option(False, flag, "Make dynamic a batch size that the file fixes")
    precision: str = option("native", one_of(*PRECISIONS), "This model's default for `precision`")
    workspace: int | None = option(None, parse_size, "This model's default for `workspace`")
    timing_cache: Path | None = option(
        None, path, "This model's default for `timing_cache`", inherit="${engines_dir}/caches"
    )
    preprocess: PreprocessSettings = group(PreprocessSettings)
    postprocess: PostprocessSettings = group(PostprocessSettings)

    @property
    def needs_converting(self) -> bool:
        """Tells whether the model is a PyTorch one, which first has to become ONNX."""
        return bool(self.checkpoint or self.module)

    @property
    def part_files(self) -> dict[str, PartSettings]:
        """Returns the entries of `model.parts` that name a file."""
        return {name: part for name, part in (self.parts or {}).items() if part.onnx}

    def __post_init__(self) -> None:
        sources = [f"model.{key}" for key in ("onnx", "checkpoint", "module") if getattr(self, key)]
        sources += ["model.parts"] if self.part_files else []
        if len(sources) > 1:
            raise InputError(f"{' and '.join(sources)} each name a model.", f"keep one, as with {sources[0]}=null.")
        if self.weights and not self.module:
            raise InputError(
                "model.weights needs the code of the model that they are for.", "add model.module=FILE.py:FUNCTION."
            )
        if self.sha256 and self.needs_converting:
            raise InputError(
                "model.sha256 pins an ONNX file, and cannot apply to a checkpoint.",
                "leave it out. A hub's checkpoint is pinned as hf://owner/repo@COMMIT.",
            )
