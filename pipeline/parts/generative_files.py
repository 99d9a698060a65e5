"""Tells which of a model's files are the decoder and the encoder of a generative model, and finds its processor."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pipeline.config.model import ModelSettings
from pipeline.config.parts import PartSettings
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.data.processor import Processor
from pipeline.graph.generation.source_interface import has_cache
from pipeline.job_context import JobContext
from pipeline.parts.part_files import PartFile
from pipeline.sources import hub_client, model_file, processor_source
from pipeline.sources.checkpoints.specs import DECODER, ENCODER

_TWO_PARTS = "give one decoder, such as decoder_model_merged.onnx, and its encoder if it has one."


def as_decoder_part(settings: Settings) -> Settings:
    """Returns the settings with `model.onnx` as the file of a part called decoder."""
    model, parts = settings.model, dict(settings.model.parts or {})
    if not model.onnx:
        raise InputError("generation.max_length needs a decoder.", "add model.onnx=FILE, or leave it out.")
    parts[DECODER] = dataclasses.replace(parts.get(DECODER, PartSettings()), onnx=model.onnx, sha256=model.sha256)
    in_parts = dataclasses.replace(model, name=model_file.model_name(model), onnx=None, sha256=None, parts=parts)
    return dataclasses.replace(settings, model=in_parts)


def generates(named: Mapping[str, PartFile], settings: Settings) -> bool:
    """Tells whether the files of `model.parts` are a generative model, and not a chain."""
    return settings.generation.max_length is not None or any(map(_takes_cache, named.values()))


def _takes_cache(part: PartFile) -> bool:
    names = [tensor.name for tensor in part.info.inputs]
    return has_cache(names) and any(name.endswith("input_ids") for name in names)


def roles_of(named: Mapping[str, PartFile]) -> dict[str, str]:
    """Returns the user's name for the encoder, if there is one, and for the decoder."""
    scoring = [name for name, part in named.items() if any("logits" in out.name.lower() for out in part.info.outputs)]
    decoders = [name for name, part in named.items() if _takes_cache(part)] or scoring or list(named)
    encoders = [name for name in named if name not in decoders]
    if len(decoders) > 1 or len(encoders) > 1 or set(encoders) & set(scoring):
        raise InputError(f"the parts {', '.join(named)} are not a decoder and its encoder.", _TWO_PARTS)
    return dict(zip((ENCODER,), encoders, strict=False)) | {DECODER: decoders[0]}


def find_processor(settings: Settings, decoder_source: str, context: JobContext) -> Processor | None:
    """Returns the processor that `model.processor` names, or else the one beside the decoder's file."""
    if settings.model.processor:
        return processor_source.fetch(settings.model.processor, context.store, context.progress)
    if repository := hub_client.split(decoder_source)[0]:
        try:
            return processor_source.fetch(repository.address, context.store, context.progress)
        except processor_source.NoProcessorError:
            return None
    return processor_source.beside(decoder_source)


def named_by_role(model: ModelSettings, roles: Mapping[str, str], context: JobContext) -> ModelSettings:
    """Returns the model's settings with its parts called encoder and decoder, as `generate` expects."""
    parts = dict(model.parts or {})
    for role, name in roles.items():
        if name != role:
            context.note(f"the part '{name}' is the {role}, and has that name in the run.")
            later = parts[role].overrides if role in parts and not parts[role].onnx else {}
            parts[role] = dataclasses.replace(parts[name], overrides=parts.pop(name).overrides | later)
    return dataclasses.replace(model, name=model_file.model_name(model), parts=parts)
