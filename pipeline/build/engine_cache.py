"""Takes an engine from the store, or has TensorRT build it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.build import stored_fixes, tensorrt_build
from pipeline.build.graph_spec import GraphSpec
from pipeline.build.prepared_graph import FILE, PreparedGraph
from pipeline.cache import keys, plans
from pipeline.cache.entries import StoreEntry
from pipeline.config.builder import BuilderSettings
from pipeline.core import files
from pipeline.core.record.build import EngineCacheKey, TimingCacheUse
from pipeline.core.signature.shapes import Profile
from pipeline.job_context import JobContext
from pipeline.trt import builder, targets
from pipeline.trt.environment import Host

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class EngineSpec:
    """Holds everything that TensorRT needs to build an engine."""

    graph: PreparedGraph
    options: BuilderSettings  # as this back end honours them
    profiles: tuple[Profile, ...]
    workspace_bytes: int | None
    precision: str
    strict: bool  # about misses in the timing cache

    def recipe(self, host: Host) -> EngineCacheKey:
        """Returns what the engine's key is derived from."""
        return keys.engine_recipe(
            self.graph.digest,
            self.profiles,
            self.options,
            backend=host.backend.name,
            version=host.backend.version,
            tf32=self.precision != "fp32",
            workspace_bytes=self.workspace_bytes,
            tied_to=targets.tied_to(self.options, host),
        )

    def as_failure(self, host: Host) -> tuple[EngineCacheKey, GraphSpec]:
        """Returns all that decides whether this build fails, and what cures it."""
        return self.recipe(host), self.graph.spec

    def request(self, graph: Path, plan: Path) -> builder.BuildRequest:
        """Returns the request to TensorRT's process to build the graph at one path into a plan at the other."""
        tf32 = self.precision != "fp32"
        return builder.BuildRequest(
            graph, plan, self.profiles, self.options, self.workspace_bytes, tf32=tf32, strict=self.strict
        )


@dataclass(frozen=True)
class CacheLookup:
    """Holds an engine's entry in the store, or the reason why there is none."""

    entry: StoreEntry | None
    miss: str | None = None  # why the store lacked it
    timing_cache: TimingCacheUse | None = None
    known_failure: str | None = None  # TensorRT's error, if this very build failed before and was not tried again


def get_or_create(spec: EngineSpec, context: JobContext, *, may_build: bool) -> CacheLookup:
    """Returns the stored engine. With `may_build` a missing one is built, unless its build is known to fail."""
    store, source, recipe = context.store, spec.graph.source, spec.recipe(context.host)
    family = keys.engine_family(source.info)
    key = keys.engine_key(family, recipe)
    if entry := store.get("plans", key):
        return CacheLookup(entry)
    if may_build and (fix := stored_fixes.recall(store, spec.as_failure(context.host))):
        return CacheLookup(None, known_failure=fix.failure)
    structure, rewrites = (source.info.nodes, source.info.parameters), spec.graph.spec.base.changes
    summary = plans.ModelSummary(source.name, source.file.digest, structure, spec.precision, rewrites)

    def explain_miss() -> str:
        return plans.explain_miss(store, family, files.plain(summary) | files.plain(recipe))

    if not may_build:
        return CacheLookup(None, explain_miss())
    miss, timing_cache = None, None  # they stay so if another process builds it while this one waits

    def build(folder: Path) -> dict[str, object]:
        nonlocal miss, timing_cache
        miss, request = explain_miss(), spec.request(spec.graph.readable(context), folder / plans.PLAN)
        report, timing_cache = tensorrt_build.build(request, context)
        metadata = plans.EngineMetadata(recipe, summary, spec.graph.digest, report.seconds, tuple(report.warnings))
        return files.plain(metadata)

    entry, _ = store.get_or_create("plans", key, build)
    return CacheLookup(entry, miss, timing_cache)


@contextlib.contextmanager
def trial(spec: EngineSpec, model: ir.Model, context: JobContext) -> Iterator[Path]:
    """Builds an engine like this one but of another graph, for a search to look at. It is not stored."""
    from pipeline.graph.files import load

    with files.scratch_folder() as folder:
        load.save(model, folder / FILE)
        tensorrt_build.build(spec.request(folder / FILE, folder / plans.PLAN), context)
        yield folder / plans.PLAN
