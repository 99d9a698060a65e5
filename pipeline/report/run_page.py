"""Writes one run's report.html."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from pipeline.core.record.folder import REPORT
from pipeline.core.record.pictures import read_gallery
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import part_folders
from pipeline.report import budget_plot, markup, part_rows
from pipeline.report.advice import from_run, layers, rules
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.roofline.engine_layers import slowest_first, total_ms
from pipeline.trt.roofline.kernel_names import shortened
from pipeline.trt.roofline.peaks import peaks


def with_advice(folder: Path, record: RunRecord) -> tuple[RunRecord, Evidence]:
    """Returns the record with its advice and the overview of its layers, and the evidence that they rest on.

    The rules are about one engine, so a model in several parts has the advice of each part.
    """
    evidence = from_run.read(folder, record)
    if record.layout is None:
        return replace(record, profile=layers.overview(evidence), advice=tuple(rules.advise(evidence))), evidence
    advice = [
        replace(finding, title=f"Part '{name}': {finding.title}")
        for name, part in record.parts.items()
        for finding in part.advice or ()
    ]
    return replace(record, advice=tuple(sorted(advice, key=lambda finding: -(finding.at_stake_ms or 0)))), evidence


def write(path: Path, folder: Path, record: RunRecord, evidence: Evidence) -> None:
    """Writes the page.

    The advice and the overview of the layers are the record's, so that the page and run.json agree.
    """
    slowest = slowest_first(evidence.layers)
    markup.write_page(
        path,
        "run.html",
        record=record,
        evidence=evidence,
        gallery=read_gallery(folder),
        layers=slowest,
        layers_ms=total_ms(slowest),
        budget_plot=budget_plot,
        part_rows=part_rows,
        part_links=_part_links(path, folder, record),
        shortened=shortened,
        peaks=peaks(evidence.gpu),
    )


def _part_links(page: Path, folder: Path, record: RunRecord) -> dict[str, str]:
    """Returns the address of each part's own page, relative to this one where it can be."""
    links = {}
    for name, part_folder in part_folders(folder, record).items():
        try:
            links[name] = quote(Path(os.path.relpath(part_folder / REPORT, page.parent)).as_posix())
        except ValueError:  # it is on another Windows drive
            links[name] = (part_folder / REPORT).as_uri()
    return links
