"""Divides into parts a model that TensorRT has refused as a single engine."""

from __future__ import annotations

from pipeline.config.settings import Settings
from pipeline.core.errors import BranchesDifferError, GraphRefusedError
from pipeline.job_context import JobContext
from pipeline.parts.multipart_model import MultipartModel


def may_divide(refusal: GraphRefusedError, settings: Settings, context: JobContext) -> bool:
    """Tells whether the model can run as a chain. If not, the refusal ends the run."""
    if not refusal.nodes or settings.engine:
        return False
    if settings.lowering.fallback or isinstance(refusal, BranchesDifferError):
        return True
    refusal.offer_fallback()
    return False


def divide(refusal: GraphRefusedError, settings: Settings, context: JobContext) -> MultipartModel:
    """Returns the model as a chain. This runs as the parse stage."""
    from pipeline.parts import fallback

    return fallback.after_refusal(refusal, settings, context)
