"""Ties a site to the nodes of one graph, and gives it a form there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from pipeline.graph.edit import Editor
from pipeline.graph.forms import composition
from pipeline.graph.forms.composition import Transformation
from pipeline.graph.forms.layers import Layer, Operands
from pipeline.graph.forms.reader import activation_of
from pipeline.graph.forms.writer import FormWriter


@dataclass(frozen=True)
class SiteMatch(ABC):
    """Holds the nodes of a site. The first is its main node."""

    kind: str
    nodes: Sequence[ir.Node]

    @property
    def name(self) -> str:
        """Returns the name that `tuning.forms` knows the site by."""
        return str(self.nodes[0].name) if self.kind == "layer" else f"{self.kind}@{self.nodes[0].name}"

    @property
    def sample(self) -> Sequence[ir.Node]:
        """Returns the nodes that a tiny model must hold."""
        return self.nodes

    @property
    def repeats(self) -> float:
        """Returns how many times the sample's work the whole site does."""
        return 1.0

    @abstractmethod
    def describe(self) -> str:
        """Says what the site computes, with no names and no weights."""

    @abstractmethod
    def forms(self, transformations: Sequence[Transformation]) -> list[str]:
        """Lists the forms worth timing, the most promising first."""


@dataclass(frozen=True)
class LocalMatch(SiteMatch):
    """Holds a site whose form can be written whatever the other sites' forms are."""

    @abstractmethod
    def apply(self, editor: Editor, form: str, transformations: Sequence[Transformation]) -> bool:
        """Writes the form in place of the site's nodes, and returns whether it fits. Those are left for pruning."""


@dataclass(frozen=True)
class LayerMatch(LocalMatch):
    """Holds a site that computes one layer, whose result is `result`."""

    layer: Layer
    operands: Callable[[], Operands]  # called late, since another site's form may replace the data
    result: ir.Value
    moves_activation: bool = field(default=True, kw_only=True)  # whether a form may compute it sooner

    def describe(self) -> str:
        return repr(self.layer)

    def forms(self, transformations: Sequence[Transformation]) -> list[str]:
        return composition.plausible_forms(self.layer, transformations)

    def apply(self, editor: Editor, form: str, transformations: Sequence[Transformation]) -> bool:
        if (steps := composition.steps_of(self.layer, form, transformations)) is None:
            return False
        activation = self.activation() if steps[0].only_moves and self.moves_activation else []
        writer, operands = self.start(editor, [*self.nodes, *(self.absorbed() if activation else ())])
        value = composition.write(writer, steps, operands, lambda new: writer.repeat_all(activation, self.result, new))
        self.replace_results(writer, value, activated=bool(activation))
        return True

    def start(self, editor: Editor, replaced: Sequence[ir.Node]) -> tuple[FormWriter, Operands]:
        """Returns a writer for a form that replaces these nodes, and the layer's operands."""
        operands = self.operands()
        return FormWriter(editor, replaced, operands.tensors), operands

    def activation(self) -> list[ir.Node]:
        """Returns the nodes after `result` that a form may compute sooner."""
        return activation_of(self.result)

    def absorbed(self) -> list[ir.Node]:
        """Returns the nodes that are replaced along with the site's own, when a form computes the activation."""
        return self.activation()

    def replace_results(self, writer: FormWriter, new: ir.Value, *, activated: bool) -> None:
        """Lets the readers of the site's result, or of its activation's, read `new`."""
        writer.editor.replace(self.activation()[-1].outputs[0] if activated else self.result, new)
