"""Makes the graph in the source's own types, after every exact change to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.artifacts.source import Source
from pipeline.signature import shapes

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Rewritten:
    source: Source
    rewrites: tuple[str, ...]

    def apply(self) -> tuple[ir.Model, list[str]]:
        """Return a graph of one's own to edit, and the rewrites that matched something in it."""
        from pipeline.graph import padding, rewrites

        source, model = self.source, self.source.graph()
        points = shapes.all_corners(source.profiles)
        padding.make_explicit(model, points, source.shape_tensors)
        return rewrites.apply(model, self.rewrites, points, source.shape_tensors)

    def model(self) -> ir.Model:
        return self.apply()[0]
