"""Passes once over a graph in running order, replacing the refused nodes and learning sizes as it goes."""

from __future__ import annotations

import logging
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, all_nodes, constant, prune, subgraphs
from pipeline.graph.faults import Fault
from pipeline.graph.lowering.rule import ANY, DeclinedError, LoweringContext, LoweringRule, OldOpsetError, operator_of
from pipeline.graph.lowering.rules import BY_NAME, LOWERING_RULES, function_body

log = logging.getLogger(__name__)

_COMPARED_ELEMENTS = 16
# What numpy and onnx raise for a node that breaks its operator's rules.
_MALFORMED = (ValueError, TypeError, IndexError, ZeroDivisionError, onnx.shape_inference.InferenceError)


@dataclass(frozen=True)
class ReplacedNode:
    """Records a node of the user's model that a rule replaced."""

    node: str
    op: str
    kind: str  # the rule's name
    becomes: str  # completes "it was replaced by ..."
    fault: str | None = None  # the known fault that this avoids


@dataclass
class LoweringHistory:
    """Records what all the passes over one model have done."""

    lowered: list[ReplacedNode] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)  # why a node was not replaced
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)  # a new node's original: its name and operator
    opset_needed: int = 0


class LoweringPass:
    """Replaces the refused nodes, and gives the `faulty` ones their safe forms.

    With `every_if`, each If that can be is folded. With None for `refused`, no other node is replaced.
    """

    def __init__(
        self,
        model: ir.Model,
        analysis: ShapeAnalysis,
        history: LoweringHistory,
        refused: Collection[str] | None,
        *,
        every_if: bool,
        faulty: Mapping[ir.Node, Fault] | None = None,
    ) -> None:
        self._model, self._analysis, self._history, self._refused = model, analysis, history, refused
        self._every_if, self._faulty = every_if, faulty or {}
        self._editor = Editor(model)
        self._refused_forms: set[Hashable] = set()
        self._refused_ops: set[str] = set()
        self._original: ir.Node | None = None  # the node being replaced, while its replacement is written
        self._changed = False

    def run(self) -> bool:
        """Make the pass, and tell whether the model changed."""
        self._visit_graph(self._model.graph)
        prune(self._model)
        return self._changed

    def _visit_graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            self._visit(node)

    def _visit(self, node: ir.Node) -> list[ir.Value]:
        """Replace a node if it must go, and return the values that now stand for its outputs."""
        if self._original is not None:
            name, op = str(self._original.name), self._original.op_type
            for new in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))):
                self._history.origins[str(new.name)] = self._history.origins.get(name, (name, op))
        if not subgraphs(node):
            self._analysis.learn(node)
        if (rules := self._rules_for(node)) and (replacement := self._expand(node, rules)):
            return self._replace(node, *replacement)
        if subgraphs(node):
            for graph in subgraphs(node):
                self._visit_graph(graph)
            self._analysis.learn(node)
        elif not rules and not self._analysis.at_corners(node.outputs[0]) and not self._onnx_infers(node):
            self._learn_from_replacement(node)
        return list(node.outputs)

    def _onnx_infers(self, node: ir.Node) -> bool:
        form = node.op_type, self._model.opset_imports.get(node.domain, 1), node.domain
        return onnx.defs.has(*form) and onnx.defs.get_schema(*form).has_type_and_shape_inference_function

    def _learn_from_replacement(self, node: ir.Node) -> None:
        """Learn a node's sizes from a replacement that stays unused, where nothing else tells them."""
        rules = [rule for rule in LOWERING_RULES if ANY not in rule.replacements or rule is function_body.RULE]
        _, results = self._expand(node, rules) or (None, [])
        for old, new in zip(node.outputs, results, strict=False):
            if new is not None:
                self._analysis.share(new, old)

    def _rules_for(self, node: ir.Node) -> list[LoweringRule]:
        if node.op_type == "If" and (self._every_if or self._original is not None):
            return [rule for rule in LOWERING_RULES if "If" in rule.replacements]
        if node in self._faulty:
            return [BY_NAME[self._faulty[node].safe_form]]
        if self._refused is None:
            return []
        # A parser names one node at a time, so those just like it go at once: a model has one in every layer.
        if node.name in self._refused:
            self._refused_ops.add(node.op_type)
            self._refused_forms.add(self._form(node))
            return list(LOWERING_RULES)
        if self._original is None and node.op_type in self._refused_ops and self._form(node) in self._refused_forms:
            return list(LOWERING_RULES)
        is_claimed = any(rule.claims and rule.claims(node, self._refused) for rule in LOWERING_RULES)
        return list(LOWERING_RULES) if is_claimed else []

    def _form(self, node: ir.Node) -> Hashable:
        """Describe a node by all that a parser may refuse it for, so that alike nodes compare equal."""

        def describe(value: ir.Value) -> Hashable:
            small = value.const_value is not None and value.const_value.size <= _COMPARED_ELEMENTS
            data = constant(value) if small else None
            return (
                value.dtype,
                self._analysis.shape(value),
                value.is_initializer(),
                None if data is None else data.tobytes(),
            )

        inputs = tuple(value and describe(value) for value in node.inputs)
        attributes = id(node) if subgraphs(node) else repr(sorted(node.attributes.items()))
        return operator_of(node), attributes, inputs, tuple(bool(value.name) for value in node.outputs)

    def _expand(self, node: ir.Node, rules: list[LoweringRule]) -> tuple[LoweringRule, list[ir.Value | None]] | None:
        """Return the first replacement that a rule gives."""
        outer = self._original
        if outer is None and node.op_type != "If":  # the nodes of a branch are still the user's own
            self._original = node
        reasons = []
        try:
            for rule in rules:
                write = rule.replacements.get(operator_of(node)) or rule.replacements.get(ANY)
                ctx = LoweringContext(node, self._editor, self._analysis, self._visit)
                try:
                    replacement = write(ctx) if write else None
                    if replacement is not None:
                        results = [replacement] if isinstance(replacement, ir.Value) else replacement
                        return rule, _checked(ctx, list(results))
                except DeclinedError as error:
                    reasons.append(str(error))
                except _MALFORMED as error:
                    log.info("Lowering %s as %s failed.", node.name, rule.name, exc_info=True)
                    reasons.append(f"its attributes and inputs do not fit together ({error})")
                except OldOpsetError as error:
                    self._history.opset_needed = max(self._history.opset_needed, error.needed)
                    reasons.append(f"its replacement needs opset {error.needed}")
        finally:
            self._original = outer
        if reasons:
            self._history.reasons[str(node.name)] = reasons[0]
        return None

    def _replace(self, node: ir.Node, rule: LoweringRule, results: list[ir.Value | None]) -> list[ir.Value]:
        for old, new in zip(node.outputs, results, strict=False):
            if new is None:
                continue
            new.type = new.type or old.type
            producer, graph = new.producer(), old.graph
            is_new = producer is not None and str(producer.name).startswith(f"{node.name}/")
            if old.is_graph_output() and graph is not None:
                positions = [index for index, value in enumerate(graph.outputs) if value is old]
                self._editor.replace(old, new)
                self._analysis.share(new, graph.outputs[positions[0]])
            else:
                self._editor.replace(old, new)
                if is_new and old.name and not new.is_graph_output() and self._original is None:
                    old.name, new.name = new.name, old.name  # users know a tensor by its name in their file
        if self._original is None:
            self._changed = True
            if node.name not in self._history.origins:
                fault = self._faulty[node].name if node in self._faulty else None
                self._history.lowered.append(ReplacedNode(str(node.name), node.op_type, rule.name, rule.becomes, fault))
        return [new or old for old, new in zip(node.outputs, [*results, *[None] * len(node.outputs)], strict=False)]


def _checked(ctx: LoweringContext, results: list[ir.Value | None]) -> list[ir.Value | None]:
    for index, value in enumerate(ctx.node.outputs):
        if ctx.is_read(index) and (index >= len(results) or results[index] is None):
            raise DeclinedError(f"its replacement does not give the output '{value.name}'")
    return results
