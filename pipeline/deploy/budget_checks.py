"""Holds a run to its absolute limits on latency and memory, and adds those checks to the gate's."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.config import budget
from pipeline.config.budget import LATENCY_CAP, AbsoluteLimit
from pipeline.config.settings import Settings
from pipeline.core.errors import GateError, InputError, PipelineError
from pipeline.core.record.figures import figures_of
from pipeline.core.record.gate import GateCheck, GateFacts
from pipeline.core.record.memory import GpuMemory
from pipeline.core.record.run import RunRecord
from pipeline.core.record.run_memory import memory_of
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import NOT_SELECTED, Skip, Step
from pipeline.core.signature.shapes import describe
from pipeline.core.units import format_size
from pipeline.report import steps
from pipeline.report.run_recorder import RunRecorder

_GATE_CHECKS = {"gate.max_latency_ms": "max latency", "gate.max_memory": "max memory"}


@dataclass(frozen=True)
class _Figures:
    """Holds what is known of the engine's latency and memory, and why that may not be all."""

    latency_ms: float | None
    memory: GpuMemory | None
    unmeasured: Skip
    how_to_measure: str
    origin: str = ""  # where they are not this run's own


def apply(settings: Settings, recorder: RunRecorder, *, cap_only_warns: bool) -> PipelineError | None:
    """Checks the limits that are set, and returns the error that the run must end with, if any.

    With `cap_only_warns`, an engine over `tuning.latency_cap_ms` gets a warning and does not fail.
    """
    if not (limits := budget.limits_of(settings)):
        return None
    figures = _figures(recorder.record)
    checks = {limit: _check(limit, figures) for limit in limits}
    for limit in limits:
        if checks[limit].status == "skipped":
            recorder.note(f"{limit.key} was not checked: {figures.unmeasured.reason}.", "warning")
        elif checks[limit].status == "failed" and cap_only_warns and limit.key == LATENCY_CAP:
            recorder.note(f"{checks.pop(limit).summary}.", "warning")
    return recorder.amend("gate", _verdict, checks, figures, settings, recorder.record).error if checks else None


def refuse_if_over(record: RunRecord) -> None:
    """Raises a `GateError` for a run that failed `gate.max_latency_ms` or `gate.max_memory`, which must not ship."""
    for check in record.gate.facts.checks if record.gate and record.gate.facts else ():
        if check.status == "failed" and check.name in _GATE_CHECKS.values():
            raise GateError(f"in this run, {check.summary}.", "export a run that is within its limits.")


def _figures(record: RunRecord) -> _Figures:
    """Takes the figures from the export if that was current, or else from the benchmark or the search."""
    export = record.export.facts if record.export else None
    if export and export.was == "current":
        recorded = figures_of(record)
        timing = recorded.timing if recorded else None
        return _Figures(
            timing.latency_ms if timing else None,
            recorded.memory if recorded else None,
            Skip("the export is current, and the run that made it did not measure this", wants_gpu=True),
            f"add engine={export.folder} on a host with a suitable GPU, or delete that export and run again there",
            f" (as exported: on the {timing.gpu}, at {describe(timing.shapes)})" if timing else " (as exported)",
        )
    timed, reason = record.benchmark.facts, record.benchmark.reason
    tuning = record.tuning.facts if record.tuning else None
    tuned = next((candidate for candidate in tuning.candidates if candidate.built), None) if tuning else None
    return _Figures(
        timed.latency_ms.median if timed else tuned.latency_ms if tuned else None,
        tuned.memory if tuned and not timed else memory_of(record),
        Skip(f"benchmark is {reason}" if reason == NOT_SELECTED else reason, record.benchmark.wants_gpu),
        "add benchmark to stages=" if reason == NOT_SELECTED else "run on a host with a suitable GPU",
    )


