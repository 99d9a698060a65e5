"""Fetches and describes the ONNX files that `model.parts` names."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pipeline.config.model import ModelSettings
from pipeline.config.parts import PartSettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.signature.info import Interface, ModelInfo
from pipeline.job_context import JobContext
from pipeline.sources import inspection, model_file
from pipeline.sources.source_model import OnnxFile


@dataclass(frozen=True)
class PartFile:
    """Holds a part's file as the user gave it. TensorRT has not been asked, so no input is marked as a shape tensor."""

    file: OnnxFile  # its digest covers external weights
    info: ModelInfo
    settings: PartSettings = dataclasses.field(compare=False)


def fetch(model: ModelSettings, context: JobContext) -> dict[str, PartFile]:
    """Returns the file of each part that names one. The store remembers what is in a file."""
    part_files = {}
    for name, settings in model.part_files.items():
        try:
            part_files[name] = _fetch(settings, context)
        except InputError as error:
            message, fix = (text.replace("model.", f"model.parts.{name}.", 1) if _names_a_key(text) else text
                            for text in (error.message, error.fix))  # fmt: skip
            raise InputError(f"part '{name}': {message}", fix) from error
    return part_files


def _names_a_key(text: str) -> bool:
    return text.startswith(("model.onnx ", "model.sha256 ", "check model.onnx.", "set model.sha256="))


def _fetch(settings: PartSettings, context: JobContext) -> PartFile:
    source = ModelSettings(onnx=settings.onnx, sha256=settings.sha256)
    path, sha256 = model_file.fetch(source, context.store, context.progress)
    file = OnnxFile.at(path, sha256, {})
    info = inspection.inspect(inspection.InspectionSpec(file, Interface(), parser=None), context).info
    if weights := {name: files.sha256_of(files.beside(path, name)) for name in info.external_files}:
        file = dataclasses.replace(OnnxFile.at(path, sha256, weights), loaded=file.loaded)
    return PartFile(file, info, settings)
