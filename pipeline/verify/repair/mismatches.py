"""Looks for a way to pass after a failed verification, names the first node that diverges, and saves the inputs."""

from __future__ import annotations

import io
import logging
import zipfile
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from pipeline.build import stored_fixes
from pipeline.build.build_stage import BuildResult
from pipeline.build.stored_fixes import PrecisionFix
from pipeline.core.errors import PipelineError, VerificationError
from pipeline.core.record.build import Workaround
from pipeline.core.record.stage_result import failed
from pipeline.core.record.verify import Check, Divergence, VerifyFacts
from pipeline.core.trials import TrialLimit
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify import verdict_store
from pipeline.verify.evaluation import Attempt, Proposal
from pipeline.verify.repair import fp32_nodes, load_failures, precision_fixes, quantization, workarounds
from pipeline.verify.repair.trial_runner import TrialRunner
from pipeline.verify.verify_stage import WIDER_CALIBRATION, VerifyResult

log = logging.getLogger(__name__)
FAILING_INPUTS = "failing_inputs.npz"
# An engine whose error is within this factor of the simulated one only rounds more. It has no faulty kernel.
_LIKE_ROUNDING = 4
_SAME_SAMPLES = " The nodes were chosen on the samples that give the verdict, so new data may score lower."
_TRUE_FP32 = "use precision=fp32. The model magnifies rounding so much that tf32 fails too."
_OTHER_TENSORRT = "try another TensorRT, as the graph is right and the engine fails even with every node in fp32."


@dataclass(frozen=True)
class SearchResult:
    """Holds what a search for a repair learned."""

    divergence: Divergence | None = None
    workaround: Workaround | None = None
    precision_fix: PrecisionFix | None = None
    limit_reached: str = ""  # the setting that ended the search early
    fix: str = ""  # what the trials show that the user can do, where no nodes cure it


def search(attempt: Attempt, built: BuildResult, verified: VerifyResult) -> Proposal[VerifyFacts]:
    """Proposes settings to try again with, or ends the verify step with the best advice that the search has."""
    facts, error, check = verified.step.facts, verified.error, verified.mismatch
    assert facts and error
    if check is None:
        return load_failures.search(attempt, built, verified)
    if check.failing_case is None:
        return Proposal(verified.step, error=error)
    other_cause = _cause_other_than_precision(attempt, built, verified, check)
    result = SearchResult() if other_cause else _recall_or_search(attempt, built, verified)
    facts = replace(facts, first_divergence=result.divergence, workaround=result.workaround)
    if result.workaround and built.plan:
        verdict_store.store_engine_verdict(built, facts, attempt.context)
        return workarounds.propose(attempt, verified.step, result.workaround)
    if result.precision_fix and precision_fixes.may_apply(attempt):
        return precision_fixes.propose(attempt, verified.step, result.precision_fix)
    case = verified.comparator.reference.cases[check.failing_case]
    feeds = case.feeds | case.frames  # as verify.data takes them
    message, fix, saved = error.message, result.fix or error.fix, {FAILING_INPUTS: as_npz(feeds)}
    if result.fix and case.stretched:
        fix = f"{WIDER_CALIBRATION}; or {fix}"
    if result.limit_reached:
        fix = f"raise {result.limit_reached}, which ended the search for a repair; or {fix}"
    if result.divergence:
        message += f" It first diverges at {result.divergence.op} '{result.divergence.node}'."
        if facts.graph.status == "passed" and "build" not in attempt.settings.stages:
            fix = f"add build to stages=, so that exact rewrites of that node are tried; or {fix}"
    if result.precision_fix:
        kept, config = precision_fixes.describe(attempt, result.precision_fix)
        facts, fix, saved = replace(facts, repair=kept), f"it passes {precision_fixes.advice(kept)}", saved | config
    error = other_cause or VerificationError(message, fix)
    facts = replace(facts, failing_inputs=str(attempt.folder / FAILING_INPUTS))
    return Proposal(failed(error, facts), error=error, files=saved)


def _cause_other_than_precision(
    attempt: Attempt, built: BuildResult, verified: VerifyResult, check: Check
) -> VerificationError | None:
    """Gives the error with its cause, where that is not precision."""
    assert verified.error and check.failing_case is not None
    message, wrong = verified.error.message, [row.name for row in check.outputs if row.status == "failed"]
    expected = verified.comparator.reference.expected(check.failing_case)
    if any(expected[name].size and not np.isfinite(expected[name]).any() for name in wrong if name in expected):
        return VerificationError(message, "give inputs that suit the model with verify.data=, or fix the model.")
    if built.engine_spec is None:
        fix = "check that engine= was built from this model, and set precision= to its precision."
        return VerificationError(message, fix)
    return None


def _recall_or_search(attempt: Attempt, built: BuildResult, verified: VerifyResult) -> SearchResult:
    facts, host, store = verified.step.facts, attempt.context.host, attempt.context.store
    assert facts and built.engine_spec and built.graph
    if not attempt.repair_limit().enabled:
        return SearchResult()
    # Where the graph fails too, simulation finds the same pins on any host, and builds nothing. If the engine
    # then still fails, the next attempt comes here again. A suggestion has no next attempt.
    on_gpu = facts.engine.status == "failed" and (
        facts.graph.status != "failed" or not precision_fixes.may_apply(attempt)
    )
    engine_on_gpu = on_gpu and (built.engine_spec.recipe(host), host.gpu and host.gpu.name)
    failure = (verified.comparator, built.graph.spec, engine_on_gpu)
    if known := stored_fixes.recall(store, failure):
        return SearchResult(Divergence(known.node, known.op) if known.node else None, precision_fix=known)
    search = _RepairSearch(attempt, built, verified, on_gpu=on_gpu)
    try:
        result = search.run()
    except PipelineError as error:  # the verdict stands, whatever happens to the search
        log.info("The search for the cause stopped: %s", error)
        return SearchResult(search.divergence)
    if result.precision_fix:
        stored_fixes.remember(store, failure, result.precision_fix)
    return result


