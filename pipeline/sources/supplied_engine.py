"""Reads what `engine=` names: a plain plan, an export's folder, or a plan behind Ultralytics' header."""

from __future__ import annotations

import shutil
from pathlib import Path

from pipeline.cache.entries import Store
from pipeline.cache.plans import PLAN, UNCROWDED_PLAN, PlanFile
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.export_manifest import MANIFEST, read_manifest
from pipeline.core.record.run import RunRecord
from pipeline.trt import plan_file


def check_exportable(record: RunRecord) -> None:
    """Refuses to export a plan from `engine=` unless something shows that it is this model's engine.

    Either it was run and matched the model, or it is an export, whose checksums the run compared with the model's.
    """
    engine, build = record.config.get("engine"), record.build.facts
    if not engine or not (build and build.engine) or record.verify.status != "skipped":
        return
    if not (files.match_case(files.user_path(engine)) / MANIFEST).is_file():
        raise InputError(
            f"'{engine}' cannot be exported, since it was not shown to be this model's: {record.verify.reason}.",
            "run the verify stage on a GPU that can load it, or leave out engine= to build one from the model.",
        )


def plan_of(engine: Path, store: Store) -> Path:
    """Returns the plan file for `engine=`. A plan behind Ultralytics' header is first copied into the store."""
    if engine.is_dir() and not (engine / MANIFEST).is_file():
        raise InputError(
            f"engine= names the folder '{engine}', which has no {MANIFEST}.", "give a plan file or an export."
        )
    path = engine / read_manifest(engine).runtime.plan if engine.is_dir() else engine
    if not (offset := plan_file.plan_offset(path)):
        return path

    def make(folder: Path) -> dict[str, str]:
        with path.open("rb") as source, (folder / PLAN).open("wb") as plan:
            source.seek(offset)
            shutil.copyfileobj(source, plan)
        return {"model": path.name}

    return store.get_or_create("sources", files.fingerprint([PLAN, files.sha256_of(path)]), make)[0].folder / PLAN


def uncrowded_plan_of(plan: Path) -> PlanFile | None:
    """Returns the engine for uncrowded frames that `open_engine` would run beside an export's plan."""
    if plan.name != PLAN or not (plan.parent / MANIFEST).is_file():
        return None
    if UNCROWDED_PLAN not in read_manifest(plan.parent).files:
        return None
    return PlanFile(path := plan.parent / UNCROWDED_PLAN, files.sha256_of(path))
