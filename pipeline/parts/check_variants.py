"""Defines how the check of a chain may differ from the chain that is deployed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipeline.sources.source_model import OnnxFile

if TYPE_CHECKING:
    from pipeline.graph.execution.synthetic import Arrays


@dataclass(frozen=True)
class CheckVariants:
    """Holds what the checks use in place of some steps on onnxruntime, to keep both sides on the same path."""

    graphs: Mapping[str, OnnxFile] = field(default_factory=dict)  # by part; each gives the outputs of that part
    # Adds to one case's feeds the further tensors that those graphs read.
    with_more_feeds: Callable[[Arrays], Arrays] = field(default=dict, compare=False)
