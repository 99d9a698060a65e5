"""Writes one run's report.html."""

from __future__ import annotations

from pathlib import Path

from pipeline.core.record.pictures import read_gallery
from pipeline.core.record.run import RunRecord
from pipeline.report import markup
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.roofline.engine_layers import slowest_first, total_ms
from pipeline.trt.roofline.kernel_names import shortened
from pipeline.trt.roofline.peaks import peaks


def write(path: Path, folder: Path, record: RunRecord, evidence: Evidence) -> None:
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
