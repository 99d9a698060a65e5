"""Finds the node to lower when a build fails on the graph, or those that TensorRT takes only in fp32."""

from __future__ import annotations

import dataclasses
import logging
import re

import onnx_ir as ir

from pipeline.build import engine_cache, stored_fixes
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
from pipeline.verify.repair import locate, precision_fixes, trial_runner

log = logging.getLogger(__name__)


def search(attempt: Attempt, built: BuildResult) -> Proposal[BuildFacts]:
    """Proposes settings with which the engine builds, or ends the build step with an error that names the node."""
    error, engine_spec, store = built.error, built.engine_spec, attempt.context.store
    assert error and engine_spec
    limit = attempt.repair_limit()
    if not (isinstance(error, GraphRefusedError | UnbuildableError | ChildCrashedError) and limit.enabled):
        return Proposal(built.step, error=error)
    failure = engine_spec.as_failure(attempt.context.host)
    if (fix := stored_fixes.recall(store, failure)) is None:
        try:
            outcome = _BuildTrials(attempt, built, limit).find(error)
        except (ChildTimeoutError, OutOfTrialsError):
            limit.in_time()  # records the setting, if it was the search's time that ran out
            setting = limit.reached or "builder.timeout_s"
            outcome = type(error)(error.message, f"raise {setting} to find the node; or {error.fix}")
        if isinstance(outcome, PipelineError):
            return Proposal(built.step, error=outcome)
        fix = stored_fixes.remember(store, failure, outcome)
    if fix.setting == precision_fixes.LOWER:
        if attempt.settings.lowering.enabled and fix.node not in attempt.settings.lowering.nodes:
            return Proposal(built.step, precision_fixes.with_fix(attempt.settings, fix))
        message = f"TensorRT cannot build {fix.op} '{fix.node}': {fix.failure}"
        return Proposal(built.step, error=GraphRefusedError(message, _fix_for_unbuildable_node(attempt), [fix.node]))
    if precision_fixes.may_apply(attempt):
        return precision_fixes.propose(attempt, built.step, fix)
    kept, saved = precision_fixes.describe(attempt, fix)
    return Proposal(
        built.step, error=UnbuildableError(error.message, f"it builds {precision_fixes.advice(kept)}"), files=saved
    )


def _fix_for_unbuildable_node(attempt: Attempt) -> str:
    """Words the fix for a node that does not build and has no lowering."""
    offers = [] if attempt.settings.lowering.enabled else ["set lowering.enabled=true"]
    if switches := [tensor.name for tensor in attempt.samples.source.info.inputs if tensor.picks_branch]:
        paste = system.shell_quote(override("model.constants", dict.fromkeys(switches, "VALUE")))
        offers.append(f"if it is in a branch that you do not use, add {paste}")
    return f"{'; or '.join([*offers, 'export the model without it'])}."


class OutOfTrialsError(Exception):
    """Ends a search from inside a trial, when the limit allows no more."""


class _BuildTrials:
    """Builds parts and variants of a graph that does not build."""

    def __init__(self, attempt: Attempt, built: BuildResult, limit: TrialLimit) -> None:
        assert built.engine_spec
        self._attempt, self._built, self._engine_spec, self._limit = attempt, built, built.engine_spec, limit
        self._context, self._source = attempt.context.quiet(), attempt.samples.source

    def find(self, error: PipelineError) -> PrecisionFix | PipelineError:
        """Finds the nodes to change, or else returns the error, with better advice if there is any."""
        if self._builds_as_saved(model := self._source.graph()):
            return self._find_pins(error)
        # A node that onnxruntime stops at too is not at fault, and no other graph in its place would build.
        stopped = self._on_the_cpu(model) if isinstance(error, UnbuildableError) else None
        if stopped and re.search(rf"\s{re.escape(stopped.node)}[:\s]", error.message):
            return self._shapes_error(stopped)
        if isinstance(error, ChildCrashedError) and not self._builds_as_saved(bisection.nothing_of(model)):
            return error  # the fault is the host's or the library's
        node = bisection.first_failing(model, self._builds_as_saved)
        if stopped and stopped.node == node.name:
            return self._shapes_error(stopped)
        return PrecisionFix(precision_fixes.LOWER, (str(node.name),), error.message, str(node.name), node.op_type)

    def _on_the_cpu(self, model: ir.Model) -> cpu.NodeFailedError | None:
        try:
            with cpu.open_model(model) as run:
                for case in self._attempt.samples.cases:
                    run(pixel_inputs.paired_feeds(self._source, case.feeds, case.frames)[0])
        except InputError as error:
            return error if isinstance(error, cpu.NodeFailedError) else None
        return None

    @staticmethod
    def _shapes_error(stopped: cpu.NodeFailedError) -> InputError:
        return InputError(
            f"the model does not work at these shapes: TensorRT and onnxruntime both stop at {stopped.op} "
            f"'{stopped.node}'. onnxruntime says: {stopped.reason}",
            "change shapes= or model.profiles. A size may have to be the one that the model was exported with, a "
            "multiple of its stride, or a sum of others, as in `dims: {total: past + tokens}`.",
        )

    def _find_pins(self, error: PipelineError) -> PrecisionFix | PipelineError:
        conversion = self._engine_spec.graph.conversion
        # A failure to quantize is the back end's, whichever the nodes.
        if self._engine_spec.precision not in ("fp16", "bf16") or conversion.constants is None:
            return error
        names = [str(node.name) for node in all_nodes(self._attempt.rewritten_model.model().graph) if own_type(node)]
        suspects = sorted(names, key=lambda name: name not in error.message)
        if not self._builds_with(suspects):
            return error
        if kept := precision_fixes.worth_it(locate.fewest_passing(suspects, self._builds_with, self._limit), suspects):
            return PrecisionFix(precision_fixes.FP32, tuple(kept), error.message)
        return type(error)(error.message, f"it builds with precision=tf32. Otherwise: {error.fix}")

    def _builds_with(self, names: list[str]) -> bool:
        self._context.progress(f"trying to build with {len(names)} nodes in fp32", 0, None)
        settings = precision_fixes.with_fp32_nodes(self._attempt.settings, names)
        model = trial_runner.convert(self._attempt, self._built, settings)
        return self._builds(self._engine_spec, model)

    def _builds_as_saved(self, model: ir.Model) -> bool:
        if not self._limit.start_trial():
            raise OutOfTrialsError
        self._context.progress("looking for the node that does not build", 0, None)
        return self._builds(dataclasses.replace(self._engine_spec, profiles=self._source.profiles), model)

    def _builds(self, engine_spec: EngineSpec, model: ir.Model) -> bool:
        options, seconds_left = engine_spec.options, self._limit.seconds_left
        if seconds_left is not None:
            options = dataclasses.replace(options, timeout_s=max(1.0, seconds_left))
        try:
            with engine_cache.trial(dataclasses.replace(engine_spec, options=options), model, self._context):
                return True
        except ChildTimeoutError:
            raise
        except PipelineError as failure:
            log.info("A trial of %d nodes does not build: %s", len(model.graph), failure.message)
            return False
