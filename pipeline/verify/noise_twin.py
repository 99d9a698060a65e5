"""Checks an engine that draws random numbers, through a twin that is built alike and has the reference's noise.

The shipped engine is run too. Its outputs that no noise reaches are compared as they are, and the others must have
the twin's shapes and be finite where the twin's are.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.build import tensorrt_build
from pipeline.build.engine_cache import EngineSpec
from pipeline.cache import keys, plans
from pipeline.cache.plans import PlanFile
from pipeline.core import files
from pipeline.core.record.build import EngineCacheKey
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext


@dataclass(frozen=True)
class _TwinSpec:
    shipped: EngineCacheKey


@dataclass(frozen=True)
class _TwinFacts:
    noisy_outputs: tuple[str, ...]


@dataclass(frozen=True)
class NoiseTwin:
    """Holds the engine with fixed noise, and names the outputs that the noise reaches."""

    plan: PlanFile
    noisy_outputs: tuple[str, ...]

    def to_compare(self, shipped: Arrays, fixed: Arrays, *, same_shapes: bool) -> Arrays:
        """Returns the outputs to compare with the reference, from those of the shipped engine and of the twin.

        A noisy output that is visibly wrong in the shipped engine is passed on, so that the check fails on it.
        `same_shapes` is false for a back end on which noise may decide a size.
        """

        def is_sound(name: str) -> bool:
            if shipped[name].shape != fixed[name].shape:
                return not same_shapes
            return bool(np.isfinite(shipped[name]).all() or not np.isfinite(fixed[name]).all())

        return shipped | {name: fixed[name] for name in self.noisy_outputs if is_sound(name)}


def get_or_create(spec: EngineSpec | None, context: JobContext) -> NoiseTwin | None:
    """Returns the twin of an engine, from the store or by building it. None means that the engine draws no noise."""
    if spec is None or not spec.graph.source.info.draws_noise:
        return None
    stored = keys.get_or_create(
        context.store,
        "twins",
        _TwinSpec(spec.recipe(context.host)),
        _TwinFacts,
        lambda folder: _build(spec, folder / plans.PLAN, context),
    )
    plan = PlanFile(stored.entry.folder / plans.PLAN, stored.entry.manifest["files"][plans.PLAN]["sha256"])
    return NoiseTwin(plan, stored.value.noisy_outputs)


def _build(spec: EngineSpec, plan: Path, context: JobContext) -> _TwinFacts:
    from pipeline.graph import edit, noise
    from pipeline.graph.files import load, normalize

    model = normalize.load_normalized(spec.graph.readable(context))
    with files.scratch_folder() as folder:
        load.save(noise.with_fixed_noise(model), graph := folder / "model.onnx")
        tensorrt_build.build(spec.request(graph, plan), context)
    names = [str(value.name) for value in model.graph.outputs]
    return _TwinFacts(tuple(name for name in names if noise.draws_noise(edit.expose(model, [name]))))
