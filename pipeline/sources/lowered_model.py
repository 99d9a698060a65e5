"""Stores the graph in which the nodes that TensorRT refuses, or is known to get wrong, are replaced."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.config.lowering import LoweringSettings
from pipeline.core.errors import InputError
from pipeline.core.record.parse import LoweredNode
from pipeline.core.signature import shapes
from pipeline.job_context import JobContext
from pipeline.sources import known_faults
from pipeline.sources.inspection import ParserIdentity
from pipeline.sources.source_model import OnnxFile, SourceModel

_FILE = "model.onnx"


@dataclass(frozen=True)
class LoweredSpec:
    source: SourceModel
    settings: LoweringSettings
    parser: ParserIdentity | None


@dataclass(frozen=True)
class LoweringChanges:
    nodes: tuple[LoweredNode, ...]
    shape_tensors: tuple[str, ...]


def get_or_create(spec: LoweredSpec, context: JobContext) -> tuple[OnnxFile, LoweringChanges]:
    """Return the lowered graph and what changed. Raises GraphRefusedError for what cannot be lowered."""
    stored = keys.get_or_create(
        context.store, "lowered", spec, LoweringChanges, lambda folder: _lower(spec, folder, context)
    )
    for avoided in known_faults.by_fault(stored.value.nodes):
        context.note(known_faults.describe(avoided))
    return OnnxFile(stored.entry.digest, stored.entry.folder / _FILE, None), stored.value


def _lower(spec: LoweredSpec, folder: Path, context: JobContext) -> LoweringChanges:
    import onnx_ir as ir

    from pipeline.graph import faults, lowering
    from pipeline.graph.edit import all_nodes
    from pipeline.graph.files import load
    from pipeline.graph.precision.quantize import check_importable
    from pipeline.sources import refusals
    from pipeline.trt.parser import ParserResult, Refusal

    source, answers = spec.source, [ParserResult((), tuple(spec.source.shape_tensors))]

    model, points, named = source.graph(), shapes.all_corners(source.profiles), spec.settings.nodes
    names_before = {node.name for node in all_nodes(model.graph)}

    backend, version = (spec.parser.backend.name, spec.parser.backend.version) if spec.parser else ("", "")
    possible = faults.before_conversion(faults.affecting(backend, version, spec.settings.assume_fixed))

    def refused(model: ir.Model) -> list[str]:
        context.progress("lowering what TensorRT refuses", 0, None)
        answers.append(refusals.ask(model, context) if spec.parser else answers[0])
        return [refusal.node for refusal in answers[-1].refusals]

    if spec.settings.enabled:
        # Ifs that shapes decide come in families, and a builder that dies on one is best spared them all.
        dies_on_if = any(node.op_type == "If" and node.name in named for node in all_nodes(model.graph))
        folded = lowering.fold_branches(model, points, source.shape_tensors) if dies_on_if else ()
        done = lowering.lower(model, points, source.shape_tensors, refused, named=named, faults=possible)
        done = dataclasses.replace(done, lowered=(*folded, *done.lowered))
    else:
        known_faults.refuse_matches(model, possible)
        refused(model)
        done = lowering.LoweringResult(model, (), ())
    check_importable(done.model)
    known_faults.refuse_remaining(done.remaining)
    if done.remaining or answers[-1].refusals:
        listed, saw_all = refusals.list_all(done.model, answers[-1], context)
        reasons = {refusal.node: refusal.reason for refusal in listed}
        unlowered = [
            Refusal(
                refusal.node,
                refusal.op,
                refusal.reason or reasons.get(refusal.refused_as, "the build fails on it; the log says how"),
            )
            for refusal in done.remaining
        ]
        further = [
            refusal for refusal in listed if refusal.node not in {refusal.refused_as for refusal in done.remaining}
        ]
        if spec.settings.enabled and (names := {refusal.node for refusal in further if refusal.node}):
            later = lowering.lower(done.model, points, source.shape_tensors, lambda model: (), named=names).remaining
            unlowered += [
                Refusal(refusal.node, refusal.op, refusal.reason or reasons.get(refusal.refused_as, ""))
                for refusal in later
            ]
            further = [refusal for refusal in further if not refusal.node]
        switches = [name for refusal in done.remaining for name in refusal.switches]
        raise refusals.explain(source.graph(), unlowered + further, saw_all, switches, context)
    # A node can also go because its reader was replaced, as a NonZero goes with its ScatterND.
    gone = names_before.difference(node.name for node in all_nodes(done.model.graph))
    replaced = {change.node for change in done.lowered} | set(map(str, gone))
    for name in (name for name in spec.settings.nodes if not any(name.startswith(node) for node in replaced)):
        fix = "check the names in lowering.nodes." if spec.settings.enabled else "set lowering.enabled=true."
        raise InputError(f"lowering.nodes: '{name}' was not lowered.", fix)
    load.save(done.model, folder / _FILE)
    return LoweringChanges(tuple(LoweredNode(**vars(change)) for change in done.lowered), answers[-1].shape_tensors)
