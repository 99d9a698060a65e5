"""Looks for the nodes to keep in fp32, after a graph or an engine in fp16 or bf16 fails verification.

An error that appears at one node is cured near that node, or at every node of the same kinds. An error that grows over
many nodes is cured in the parts of the graph whose rounding the outputs feel most.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import onnx_ir as ir

from pipeline.graph.edit import DT, MULTIPLY_ADD_OPS, all_nodes, subgraphs
from pipeline.graph.precision import sensitivity
from pipeline.graph.precision.retype import own_type, retype
from pipeline.verify.repair import locate, precision_fixes, ranking
from pipeline.verify.repair.trial_runner import TrialRunner, with_margin
from pipeline.verify.verdict import Comparator

_NEAREST = 16
_PARTS = 24
# A set that passes is made smaller in at most so many more trials.
_SIMULATED_REFINEMENTS = 20
_BUILT_REFINEMENTS = 2


def near(trials: TrialRunner, start: ir.Node) -> list[str]:
    """Names a few nodes around `start` that pass in fp32; or none."""
    suspects, passes = locate.by_distance(trials.base, start), functools.partial(_passes, trials)
    passing = locate.fewest_passing(suspects[:_NEAREST], passes, trials.limit, refinements=_refinements(trials))
    return precision_fixes.worth_it(passing, suspects)


def of_same_kinds(trials: TrialRunner, start: ir.Node) -> list[str]:
    """Names every node of the operators around `start`, products aside, as a fault may recur in each block."""
    operators = {str(node.name): node.op_type for node in _narrow_nodes(trials, trials.base)}
    nearest = [operators[name] for name in locate.by_distance(trials.base, start)[:_NEAREST] if name in operators]
    kinds = [op for op in dict.fromkeys(nearest) if op not in MULTIPLY_ADD_OPS]

    def nodes_of(chosen: list[str]) -> list[str]:
        return [name for name, op in operators.items() if op in chosen]

    def passes(chosen: list[str]) -> bool:
        return _passes(trials, nodes_of(chosen))

    if not (kinds and trials.limit.start_trial() and passes(kinds)):
        return []
    names = nodes_of(locate.shrink(kinds, passes, trials.limit, _refinements(trials)))
    return names if len(names) < len(operators) else []


def most_sensitive(trials: TrialRunner, case: int) -> list[str]:
    """Names the nodes of as few runs of neighbours as pass in fp32, with a margin if that can be had; or none."""
    model = trials.base.clone()
    nodes = _narrow_nodes(trials, model)
    size = math.ceil(len(nodes) / _PARTS) or 1
    parts = {str(nodes[start].name): nodes[start : start + size] for start in range(0, len(nodes), size)}
    members = {first: [str(node.name) for node in part] for first, part in parts.items()}
    work = ranking.multiply_adds(trials, model)
    retype(model, lambda node: DT.FLOAT, io=DT.FLOAT, keep_casts=True)
    measured = sensitivity.measure_rounding(
        model,
        parts,
        DT.BFLOAT16 if trials.settings.precision == "bf16" else DT.FLOAT16,
        feeds=ranking.feeds_to_rank_on(trials.comparator, case),
        error=functools.partial(ranking.squared_errors, trials.comparator),
    )
    shares = ranking.rank(trials, measured, {first: sum(work[name] for name in members[first]) for first in parts})
    strict, most = with_margin(trials.comparator), len(shares) - 1

    def names(count: int) -> list[str]:
        return [name for first in list(shares)[:count] for name in members[first]]

    def passes(count: int) -> bool:
        return _passes(trials, names(count), strict if count < most else trials.comparator)

    return names(ranking.fewest(list(shares.values()), passes, trials.limit, refinements=_BUILT_REFINEMENTS))


def all_pass(trials: TrialRunner) -> bool:
    """Says whether the graph passes with every node in fp32. If it does not, no smaller set is worth a trial."""
    return _passes(trials, [str(node.name) for node in _narrow_nodes(trials, trials.base)])


def passes_without_tf32(trials: TrialRunner) -> bool:
    """Says whether precision=fp32 passes simulated. Nodes that are only kept in fp32 still run in TF32."""
    return trials.passes_simulated(dataclasses.replace(trials.settings, precision="fp32"))


def _narrow_nodes(trials: TrialRunner, model: ir.Model) -> list[ir.Node]:
    kept = {node.node for node in trials.graph.conversion.kept_fp32 or ()}
    return [node for node in all_nodes(model.graph) if own_type(node) and not subgraphs(node) and node.name not in kept]


def _refinements(trials: TrialRunner) -> int:
    return _BUILT_REFINEMENTS if trials.on_gpu else _SIMULATED_REFINEMENTS


def _passes(trials: TrialRunner, names: list[str], comparator: Comparator | None = None) -> bool:
    trials.context.progress(f"trying {len(names)} nodes in fp32", 0, None)
    return trials.passes(precision_fixes.with_fp32_nodes(trials.settings, names), comparator)
