"""Works around a fault of TensorRT's own: the graph is right, yet its engine is wrong.

An exact rewrite near the node that diverges, or lowering that node, gives TensorRT other kernels to run. One that
verifies is recorded beside the wrong engine, so later runs, on hosts with no GPU too, go straight to the right one.
"""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING

import msgspec

from pipeline.build.build_stage import BuildResult
from pipeline.cache import plans
from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.core import files, system
from pipeline.core.errors import PipelineError
from pipeline.core.overrides import override
from pipeline.core.record.build import Workaround
from pipeline.core.record.step import Facts, Step
from pipeline.core.trials import TrialLimit
from pipeline.sources.source_model import RewrittenModel
from pipeline.verify.evaluation import Attempt, Proposal, problem_with
from pipeline.verify.repair import precision_fixes

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)
_LOWERING = "lowering"  # in place of a rewrite's name
# Exposing a tensor stops it being fused away, so a faulty fusion shows only at a node after it.
_FUSION_STEPS = 6


def _with_workaround(settings: Settings, workaround: Workaround) -> Settings | None:
    """Returns the settings with a workaround applied, or None if they have it already or forbid it."""
    if workaround.rewrite == _LOWERING:
        may_lower = settings.lowering.enabled and workaround.node not in settings.lowering.nodes
        return precision_fixes.with_lowered_nodes(settings, [workaround.node]) if may_lower else None
    if workaround.rewrite in settings.tuning.rewrites:
        return None
    tuning = dataclasses.replace(settings.tuning, rewrites=(*settings.tuning.rewrites, workaround.rewrite))
    return dataclasses.replace(settings, tuning=tuning)


def propose(attempt: Attempt, step: Step[Facts], workaround: Workaround) -> Proposal[Facts]:
    """Proposes another attempt with the workaround, and warns of the fault."""
    settings = _with_workaround(attempt.settings, workaround)
    assert settings
    [(key, value)] = overrides_between(attempt.settings, settings).items()
    change = "that node lowered" if workaround.rewrite == _LOWERING else f"the exact rewrite {workaround.rewrite}"
    attempt.context.warn(
        f"TensorRT's plain engine was wrong at {workaround.op} '{workaround.node}' on {workaround.gpu}, though its "
        f"graph is right. This engine has {change}, which passed there. To get it with any store, add "
        f"{system.shell_quote(override(key, value))}."
    )
    return Proposal(step, settings, workaround)


def recorded(attempt: Attempt, built: BuildResult) -> Workaround | None:
    """Recalls what avoided this engine's fault before, unless the limits differ and so the engine may be right."""
    for verdict in reversed(plans.verdicts(built.plan.entry) if built.plan and built.plan.entry else []):
        if verdict.get("workaround") and verdict["tolerance"].items() <= _limits(attempt).items():
            workaround = msgspec.convert(verdict["workaround"], Workaround)
            if _with_workaround(attempt.settings, workaround):
                return workaround
    return None


def _limits(attempt: Attempt) -> dict[str, object]:
    from pipeline.verify.verdict import tolerance_for

    return files.plain(tolerance_for(attempt.settings.verify, attempt.effective_precision))


def find(attempt: Attempt, node: ir.Node, limit: TrialLimit) -> Workaround | None:
    """Finds a rewrite at or shortly before `node` whose engine verifies, or else tries lowering the node."""
    context, base = attempt.context, attempt.rewritten_model
    assert context.host.gpu
    for name in (*_rewrites_near(base, node, limit), _LOWERING):
        workaround = Workaround(name, str(node.name), node.op_type, context.host.gpu.name)
        if not (settings := _with_workaround(attempt.settings, workaround)) or not limit.start_trial():
            break
        context.progress(f"trying {name}", 0, None)
        if (problem := problem_with(attempt, settings)) is None:
            return workaround
        log.info("%s does not help: %s", name, problem)
    return None


def _rewrites_near(base: RewrittenModel, node: ir.Node, limit: TrialLimit) -> list[str]:
    """Lists the rewrites that replace `node` or one that it may be fused with, nearest first."""
    from pipeline.graph.rewrites import REWRITES
    from pipeline.verify.repair.locate import upstream

    near, ranks = list(map(_kernel_signature, upstream(node, _FUSION_STEPS))), {}
    for name in (name for name in REWRITES if name not in base.rewrites):
        if not limit.in_time():
            break
        try:
            left = set(map(_kernel_signature, dataclasses.replace(base, rewrites=(*base.rewrites, name)).model().graph))
        except PipelineError as error:
            log.info("The rewrite %s cannot be applied: %s", name, error.message)
            continue
        if replaced := [rank for rank, form in enumerate(near) if form not in left]:
            ranks[name] = replaced[0]
    return sorted(ranks, key=ranks.__getitem__)


def _kernel_signature(node: ir.Node) -> tuple[object, ...]:
    """Describes what decides a node's kernel. A rewrite hands the node's name on to what replaces it."""
    weights = [value.const_value.shape.numpy() for value in node.inputs if value and value.const_value is not None]
    return node.name, node.op_type, *weights[:1]
