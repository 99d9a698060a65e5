"""Sums up the parts' records as the build and the tuning of the whole model."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from pipeline.config.parts import with_part_overrides
from pipeline.config.resolved import Config, overrides_between
from pipeline.config.settings import Settings
from pipeline.core import system
from pipeline.core.overrides import Overrides
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.parts import ON_CPU
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.tuning import TuningFacts
from pipeline.parts.multipart_model import BuiltParts

MIXED = "mixed"  # the precision of a model whose engines differ in it


def build(records: Mapping[str, RunRecord], settings: Settings) -> StageResult[BuildFacts]:
    """Returns the whole model's build step, which passes if that of every engine did."""
    steps = [record.build for record in records.values() if record.build.reason != ON_CPU]
    skipped = next((Skip(step.reason, step.wants_gpu) for step in steps if step.status == "skipped"), None)
    engines = [step.facts for step in steps if step.facts]
    if skipped and len(engines) < len(steps):
        return StageResult(skipped.step())
    working = [engine for engine in engines if engine.flops] or engines  # one that only picks tokens does not count
    precisions = {engine.precision for engine in working} or {settings.precision}
    gpu_flops = sum(engine.flops or 0 for engine in engines)
    all_flops = sum(record.build.facts.flops or 0 for record in records.values() if record.build.facts)
    flops_by_precision: Counter[str] = Counter()
    for engine in engines:
        for name, share in (engine.multiply_adds or {}).items():
            flops_by_precision[name] += round(share * (engine.flops or 0))
    are_built = all(engine.engine for engine in engines)
    facts = BuildFacts(
        precision=precisions.pop() if len(precisions) == 1 else MIXED,
        onnx=None,
        engine=None,
        reused=bool(engines) and all(engine.reused for engine in engines),
        flops=all_flops,
        multiply_adds={name: flops / gpu_flops for name, flops in sorted(flops_by_precision.items()) if flops},
        gpu_share=gpu_flops / all_flops if all_flops else None,
        engine_bytes=sum(engine.engine_bytes or 0 for engine in engines) if are_built else None,
        build_s=sum(engine.build_s or 0 for engine in engines) if are_built else None,
    )
    return StageResult(skipped.step(facts) if skipped else Step("passed", facts))


def tuning(
    records: Mapping[str, RunRecord], built: BuiltParts, config: Config, folder: Path
) -> StageResult[TuningFacts]:
    """Returns the whole model's tuning step, with a config that gives every part its tuned settings."""
    steps = {name: record.tuning for name, record in records.items() if record.tuning}
    tuned = {name: step.facts for name, step in steps.items() if step.facts}
    skip = next((Skip(step.reason, step.wants_gpu) for step in steps.values()), Skip("no part is an engine"))
    if not tuned:
        return StageResult(skip.step())
    changes = {
        name: overrides_between(part.first_settings, dataclasses.replace(part.settings, tune=part.first_settings.tune))
        for name, part in built.items()
        if part.settings and part.first_settings
    }
    entries = with_part_overrides(config.values.get("model", {}).get("parts"), changes)
    facts = TuningFacts(
        objective=config.settings.tuning.objective,
        speedup=_speedup(tuned),
        changes={key: value for name, part in tuned.items() for key, value in _of_part(name, part.changes).items()},
        command=f"python -m pipeline --config-dir {system.shell_quote(str(folder / 'conf'))} +experiment=tuned",
        finished=all(part.finished for part in tuned.values()),
        trials=tuple(
            replace(trial, changes=_of_part(name, trial.changes))
            for name, part in tuned.items()
            for trial in part.trials
        ),
    )
    saved = {
        "conf/experiment/tuned.yaml": config.changed({"tune": False, "model.parts": entries or None})
        .as_experiment()
        .encode()
    }
    is_timed = any(step.status == "passed" for step in steps.values())
    return StageResult(Step("passed", facts) if is_timed else skip.step(facts), files=saved)


def _of_part(name: str, changes: Overrides) -> Overrides:
    return {f"model.parts.{name}.{key}": value for key, value in changes.items()}


def _speedup(tuned: Mapping[str, TuningFacts]) -> float | None:
    """Returns how much faster one call of each engine has become, from the plain builds' times in the trials."""
    before_ms = after_ms = 0.0
    for part in tuned.values():
        plain_ms = next(
            (trial.latency_ms * trial.speedup for trial in part.trials if trial.latency_ms and trial.speedup), 0.0
        )
        before_ms, after_ms = before_ms + plain_ms, after_ms + plain_ms / (part.speedup or 1)
    return before_ms / after_ms if after_ms else None
