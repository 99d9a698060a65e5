"""Writes a sweep's summary.json and summary.csv, which have a row for each job."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from pipeline.core import files
from pipeline.core.record import sweep
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import read_run
from pipeline.core.record.verify import Check
from pipeline.report import headline, steps


class SummaryRow(TypedDict):
    """Holds one job's row of the summary."""

    job: int
    settings: str
    model: str | None
    untrained: bool | None
    precision: str
    status: str
    exit_code: int
    parse: str
    build: str
    verify: str
    benchmark: str
    reused: bool | None
    engine_bytes: int | None
    build_s: float | None
    checked: str | None
    max_error: float | None
    rms_error: float | None
    gpu: str | None
    batch: int | None
    latency_ms: float | None
    compute_ms: float | None
    samples_per_s: float | None
    engine: str | None
    error: str | None
    fix: str | None
    folder: str
    overrides: list[str]
    outcome: str  # the status, or unverified, or current
    result: str | None  # of the check, in the terms of the model's task
    caveats: str | None  # why a pass proves little
    agreement: float | None
    score_name: str | None  # the first of the user's own measures
    score: float | None
    source_score: float | None
    gate: str | None
    lowered_nodes: int
    repaired_nodes: int
    export: str | None  # current, written, replaced, skipped or failed
    export_folder: str | None


def row(record: RunRecord, job: int, folder: str = "", overrides: Sequence[str] = (), settings: str = "") -> SummaryRow:
    """Returns the summary's row for a run."""
    source, build, timed = record.parse.facts, record.build.facts, record.benchmark.facts
    checked, check = headline.deciding_check(record) or (None, None)
    score = check.scores[0] if check and check.scores else None
    return SummaryRow(
        job=job,
        settings=settings,
        model=source.model if source else None,
        untrained=source.untrained if source else None,
        precision=headline.precision(record),
        status=record.status,
        exit_code=record.exit_code,
        parse=record.parse.status,
        build=record.build.status,
        verify=record.verify.status,
        benchmark=record.benchmark.status,
        reused=build.reused if build else None,
        engine_bytes=build.engine_bytes if build else None,
        build_s=build.build_s if build else None,
        checked=checked,
        max_error=check.max_error if check else None,
        rms_error=check.rms_error if check else None,
        gpu=record.environment.gpu.name if record.environment.gpu else None,
        batch=timed.batch if timed else None,
        latency_ms=timed.latency_ms.median if timed else None,
        compute_ms=timed.compute_ms.median if timed else None,
        samples_per_s=timed.samples_per_s if timed else None,
        engine=build.engine if build else None,
        error=record.error.message if record.error else None,
        fix=record.error.fix if record.error else None,
        folder=folder,
        overrides=list(overrides),
        outcome=headline.outcome(record),
        result=_result(record, check),
        caveats="; ".join(check.caveats) if check and check.caveats else None,
        agreement=check.agreement if check else None,
        score_name=score.name if score else None,
        score=score.found if score else None,
        source_score=score.source if score else None,
        gate=record.gate.status if record.gate else None,
        lowered_nodes=len(source.lowered) if source else 0,
        repaired_nodes=sum(len(repair.nodes) for repair in build.repairs or ()) if build else 0,
        export=headline.export_state(record),
        export_folder=record.export.facts.folder if record.export and record.export.facts else None,
    )


def _result(record: RunRecord, check: Check | None) -> str | None:
    """Returns a run's result in words.

    A check can fail with every answer kept, so there the reason is the result.
    """
    checks = (record.verify.facts.engine, record.verify.facts.graph) if record.verify.facts else ()
    failed = next((each_check.reason for each_check in checks if each_check.status == "failed"), None)
    return failed or (steps.describe_result(check) if check else None)


def write(root: Path, jobs: Sequence[tuple[int, Path, list[str]]]) -> list[SummaryRow]:
    """Writes both files into the sweep's folder, and returns the rows."""
    common = set.intersection(*(set(overrides) for _, _, overrides in jobs)) if len(jobs) > 1 else set()
    rows = []
    for number, folder, overrides in jobs:
        differing = " ".join(override for override in overrides if override not in common)
        rows.append(row(read_run(folder), number, Path(os.path.relpath(folder, root)).as_posix(), overrides, differing))
    files.write_json(root / sweep.SUMMARY, {"format": sweep.FORMAT, "jobs": rows})
    table = io.StringIO()
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in job_row.items()} for job_row in rows)
    bom = "" if table.getvalue().isascii() else "\ufeff"  # Excel needs it to see UTF-8
    files.write_text(root / "summary.csv", bom + table.getvalue())
    return rows


def job_folders(root: Path) -> list[Path]:
    """Returns the folders of a sweep's jobs, or nothing for any other folder."""
    return [root / job.folder for job in sweep.jobs_of(root)] if sweep.is_sweep(root) else []


def _cell(value: object) -> object:
    """Returns a value for the CSV file, with a quote before any text that a spreadsheet would run as a formula."""
    value = " ".join(value) if isinstance(value, list) else value
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
