"""Chooses the shapes at which the parts of a generative checkpoint are compared with it."""

from __future__ import annotations

from pipeline.config.generation import GenerationSettings
from pipeline.core.signature.shapes import Point
from pipeline.sources.checkpoints.specs import (
    BATCH,
    ENCODER_SEQUENCE,
    PAST_SEQUENCE,
    SEQUENCE,
    TOTAL_SEQUENCE,
    ExportedGraph,
)

_PROMPT_TOKENS = 8


def points_to_compare(part: ExportedGraph, settings: GenerationSettings) -> tuple[Point, ...]:
    """Returns a part's shapes for one token, a prompt, a step, the cache's end, and each length left in doubt."""
    assert settings.max_length
    longest, longest_source = settings.max_length, settings.max_encoder_length
    prompt, source = min(_PROMPT_TOKENS, longest - 1), min(2 * _PROMPT_TOKENS, longest_source)
    doubts = part.doubtful_sizes
    calls = [  # batch, past tokens, new tokens, and the encoder's tokens
        (1, 0, 1, 1),
        (2, 0, prompt, source),
        (2, prompt, 1, source),
        (1, longest - prompt, prompt, longest_source),
        *((1, 0, size, source) for size in doubts.get(SEQUENCE, ())),
        *((1, size, 1, source) for size in doubts.get(PAST_SEQUENCE, ())),
        *((1, size - 1, 1, source) for size in doubts.get(TOTAL_SEQUENCE, ())),
        *((1, 0, 1, size) for size in doubts.get(ENCODER_SEQUENCE, ())),
    ]
    points: list[Point] = []
    for batch, past, new, encoded in calls:
        sizes = {
            BATCH: batch,
            PAST_SEQUENCE: past,
            SEQUENCE: new,
            TOTAL_SEQUENCE: past + new,
            ENCODER_SEQUENCE: encoded,
        }
        point = {
            tensor.name: tuple(sizes[size] if isinstance(size, str) else size for size in tensor.shape)
            for tensor in part.inputs
        }
        if past + new <= longest and encoded <= longest_source and point not in points:
            points.append(point)
    return tuple(points)
