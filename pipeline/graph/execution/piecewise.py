"""Runs a model that onnxruntime refuses as a whole: what it can run on onnxruntime, and each other node on its own."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.core.errors import PipelineError
from pipeline.graph.edit import all_nodes, constant, subgraphs
from pipeline.graph.execution.numpy_operators import DEFINITIONS

EVALUATOR, DEFINITION = "onnx's reference evaluator", "an independent definition"
_IR_VERSION = 10  # the newest that every supported onnxruntime reads
Values = dict[str, Any]  # arrays, and lists of them for sequences
Step = Callable[[Values], Values]
CheckTime = Callable[[float], None]  # takes the seconds that a node has run, and raises if those are too many


@dataclass(frozen=True)
class Substitute:
    """Names a node that onnxruntime could not run, and what ran it."""

    node: str
    op: str
    by: str


class NoSubstituteError(Exception):
    """Nothing can run a node that onnxruntime refuses."""


class PiecewiseRunner:
    """Runs a model in pieces when it is called.

    The pieces are found in the first call, by halving, since only then are the types at their borders known.
    """

    def __init__(self, model: ir.Model, try_open: Callable[[ir.Model], Step | None], check_time: CheckTime) -> None:
        self.substitutes: list[Substitute] = []
        self._model, self._try_open, self._check_time = model, try_open, check_time
        self._steps: list[Step] = []

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Values:
        graph = self._model.graph
        values = {str(value.name): np.asarray(feeds[str(value.name)], _numpy_type(value)) for value in graph.inputs}
        for step in self._steps:
            values |= step(values)
        if not self._steps:
            self._steps = self._plan(list(graph), values)
        return {str(value.name): values.get(str(value.name), constant(value)) for value in graph.outputs}

    def _plan(self, nodes: list[ir.Node], values: Values) -> list[Step]:
        """Runs the nodes, and returns the steps that did."""
        if not nodes:
            return []
        piece = self._piece(nodes, values)
        step = self._try_open(piece)
        if step is None and len(nodes) > 1:
            return self._plan(nodes[: len(nodes) // 2], values) + self._plan(nodes[len(nodes) // 2 :], values)
        if step is None:
            (node,) = nodes
            evaluated = functools.partial(_evaluated, self._check_time)
            by = DEFINITION if node.op_type in DEFINITIONS else EVALUATOR
            step = functools.partial(_guarded, _defined if by == DEFINITION else evaluated, piece)
            self.substitutes.append(Substitute(str(node.name), node.op_type, by))
        values |= step(values)
        return [step]

    def _piece(self, nodes: Sequence[ir.Node], values: Values) -> ir.Model:
        inner = [member for node in nodes for graph in subgraphs(node) for member in all_nodes(graph)]
        inside, outer = {*nodes, *inner}, self._model.graph
        read = dict.fromkeys(
            value
            for node in (*nodes, *inner)
            for value in node.inputs
            if value is not None and value.graph is outer and value.producer() not in inside
        )
        produced = [value for node in nodes for value in node.outputs]
        view = ir.GraphView(
            [value for value in read if value.const_value is None],
            [value for value in produced if value.is_graph_output() or not inside.issuperset(value.consumers())],
            nodes=nodes,
            initializers=[value for value in read if value.const_value is not None],
            name="piece",
        )
        graph = view.clone()
        for value in graph.inputs:
            if isinstance(array := values[str(value.name)], np.ndarray):
                value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
                value.shape = ir.Shape([None] * array.ndim)
        graph.opset_imports.update(self._model.opset_imports | _oldest_opset(self._model, [*nodes, *inner]))
        return ir.Model(graph, ir_version=_IR_VERSION)


def _numpy_type(value: ir.Value) -> np.dtype | None:
    return value.dtype.numpy() if value.dtype else None


def _oldest_opset(model: ir.Model, nodes: Sequence[ir.Node]) -> dict[str, int]:
    """Returns the first opset in which these nodes mean the same, as onnxruntime may not know the model's."""
    opset = model.opset_imports.get("", 1)
    known = [node.op_type for node in nodes if not node.domain and onnx.defs.has(node.op_type, opset)]
    return {"": max(min(opset, 13), *(onnx.defs.get_schema(op, opset).since_version for op in known), 1)}


def _defined(piece: ir.Model, values: Values) -> Values:
    (node,) = piece.graph
    inputs: list[Any] = [values.get(str(value.name), constant(value)) for value in node.inputs if value is not None]
    return {
        str(value.name): array
        for value, array in zip(node.outputs, DEFINITIONS[node.op_type](node, inputs), strict=False)
    }


def _evaluated(check_time: CheckTime, piece: ir.Model, values: Values) -> Values:
    from onnx.reference import ReferenceEvaluator  # slow to import

    started = time.monotonic()

    class TimedEvaluator(ReferenceEvaluator):
        """onnx runs each turn of a Loop through the class that it was started with."""

        def run(self, *arguments: Any, **options: Any) -> Any:
            check_time(time.monotonic() - started)
            return super().run(*arguments, **options)

    evaluator = TimedEvaluator(ir.serde.serialize_model(ir.external_data.load_to_model(piece)))
    with np.errstate(all="ignore"):
        results = evaluator.run(None, {name: values[name] for name in evaluator.input_names})
    arrays = [result if isinstance(result, list) else np.asarray(result) for result in results]
    return dict(zip(evaluator.output_names, arrays, strict=True))


def _guarded(run: Callable[[ir.Model, Values], Values], piece: ir.Model, values: Values) -> Values:
    try:
        return run(piece, values)
    except PipelineError:
        raise
    except Exception as error:  # the evaluator raises whatever numpy does
        node = piece.graph[0]
        raise NoSubstituteError(f"nothing else can run {node.op_type} '{node.name}' either") from error
