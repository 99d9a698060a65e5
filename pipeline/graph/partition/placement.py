"""Puts each node in a step, so that there are as few engines as pay for their copies.

Steps are numbered levels: onnxruntime has the even ones and engines the odd ones. No node is on a lower level than
one that it needs, so the steps form no cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from pipeline.graph.analysis import control_flow, cost
from pipeline.graph.analysis.static_shapes import StaticTensors
from pipeline.graph.edit import DT, MOVEMENT_OPS, with_inner
from pipeline.graph.interface.output_selection import is_numeric
from pipeline.graph.partition.dataflow import Dataflow

Levels = dict[ir.Node, int]
# Costs are in multiply-adds on the CPU, of which it does about 2e10 in a second. PCIe copies about 1e10 bytes.
_COST_OF_A_COPIED_BYTE = 2
_COST_OF_AN_ELEMENT = 4
# An engine also takes a build, a context and a wait in each call, so it must save this much of all the work, or 2 ms.
_LEAST_SAVED_SHARE = 0.005
_ENOUGH_SAVED = 4 * 10**7
# What both an engine and onnxruntime take and give unchanged.
_PASSABLE_TYPES = (DT.FLOAT, DT.FLOAT16, DT.INT32, DT.INT64, DT.BOOL)


@dataclass(frozen=True)
class PlacedStep:
    """Lists the data nodes of one step, in running order."""

    nodes: tuple[ir.Node, ...]
    is_engine: bool
    multiply_adds: int


def place(flow: Dataflow, on_cpu: Collection[ir.Node], tensors: StaticTensors) -> list[PlacedStep]:
    """Returns the steps in running order. `on_cpu` are the nodes that no engine may hold."""
    costs, on_cpu = _Costs(flow, tensors), set(on_cpu)
    while True:
        earliest = _earliest(flow, on_cpu)
        latest = _latest(flow, on_cpu, max(earliest.values()))
        levels = min(earliest, latest, key=lambda option: sum(map(costs.of_copies, _engines(option))))
        # A node that could be in another engine does not argue for this one.
        bound = _engines({node: level for node, level in earliest.items() if level == latest[node]})
        if not (moved := _unpassable(flow, _engines(levels)) or _not_worth_it(bound, costs)):
            break
        on_cpu.update(moved)
    return [
        PlacedStep(tuple(nodes), bool(level % 2), sum(costs.multiply_adds[node] for node in flow.with_repeated(nodes)))
        for level, nodes in _by_level(levels)
    ]


def _earliest(flow: Dataflow, on_cpu: Collection[ir.Node]) -> Levels:
    levels: Levels = {}
    for node in flow.data_nodes:
        level = max((levels[producer] for value in flow.needs[node] if (producer := value.producer())), default=0)
        levels[node] = level + (level % 2 == (node in on_cpu))
    return levels


def _latest(flow: Dataflow, on_cpu: Collection[ir.Node], last: int) -> Levels:
    levels = dict.fromkeys(flow.data_nodes, last)
    for node in reversed(flow.data_nodes):
        levels[node] -= levels[node] % 2 == (node in on_cpu)
        for producer in filter(None, (value.producer() for value in flow.needs[node])):
            levels[producer] = min(levels[producer], levels[node])
    return levels


def _by_level(levels: Mapping[ir.Node, int]) -> list[tuple[int, list[ir.Node]]]:
    groups = defaultdict(list)
    for node, level in levels.items():
        groups[level].append(node)
    return sorted(groups.items(), key=lambda group: group[0])


def _engines(levels: Mapping[ir.Node, int]) -> list[list[ir.Node]]:
    return [nodes for level, nodes in _by_level(levels) if level % 2]


def _unpassable(flow: Dataflow, engines: Iterable[list[ir.Node]]) -> list[ir.Node]:
    """Lists the nodes for which an engine would take or give a sequence, a string or an unusual type."""

    def is_passable(value: ir.Value) -> bool:
        is_the_users = value.is_graph_input() or (value.is_graph_output() and not value.uses())
        return is_numeric(value) and (is_the_users or value.dtype in _PASSABLE_TYPES)

    stuck = []
    for nodes in engines:
        inputs, outputs = flow.borders(nodes)
        unpassable = {value for value in (*inputs, *outputs) if not is_passable(value)}
        stuck += [node for node in nodes if not (inputs and unpassable.isdisjoint([*flow.needs[node], *node.outputs]))]
    return stuck


class _Costs:
    """Estimates what nodes would cost on the CPU, and what their inputs and outputs cost to copy."""

    def __init__(self, flow: Dataflow, tensors: StaticTensors) -> None:
        self._flow, self._tensors = flow, dict(tensors)
        graph = flow.model.graph
        owners = {member: node for node in graph for member in with_inner(node)}
        self.multiply_adds, self._work = dict.fromkeys(graph, 0), dict.fromkeys(graph, 0)
        for node, times in control_flow.node_run_counts(graph, self._tensors, flow.model.opset_imports):
            products = round(times * cost.multiply_adds(node, self._tensors))
            elements = sum(self._tensors[value].size for value in node.outputs if value in self._tensors)
            elements = 0 if node.op_type in MOVEMENT_OPS else round(times * elements)
            self.multiply_adds[owners[node]] += products
            self._work[owners[node]] += products + _COST_OF_AN_ELEMENT * elements

    def of_work(self, nodes: Iterable[ir.Node]) -> int:
        return sum(self._work[node] for node in nodes)

    def of_copies(self, nodes: Collection[ir.Node]) -> int:
        copied = (value for side in self._flow.borders(nodes) for value in side if value in self._tensors)
        return _COST_OF_A_COPIED_BYTE * sum(self._tensors[value].size_bytes for value in copied)

    @property
    def least_saving(self) -> float:
        return min(_LEAST_SAVED_SHARE * self.of_work(self._flow.data_nodes), _ENOUGH_SAVED)


def _not_worth_it(engines: list[list[ir.Node]], costs: _Costs) -> list[ir.Node]:
    """Lists the nodes of the engines that save too little. The one with the most work always stays."""
    others, least = sorted(engines, key=costs.of_work)[:-1], costs.least_saving
    return [node for nodes in others if costs.of_work(nodes) - costs.of_copies(nodes) <= least for node in nodes]
