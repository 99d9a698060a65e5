"""Describes the parts of a model, for the terminal and the page."""

from __future__ import annotations

from typing import NamedTuple

from pipeline.core.record.parts import ON_CPU
from pipeline.core.record.run import RunRecord
from pipeline.core.units import format_size
from pipeline.report import headline


class PartRow(NamedTuple):
    """Holds what is shown of one part."""

    name: str
    record: RunRecord
    is_engine: bool
    runs_on: str  # an engine's precision, or onnxruntime
    share: float | None  # of the model's multiply-adds
    time_ms: float | None  # within a call of the chain, or else alone


def rows(record: RunRecord) -> list[PartRow]:
    """Returns a row for each part whose job has ended, in the order in which they run."""
    all_flops = record.build.facts.flops if record.build.facts else None
    in_chain_ms = (record.benchmark.facts and record.benchmark.facts.parts_ms) or {}
    listed = []
    for name, part in record.parts.items():
        is_engine, flops = part.build.reason != ON_CPU, part.build.facts.flops if part.build.facts else None
        alone_ms = part.benchmark.facts.latency_ms.median if part.benchmark.facts and not in_chain_ms else None
        listed.append(
            PartRow(
                name=name,
                record=part,
                is_engine=is_engine,
                runs_on=f"{headline.precision(part)} engine" if is_engine else "onnxruntime",
                share=flops / all_flops if all_flops and flops is not None else None,
                time_ms=in_chain_ms.get(name, alone_ms),
            )
        )
    return listed


def failed_part(record: RunRecord) -> str | None:
    """Returns the name of the part whose own job failed, if one did."""
    return next((name for name, part in record.parts.items() if part.status == "failed"), None)


def has_engines(record: RunRecord) -> bool:
    """Tells whether any part is an engine."""
    return any(row.is_engine for row in rows(record))


def engines(record: RunRecord) -> str:
    """Counts the engines in words, as in `2 fp16 engines`."""
    number, precision = sum(row.is_engine for row in rows(record)), headline.precision(record)
    kind = "" if precision in ("native", "mixed") else f"{precision} "
    return f"{number} {kind}{'engine' if number == 1 else 'engines'}"


def share_on_gpu(record: RunRecord) -> str | None:
    """Says what share of the work the engines do. A share is never rounded up to all of it."""
    if record.build.facts is None or (share := record.build.facts.gpu_share) is None:
        return None
    return f"{'100%' if share == 1 else f'{min(share, 0.999):.1%}'} of the multiply-adds are on the GPU"


def how_built(part: RunRecord) -> str:
    """Says in a few words what became of a part's engine."""
    build = part.build.facts
    if not (build and build.engine):
        return "" if part.build.reason == ON_CPU else "not built"
    how = "reused" if build.reused else f"built in {build.build_s or 0:.1f} s"
    repaired = sum(len(repair.nodes) for repair in build.repairs or ())
    repairs = f", {repaired} {'node' if repaired == 1 else 'nodes'} repaired" if repaired else ""
    return f"{format_size(build.engine_bytes or 0)}, {how}{repairs}"


def build_lines(record: RunRecord) -> list[str]:
    """Returns the lines of the whole model's build stage: the totals, and then one for each part."""
    assert record.build.facts
    listed = rows(record)
    on_cpu = sum(not row.is_engine for row in listed)
    size = format_size(record.build.facts.engine_bytes or 0)
    total = f"{engines(record)}, {size}" if has_engines(record) else "no engine"
    total += f", and {on_cpu} {'part' if on_cpu == 1 else 'parts'} on onnxruntime" if on_cpu else ""
    return [
        "; ".join(filter(None, (total, share_on_gpu(record)))),
        *(f"  {row.name}: {', '.join(filter(None, (row.runs_on, how_built(row.record))))}" for row in listed),
    ]
