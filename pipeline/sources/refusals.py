"""Asks TensorRT's parser about a graph, and words what it will not take. Importing this loads onnx."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core import files, system
from pipeline.core.errors import GraphRefusedError
from pipeline.core.overrides import override
from pipeline.core.process import ChildCrashedError
from pipeline.core.units import MIB
from pipeline.graph.edit import all_nodes
from pipeline.graph.files import load
from pipeline.graph.interface import cutting
from pipeline.graph.lowering import classic
from pipeline.graph.lowering.rules.no_replacement import DEPENDS_ON_DATA
from pipeline.job_context import JobContext
from pipeline.trt import parser
from pipeline.trt.parser import Refusal

_MOST_ROUNDS = 25
_MOST_OFFERED = 16


def ask(model: ir.Model, context: JobContext) -> parser.ParserResult:
    with files.scratch_folder() as folder:
        load.save(model, folder / "model.onnx", inline_limit_bytes=64 * MIB)  # the parser copies inline weights
        try:
            return context.child.call(parser.check, context.target(gpu=False), folder / "model.onnx")
        except ChildCrashedError as error:
            return parser.ParserResult((Refusal("", "", f"the parser crashed: {error.message}"),), ())


def list_all(model: ir.Model, first: parser.ParserResult, context: JobContext) -> tuple[list[Refusal], bool]:
    """List every refusal, and say if that is all.

    The parser stops at many, so those are cut out and it is asked again.
    """
    model, parsed = model.clone(), first
    listed: list[Refusal] = []
    for _ in range(_MOST_ROUNDS):
        fresh = [refusal for refusal in parsed.refusals if refusal not in listed and (refusal.node or not listed)]
        # An operator that is missing is missing for every node, which spares a round for each.
        lacking = {refusal.node for refusal in fresh if refusal.reason == parser.NOT_IMPLEMENTED}
        kinds = {node.op_identifier() for node in all_nodes(model.graph) if node.name in lacking}
        alike = (node for node in all_nodes(model.graph) if node.op_identifier() in kinds and node.name not in lacking)
        fresh += [Refusal(str(node.name), node.op_type, parser.NOT_IMPLEMENTED) for node in alike]
        listed += fresh
        if not fresh or not cutting.cut_out(model, {refusal.node for refusal in fresh}):
            break
        parsed = ask(model, context)
    return listed, not parsed.refusals


def explain(
    model: ir.Model, refusals: Sequence[Refusal], saw_all: bool, switches: list[str], context: JobContext
) -> GraphRefusedError:
    """Word the error for refused nodes, by their names in `model`. `switches` decide whether they run."""
    domains = {node.name: node.domain for node in all_nodes(model.graph)}

    def with_verdict(refusal: Refusal) -> Refusal:
        if not refusal.op or context.host.can.data_dependent_shapes:  # which only classic TensorRT has
            return refusal
        lacking = refusal.reason in (parser.NOT_IMPLEMENTED, DEPENDS_ON_DATA)
        verdict = classic.verdict(refusal.op, domains.get(refusal.node, ""), lacking=lacking)
        return Refusal(refusal.node, refusal.op, f"{re.sub(r'[.:]$', '', refusal.reason)}; {verdict}")

    error = parser.refused(context.host.backend.name, list(map(with_verdict, refusals)), saw_all=saw_all)
    nodes = [refusal.node for refusal in refusals if refusal.node]
    if switches:
        paste = system.shell_quote(override("model.constants", dict.fromkeys(switches, "VALUE")))
        fix = f"they are in a branch that an input picks, so fix that input to the value you use: add {paste}."
        return GraphRefusedError(error.message, fix, nodes)
    if 0 < len(cut := cutting.cut_before(model, nodes)) <= _MOST_OFFERED:
        paste = system.shell_quote(override("model.outputs", cut))
        fix = f"add {paste} to build all before them; the run then saves the rest as ONNX. Otherwise: {error.fix}"
        return GraphRefusedError(error.message, fix, nodes)
    return GraphRefusedError(error.message, error.fix, nodes)
