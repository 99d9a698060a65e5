"""Stores verdicts beside the engine and the calibration ranges that they are about, for exports and other hosts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.build.build_stage import BuildResult
from pipeline.cache import multiparts, plans
from pipeline.cache.entries import StoreEntry
from pipeline.core import files
from pipeline.core.errors import BuildError, PipelineError
from pipeline.core.overrides import Values
from pipeline.core.record.run import RunRecord
from pipeline.core.record.verify import VerifyFacts
from pipeline.job_context import JobContext

if TYPE_CHECKING:
    from pipeline.verify.verify_stage import VerifyResult


def store_verdicts(built: BuildResult, verified: VerifyResult, context: JobContext) -> None:
    """Stores what a verification showed of the engine and, if it had real inputs, of the calibration ranges."""
    facts, ranges = verified.step.facts, built.ranges
    assert facts
    if ranges and ranges.entry and facts.inputs == "real" and (entry := context.store.peek("ranges", ranges.entry)):
        verdict = {
            "graph": "passed" if facts.graph.status == "passed" else "failed",
            "engine": "skipped",
            "inputs": "real",
            "precision": ranges.precision,
            "skip_nodes": ranges.skip_nodes,
        }
        _add(entry, verdict, "the calibration ranges", context)
    if not verified.crashed:  # the host may be to blame for a crash
        store_engine_verdict(built, facts, context)


def store_engine_verdict(built: BuildResult, facts: VerifyFacts, context: JobContext) -> None:
    """Stores a verdict beside the engine, unless another tool built it."""
    if built.plan and built.plan.entry:
        _add(built.plan.entry, _engine_verdict(facts, context), "the engine", context)


def store_whole_verdict(record: RunRecord, precision: str, error: PipelineError | None, context: JobContext) -> None:
    """Notes in the store which engines a model in several parts was built as, with the verdict on the whole."""
    if record.build.facts is None or record.build.facts.engine_bytes is None:
        return
    try:
        entry = multiparts.get_or_create(context.store, record, precision)
    except OSError as problem:
        context.warn(f"the verdict could not be stored beside the model: {problem}.")
        return
    facts = record.verify.facts
    if facts and facts.tolerance and not isinstance(error, BuildError):  # the host may be to blame for a crash
        _add(entry, _engine_verdict(facts, context), "the model", context)


def _engine_verdict(facts: VerifyFacts, context: JobContext) -> Values:
    verdict: Values = {
        "graph": facts.graph.status,
        # A pass on too little evidence is stored as no verdict, so that no later export can rest on it.
        "engine": "skipped" if facts.lacks_evidence and facts.engine.status == "passed" else facts.engine.status,
        "gpu": context.host.gpu.name if context.host.gpu else None,
        "inputs": facts.inputs,
        "tolerance": facts.tolerance,
        "summary": (facts.graph if facts.engine.status == "skipped" else facts.engine).summary,
    }
    if facts.workaround:
        verdict["workaround"] = facts.workaround
    return verdict


def _add(entry: StoreEntry, verdict: Values, subject: str, context: JobContext) -> None:
    try:
        plans.add_verdict(entry, files.plain(verdict))
    except OSError as error:
        context.warn(f"the verdict could not be stored beside {subject}: {error}.")
