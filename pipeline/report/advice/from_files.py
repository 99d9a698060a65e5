"""Collects evidence from the files that a user names: run folders, and trtexec's logs and exports."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.record.benchmark import CurvePoint
from pipeline.core.record.run import RunRecord
from pipeline.core.record.stored import RECORD, part_folders, read_run
from pipeline.report.advice import from_run, layers
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.trtexec import exports, log


def gather(paths: Sequence[Path]) -> list[Evidence]:
    """Reads the files, and returns the evidence about each engine that they describe."""
    runs: list[Evidence] = []
    trtexec_runs: list[Evidence] = []
    has_log = False
    for path in paths:
        if path.is_dir() or path.name == RECORD:
            runs += _of_run(path if path.is_dir() else path.parent, read_run(path))
            continue
        evidence, is_json = Evidence(label=str(path)), exports.is_json(path)
        read = exports.read if is_json else log.read
        read(path, evidence)
        if evidence == Evidence(label=str(path)):
            raise InputError(
                f"'{path}' has nothing from TensorRT or trtexec that can be read.",
                "give trtexec's whole output (trtexec ... > log.txt 2>&1), one of its JSON exports, or a run folder.",
            )
        # Each timed log is an engine of its own. Exports, and logs that only add layer times, complete the last one.
        if trtexec_runs and (
            is_json
            or not has_log
            or (not (evidence.times_ms and trtexec_runs[-1].times_ms) and _same_engine(trtexec_runs[-1], evidence))
        ):
            read(path, trtexec_runs[-1])
        else:
            trtexec_runs.append(evidence)
        has_log |= not is_json
    for evidence in trtexec_runs:
        layers.join(evidence)
    _share_batch_curve(trtexec_runs)
    return runs + trtexec_runs


def _of_run(folder: Path, record: RunRecord) -> list[Evidence]:
    """Returns the evidence about each engine of a run, after any failure of a whole model that is no part's."""
    parts = [from_run.read(path, record.parts[name]) for name, path in part_folders(folder, record).items()]
    if parts and (record.error is None or any(evidence.failures for evidence in parts)):
        return parts
    return [from_run.read(folder, record), *parts]


def _same_engine(first: Evidence, second: Evidence) -> bool:
    """Tells whether nothing that both logs state differs, and at most one of them holds a build."""
    pairs = ((first.gpu.name, second.gpu.name), (first.tensorrt, second.tensorrt))
    return (
        all(not a or not b or a == b for a, b in pairs)
        and not (first.build_s and second.build_s)
        and not first.failures
        and bool(second.layer_ms or second.times_ms)
    )


def _share_batch_curve(logs: list[Evidence]) -> None:
    """Gives each log a batch curve, if all are of one model on one GPU at several batch sizes."""
    setups = {
        str(
            (
                log_evidence.model,
                log_evidence.gpu.name,
                log_evidence.precision,
                [shape[1:] for shape in log_evidence.shapes.values()],
            )
        )
        for log_evidence in logs
    }
    points = {
        log_evidence.batch: log_evidence.times_ms["compute"]
        for log_evidence in logs
        if log_evidence.batch and log_evidence.times_ms.get("compute")
    }
    if len(setups) == 1 and len(points) > 1:
        curve = [CurvePoint(size, ms, 1000 * size / ms) for size, ms in sorted(points.items())]
        for log_evidence in logs:
            log_evidence.batch_curve = curve