class _RepairSearch:
    """Tries the repairs that suit one failure, the cheapest first."""

    def __init__(self, attempt: Attempt, built: BuildResult, verified: VerifyResult, *, on_gpu: bool) -> None:
        assert verified.step.facts and built.graph
        self._attempt, self._built, self._on_gpu = attempt, built, on_gpu
        self._comparator, self._facts = verified.comparator, verified.step.facts
        self._quantized = built.graph.conversion.quantized or ()
        self._check = self._facts.engine if on_gpu else self._facts.graph
        self._case = self._check.failing_case or 0
        self.divergence: Divergence | None = None

    def run(self) -> SearchResult:
        settings, graph_passed = self._attempt.settings, self._facts.graph.status == "passed"
        # Quantization errs a little everywhere, so no node diverges first.
        if self._quantized and not graph_passed:
            result = self._unquantize(self._quantization_limit())
            if result.precision_fix or result.limit_reached or result.fix:
                return result
        trials = self._trials(self._attempt.repair_limit())
        start = None
        if not (graph_passed and _like_rounding(self._facts.engine, self._facts.graph)):
            if (onset := trials.first_divergence(self._case)) is None:
                return SearchResult(limit_reached=trials.limit.reached)
            start = onset.node if onset.sudden else None
        if start is not None:
            self.divergence = Divergence(str(start.name), start.op_type)
            may_rewrite = graph_passed and "build" in settings.stages
            if may_rewrite and (workaround := workarounds.find(self._attempt, start, trials.limit)):
                return SearchResult(self.divergence, workaround=workaround)
        if self._quantized and graph_passed:
            result = self._unquantize(self._quantization_limit())
            if result.precision_fix or result.fix:
                return result
        if self._attempt.effective_precision in ("fp32", "tf32"):
            return self._without_fix(trials)
        return self._keep_in_fp32(trials, start)

    def _unquantize(self, limit: TrialLimit) -> SearchResult:
        """Searches among the quantized nodes. The result is empty if fp16 fails too, or if this search is off."""
        if not limit.enabled:
            return SearchResult()
        trials = self._trials(limit)
        setting, nodes = quantization.nodes_to_widen(trials, self._case)
        if nodes:
            remark = "" if quantization.has_other_samples(self._comparator) else _SAME_SAMPLES
            return self._fixed_by(setting, nodes, remark)
        plain = precision_fixes.with_unquantized_nodes(trials.settings, self._quantized)
        if limit.start_trial() and trials.passes(plain):
            return self._without_fix(trials, "use precision=fp16, as it passes only with no node quantized.")
        return self._without_fix(trials)

    def _keep_in_fp32(self, trials: TrialRunner, start: ir.Node | None) -> SearchResult:
        if start is not None and (nodes := fp32_nodes.near(trials, start)):
            return self._fixed_by(precision_fixes.FP32, nodes)
        if not trials.limit.start_trial():
            return self._without_fix(trials)
        if not fp32_nodes.all_pass(trials):
            if start is not None and self._facts.graph.status == "passed":
                return self._without_fix(trials, _OTHER_TENSORRT)
            exact_passes = trials.limit.start_trial() and fp32_nodes.passes_without_tf32(trials)
            return self._without_fix(trials, _TRUE_FP32 if exact_passes else "")
        nodes = fp32_nodes.of_same_kinds(trials, start) if start is not None else []
        if nodes := nodes or fp32_nodes.most_sensitive(trials, self._case):
            return self._fixed_by(precision_fixes.FP32, nodes)
        return self._without_fix(trials, "use precision=fp32, as it passes with every node in fp32.")

    def _fixed_by(self, setting: str, nodes: list[str], remark: str = "") -> SearchResult:
        node, op = (self.divergence.node, self.divergence.op) if self.divergence else ("", "")
        precision_fix = PrecisionFix(setting, tuple(nodes), f"{self._check.reason}.{remark}", node, op)
        return SearchResult(self.divergence, precision_fix=precision_fix)

    def _without_fix(self, trials: TrialRunner, fix: str = "") -> SearchResult:
        return SearchResult(self.divergence, limit_reached=trials.limit.reached, fix=fix)

    def _trials(self, limit: TrialLimit) -> TrialRunner:
        return TrialRunner(self._attempt, self._built, self._comparator, limit, on_gpu=self._on_gpu)

    def _quantization_limit(self) -> TrialLimit:
        options = self._attempt.settings.calibration
        return TrialLimit(
            options.search_trials,
            options.search_s,
            trials_key="calibration.search_trials",
            seconds_key="calibration.search_s",
        )


def _like_rounding(engine: Check, graph: Check) -> bool:
    pairs = ((engine.max_error, graph.max_error), (engine.rms_error, graph.rms_error))
    return all(real and simulated and real <= _LIKE_ROUNDING * simulated for real, simulated in pairs)


def as_npz(feeds: Arrays) -> bytes:
    """Packs arrays as numpy.savez would, but under any tensor name."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in feeds.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return buffer.getvalue()
