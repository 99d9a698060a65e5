"""Handles an engine that builds and then has no kernel for the GPU, in the way that a refused node is handled.

TensorRT-RTX compiles its kernels when an engine is loaded, so that is when it finds that it lacks one. It names a
fusion and not a node, so the node is found by bisection, with trial engines that are loaded and run.
"""

from __future__ import annotations

import logging
import re

import onnx_ir as ir

from pipeline.build import engine_cache, stored_fixes
from pipeline.build.build_stage import BuildResult
from pipeline.build.engine_cache import EngineSpec
from pipeline.build.stored_fixes import PrecisionFix
from pipeline.core.errors import GraphRefusedError, PipelineError
from pipeline.core.record.build import Workaround
from pipeline.core.record.stage_result import failed
from pipeline.core.record.verify import VerifyFacts
from pipeline.core.trials import TrialLimit
from pipeline.graph.edit import all_nodes
from pipeline.graph.files.normalize import load_normalized
from pipeline.graph.lowering import bisection
from pipeline.graph.lowering.rule import operator_of
from pipeline.graph.lowering.rules import LOWERING_RULES
from pipeline.runtime import remote
from pipeline.sources import pixel_inputs
from pipeline.verify.evaluation import Attempt, Proposal, problem_with
from pipeline.verify.repair import precision_fixes
from pipeline.verify.repair.build_failures import OutOfTrialsError
from pipeline.verify.repair.locate import upstream
from pipeline.verify.verify_stage import VerifyResult

log = logging.getLogger(__name__)
_FUSION_STEPS = 12  # how far before the node that ends a fusion its first node may lie
_NOT_THE_GRAPH = re.compile(r"out of memory|OutOfMemory|allocat", re.IGNORECASE)


def search(attempt: Attempt, built: BuildResult, verified: VerifyResult) -> Proposal[VerifyFacts]:
    """Proposes the nodes to lower so that the engine loads, or ends the step with an error that names the node."""
    error, engine_spec, context, limit = verified.error, built.engine_spec, attempt.context, attempt.repair_limit()
    assert error
    lacks_kernel = "could not create an execution context" in error.message and not _NOT_THE_GRAPH.search(error.message)
    if not (lacks_kernel and engine_spec and context.host.gpu and limit.enabled and "build" in attempt.settings.stages):
        return Proposal(verified.step, error=error)
    gpu = context.host.gpu.name
    failure = (*engine_spec.as_failure(context.host), gpu)
    if (fix := stored_fixes.recall(context.store, failure)) is None:
        try:
            node = _first_without_kernel(attempt, engine_spec, limit)
        except OutOfTrialsError:
            error = type(error)(error.message, f"raise {limit.reached} to find the node; or {error.fix}")
            node = None
        if node is None:
            return Proposal(failed(error, verified.step.facts), error=error)
        fix = _lowering_that_helps(attempt, node, error.message, limit)
        if fix.nodes:
            stored_fixes.remember(context.store, failure, fix)
    if not (fix.nodes and attempt.settings.lowering.enabled):
        offer = "try another precision" if attempt.settings.lowering.enabled else "set lowering.enabled=true"
        refusal = GraphRefusedError(
            f"TensorRT has no kernel on the {gpu} for {fix.op} '{fix.node}', or for its fusion with the nodes "
            f"before it: {error.message}",
            f"{offer}, or use another release of TensorRT.",
            [fix.node],
        )
        return Proposal(failed(refusal, verified.step.facts), error=refusal)
    context.note(f"TensorRT had no kernel on the {gpu} for {fix.op} '{fix.node}', so such nodes are lowered.")
    return Proposal(
        verified.step, precision_fixes.with_fix(attempt.settings, fix), Workaround("lowering", fix.node, fix.op, gpu)
    )


def _first_without_kernel(attempt: Attempt, engine_spec: EngineSpec, limit: TrialLimit) -> ir.Node | None:
    """Finds the node of the built graph with which it stops loading. None if the host is at fault, and not a node."""
    context, case = attempt.context.quiet(), attempt.samples.cases[0]
    feeds = pixel_inputs.paired_feeds(attempt.samples.source, case.feeds, case.frames)[1]

    def loads(model: ir.Model) -> bool:
        if not limit.start_trial():
            raise OutOfTrialsError
        context.progress("looking for the node that has no kernel", 0, None)
        try:
            with engine_cache.trial(engine_spec, model, context) as plan, context.gpu_alone():
                context.child.call(remote.load, context.target(gpu=True), plan, None)
                context.child.call(remote.run, plan, feeds)
                context.child.call(remote.unload, plan)
        except PipelineError as failure:
            log.info("A trial of %d nodes does not load: %s", len(model.graph), failure.message)
            context.child.close()
            return False
        return True

    model = load_normalized(engine_spec.graph.readable(context))
    node = bisection.first_failing(model, loads)
    return None if node is model.graph[0] else node  # no trial has loaded then


def _lowering_that_helps(attempt: Attempt, failing_node: ir.Node, failure: str, limit: TrialLimit) -> PrecisionFix:
    """Tries to lower each operator near the failing node, nearest first. The fix has no nodes if none of that helps."""
    source_nodes = list(all_nodes(attempt.samples.source.graph().graph))
    names = {node.name for node in source_nodes}
    near = [node for node in upstream(failing_node, _FUSION_STEPS) if node.name in names] or [failing_node]
    tried = set()
    for node in near if attempt.settings.lowering.enabled else ():
        if (operator := operator_of(node)) in tried or not any(
            operator in rule.replacements for rule in LOWERING_RULES
        ):
            continue
        tried.add(operator)
        if not limit.start_trial():
            break
        # A model repeats its blocks, so every node of the operator goes at once.
        alike = tuple(str(other.name) for other in source_nodes if operator_of(other) == operator)
        fix = PrecisionFix(precision_fixes.LOWER, alike, failure, str(node.name), node.op_type)
        if (problem := problem_with(attempt, precision_fixes.with_fix(attempt.settings, fix))) is None:
            return fix
        log.info("Lowering each %s does not help: %s", operator, problem)
    return PrecisionFix(precision_fixes.LOWER, (), failure, str(near[0].name), near[0].op_type)
