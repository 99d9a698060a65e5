"""Finds where a graph first goes wrong, and a small set of nodes whose staying in fp32 puts it right."""

from __future__ import annotations

import time
from collections.abc import Callable

import onnx_ir as ir

from pipeline.core.trials import TrialLimit
from pipeline.graph.edit import all_nodes, floats, subgraphs
from pipeline.graph.precision.retype import own_type


def first_divergence(
    reference: ir.Model, candidate: ir.Model, agree: Callable[[list[str]], bool], deadline: float
) -> ir.Node | None:
    """Bisect the reference's nodes. Each step exposes only the tensors that cross one cut, since exposing all of
    them would take their memory and stop TensorRT from fusing, which can hide the fault."""
    nodes = list(reference.graph)
    shared = {value.name for node in candidate.graph for value in floats(node.outputs)}
    last_use = {
        value: index
        for index, node in enumerate(nodes)
        for user in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph)))
        for value in user.inputs
    } | dict.fromkeys(reference.graph.outputs, len(nodes))
    good, bad = -1, len(nodes) - 1
    while bad - good > 1:
        if time.monotonic() > deadline:
            return None
        middle = (good + bad) // 2
        made = (value for node in nodes[: middle + 1] for value in floats(node.outputs))
        crossing = [str(value.name) for value in made if last_use.get(value, -1) > middle and value.name in shared]
        good, bad = (middle, bad) if not crossing or agree(crossing) else (good, middle)
    return nodes[bad] if nodes else None


def upstream(start: ir.Node, steps: int) -> list[ir.Node]:
    """`start` and the nodes that feed it within so many steps, nearest first."""
    found, front = {start: None}, [start]
    for _ in range(steps):
        front = list(dict.fromkeys(other for node in front for other in node.predecessors() if other not in found))
        found |= dict.fromkeys(front)
    return list(found)


def by_distance(model: ir.Model, start: ir.Node) -> list[str]:
    """Names of the float nodes, nearest to `start` first."""
    order, seen = [start], {start}
    for node in order:
        inner = (item for graph in subgraphs(node) for item in all_nodes(graph))
        for other in (*node.successors(), *node.predecessors(), *inner):
            if other not in seen:
                seen.add(other)
                order.append(other)
    order += [node for node in all_nodes(model.graph) if node not in seen]
    return [str(node.name) for node in order if own_type(node)]


def smallest_passing(suspects: list[str], passes: Callable[[list[str]], bool], deadline: float) -> list[str] | None:
    """Double the set of suspects until it passes, then drop ever smaller parts of it while time remains."""
    size = 1
    while not passes(found := suspects[:size]):
        if size >= len(suspects) or time.monotonic() > deadline:
            return None
        size *= 2
    part = len(found) // 2
    while part:
        for end in range(len(found), 0, -part):
            if time.monotonic() > deadline:
                return found
            rest = found[: max(0, end - part)] + found[end:]
            if rest and passes(rest):
                found = rest
        part //= 2
    return found


def fewest_passing(suspects: list[str], passes: Callable[[list[str]], bool], limit: TrialLimit) -> list[str] | None:
    """Finds a small set of suspects that passes, likeliest first. None if none does, or if the trials run out first."""
    size = 1
    while limit.start_trial():
        if passes(suspects[:size]):
            return shrink(suspects[:size], passes, limit)
        if size >= len(suspects):
            break
        size *= 4
    return None


def shrink(passing: list[str], passes: Callable[[list[str]], bool], limit: TrialLimit, most: int = 24) -> list[str]:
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
