"""Joins the open engines of a model in several parts into the object that its stored layout asks for."""

from __future__ import annotations

from typing import Any

from pipeline.core.errors import InputError
from pipeline.runtime.engine import Engine
from pipeline.runtime.located import LocatedParts


def assemble(located: LocatedParts, engines: dict[str, Engine]) -> Any:
    """Returns what runs these engines as one model. From then on it owns them, and closes them."""
    if located.layout.chain:
        from pipeline.runtime.chain import Chain

        return Chain(located.layout.chain, engines, located.graphs)
    if located.layout.generation:
        from pipeline.data.processor import Processor
        from pipeline.runtime.generation.generative_engine import GenerativeEngine

        processor = Processor.load(located.processor) if located.processor else None
        return GenerativeEngine(located.layout.generation, engines, processor)
    raise InputError("this release does not know how the parts of this model are run.", "upgrade the pipeline.")
