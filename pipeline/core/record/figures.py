"""Reduces a run's record to what the gate compares."""

from __future__ import annotations

from pipeline.core import files
from pipeline.core.record.gate import GateFigures, GateTiming, ModelIdentity
from pipeline.core.record.run import RunRecord
from pipeline.core.record.run_memory import memory_of


def identity_of(record: RunRecord) -> ModelIdentity | None:
    """Returns what identifies the run's model, or None if it was not parsed."""
    if (parsed := record.parse.facts) is None:
        return None
    model, inputs = record.config.get("model") or {}, [tensor.name for tensor in parsed.inputs]
    structure = [
        [(tensor.name, tensor.dtype) for tensor in (*parsed.inputs, *parsed.outputs)],
        parsed.nodes,
        parsed.parameters,
    ]
    return ModelIdentity(
        name=parsed.model,
        named=bool(model.get("name")),
        sha256=parsed.sha256,
        place=files.fingerprint(parsed.source),
        inputs=tuple(inputs),
        structure=files.fingerprint(structure) if parsed.parameters else None,
    )


def figures_of(record: RunRecord) -> GateFigures | None:
    """Returns the figures that the gate compares, or None for a run that has no engine.

    One whose export was current has the figures of the run that made it.
    """
    if record.export and record.export.facts and record.export.facts.figures:
        return record.export.facts.figures
    built, verified, timed = record.build.facts, record.verify.facts, record.benchmark.facts
    if (model := identity_of(record)) is None or built is None or built.engine_bytes is None:
        return None
    gpu = record.environment.gpu.model if record.environment.gpu else None
    return GateFigures(
        model=model,
        engine_bytes=built.engine_bytes,
        engine_error=verified.engine.rms_error if verified else None,
        graph_error=verified.graph.rms_error if verified else None,
        timing=GateTiming(
            latency_ms=timed.latency_ms.median,
            compute_ms=timed.compute_ms.median,
            noise=timed.noise,
            gpu=gpu,
            shapes=timed.shapes,
            transfers=timed.method.transfers,
        )
        if timed
        else None,
        memory=memory_of(record),
    )
