"""Describes what a run was, and how it ended, in the words that the terminal, the pages and the summaries share."""

from __future__ import annotations

from pipeline.core.record.run import RunRecord
from pipeline.core.record.verify import Check


def model(record: RunRecord) -> str:
    """Returns the model's name, or else what the config asked for."""
    if source := record.parse.facts:
        return f"{source.model} (untrained)" if source.untrained else source.model
    if record.export and record.export.facts and record.export.facts.figures:
        return record.export.facts.figures.model.name
    asked = record.config.get("model")  # a config that was refused can have any form
    sources = map(asked.get, ("onnx", "checkpoint", "module", "generator")) if isinstance(asked, dict) else ()
    parts = asked.get("parts") if isinstance(asked, dict) else None
    return str(next(filter(None, sources), "+".join(map(str, parts)) if isinstance(parts, dict) else "run"))


def precision(record: RunRecord) -> str:
    """Returns the precision that was built, or else the one that was asked for."""
    return record.build.facts.precision if record.build.facts else str(record.config.get("precision") or "native")


def title(record: RunRecord) -> str:
    """Returns the model's name and the precision."""
    return f"{model(record)}, {precision(record)}"


def host(record: RunRecord) -> str:
    """Returns the host's GPU, TensorRT and operating system."""
    environment = record.environment
    tensorrt = environment.tensorrt and f"{environment.backend} {environment.tensorrt}"
    gpu = (
        environment.gpu.name if environment.gpu else environment.backend and "no GPU"
    )  # with no back end, none was looked for
    return ", ".join(filter(None, (gpu, tensorrt, environment.os)))


def deciding_check(record: RunRecord) -> tuple[str, Check] | None:
    """Returns the engine's check where it ran, and otherwise the graph's."""
    verify = record.verify.facts
    checks = (("engine", verify.engine), ("graph", verify.graph)) if verify else ()
    return next((pair for pair in checks if pair[1].status != "skipped"), None)


def export_state(record: RunRecord) -> str | None:
    """Returns what became of the export: written, replaced, current, skipped or failed; None if there is none."""
    if not record.export:
        return None
    was = record.export.facts.was if record.export.facts else None
    if record.export.status == "passed":
        return "replaced" if was == "stale" else "written"
    return "current" if was == "current" else record.export.status


def outcome(record: RunRecord) -> str:
    """Returns the run's status, except that a run passes only if it checked its engine."""
    check = deciding_check(record)
    if record.status != "passed" or (check and check[0] == "engine"):
        return record.status
    return "current" if export_state(record) == "current" else "unverified"


def outcome_words(record: RunRecord) -> str:
    """Returns the run's outcome as a phrase."""
    if outcome(record) == "current":
        return "passed, with nothing to do"
    if outcome(record) == "unverified":
        return f"passed, but {'the engine was not' if deciding_check(record) else 'nothing was'} verified"
    return record.status
