"""Replaces the nodes that a back end refuses by equal graphs. It is told which those are, and knows no back end.

Models are normalized ones. `points` are the corners of the profiles; an input that they leave out has its declared
shape if that is static. A replacement holds at all of them, or is not made.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import all_nodes, subgraphs
from pipeline.graph.faults import Fault, before_conversion, find
from pipeline.graph.files.normalize import at_opset, infer_types
from pipeline.graph.lowering import bisection
from pipeline.graph.lowering.lowering_pass import LoweringHistory, LoweringPass, ReplacedNode
from pipeline.graph.lowering.rules import LOWERING_RULES, branches

_OLDEST_OPSET = 13  # before it, Softmax flattens, and many operators take no integers
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class UnloweredNode:
    """Describes a node that is still refused, or still matches a known fault, after lowering."""

    node: str  # in the user's file
    op: str
    reason: str  # empty where no lowering is meant for it
    refused_as: str  # the name that the back end gave, which differs where it refused a part of a replacement
    switches: tuple[str, ...] = ()  # inputs whose values decide whether it runs at all
    fault: Fault | None = None  # where the back end takes it and may compute it wrongly


@dataclass(frozen=True)
class LoweringResult:
    """Holds the lowered model, the nodes that were replaced, and those that could not be."""

    model: ir.Model  # the caller's, edited, unless its opset had to be raised
    lowered: tuple[ReplacedNode, ...]
    remaining: tuple[UnloweredNode, ...]


def is_claimed(model: ir.Model) -> bool:
    """Tell whether some nodes may need replacing although TensorRT's parser does not say so."""
    return any(map(_is_claimed, all_nodes(model.graph))) or bool(find(model, before_conversion()))


def lower(
    model: ir.Model,
    points: Sequence[Point],
    shape_tensors: frozenset[str],
    refusals: Callable[[ir.Model], Collection[str]],
    *,
    named: Collection[str] = (),
    faults: Sequence[Fault] = (),
) -> LoweringResult:
    """Ask which nodes are refused and replace them, until none is left or nothing more can be done.

    `refusals` must not edit the model, and its last call sees the final one. It gives "" for a refusal that names no
    node, which is then found by bisection. `named` adds nodes that it does not report, such as those that a build
    died on; they may be parts of a replacement, whose names are the same each time. A node that matches one of
    the `faults` takes its safe form, whether it is the user's own or a part of a replacement.
    """
    history = LoweringHistory()

    def run_pass(refused: Collection[str], *, every_if: bool = False) -> bool:
        nonlocal model
        model = _raised(model, _OLDEST_OPSET)
        changed = LoweringPass(
            model, ShapeAnalysis(model, points, shape_tensors), history, refused, every_if=every_if
        ).run()
        if (newer := _raised(model, history.opset_needed)) is not model:
            model, changed = newer, True
        if changed:
            infer_types(model)
            _drop_unused_domains(model)
        return changed

    def find_refused() -> Collection[str]:
        if set(names := refusals(model)) != {""}:
            return names
        names = _declined_claims(model, history) or _nameless_culprit(model, refusals)
        refusals(model)
        return names

    if any(map(_is_claimed, all_nodes(model.graph))):
        run_pass(())
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        model = _take_safe_forms(model, faults, points, shape_tensors, history)
        refused = {*find_refused(), *(str(node.name) for node in all_nodes(model.graph) if node.name in named)}
        if not refused or not rounds_left:
            break
        if run_pass(refused):
            continue
        # A branch that is never taken may be why a node is refused, as when the two differ in rank.
        if not run_pass(refused, every_if=True):
            break
        # So a node that a build died on gets another try, unless the cause is known to lie in the node itself.
        plain = {node.name for node in all_nodes(model.graph) if not subgraphs(node)}
        kept = {name for name in named if name in plain and name in history.reasons}
        history.lowered += [
            ReplacedNode(
                str(node.name), node.op_type, branches.RULE.name, "itself, without the branches that never run"
            )
            for node in all_nodes(model.graph)
            if node.name in named and node.name not in kept
        ]
        named = kept
    remaining = [_unlowered(model, node, history) for node in all_nodes(model.graph) if node.name in refused]
    return LoweringResult(model, tuple(history.lowered), (*remaining, *_still_faulty(model, faults, history, refused)))


