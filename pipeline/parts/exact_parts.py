"""Builds a small part of a chain in fp32 where the later parts magnify its rounding.

A vocoder, for one, turns an error of 0.2% in its input into one of 10% in the waveform. No choice of nodes cures that,
since their products would still round to TF32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.config.settings import Settings
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.verify import VerifyFacts
from pipeline.job_context import JobContext
from pipeline.parts.multipart_model import Part

_LARGEST_SHARE = 0.25  # of the multiply-adds; for a larger part, a search among its nodes is worth its time


@dataclass(frozen=True)
class MagnifiedRounding(StageResult[VerifyFacts]):
    """Holds a chain's failed verdict, with the part whose rounding causes most of the error if there is one."""

    part: str | None = None


def with_part_in_fp32(
    name: str | None, pieces: Sequence[Part], records: Mapping[str, RunRecord], settings: Settings, context: JobContext
) -> list[Part] | None:
    """Returns the parts with this one in fp32. None means that it is large, or that its precision is the user's."""
    entry = (settings.model.parts or {}).get(name or "")
    if name is None or settings.verify.repair != "apply" or (entry and "precision" in entry.overrides):
        return None
    flops = {part: (record.build.facts and record.build.facts.flops) or 0 for part, record in records.items()}
    piece = next(part for part in pieces if part.name == name)
    if "precision" in piece.overrides or not 0 < flops[name] <= _LARGEST_SHARE * sum(flops.values()):
        return None
    context.note(
        f"part '{name}', with {flops[name] / sum(flops.values()):.1%} of the multiply-adds, is built in fp32, because "
        f"what follows magnifies its rounding. To skip that search, set model.parts.{name}.precision=fp32."
    )
    exact = dataclasses.replace(piece, overrides=piece.overrides | {"precision": "fp32"})
    return [exact if part is piece else part for part in pieces]
