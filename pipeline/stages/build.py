"""Build: prepare the graph, then take its engine from the store or have TensorRT make it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.errors import InputError
from pipeline.graph import shapes
from pipeline.graph.shapes import Profile, Span
from pipeline.stages import graphs, targets
from pipeline.stages.graphs import Graph
from pipeline.stages.job import NOT_SELECTED, Job, Result, skipped
from pipeline.stages.source import Source
from pipeline.store import plans, timing_caches
from pipeline.store.shelf import Entry


@dataclass(frozen=True)
class Built:
    graph: Graph | None  # None for a plan from another tool
    plan: Path | None
    plan_sha256: str = ""
    entry: Entry | None = None
    cannot_run: dict[str, Any] | None = None  # the `skipped` record for whatever would run the engine


def run(job: Job, source: Source) -> tuple[Built, Result]:
    if plan := job.settings.engine:
        cannot_run = skipped(job.host.no_gpu, wants_gpu=True) if job.host.no_gpu else None
        facts = {"engine": plan, "engine_bytes": plan.stat().st_size, "engine_sha256": files.sha256_of(plan)}
        facts |= {"onnx": None, "reused": False, "precision": job.settings.precision}
        return Built(None, plan, str(facts["engine_sha256"]), None, cannot_run), Result(
            skipped("engine= supplied the plan") | facts
        )
    if set(job.settings.stages) == {"parse"}:
        return Built(None, None), Result(skipped(NOT_SELECTED))

    options = targets.effective_options(job, graphs.effective_precision(job, source))
    graph = graphs.obtain(job, source, unread="verify" not in job.settings.stages and not job.settings.tune)
    costs = graphs.costs(job, source, graph, source.opt)
    files.write_json(job.folder / "costs.json", costs, compact=True)
    facts = {"onnx": graph.path, "precision": job.settings.precision, "engine": None, "reused": False}
    facts |= {"flops": costs["flops"], "multiply_adds": costs["shares"], **graph.facts}
    if not job.is_rtx and job.host.gpu is None:
        outcome = skipped(f"classic TensorRT cannot build with {job.host.no_gpu}", wants_gpu=True)
        return Built(graph, None, cannot_run=outcome), Result(outcome | facts)

    profiles = engine_profiles(job, source)
    recipe = targets.recipe(job, options, graph.digest, " | ".join(map(_describe, profiles)))
    info = source.info
    family = files.fingerprint([[item.name for item in info.inputs], [item.name for item in info.outputs]])
    key = plans.plan_key(family, recipe)
    about = {
        "model": source.name,
        "source": source.digest,
        "structure": [info.nodes, info.parameters],
        "precision": job.settings.precision,
        "rewrites": list(job.settings.tuning.rewrites),
    }

    def make(folder: Path) -> dict[str, Any]:
        from pipeline.stages import compile_plan

        facts["miss"] = plans.explain_miss(job.store, family, about | recipe)
        made = compile_plan.build_with_caches(
            job, compile_plan.request(job, options, graphs.obtain(job, source).path, folder / plans.PLAN, profiles)
        )
        facts["timing_cache"] = made.pop("timing_cache")
        return {"recipe": recipe, "about": about, "graph_key": graph.key, **made}

    selected = "build" in job.settings.stages
    entry, reused = job.store.obtain("plans", key, make) if selected else (job.store.get("plans", key), True)
    if entry is None:
        miss = plans.explain_miss(job.store, family, about | recipe)
        reason = f"build is {NOT_SELECTED}, and the store lacks this engine ({miss})"
        if job.host.gpu:
            raise InputError(f"there is no engine to run: {reason}.", "add build to stages=, or check engines_dir=.")
        return Built(graph, None, cannot_run=skipped(f"{job.host.no_gpu}", wants_gpu=True)), Result(
            skipped(reason) | facts
        )
    _note_caches(job)
    stored = entry.manifest["files"][plans.PLAN]
    facts |= {
        "engine": entry.folder / plans.PLAN,
        "engine_bytes": stored["size"],
        "engine_sha256": stored["sha256"],
        "reused": reused,
        "built_on": {name: entry.manifest[name] for name in ("host", "os", "created")},
        "build_s": entry.data["build_s"],
        "recipe": recipe,
        "profiles": profiles,
        "rewrites": about["rewrites"],
        "warnings": entry.data["warnings"],
    }
    problem = targets.cannot_run_here(job, options)
    built = Built(
        graph, entry.folder / plans.PLAN, stored["sha256"], entry, skipped(problem, wants_gpu=True) if problem else None
    )
    return built, Result(({"status": "passed"} if selected else skipped(NOT_SELECTED)) | facts)


def _note_caches(job: Job) -> None:
    location = job.settings.timing_cache
    if job.is_rtx and location and timing_caches.is_file(location):
        job.note(
            f"a timing cache has no effect on TensorRT-RTX, so '{location}' is not touched. "
            f"Runtime caches, which do its job there, go in '{timing_caches.folder_of(location).root}'."
        )


def _describe(profile: Profile) -> str:
    corners = [shapes.describe(shapes.corner(profile, which)) for which in shapes.CORNERS]
    return " .. ".join(corners if len(set(corners)) > 1 else corners[:1])


def engine_profiles(job: Job, source: Source) -> tuple[Profile, ...]:
    def convert(profile: Profile) -> Profile:
        points = [graphs.engine_point(job, source, shapes.corner(profile, which)) for which in shapes.CORNERS]
        return {name: Span(*(point[name] for point in points)) for name in profile}

    return tuple(map(convert, source.profiles))
