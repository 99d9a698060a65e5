"""Fails a run that is worse than its baseline by more than the margins and the noise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.config.release import GateSettings
from pipeline.core.errors import GateError, InputError
from pipeline.core.record.gate import GateCheck, GateFacts, GateFigures, GateTiming, ModelIdentity
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Step
from pipeline.core.units import format_ms, format_size

# Errors this small are the rounding of fp32 itself, and differ between CPUs.
_ERROR_FLOOR = 1e-5


@dataclass(frozen=True)
class Baseline:
    """Holds the figures of the run to compare with, and its folder."""

    folder: Path
    figures: GateFigures


@dataclass(frozen=True)
class GateSpec:
    """Holds what the gate needs."""

    figures: GateFigures | None
    baseline: Baseline
    margins: GateSettings


def _is_same_model(old: ModelIdentity, new: ModelIdentity) -> bool:
    """Returns whether two runs are of versions of one model.

    New weights keep a model's structure, and an edit its name or its path. Many files are called model.onnx.
    """
    if old.sha256 == new.sha256:
        return True
    if old.named and new.named:
        return old.name == new.name
    edited = old.place == new.place or (old.name == new.name and new.name.lower() != "model")
    return (edited and old.inputs == new.inputs) or (new.structure is not None and old.structure == new.structure)


def check_model(baseline: Baseline, model: ModelIdentity) -> None:
    """Raises an `InputError` if the baseline is of another model."""
    if not _is_same_model(baseline.figures.model, model):
        raise InputError(
            f"the baseline '{baseline.folder}' is of another model ('{baseline.figures.model.name}') than this run "
            f"('{model.name}').",
            "use a run of this model; if they are versions of one model, give both the same model.name.",
        )


def _measures(figures: GateFigures) -> dict[str, float]:
    by_name = {
        "latency": figures.timing.latency_ms if figures.timing else None,
        "compute": figures.timing.compute_ms if figures.timing else None,
        "engine error": figures.engine_error,
        "graph error": figures.graph_error,
        "engine size": figures.engine_bytes,
    }
    return {name: value for name, value in by_name.items() if value is not None}


def run_gate(spec: GateSpec, note: Callable[[str, Literal["warning"]], None]) -> StageResult[GateFacts]:
    """Compares the run's times, errors and engine size with the baseline's."""
    if spec.figures is None:
        raise InputError("this run measured nothing that the baseline has.", "include the build stage.")
    check_model(spec.baseline, spec.figures.model)
    margins, runs = spec.margins, (spec.figures, spec.baseline.figures)
    new, old = map(_measures, runs)
    noise = [figures.timing.noise for figures in runs if figures.timing]
    if unlike := _timing_difference(spec.figures.timing, spec.baseline.figures.timing):
        note(f"times were not compared with the baseline: {unlike}.", "warning")

    def check(
        name: str, margin: float, shown: Callable[[float], str], floor: float = 0, why_skipped: str = ""
    ) -> GateCheck:
        if name not in old or name not in new:
            why_skipped = f"{'the baseline' if name in new else 'this run'} did not measure it"
        if why_skipped:
            return GateCheck(name, "skipped", f"{name}: skipped, {why_skipped}")
        limit = old[name] * (1 + margin) + floor
        summary = f"{name}: {shown(new[name])} against {shown(old[name])}, limit {shown(limit)}"
        return GateCheck(
            name, "failed" if new[name] > limit else "passed", summary, baseline=old[name], value=new[name], limit=limit
        )

    checks = (
        check(
            "latency", margins.latency_margin + sum(drift.latency_ms for drift in noise), format_ms, why_skipped=unlike
        ),
        check(
            "compute", margins.latency_margin + sum(drift.compute_ms for drift in noise), format_ms, why_skipped=unlike
        ),
        check("engine error", margins.error_margin, "{:.3g}".format, _ERROR_FLOOR),
        check("graph error", margins.error_margin, "{:.3g}".format, _ERROR_FLOOR),
        check("engine size", margins.size_margin, format_size),
    )
    facts = GateFacts(str(spec.baseline.folder), checks)
    if worse := "; ".join(result.summary for result in checks if result.status == "failed"):
        fix = "undo the change, widen a gate.* margin, or take a new baseline."
        return StageResult(Step("failed", facts, worse), error=GateError(f"worse than the baseline. {worse}.", fix))
    return StageResult(Step("passed", facts))


def _timing_difference(new: GateTiming | None, old: GateTiming | None) -> str:
    if new is None or old is None:
        return ""
    pairs: dict[str, list[object]] = {
        "GPUs": [new.gpu, old.gpu],
        "shapes": [new.shapes, old.shapes],
        "benchmark.transfers": [new.transfers, old.transfers],
    }
    return next((f"the {what} differ ({a}, against {b})" for what, (a, b) in pairs.items() if a != b), "")
