"""Finds the node to lower when a build fails on the graph, or those that TensorRT takes only in fp32."""

from __future__ import annotations

import dataclasses
import logging
import re

import onnx_ir as ir

from pipeline.build import conversion, engine_cache, stored_fixes
from pipeline.build.build_stage import BuildResult
from pipeline.build.engine_cache import EngineSpec
from pipeline.build.stored_fixes import PrecisionFix
from pipeline.core import system
from pipeline.core.errors import GraphRefusedError, InputError, PipelineError, UnbuildableError
from pipeline.core.overrides import override
from pipeline.core.process import ChildCrashedError, ChildTimeoutError
from pipeline.core.record.build import BuildFacts
from pipeline.core.trials import TrialLimit
from pipeline.graph.edit import all_nodes
from pipeline.graph.execution import cpu
from pipeline.graph.lowering import bisection
from pipeline.graph.precision.retype import own_type
from pipeline.sources import pixel_inputs
from pipeline.verify.evaluation import Attempt, Proposal
from pipeline.verify.repair import locate, precision_fixes

log = logging.getLogger(__name__)
LOWER = "lowering.nodes"


def search(attempt: Attempt, built: BuildResult) -> Proposal[BuildFacts]:
    error, order, store = built.error, built.order, attempt.context.store
    assert error and order
    limit = attempt.repair_limit()
    if not (isinstance(error, GraphRefusedError | UnbuildableError | ChildCrashedError) and limit.enabled):
        return Proposal(built.step, error=error)
    failure = order.as_failure(attempt.context.host)
    if (remedy := stored_fixes.recall(store, failure)) is None:
        try:
            outcome = _Trials(attempt, order, limit).find(error)
        except (ChildTimeoutError, OutOfTrialsError):
            limit.in_time()  # records the setting, if it was the search's time that ran out
            setting = limit.reached or "builder.timeout_s"
            outcome = type(error)(error.message, f"raise {setting} to find the node; or {error.fix}")
        if isinstance(outcome, PipelineError):
            return Proposal(built.step, error=outcome)
        remedy = stored_fixes.remember(store, failure, outcome)
    if remedy.setting == LOWER:
        if attempt.settings.lowering.enabled and remedy.node not in attempt.settings.lowering.nodes:
            return Proposal(built.step, precision_fixes.overrides(attempt, remedy))
        message = f"TensorRT cannot build {remedy.op} '{remedy.node}': {remedy.failure}"
        return Proposal(built.step, error=GraphRefusedError(message, _ways_out(attempt)))
    if precision_fixes.may_apply(attempt):
        return precision_fixes.propose(attempt, built.step, remedy)
    kept, saved = precision_fixes.describe(attempt, remedy)
    return Proposal(
        built.step, error=UnbuildableError(error.message, f"it builds {precision_fixes.advice(kept)}"), files=saved
    )


def _ways_out(attempt: Attempt) -> str:
    """Word the fix for a node that does not build and has no lowering."""
    offers = [] if attempt.settings.lowering.enabled else ["set lowering.enabled=true"]
    if switches := [tensor.name for tensor in attempt.samples.source.info.inputs if tensor.picks_branch]:
        paste = system.shell_quote(override("model.constants", dict.fromkeys(switches, "VALUE")))
        offers.append(f"if it is in a branch that you do not use, add {paste}")
    return f"{'; or '.join([*offers, 'export the model without it'])}."


class OutOfTrialsError(Exception):
    """Ends a search from inside a trial, when the limit allows no more."""


class _Trials:
    def __init__(self, attempt: Attempt, order: EngineSpec, limit: TrialLimit) -> None:
        self._context, self._order, self._limit = attempt.context.quiet(), order, limit
        self._source, self._samples = order.graph.spec.base.source, attempt.samples

    def find(self, error: PipelineError) -> PrecisionFix | PipelineError:
        """Find a remedy, or else return the error, with a better fix if there is one."""
        if self._builds_as_saved(model := self._source.graph()):
            return self._find_pins(error)
        # A node that onnxruntime stops at too is not at fault, and no other graph in its place would build.
        stopped = self._on_the_cpu(model) if isinstance(error, UnbuildableError) else None
        if stopped and re.search(rf"\s{re.escape(stopped.node)}[:\s]", error.message):
            return self._misfit(stopped)
        if isinstance(error, ChildCrashedError) and not self._builds_as_saved(bisection.nothing_of(model)):
            return error  # the fault is the host's or the library's
        node = bisection.first_failing(model, self._builds_as_saved)
        if stopped and stopped.node == node.name:
            return self._misfit(stopped)
        return PrecisionFix(LOWER, (str(node.name),), error.message, str(node.name), node.op_type)

    def _on_the_cpu(self, model: ir.Model) -> cpu.NodeFailedError | None:
        try:
            with cpu.open_model(model) as run:
                for case in self._samples.cases:
                    run(pixel_inputs.paired_feeds(self._source, case.feeds, case.frames)[0])
        except InputError as error:
            return error if isinstance(error, cpu.NodeFailedError) else None
        return None

    @staticmethod
    def _misfit(stopped: cpu.NodeFailedError) -> InputError:
        return InputError(
            f"the model does not work at these shapes: TensorRT and onnxruntime both stop at {stopped.op} "
            f"'{stopped.node}'. onnxruntime says: {stopped.reason}",
            "change shapes= or model.profiles. A size may have to be the one that the model was exported with, a "
            "multiple of its stride, or a sum of others, as in `dims: {total: past + tokens}`.",
        )

    def _find_pins(self, error: PipelineError) -> PrecisionFix | PipelineError:
        graph = self._order.graph
        # A failure to quantize is the back end's, whichever the nodes.
        if self._order.precision not in ("fp16", "bf16") or graph.prepared.conversion.constants is None:
            return error
        names = [str(node.name) for node in all_nodes(graph.spec.base.model().graph) if own_type(node)]
        suspects = sorted(names, key=lambda name: name not in error.message)
        if not self._builds_with(suspects):
            return error
        if kept := precision_fixes.worth_it(locate.fewest_passing(suspects, self._builds_with, self._limit), suspects):
            return PrecisionFix(precision_fixes.FP32, tuple(kept), error.message)
        return type(error)(error.message, f"it builds with precision=tf32. Otherwise: {error.fix}")

    def _builds_with(self, names: list[str]) -> bool:
        self._context.progress(f"trying to build with {len(names)} nodes in fp32", 0, None)
        model, _ = conversion.convert(
            precision_fixes.pinned(self._order.graph.spec, precision_fixes.FP32, names), self._context
        )
        return self._builds(self._order, model)

    def _builds_as_saved(self, model: ir.Model) -> bool:
        if not self._limit.start_trial():
            raise OutOfTrialsError
        self._context.progress("looking for the node that does not build", 0, None)
        return self._builds(dataclasses.replace(self._order, profiles=self._source.profiles), model)

    def _builds(self, order: EngineSpec, model: ir.Model) -> bool:
        options, seconds_left = order.options, self._limit.seconds_left
        if seconds_left is not None:
            options = dataclasses.replace(options, timeout_s=max(1.0, seconds_left))
        try:
            with engine_cache.trial(dataclasses.replace(order, options=options), model, self._context):
                return True
        except ChildTimeoutError:
            raise
        except PipelineError as failure:
            log.info("A trial of %d nodes does not build: %s", len(model.graph), failure.message)
            return False
