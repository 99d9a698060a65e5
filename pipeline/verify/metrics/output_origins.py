"""Describes how each output is computed, and what the file's metadata says that it is for.

The last operator tells class scores from an embedding where their shapes cannot.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

_REARRANGES = frozenset(
    """Cast DequantizeLinear Dropout Expand Flatten Gather Identity QuantizeLinear Reshape Resize Slice Split Squeeze
    Transpose Unsqueeze Upsample""".split()  # noqa: SIM905
)
_WITH_A_CONSTANT = frozenset({"Add", "Sub", "Mul", "Div"})  # a bias, a gain or a temperature
_SELECTIONS = frozenset({"TopK", "NonMaxSuppression", "EfficientNMS_TRT"})
_POOLS = frozenset({"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "ReduceMean"})
_TASKS_IN_METADATA = {  # as Ultralytics writes them; a segmenter's or a pose model's first output is a detector's
    "classify": "classes",
    "detect": "detections",
    "segment": "detections",
    "pose": "detections",
    "obb": "detections",
}


@dataclass(frozen=True)
class Declaration:
    """Holds what the file's metadata says of its first output."""

    task: str
    classes: int = 0  # how many class scores follow each box of a YOLO head; 0 if that is not declared
    objectness: bool = False


@dataclass(frozen=True)
class OutputOrigin:
    """Describes the last operators that compute an output."""

    op: str = ""  # the last operator that computes; none if the output is an input, rescaled at most
    node: str = ""
    per_pixel: bool = False  # that operator is a 1x1 convolution, or its result is resized
    pooled: str = ""  # if it is a pool, the operator before it
    sorted: bool = False  # a TopK or a suppression decides the order of rows
    min_score: float = 0.0  # what such a suppression drops,
    max_overlap: float = 0.45  # and what it takes for one object
    declared: Declaration | None = None


def find_output_origins(model: ir.Model, names: Collection[str] = ()) -> dict[str, OutputOrigin]:
    """Describes the graph's outputs, and any other tensors that are named."""
    selections, declaration = _selections(model), _declaration(model.metadata_props)
    by_name = {}
    for output in (
        *model.graph.outputs,
        *(value for node in model.graph for value in node.outputs if value.name in names),
    ):
        node, resized = _last_step(output)
        before = _last_step(node.inputs[0])[0] if node and node.op_type in _POOLS else None
        selection = selections.get(output.producer())
        by_name[str(output.name)] = OutputOrigin(
            op=node.op_type if node else "",
            node=str(node.name) if node else "",
            per_pixel=resized or _is_pointwise(node),
            pooled=before.op_type if before else "",
            sorted=selection is not None,
            min_score=_threshold(selection, 4, "score_threshold", OutputOrigin.min_score),
            max_overlap=_threshold(selection, 3, "iou_threshold", OutputOrigin.max_overlap),
            declared=declaration if output is model.graph.outputs[0] else None,
        )
    return by_name


def _declaration(metadata: Mapping[str, str]) -> Declaration | None:
    """Reads the keys of Ultralytics' exporters. YOLOv5's writes `stride` and `names`, and no task."""
    try:
        classes = len(ast.literal_eval(metadata.get("names", "[]")))
    except (ValueError, TypeError, SyntaxError, RecursionError):
        classes = 0
    if task := _TASKS_IN_METADATA.get(metadata.get("task", "").strip().lower()):
        return Declaration(task, 0 if metadata.get("end2end", "").lower() == "true" else classes)
    if classes and "stride" in metadata and "task" not in metadata:
        return Declaration("detections", classes, objectness=True)
    return None


def _last_step(value: ir.Value | None) -> tuple[ir.Node | None, bool]:
    """Returns the node that computed the value, and whether it was resized since."""
    resized = False
    while node := value.producer() if value else None:
        computed = [operand for operand in node.inputs if operand is not None and operand.const_value is None]
        if node.op_type in _WITH_A_CONSTANT and len(computed) == 1:
            value = computed[0]
        elif node.op_type in _REARRANGES:
            value, resized = node.inputs[0], resized or node.op_type in ("Resize", "Upsample")
        else:
            break
    return node, resized


def _is_pointwise(node: ir.Node | None) -> bool:
    weights = node.inputs[1] if node and node.op_type == "Conv" else None
    return bool(weights and weights.shape and all(size == 1 for size in weights.shape[2:]))


def _selections(model: ir.Model) -> dict[ir.Node | None, ir.Node]:
    """Maps each node that follows a TopK or a suppression to that node, preferring the suppression."""
    selections: dict[ir.Node | None, ir.Node] = {}
    for node in model.graph:
        before = [selections[other] for other in node.predecessors() if other in selections]
        if chosen := [*before, node] if node.op_type in _SELECTIONS else before:
            selections[node] = min(chosen, key=lambda selection: selection.op_type == "TopK")
    return selections


def _threshold(node: ir.Node | None, index: int, attribute: str, default: float) -> float:
    """Reads a suppression's threshold, which the operator takes as an input and the plugin as an attribute."""
    if node and attribute in node.attributes:
        return float(node.attributes[attribute].value)
    value = node.inputs[index] if node and index < len(node.inputs) else None
    return default if value is None or value.const_value is None else float(value.const_value.numpy().reshape(-1)[0])
