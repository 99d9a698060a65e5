"""Stores the graph in which the nodes that TensorRT refuses, or is known to get wrong, are replaced."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.artifacts import keys, safe_forms
from pipeline.artifacts.context import Context
from pipeline.artifacts.inspection import Parser
from pipeline.artifacts.source import OnnxFile, Source
from pipeline.config.lowering import Lowering
from pipeline.core.errors import InputError
from pipeline.record.parse import LoweredNode
from pipeline.signature import shapes

_FILE = "model.onnx"


@dataclass(frozen=True)
class LoweredSpec:
    source: Source
    settings: Lowering
    parser: Parser | None


@dataclass(frozen=True)
class Changes:
    nodes: tuple[LoweredNode, ...]
    shape_tensors: tuple[str, ...]


def obtain(spec: LoweredSpec, context: Context) -> tuple[OnnxFile, Changes]:
    """Return the lowered graph and what changed. Raises GraphRefusedError for what cannot be lowered."""
    stored = keys.obtain(context.store, "lowered", spec, Changes, lambda folder: _lower(spec, folder, context))
    for avoided in safe_forms.by_fault(stored.value.nodes):
        context.note(safe_forms.describe(avoided))
    return OnnxFile(stored.entry.digest, stored.entry.folder / _FILE, None), stored.value


def _lower(spec: LoweredSpec, folder: Path, context: Context) -> Changes:
    import onnx_ir as ir

    from pipeline.artifacts import refusals
    from pipeline.graph import faults, load, lowering
    from pipeline.graph.edit import all_nodes
    from pipeline.graph.precision.quantize import check_importable
    from pipeline.trt.parser import Parsed, Refusal

    source, answers = spec.source, [Parsed((), tuple(spec.source.shape_tensors))]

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
        safe_forms.refuse_matches(model, possible)
        refused(model)
        done = lowering.Outcome(model, (), ())
    check_importable(done.model)
    safe_forms.refuse_remaining(done.remaining)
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
    return Changes(tuple(LoweredNode(**vars(change)) for change in done.lowered), answers[-1].shape_tensors)
