"""Hands each node or operator that the whole model's settings name to the parts that have it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from pipeline.cache import keys
from pipeline.config.settings import Settings
from pipeline.core import wildcards
from pipeline.core.errors import InputError, choices
from pipeline.core.overrides import Overrides
from pipeline.job_context import JobContext
from pipeline.parts import cpu_parts
from pipeline.parts.multipart_model import Part
from pipeline.sources.source_model import OnnxFile

_BY_OPERATOR = "casting.keep_ops"
_KEYS = ("casting.keep_nodes", "calibration.skip_nodes", "lowering.nodes", _BY_OPERATOR)


@dataclass(frozen=True)
class _NodeListSpec:
    listed_file: OnnxFile


@dataclass(frozen=True)
class _NodeList:
    names: tuple[str, ...]
    operators: tuple[str, ...]

    def has(self, key: str, pattern: str) -> bool:
        if key == _BY_OPERATOR:
            return pattern.lower() in map(str.lower, self.operators)
        return bool(wildcards.matching(pattern, self.names))

    def has_origin_of(self, pattern: str) -> bool:
        """Tells whether a name could be that of a node which a lowering or a rewrite makes from one of these."""
        return any(pattern.startswith(f"{name}/") for name in self.names)


def share_out(settings: Settings, parts: Sequence[Part], context: JobContext) -> dict[str, Overrides]:
    """Returns each part's share of these settings. What no part has is refused, as it is for a single model."""
    asked: dict[str, Sequence[str]] = {key: patterns for key in _KEYS if (patterns := attrgetter(key)(settings))}
    shares: dict[str, Overrides] = {part.name: {key: [] for key in asked} for part in parts}
    nodes = {part.name: _nodes_of(part.onnx, context) for part in parts} if asked else {}
    for key, patterns in asked.items():
        for pattern in patterns:
            owners = [name for name, listed in nodes.items() if listed.has(key, pattern)]
            owners = owners or [name for name, listed in nodes.items() if listed.has_origin_of(pattern)]
            if not owners:
                raise _in_no_part(key, pattern, list(nodes.values()))
            for name in owners:
                shares[name][key].append(pattern)
    return shares


def _in_no_part(key: str, pattern: str, nodes: Sequence[_NodeList]) -> InputError:
    if key == _BY_OPERATOR:
        operators = sorted({operator for listed in nodes for operator in listed.operators})
        return InputError(f"{key}: no engine of the model has a {pattern} node.", choices(pattern, operators))
    examples = ", ".join([name for listed in nodes for name in listed.names][:5])
    return InputError(f"{key}: no node in any engine matches '{pattern}'.", f"node names look like: {examples}.")


def _nodes_of(path: Path, context: JobContext) -> _NodeList:
    file = cpu_parts.read(path, context).file

    def make(folder: Path) -> _NodeList:
        from pipeline.graph.edit import all_nodes

        nodes = list(all_nodes(file.copy().graph))
        return _NodeList(tuple(str(node.name) for node in nodes), tuple(sorted({node.op_type for node in nodes})))

    return keys.get_or_create(context.store, "models", _NodeListSpec(file), _NodeList, make).value
