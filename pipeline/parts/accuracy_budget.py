"""Tightens the limits of quantized parts when the whole model misses its own.

A part's own check cannot count answers: it gives inner tensors, or a few steps of a text. So its search for the nodes
that need more bits goes by its RMS error. Small errors change answers in proportion to their size, which says how far
that limit has to come down.
"""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.config.settings import Settings
from pipeline.core.record.run import RunRecord
from pipeline.core.record.verify import Check, Limits
from pipeline.job_context import JobContext
from pipeline.parts.multipart_model import BuiltPart, BuiltParts, MultipartModel

MOST_ROUNDS = 3
_LEAST_FACTOR, _LARGEST_FACTOR = 0.15, 0.8  # on a part's error, in one round


def tightened(
    model: MultipartModel,
    built: BuiltParts,
    settings: Settings,
    *,
    records: Mapping[str, RunRecord],
    context: JobContext,
) -> dict[str, float]:
    """Returns each part's new `verify.rms_error`. There is none if the whole passes, or more bits would not cure it."""
    errors = {name: error for name, part in built.items() if _may_widen(part) and (error := _rms_error(records[name]))}
    if not errors or "verify" not in settings.stages:
        return {}
    facts = model.verify(built, context.quiet()).step.facts
    if facts is None or facts.tolerance is None:
        return {}
    check = facts.graph if facts.graph.status == "failed" else facts.engine
    if check.limit not in ("min_agreement", "rms_error", "max_error"):
        return {}
    factor = max(_share_allowed(check, facts.tolerance), _LEAST_FACTOR)
    limits = {name: float(f"{error * factor:.2g}") for name, error in errors.items()}
    overrides = " ".join(f"model.parts.{name}.verify.rms_error={limit}" for name, limit in limits.items())
    context.note(f"the model was built again with {overrides}. Without that, {check.reason}.")
    return limits


def _share_allowed(check: Check, limits: Limits) -> float:
    """Returns the share of its error that a failing model may keep."""
    pairs = [(limits.rms_error, check.rms_error), (limits.max_error, check.max_error)]
    if limits.min_agreement is not None and check.agreement is not None:
        pairs.append((1 - limits.min_agreement, 1 - check.agreement))
    return min([_LARGEST_FACTOR, *(limit / measured for limit, measured in pairs if measured)])


def _may_widen(part: BuiltPart) -> bool:
    """Says whether the run quantized this part, and may give its nodes more bits."""
    if not (part.settings and part.build and part.build.graph and part.build.graph.conversion.quantized):
        return False
    search = part.settings.calibration
    return part.settings.verify.repair == "apply" and search.search_trials > 0 and search.search_s != 0


def _rms_error(record: RunRecord) -> float | None:
    return record.verify.facts.graph.rms_error if record.verify.facts else None
