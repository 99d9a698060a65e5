"""Stores prepared graphs and their costs, so that a repeated run does not even import onnx.

Many specs give the same graph, so a graph is stored under its content, and a small entry for each spec names it.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.build.graph_spec import GraphSpec
from pipeline.cache import keys
from pipeline.cache.entries import checksum
from pipeline.core import files, system
from pipeline.core.record.build import Conversion
from pipeline.core.record.step import Note
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Point
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs
from pipeline.sources.source_model import SourceModel

FILE = "model.onnx"


@dataclass(frozen=True)
class PreparedGraphInfo:
    """Holds what the store keeps about the graph that one spec gives."""

    graph: str  # the key of its entry, which is its digest
    conversion: Conversion
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    notes: tuple[Note, ...]


@dataclass(frozen=True)
class PreparedGraph:
    """Refers to a prepared graph in the store."""

    digest: str
    path: Path = field(compare=False)
    spec: GraphSpec = field(compare=False)
    info: PreparedGraphInfo = field(compare=False)
    checked: bool = field(compare=False)  # against its checksum

    @property
    def source(self) -> SourceModel:
        """Returns the model that the graph was made from."""
        return self.spec.source

    @property
    def rewrites(self) -> tuple[str, ...]:
        """Returns the names of the rewrites that were asked for."""
        return self.spec.base.rewrites

    @property
    def conversion(self) -> Conversion:
        """Returns what the change of precision did."""
        return self.info.conversion

    def readable(self, context: JobContext) -> Path:
        """Returns the graph's file, after checking it against its checksum."""
        return self.path if self.checked else get_or_create(self.spec, context).path


def get_or_create(spec: GraphSpec, context: JobContext, *, unread: bool = False) -> PreparedGraph:
    """Returns the prepared graph for a spec, from the store or by converting the model.

    With `unread` a stored graph's checksum is not checked, so ask `readable` for the file.
    """
    store = context.store
    while True:
        stored = keys.get_or_create(
            store, "conversions", spec, PreparedGraphInfo, lambda folder: _prepare(spec, folder, context)
        )
        digest = stored.value.graph
        if entry := (store.peek if unread or not stored.reused else store.get)("graphs", digest):
            break
        store.get("graphs", digest)  # sets it aside, if it is there and damaged
        store.remove(stored.entry.folder)
    for note in stored.value.notes:
        context.note(note.text, note.level)
    return PreparedGraph(digest, entry.folder / FILE, spec, stored.value, checked=not (unread and stored.reused))


def _prepare(spec: GraphSpec, scratch: Path, context: JobContext) -> PreparedGraphInfo:
    from pipeline.build.conversion import convert
    from pipeline.graph.analysis import output_shapes
    from pipeline.graph.files import load

    context.progress("preparing the graph", 0, None)
    source, quiet = spec.source, context.quiet()
    model, conversion = convert(spec, quiet)
    load.save(model, scratch / FILE)
    saved = list(scratch.iterdir())
    digest = files.fingerprint({path.name: checksum(path) for path in saved})

    def move_in(folder: Path) -> dict[str, str]:
        for path in saved:
            system.replace(path, folder / path.name)
        return {"model": source.name, "precision": spec.precision}

    context.store.get_or_create("graphs", digest, move_in)
    for path in saved:
        path.unlink(missing_ok=True)
    info = load.describe(model)
    unread = {value.name for value in model.graph.inputs if not value.uses()}
    unread |= {tensor.name for tensor in source.info.inputs if tensor.unread}  # a Cast may be all that reads one now
    inputs = tuple(
        dataclasses.replace(tensor, is_shape_tensor=tensor.name in source.shape_tensors, unread=tensor.name in unread)
        for tensor in info.inputs
    )
    profiles = [pixel_inputs.engine_profile(source, profile) for profile in source.profiles]
    outputs = output_shapes.actual_output_shapes(model, inputs, info.outputs, profiles)
    return PreparedGraphInfo(digest, conversion, inputs, outputs, tuple(quiet.notes))


@dataclass(frozen=True)
class CostsSpec:
    """Holds what decides a graph's costs, and so their key in the store."""

    graph: PreparedGraph
    point: Point


@dataclass(frozen=True)
class GraphCosts:
    """Holds the cost of each node of a graph, as costs.json stores it."""

    format: int
    nodes: list[Any]  # graph.cost.NodeCost, in plain types once it is stored
    flops: int
    shares: dict[str, float]  # of the multiply-adds, by precision


def costs(graph: PreparedGraph, point: Point, context: JobContext) -> GraphCosts:
    """Returns each node's arithmetic and traffic, at these shapes of the source's inputs."""
    source = graph.source
    spec = CostsSpec(graph, pixel_inputs.engine_point(source, point))

    def make(folder: Path) -> GraphCosts:
        from pipeline.graph.analysis import cost, static_shapes
        from pipeline.graph.files import normalize
        from pipeline.graph.precision import step_products

        step_products.remove(model := normalize.load_normalized(graph.readable(context)))
        nodes = cost.node_costs(model, static_shapes.propagate(model, spec.point, source.shape_tensors))
        return GraphCosts(1, nodes, sum(node.flops for node in nodes), cost.flop_shares(nodes))

    return keys.get_or_create(context.store, "costs", spec, GraphCosts, make).value