def avoid_faults(
    model: ir.Model, faults: Sequence[Fault], points: Sequence[Point], shape_tensors: frozenset[str] = frozenset()
) -> LoweringResult:
    """Give each node that matches one of the faults its safe form, and touch no other."""
    history = LoweringHistory()
    model = _take_safe_forms(model, faults, points, shape_tensors, history)
    return LoweringResult(model, tuple(history.lowered), _still_faulty(model, faults, history))


def _take_safe_forms(
    model: ir.Model,
    faults: Sequence[Fault],
    points: Sequence[Point],
    shape_tensors: frozenset[str],
    history: LoweringHistory,
) -> ir.Model:
    for _ in range(_MOST_ROUNDS):  # a safe form may match another fault
        if not find(model, faults):
            break
        model = _raised(model, _OLDEST_OPSET)
        analysis = ShapeAnalysis(model, points, shape_tensors)
        changed = LoweringPass(model, analysis, history, None, every_if=False, faulty=find(model, faults)).run()
        newer = _raised(model, history.opset_needed)
        if not changed and newer is model:
            break
        infer_types(model := newer)
        _drop_unused_domains(model)
    return model


def _still_faulty(
    model: ir.Model, faults: Sequence[Fault], history: LoweringHistory, refused: Collection[str] = ()
) -> tuple[UnloweredNode, ...]:
    remaining = []
    for node, fault in find(model, faults).items():
        if (name := str(node.name)) not in refused:
            original, op = history.origins.get(name, (name, node.op_type))
            remaining.append(UnloweredNode(original, op, history.reasons.get(name, ""), name, fault=fault))
    return tuple(remaining)


def fold_branches(
    model: ir.Model, points: Sequence[Point] = (), shape_tensors: frozenset[str] = frozenset()
) -> tuple[ReplacedNode, ...]:
    """Replace, in place, each If that always goes the same way by that branch. No other node is touched."""
    history = LoweringHistory()
    LoweringPass(model, ShapeAnalysis(model, points, shape_tensors), history, None, every_if=True).run()
    return tuple(history.lowered)


def _is_claimed(node: ir.Node) -> bool:
    return any(rule.claims(node, ()) for rule in LOWERING_RULES if rule.claims)


def _declined_claims(model: ir.Model, history: LoweringHistory) -> list[str]:
    return [str(node.name) for node in all_nodes(model.graph) if node.name in history.reasons and _is_claimed(node)]


def _nameless_culprit(model: ir.Model, refusals: Callable[[ir.Model], Collection[str]]) -> list[str]:
    if not len(model.graph) or refusals(bisection.nothing_of(model)):  # the inputs alone are refused
        return [""]
    return [str(bisection.first_failing(model, lambda trial: not refusals(trial)).name)]


def _raised(model: ir.Model, opset: int) -> ir.Model:
    try:
        return at_opset(model, opset, "lowering")
    except InputError:  # many replacements hold in the old opset too, and the others say what they need
        return model


def _drop_unused_domains(model: ir.Model) -> None:
    for domain in set(model.opset_imports) - {"", *(node.domain for node in all_nodes(model.graph))}:
        del model.opset_imports[domain]


def _unlowered(model: ir.Model, node: ir.Node, history: LoweringHistory) -> UnloweredNode:
    name, reason = str(node.name), history.reasons.get(str(node.name), "")
    switches = branches.deciding_inputs(model, node)
    if name not in history.origins:
        return UnloweredNode(name, node.op_type, reason, name, switches)
    reason = f"its replacement needs {node.op_type}, which is refused too" + (f" ({reason})" if reason else "")
    return UnloweredNode(*history.origins[name], reason, name, switches)
