"""Tightens the limits of the parts that round most when the whole model misses its own.

A part's own check cannot count answers: it gives inner tensors, or a few steps of a text. So its search for the nodes
that need more bits goes by its RMS error. Small errors change answers in proportion to their size, which says how far
that limit has to come down.
"""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.core.record.run import RunRecord
from pipeline.core.record.verify import Check, Limits, VerifyFacts
from pipeline.job_context import JobContext
from pipeline.parts.multipart_model import BuiltPart, BuiltParts

MOST_ROUNDS = 3
_LEAST_FACTOR, _LARGEST_FACTOR = 0.15, 0.8  # on the largest error of a part, in one round


def tightened(
    verdict: VerifyFacts | None, built: BuiltParts, records: Mapping[str, RunRecord], context: JobContext
) -> dict[str, float]:
    """Returns parts' new `verify.rms_error`. There is none if the whole passed, or more bits would not cure it."""
    if verdict is None or verdict.tolerance is None:
        return {}
    graph_failed = verdict.graph.status == "failed"
    check = verdict.graph if graph_failed else verdict.engine
    errors = {
        name: error
        for name, part in built.items()
        if _may_widen(part, graph_failed=graph_failed) and (error := _rms_error(records[name]))
    }
    if not errors or check.limit not in ("min_agreement", "rms_error", "max_error"):
        return {}
    limit = float(f"{max(errors.values()) * max(_share_allowed(check, verdict.tolerance), _LEAST_FACTOR):.2g}")
    limits = {name: limit for name, error in errors.items() if error > limit}
    overrides = " ".join(f"model.parts.{name}.verify.rms_error={limit}" for name in limits)
    context.note(f"the model was built again with {overrides}. Without that, {check.reason}.")
    return limits


def _share_allowed(check: Check, limits: Limits) -> float:
    """Returns the share of its error that a failing model may keep."""
    pairs = [(limits.rms_error, check.rms_error), (limits.max_error, check.max_error)]
    if limits.min_agreement is not None and check.agreement is not None:
        pairs.append((1 - limits.min_agreement, 1 - check.agreement))
    return min([_LARGEST_FACTOR, *(limit / measured for limit, measured in pairs if measured)])


def _may_widen(part: BuiltPart, *, graph_failed: bool) -> bool:
    """Says whether the run narrowed this part, and may give its nodes more bits.

    Where float graphs pass and only their engines fail, the cause is not the rounding that a part's error measures.
    """
    settings = part.settings
    if not (settings and settings.verify.repair == "apply" and part.build and part.build.graph):
        return False
    if part.build.graph.conversion.quantized:
        return settings.calibration.search_trials > 0 and settings.calibration.search_s != 0
    may_search = settings.verify.repair_trials > 0 and settings.verify.repair_budget_s != 0
    return graph_failed and may_search and settings.casting.protect and settings.precision in ("fp16", "bf16")


def _rms_error(record: RunRecord) -> float | None:
    return record.verify.facts.graph.rms_error if record.verify.facts else None
