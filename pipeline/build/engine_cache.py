"""Takes an engine from the store, or has TensorRT build it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from pipeline.build import stored_fixes, tensorrt_build
from pipeline.build.graph_spec import GraphSpec
from pipeline.build.prepared_graph import FILE, PreparedGraph
from pipeline.cache import plans
from pipeline.cache.entries import StoreEntry
from pipeline.config.builder import BuilderSettings
from pipeline.config.effects import Effect, effect_of
from pipeline.core import files
from pipeline.core.errors import UnbuildableError
from pipeline.core.record.build import EngineCacheKey, TimingCacheUse
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Profile
from pipeline.job_context import JobContext
from pipeline.trt import builder, targets
from pipeline.trt.environment import Host

if TYPE_CHECKING:
    import onnx_ir as ir

_IN_THE_RECIPE_BY_EFFECT = ("platform", "plugins", "opt_profile")


@dataclass(frozen=True)
class EngineSpec:
    graph: PreparedGraph
    options: BuilderSettings  # as this back end honours them
    profiles: tuple[Profile, ...]
    workspace_bytes: int | None
    precision: str
    strict: bool  # about misses in the timing cache

    def recipe(self, host: Host) -> EngineCacheKey:
        """Describe the engine for its key. Engines take minutes to build, so this stays the same between releases."""
        fields = {
            name: value
            for name, value in vars(self.options).items()
            if value != getattr(BuilderSettings, name)
            and effect_of(f"builder.{name}") is Effect.ENGINE
            and name not in _IN_THE_RECIPE_BY_EFFECT
        }
        fields.update(targets.tied_to(self.options, host), has_parser_plugins=self.options.version_compatible)
        return EngineCacheKey(
            host.backend.name,
            host.backend.version,
            self.graph.digest,
            " | ".join(map(_describe, self.profiles)),
            self.precision != "fp32",
            self.workspace_bytes,
            tuple(map(files.sha256_of, self.options.plugins)) or None,
            **fields,
        )

    def as_failure(self, host: Host) -> tuple[EngineCacheKey, GraphSpec]:
        """Return all that decides whether this build fails, and what cures it."""
        return self.recipe(host), self.graph.spec

    def request(self, graph: Path, plan: Path) -> builder.BuildRequest:
        tf32 = self.precision != "fp32"
        return builder.BuildRequest(
            graph, plan, self.profiles, self.options, self.workspace_bytes, tf32, strict=self.strict
        )


def _describe(profile: Profile) -> str:
    corners = [shapes.describe(shapes.corner(profile, which)) for which in shapes.CORNERS]
    return " .. ".join(corners if len(set(corners)) > 1 else corners[:1])


@dataclass(frozen=True)
class ModelSummary:
    """Holds what explains a miss, beside the recipe."""

    model: str
    source: str
    structure: tuple[int, int]
    precision: str
    rewrites: tuple[str, ...]


@dataclass(frozen=True)
class EngineMetadata:
    recipe: EngineCacheKey
    about: ModelSummary
    graph_key: str
    build_s: float
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class CacheLookup:
    entry: StoreEntry | None
    miss: str | None = None  # why the store lacked it
    timing_cache: TimingCacheUse | None = None

    @property
    def made(self) -> EngineMetadata:
        assert self.entry
        return msgspec.convert(self.entry.data, EngineMetadata)


def get_or_create(spec: EngineSpec, context: JobContext, *, may_build: bool) -> CacheLookup:
    store, base, recipe = context.store, spec.graph.spec.base, spec.recipe(context.host)
    source, info = base.source, base.source.info
    about = ModelSummary(source.name, source.file.digest, (info.nodes, info.parameters), spec.precision, base.rewrites)
    family = files.fingerprint([[tensor.name for tensor in info.inputs], [tensor.name for tensor in info.outputs]])
    key, lookup = plans.plan_key(family, files.plain(recipe)), CacheLookup(None)

    def miss() -> str:
        return plans.explain_miss(store, family, files.plain(about) | files.plain(recipe))

    def make(folder: Path) -> dict[str, object]:
        nonlocal lookup
        if known := stored_fixes.recall(store, spec.as_failure(context.host)):
            raise UnbuildableError(known.failure, "set neither verify.repair_trials nor verify.repair_budget_s to 0.")
        reason = miss()
        report, cache = tensorrt_build.build(spec.request(spec.graph.readable(context), folder / plans.PLAN), context)
        lookup = CacheLookup(None, reason, cache)
        return files.plain(EngineMetadata(recipe, about, spec.graph.digest, report.seconds, tuple(report.warnings)))

    if may_build:
        entry, _ = store.get_or_create("plans", key, make)
        return dataclasses.replace(lookup, entry=entry)
    return CacheLookup(stored) if (stored := store.get("plans", key)) else CacheLookup(None, miss())


@contextlib.contextmanager
def trial(spec: EngineSpec, model: ir.Model, context: JobContext) -> Iterator[Path]:
    """Build an engine like this one but of another graph, for a search to look at. It is not stored."""
    from pipeline.graph.files import load

    with files.scratch_folder() as folder:
        load.save(model, folder / FILE)
        tensorrt_build.build(spec.request(folder / FILE, folder / plans.PLAN), context)
        yield folder / plans.PLAN
