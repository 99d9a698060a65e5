"""Decides whether a job's model is in several parts, and of which kind."""

from __future__ import annotations

from pipeline.config.settings import Settings
from pipeline.job_context import JobContext
from pipeline.parts import generative_files, part_files
from pipeline.parts.multipart_model import MultipartModel


def parse(settings: Settings, context: JobContext) -> MultipartModel | None:
    """Reads a model in several parts, or returns None for one that becomes a single engine.

    Any checkpoint is ONNX by now. Every run calls this, so a kind is imported only if the settings ask for it.
    """
    if settings.generation.max_length and not settings.model.part_files:
        settings = generative_files.as_decoder_part(settings)
    if named := part_files.fetch(settings.model, context):
        if generative_files.generates(named, settings):
            from pipeline.parts import generative_model

            return generative_model.parse(named, settings, context)
        from pipeline.parts import fallback, named_chain

        chain = named_chain.parse(named, settings, context)
        return fallback.within_parts(chain, context) if settings.lowering.fallback else chain
    if settings.lowering.fallback:
        from pipeline.parts import fallback

        return fallback.parse(settings, context)
    return None
