"""Finds where a graph first goes wrong, and a small set of nodes whose staying in fp32 puts it right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.core.trials import TrialLimit
from pipeline.graph.edit import all_nodes, floats, subgraphs
from pipeline.graph.precision.retype import own_type

_CUTS_AT_ONCE = 8
_JUMP = 4  # an error that grows by less from one cut to the next is gradual


@dataclass(frozen=True)
class ErrorOnset:
    """Says where a graph's error first exceeds the limits."""

    node: ir.Node
    sudden: bool  # otherwise the error grew over many nodes, and this one is no more to blame than the others


def first_divergence(
    reference: ir.Model,
    candidate: ir.Model,
    measure: Callable[[list[str]], Mapping[str, float]],
    limit: TrialLimit,
    *,
    fuses: bool = False,
) -> ErrorOnset | None:
    """Narrows down the first node after which the tensors in use exceed the limits. None if the trials run out.

    `measure` gives each named tensor's error as a share of its limit. A trial exposes the tensors that cross a few
    cuts, since all of them would take too much memory. Where the candidate `fuses` nodes, exposing a tensor can hide
    the fault, and from then on a trial has one cut.
    """
    nodes = list(reference.graph)
    if not nodes:
        return None
    crossing = _tensors_by_cut(reference, candidate)
    good, bad, good_error, parts = -1, len(nodes) - 1, 0.0, _CUTS_AT_ONCE
    while bad - good > 1:
        cuts = sorted({good + (bad - good) * part // parts for part in range(1, parts)} - {good})
        exposed = {cut: crossing(cut) for cut in ([*cuts, bad] if parts > 2 else cuts)}
        names = list(dict.fromkeys(name for tensors in exposed.values() for name in tensors))
        if names and not limit.start_trial():
            return None
        shares = measure(names) if names else {}
        errors = {cut: max((shares[name] for name in tensors), default=0.0) for cut, tensors in exposed.items()}
        if fuses and parts > 2 and max(errors.values()) <= 1:
            parts = 2
            continue
        for cut, error in errors.items():
            if error > 1 and error < _JUMP * good_error:
                return ErrorOnset(nodes[cut], sudden=False)
            if error > 1 or cut == bad:
                bad = cut
                break
            good, good_error = cut, error
    return ErrorOnset(nodes[bad], sudden=True)


def _tensors_by_cut(reference: ir.Model, candidate: ir.Model) -> Callable[[int], list[str]]:
    """Gives a function that names the float tensors, of both graphs, that are still in use after the nth node."""
    nodes = list(reference.graph)
    shared = {value.name for node in candidate.graph for value in floats(node.outputs)}
    last_use = {
        value: index
        for index, node in enumerate(nodes)
        for user in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph)))
        for value in user.inputs
    } | dict.fromkeys(reference.graph.outputs, len(nodes))

    def crossing(cut: int) -> list[str]:
        computed = (value for node in nodes[: cut + 1] for value in floats(node.outputs))
        return [str(value.name) for value in computed if last_use.get(value, -1) > cut and value.name in shared]

    return crossing


def upstream(start: ir.Node, steps: int) -> list[ir.Node]:
    """Lists `start` and the nodes that feed it within so many steps, nearest first."""
    seen, front = {start: None}, [start]
    for _ in range(steps):
        front = list(dict.fromkeys(other for node in front for other in node.predecessors() if other not in seen))
        seen |= dict.fromkeys(front)
    return list(seen)


def by_distance(model: ir.Model, start: ir.Node) -> list[str]:
    """Names the float nodes, nearest to `start` first."""
    nearest_first, seen = [start], {start}
    for node in nearest_first:
        inner = (child for graph in subgraphs(node) for child in all_nodes(graph))
        for other in (*node.successors(), *node.predecessors(), *inner):
            if other not in seen:
                seen.add(other)
                nearest_first.append(other)
    nearest_first += [node for node in all_nodes(model.graph) if node not in seen]
    return [str(node.name) for node in nearest_first if own_type(node)]


def fewest_passing(
    suspects: list[str], passes: Callable[[list[str]], bool], limit: TrialLimit, *, refinements: int = 24
) -> list[str] | None:
    """Finds a small set of suspects that passes, likeliest first. None if none does, or if the trials run out first."""
    size = 1
    while limit.start_trial():
        if passes(suspects[:size]):
            return shrink(suspects[:size], passes, limit, refinements)
        if size >= len(suspects):
            break
        size *= 4
    return None


def shrink(passing: list[str], passes: Callable[[list[str]], bool], limit: TrialLimit, most: int) -> list[str]:
    """Drops ever smaller parts of a set that passes, last first, in at most `most` trials."""
    part, failed = len(passing) // 2, set()
    while part:
        for end in range(len(passing), 0, -part):
            rest = passing[: max(0, end - part)] + passing[end:]
            if not rest or tuple(rest) in failed:
                continue
            if not most or not limit.start_trial():
                return passing
            most -= 1
            if passes(rest):
                passing = rest
            else:
                failed.add(tuple(rest))
        part //= 2
    return passing
