"""Finds the most accurate precision in which a model in several parts is within its limits.

The limits are on the whole model, so no part's own search can choose. The whole is built, tuned, verified and timed in
one precision after another, from the widest down, until one fits.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from pipeline.config import budget
from pipeline.config.budget import Excess
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.record.run import RunRecord
from pipeline.core.record.run_memory import memory_of
from pipeline.core.record.step import Note
from pipeline.core.record.tuning import MeasuredCandidate, Trial
from pipeline.job_context import JobContext
from pipeline.parts import driver
from pipeline.parts.multipart_model import MultipartModel
from pipeline.report.run_recorder import RunRecorder
from pipeline.verify.evaluation import RunStage

_WIDEST_FIRST = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4")


class PrecisionWalk:
    """Runs the stages of a model in several parts, as often as the objective takes."""

    def __init__(self, config: Config, context: JobContext, recorder: RunRecorder, run_stage: RunStage) -> None:
        self._config, self._context, self._recorder, self._run_stage = config, context, recorder, run_stage

    def run(self, model: MultipartModel, parse: Callable[[Settings], MultipartModel | None]) -> None:
        """Records the run of the chosen precision, or of the nearest miss. `parse` reads the model anew."""
        settings = self._config.settings
        if not budget.seeks_accuracy(settings) or self._context.host.no_gpu:
            driver.run_stages(model, self._config, self._context, self._recorder, self._run_stage)
            return
        if not {"build", "verify", "benchmark"} <= set(settings.stages):
            raise InputError(
                "tuning.objective=accuracy needs every stage for a model in several parts.", "leave out stages=."
            )
        precisions, notes = _in_order(settings, model.facts.precision), list(self._context.notes)
        measured: list[MeasuredCandidate] = []
        failures: dict[str, PipelineError] = {}
        for precision in precisions:
            try:
                self._run_in(precision, precisions, notes, parse)
            except PipelineError as error:
                failures[precision] = error
                self._context.child.close()  # a CUDA error can spoil the whole process
                continue
            if self._recorder.record.benchmark.facts is None:  # the engines are for another GPU
                return
            measured.append(_measured(precision, self._recorder.record, settings))
            if _excess(measured[-1], settings).fits:
                break
        if not measured:
            raise failures[precision]
        best = min(measured, key=lambda candidate: max(_excess(candidate, settings)))
        if best.precision != precision:
            self._run_in(best.precision, precisions, notes, parse)  # the store has its engines
            place, best = measured.index(best), _measured(best.precision, self._recorder.record, settings)
            measured[place] = best  # so that the record agrees with the times that the gate judges
        self._record(best, measured, failures)

    def _run_in(
        self,
        precision: str,
        precisions: list[str],
        notes: list[Note],
        parse: Callable[[Settings], MultipartModel | None],
    ) -> None:
        self._recorder.start_over(list(notes))
        self._recorder.folder.clear_parts(self._config.values)
        # The whole model's samples are chosen for all the precisions, so that their errors can be compared.
        whole = self._config.changed({"precision": precision, "tuning.precisions": precisions})
        model = parse(whole.settings)
        assert model
        for_parts = whole.changed({"tuning.objective": "latency", "tuning.precisions": []})
        driver.run_stages(model, for_parts, self._context, self._recorder, self._run_stage)

    def _record(
        self, best: MeasuredCandidate, measured: list[MeasuredCandidate], failures: dict[str, PipelineError]
    ) -> None:
        settings, step = self._config.settings, self._recorder.record.tuning
        if not (step and step.facts):
            return
        fits = _excess(best, settings).fits
        marked = replace(best, built=True, nearest_miss=not fits, outcome="chosen" if fits else best.outcome)
        failed = (Trial({"precision": name}, f"failed: {error.message}") for name, error in failures.items())
        facts = replace(
            step.facts,
            objective="accuracy",
            changes=best.changes | step.facts.changes,
            trials=(*failed, *step.facts.trials),
            candidates=tuple(marked if candidate is best else candidate for candidate in measured),
            error_measure="RMS error",
            max_latency_ms=budget.tightest(settings, "latency"),
            max_memory_bytes=budget.tightest(settings, "memory"),
        )
        self._recorder.update(tuning=replace(step, facts=facts))


def _in_order(settings: Settings, file_precision: str) -> list[str]:
    """Lists the precisions, the widest first. Strict fp32 is tried only if it is asked for."""
    native = "tf32" if file_precision == "fp32" else file_precision
    others = budget.searched_precisions(settings)
    if not settings.tuning.precisions:
        others = tuple(name for name in others if name != "fp32" and (name, settings.precision) != (native, "native"))
    return sorted((settings.precision, *others), key=lambda name: _WIDEST_FIRST.index(name.replace("native", native)))


def _measured(precision: str, record: RunRecord, settings: Settings) -> MeasuredCandidate:
    timed, verified, memory = record.benchmark.facts, record.verify.facts, memory_of(record)
    assert timed and verified and memory
    return MeasuredCandidate(
        changes={"precision": precision} if precision != settings.precision else {},
        precision=precision,
        latency_ms=timed.latency_ms.median,
        memory=memory,
        error=verified.engine.rms_error,
        outcome=budget.excess(settings, timed.latency_ms.median, memory.total).outcome or "within the limits",
    )


def _excess(candidate: MeasuredCandidate, settings: Settings) -> Excess:
    return budget.excess(settings, candidate.latency_ms, candidate.memory.total)
