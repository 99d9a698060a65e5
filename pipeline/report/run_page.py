"""Writes one run's report.html."""

from __future__ import annotations

from pathlib import Path

from pipeline.advice.evidence import Evidence, slowest_first, total_ms
from pipeline.advice.kernel_names import shortened
from pipeline.advice.peaks import peaks
from pipeline.record.pictures import read_gallery
from pipeline.record.run import Record
from pipeline.report import markup


def write(path: Path, folder: Path, record: Record, evidence: Evidence) -> None:
    """Writes the page.

    The advice and the overview of the layers are the record's, so that the page and run.json agree.
    """
    layers = slowest_first(evidence.layers)
    markup.write_page(
        path,
        "run.html",
        record=record,
        evidence=evidence,
        gallery=read_gallery(folder),
        layers=layers,
        layers_ms=total_ms(layers),
        shortened=shortened,
        peaks=peaks(evidence.gpu),
    )
