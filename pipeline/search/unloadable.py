"""Handles an engine that builds and then has no kernel for the GPU, in the way that a refused node is handled.

TensorRT-RTX compiles its kernels when an engine is loaded, so that is when it finds that it lacks one. It names a
fusion and not a node, so the node is found by bisection, with trial engines that are loaded and run.
"""

from __future__ import annotations

import logging
import re

import onnx_ir as ir

from pipeline.artifacts import engine, pixels, remedies
from pipeline.artifacts.engine import EngineSpec
from pipeline.artifacts.remedies import Remedy
from pipeline.checks.locate import upstream
from pipeline.core.errors import GraphRefusedError, PipelineError
from pipeline.core.trials import TrialLimit
from pipeline.graph.edit import all_nodes
from pipeline.graph.lowering import bisection
from pipeline.graph.lowering.kinds import KINDS
from pipeline.graph.lowering.rule import operator_of
from pipeline.graph.normalize import load_normalized
from pipeline.record.build import Workaround
from pipeline.record.verify import VerifyFacts
from pipeline.search import pins
from pipeline.search.attempt import Attempt, Proposal
from pipeline.search.unbuildable import LOWER, OutOfTrialsError
from pipeline.stages.build import Built
from pipeline.stages.result import failed
from pipeline.stages.verify import Verified
from pipeline.trt import remote

log = logging.getLogger(__name__)
_FUSION_STEPS = 12  # how far before the node that ends a fusion its first node may lie
_NOT_THE_GRAPH = re.compile(r"out of memory|OutOfMemory|allocat", re.IGNORECASE)


def search(attempt: Attempt, built: Built, verified: Verified) -> Proposal[VerifyFacts]:
    """Propose the nodes to lower so that the engine loads, or end the step with an error that names the node."""
    error, order, context, limit = verified.error, built.order, attempt.context, attempt.repair_limit()
    assert error
    lacks_kernel = "could not create an execution context" in error.message and not _NOT_THE_GRAPH.search(error.message)
    if not (lacks_kernel and order and context.host.gpu and limit.enabled and "build" in attempt.settings.stages):
        return Proposal(verified.step, error=error)
    gpu = context.host.gpu.name
    failure = (*order.as_failure(context.host), gpu)
    if (remedy := remedies.recall(context.store, failure)) is None:
        try:
            node = _first_without_kernel(attempt, order, limit)
        except OutOfTrialsError:
            error = type(error)(error.message, f"raise {limit.reached} to find the node; or {error.fix}")
            node = None
        if node is None:
            return Proposal(failed(error, verified.step.facts), error=error)
        remedy = _lowering_that_helps(attempt, node, error.message, limit)
        if remedy.nodes:
            remedies.remember(context.store, failure, remedy)
    if not (remedy.nodes and attempt.settings.lowering.enabled):
        offer = "try another precision" if attempt.settings.lowering.enabled else "set lowering.enabled=true"
        refusal = GraphRefusedError(
            f"TensorRT has no kernel on the {gpu} for {remedy.op} '{remedy.node}', or for its fusion with the nodes "
            f"before it: {error.message}",
            f"{offer}, or use another release of TensorRT.",
        )
        return Proposal(failed(refusal, verified.step.facts), error=refusal)
    context.note(f"TensorRT had no kernel on the {gpu} for {remedy.op} '{remedy.node}', so such nodes are lowered.")
    return Proposal(verified.step, pins.overrides(attempt, remedy), Workaround("lowering", remedy.node, remedy.op, gpu))


def _first_without_kernel(attempt: Attempt, order: EngineSpec, limit: TrialLimit) -> ir.Node | None:
    """Find the node of the built graph with which it stops loading. None if the host is at fault, and not a node."""
    context, case = attempt.context.quiet(), attempt.samples.cases[0]
    feeds = pixels.paired_feeds(attempt.samples.source, case.feeds, case.frames)[1]

    def loads(model: ir.Model) -> bool:
        if not limit.start_trial():
            raise OutOfTrialsError
        context.progress("looking for the node that has no kernel", 0, None)
        try:
            with engine.trial(order, model, context) as plan, context.gpu_alone():
                context.child.call(remote.load, context.target(gpu=True), plan, None)
                context.child.call(remote.run, plan, feeds)
                context.child.call(remote.unload, plan)
        except PipelineError as failure:
            log.info("A trial of %d nodes does not load: %s", len(model.graph), failure.message)
            context.child.close()
            return False
        return True

    model = load_normalized(order.graph.readable(context))
    node = bisection.first_failing(model, loads)
    return None if node is model.graph[0] else node  # no trial has loaded then


def _lowering_that_helps(attempt: Attempt, culprit: ir.Node, failure: str, limit: TrialLimit) -> Remedy:
    """Try to lower each operator near the culprit, nearest first. The remedy has no nodes if none of that helps."""
    own = list(all_nodes(attempt.samples.source.graph().graph))
    names = {node.name for node in own}
    near = [node for node in upstream(culprit, _FUSION_STEPS) if node.name in names] or [culprit]
    tried = set()
    for node in near if attempt.settings.lowering.enabled else ():
        if (operator := operator_of(node)) in tried or not any(operator in kind.rules for kind in KINDS):
            continue
        tried.add(operator)
        if not limit.start_trial():
            break
        # A model repeats its blocks, so every node of the operator goes at once.
        alike = tuple(str(other.name) for other in own if operator_of(other) == operator)
        remedy = Remedy(LOWER, alike, failure, str(node.name), node.op_type)
        try:
            trial = attempt.trial(pins.overrides(attempt, remedy)).parsed_again()
            problem = trial.problem(trial.build())
        except PipelineError as error:
            problem = error.message
        if problem is None:
            return remedy
        log.info("Lowering each %s does not help: %s", operator, problem)
    return Remedy(LOWER, (), failure, str(near[0].name), near[0].op_type)