def _check(limit: AbsoluteLimit, figures: _Figures) -> GateCheck:
    """Compares one figure with its limit. A part of the memory can fail that limit, but only the whole can pass it."""
    name = _GATE_CHECKS.get(limit.key, "latency cap")
    value: float | None
    if limit.measure == "latency" and figures.latency_ms is not None:
        value, is_whole = figures.latency_ms, True
        words = f"the median latency is {limit.shown(value)}"
    elif limit.measure == "memory" and (memory := figures.memory):
        value, is_whole = memory.total, memory.measured
        words = f"the GPU memory is {'' if is_whole else 'at least '}{limit.shown(value)} ({_items(memory)})"
    else:
        return GateCheck(name, "skipped", f"{limit} was not checked", limit=limit.most)
    if value > limit.most:
        return GateCheck(name, "failed", f"{words}, over {limit}{figures.origin}", value=value, limit=limit.most)
    if is_whole:
        return GateCheck(name, "passed", f"{words}, within {limit}{figures.origin}", value=value, limit=limit.most)
    return GateCheck(name, "skipped", f"{limit} was not checked; {words}", value=value, limit=limit.most)


def _items(memory: GpuMemory) -> str:
    scratch = format_size(memory.scratch) if memory.measured else "unknown"
    weights = format_size(memory.weights) if memory.weights or memory.measured else "unknown"
    buffers = format_size(memory.buffers) if memory.buffers or memory.measured else "unknown"
    contexts = f", execution contexts {format_size(memory.contexts)}" if memory.contexts else ""
    return f"weights {weights}, buffers {buffers}, scratch {scratch}{contexts}"


def _verdict(
    checks: dict[AbsoluteLimit, GateCheck], figures: _Figures, settings: Settings, record: RunRecord
) -> StageResult[GateFacts]:
    """Returns the gate's step, with these checks after any against a baseline."""
    earlier = record.gate or Step("passed")
    facts = earlier.facts or GateFacts(baseline=None, checks=())
    facts = replace(facts, checks=(*facts.checks, *checks.values()), memory=figures.memory)
    if over := [limit for limit, check in checks.items() if check.status == "failed"]:
        problem = "; ".join(checks[limit].summary for limit in over)
        error = GateError(f"{problem}.{_nearest_miss(record)}", _fix(over, settings, record))
        return StageResult(Step("failed", facts, "; ".join(filter(None, (earlier.reason, problem)))), error=error)
    unchecked = [limit.key for limit, check in checks.items() if check.status == "skipped"]
    if not unchecked or earlier.status != "passed":
        return StageResult(replace(earlier, facts=facts))
    problem = f"{' and '.join(unchecked)} could not be checked: {figures.unmeasured.reason}"
    step = Skip(problem, figures.unmeasured.wants_gpu).step(facts)
    if settings.require_gpu and unchecked != [LATENCY_CAP]:
        return StageResult(step, error=InputError(f"require_gpu=true, but {problem}.", f"{figures.how_to_measure}."))
    return StageResult(step)


def _nearest_miss(record: RunRecord) -> str:
    tuning = record.tuning.facts if record.tuning else None
    return f" {line[0].upper()}{line[1:]}." if tuning and (line := steps.nearest_miss(tuning)) else ""


def _fix(over: list[AbsoluteLimit], settings: Settings, record: RunRecord) -> str:
    measures = {limit.measure for limit in over}
    ways = ["tune=true"] if "latency" in measures and not settings.tune and not settings.engine else []
    ways.append("more tuning.precisions" if budget.seeks_accuracy(settings) else "a narrower precision")
    if record.layout and record.layout.generation:
        ways += ["a smaller generation.max_new_tokens"] if "latency" in measures else []
        ways += ["a smaller generation.max_length or generation.max_batch"] if "memory" in measures else []
    else:
        ways.append("smaller shapes")
        ways += ["fewer benchmark.streams"] if settings.benchmark.streams > 1 else []
    return f"try {', '.join(ways[:-1])} or {ways[-1]}; or raise {' and '.join(limit.key for limit in over)}."
