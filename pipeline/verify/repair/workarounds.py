"""Gets round a fault of TensorRT's own: the graph is right, yet its engine is wrong.

An exact rewrite near the node that diverges, or lowering that node, gives TensorRT other kernels to run. One that
verifies is recorded beside the wrong engine, so later runs, on hosts with no GPU too, go straight to the right one.
"""

from __future__ import annotations

import dataclasses
import logging
from operator import attrgetter
from typing import TYPE_CHECKING

import msgspec

from pipeline.build.build_stage import BuildResult
from pipeline.cache import plans
from pipeline.core import files, system
from pipeline.core.errors import PipelineError
from pipeline.core.overrides import Overrides, override
from pipeline.core.record.build import Workaround
from pipeline.core.record.step import Facts, Step
from pipeline.core.trials import TrialLimit
from pipeline.sources.source_model import RewrittenModel
from pipeline.verify.evaluation import Attempt, Proposal

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)
_LOWERING = "lowering"  # in place of a rewrite's name
# Exposing a tensor stops it being fused away, so a faulty fusion shows only at a node after it.
_FUSION_STEPS = 6


def _overrides(attempt: Attempt, workaround: Workaround) -> Overrides:
    """Return the overrides that apply a workaround; empty if the config has it already."""
    key, entry = (
        ("lowering.nodes", workaround.node)
        if workaround.rewrite == _LOWERING
        else ("tuning.rewrites", workaround.rewrite)
    )
    configured = attrgetter(key)(attempt.settings)
    unwanted = workaround.rewrite == _LOWERING and not attempt.settings.lowering.enabled
    return {} if entry in configured or unwanted else {key: [*configured, entry]}


def propose(attempt: Attempt, step: Step[Facts], workaround: Workaround) -> Proposal[Facts]:
    overrides = _overrides(attempt, workaround)
    change = "that node lowered" if workaround.rewrite == _LOWERING else f"the exact rewrite {workaround.rewrite}"
    attempt.context.warn(
        f"TensorRT's plain engine was wrong at {workaround.op} '{workaround.node}' on {workaround.gpu}, though its "
        f"graph is right. This engine has {change}, which passed there. To get it with any store, add "
        f"{system.shell_quote(override(*next(iter(overrides.items()))))}."
    )
    return Proposal(step, overrides, workaround)


def recorded(attempt: Attempt, built: BuildResult) -> Workaround | None:
    """Recall what avoided this engine's fault before, unless the limits differ and so the engine may be right."""
    for verdict in reversed(plans.verdicts(built.plan.entry) if built.plan and built.plan.entry else []):
        if verdict.get("workaround") and verdict["tolerance"].items() <= _limits(attempt, built).items():
            workaround = msgspec.convert(verdict["workaround"], Workaround)
            if _overrides(attempt, workaround):
                return workaround
    return None


def _limits(attempt: Attempt, built: BuildResult) -> dict[str, object]:
    return files.plain(attempt.verify_spec(built).tolerance)


def find(attempt: Attempt, base: RewrittenModel, node: ir.Node, limit: TrialLimit) -> Workaround | None:
    """Find a rewrite at or shortly before `node` whose engine verifies, or else try lowering the node."""
    context = attempt.context
    assert context.host.gpu
    for name in (*_rewrites_near(base, node, limit), _LOWERING):
        workaround = Workaround(name, str(node.name), node.op_type, context.host.gpu.name)
        if not (overrides := _overrides(attempt, workaround)) or not limit.start_trial():
            break
        context.progress(f"trying {name}", 0, None)
        try:
            trial = attempt.trial(overrides).parsed_again() if name == _LOWERING else attempt.trial(overrides)
            problem = trial.problem(trial.build())
        except PipelineError as error:
            problem = error.message
        if problem is None:
            return workaround
        log.info("%s does not help: %s", name, problem)
    return None


def _rewrites_near(base: RewrittenModel, node: ir.Node, limit: TrialLimit) -> list[str]:
    """List the rewrites that replace `node` or one that it may be fused with, nearest first."""
    from pipeline.graph.rewrites import REWRITES
    from pipeline.verify.repair.locate import upstream

    near, ranks = list(map(_form, upstream(node, _FUSION_STEPS))), {}
    for name in (name for name in REWRITES if name not in base.rewrites):
        if not limit.in_time():
            break
        try:
            left = set(map(_form, dataclasses.replace(base, rewrites=(*base.rewrites, name)).model().graph))
        except PipelineError as error:
            log.info("The rewrite %s cannot be applied: %s", name, error.message)
            continue
        if replaced := [rank for rank, form in enumerate(near) if form not in left]:
            ranks[name] = replaced[0]
    return sorted(ranks, key=ranks.__getitem__)


def _form(node: ir.Node) -> tuple[object, ...]:
    """Describe what decides a node's kernel. A rewrite hands the node's name on to what replaces it."""
    weights = [value.const_value.shape.numpy() for value in node.inputs if value and value.const_value is not None]
    return node.name, node.op_type, *weights[:1]
