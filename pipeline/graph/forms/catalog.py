"""Lists the sites of a model and their equal forms, makes a tiny model of each, and applies the forms that won."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import Editor, prune
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.forms import attention, merging, padded_regions, resizing
from pipeline.graph.forms.channel_padder import pad_channels
from pipeline.graph.forms.matches import LayerMatch, LocalMatch, SiteMatch
from pipeline.graph.forms.padded_regions import CHANNELS, RegionMatch
from pipeline.graph.forms.reader import LayerReader
from pipeline.graph.forms.tiny_models import ModelCutter
from pipeline.graph.forms.transformations import TRANSFORMATIONS

_OPSET = 11  # Slice and Pad take inputs, and DepthToSpace has a mode


@dataclass(frozen=True)
class Site:
    """Describes a layer, or a group of layers, that has other forms."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    signature: str  # what its speed rests on: geometry, types and neighbours, with no names and no weights
    repeats: float = 1.0  # how many times a saving in its tiny model is to be expected in the whole model

    def overlaps(self, other: Site) -> bool:
        """Tells whether a form of one site leaves no room for a form of the other."""
        return not self.kind == other.kind == CHANNELS and not set(self.nodes).isdisjoint(other.nodes)

    def entry(self, form: str) -> str:
        """Returns the entry of `tuning.forms` that gives the site this form."""
        return f"{self.name}:{form}"


class FormCatalog:
    """Holds the sites of a model. Their forms hold at all `points`, and are ranked for the shapes `timed_at`."""

    def __init__(
        self, model: ir.Model, points: Sequence[Point], shape_tensors: frozenset[str], timed_at: Point
    ) -> None:
        model, points = upgraded(model), list(points) if timed_at in points else [*points, timed_at]
        analysis, timed_corner = ShapeAnalysis.of_main_graph(model, points, shape_tensors), points.index(timed_at)
        self._cutter = ModelCutter(model, analysis.corners[timed_corner])
        matches = find_matches(LayerReader(model, analysis, timed_corner))
        self._matches = {match.name: match for match in matches if self._cutter.can_cut(match.sample)}
        self.sites = [self._site(match) for match in self._matches.values()]

    def _site(self, match: SiteMatch) -> Site:
        before, after = ([node.op_type for node in nodes] for nodes in self._cutter.neighbours(match.sample))
        signature = f"{match.describe()} in {match.nodes[0].outputs[0].dtype} after {before} before {after}"
        return Site(match.name, match.kind, tuple(str(node.name) for node in match.nodes), signature, match.repeats)

    def forms(self, site: Site) -> list[str]:
        """Lists the forms of a site that are worth timing, the most promising first."""
        return self._matches[site.name].forms(TRANSFORMATIONS)

    def tiny_model(self, site: Site, form: str | None = None) -> ir.Model:
        """Returns the site and its neighbours at the timed shapes, in this form or as they are.

        Every form of a site has the same inputs and outputs.
        """
        match = self._matches[site.name]
        model = self._cutter.cut(match.sample)
        if form and isinstance(match, RegionMatch) and (width := match.width_in(form)):
            return _pad_regions(model, {match.channels: width}, [{}], frozenset())
        return apply_forms(model, [site.entry(form)], [{}]) if form else model


def upgraded(model: ir.Model) -> ir.Model:
    """Returns the model at an opset in which forms and rewrites can be written."""
    return at_opset(model, _OPSET, "rewriting")


def find_layers(reader: LayerReader) -> Iterator[LayerMatch]:
    """Yields each node that is a site on its own."""
    readers = (reader.convolution, reader.transposed_convolution, reader.product, reader.pool, reader.reduction)
    for node in reader.model.graph:
        layers = (read(node) for read in (*readers, reader.normalization, partial(resizing.resampling, reader)))
        if layer := next(filter(None, layers), None):
            yield LayerMatch("layer", [node], layer, partial(reader.operands, node), node.outputs[0])


def find_matches(reader: LayerReader) -> list[SiteMatch]:
    """Lists every site of the main graph."""
    finders = (
        find_layers,
        merging.find_siblings,
        merging.find_branches,
        resizing.find_upsampled,
        resizing.find_commuting,
        attention.find_attentions,
        padded_regions.find_regions,
    )
    return [match for find in finders for match in find(reader)]


def apply_forms(
    model: ir.Model, entries: Sequence[str], points: Sequence[Point], shape_tensors: frozenset[str] = frozenset()
) -> ir.Model:
    """Returns the model with the forms that these entries of `tuning.forms` name. It may be edited in place."""
    if not entries:
        return model
    model = upgraded(model)
    reader = LayerReader(model, ShapeAnalysis.of_main_graph(model, points, shape_tensors))
    matches = {match.name: match for match in find_matches(reader)}
    chosen = _chosen(entries, matches)
    editor, widths = Editor(model), {}
    # From the last to the first, so that new names are made from the model's own, and do not grow from site to site.
    order = {node: index for index, node in enumerate(model.graph)}
    for name in sorted(chosen, key=lambda name: -order[matches[name].nodes[0]]):
        match, form = matches[name], chosen[name]
        if isinstance(match, RegionMatch) and (width := match.width_in(form)):
            widths[match.channels] = width
        elif not (isinstance(match, LocalMatch) and match.apply(editor, form, TRANSFORMATIONS)):
            offered = ", ".join(match.forms(TRANSFORMATIONS)[:8])
            fix = f"use a form such as {offered}." if offered else "leave this site out."
            raise InputError(f"tuning.forms: '{form}' is not a form of '{name}' at these shapes.", fix)
    prune(model)
    return _pad_regions(model, widths, points, shape_tensors) if widths else model


def _pad_regions(
    model: ir.Model, widths: Mapping[int, int], points: Sequence[Point], shape_tensors: frozenset[str]
) -> ir.Model:
    reader = LayerReader(model, ShapeAnalysis.of_main_graph(model, points, shape_tensors))
    pad_channels(reader, lambda channels: widths.get(channels, channels), pad_entries=True)
    prune(model)
    return model


def _chosen(entries: Sequence[str], matches: Mapping[str, SiteMatch]) -> dict[str, str]:
    """Returns the form of each site by its name, after checking that the sites exist and share no node."""
    chosen: dict[str, str] = {}
    for name, _, form in (entry.rpartition(":") for entry in entries):
        if name not in matches:
            nearest = difflib.get_close_matches(name, matches, n=5, cutoff=0)
            fix = choices(name, nearest) if nearest else "leave tuning.forms empty."
            raise InputError(f"tuning.forms: this model has no site '{name}'.", fix)
        if chosen.setdefault(name, form) != form:
            raise InputError(f"tuning.forms: '{name}' is given two forms.", "keep one, or join them with '+'.")
    owners: dict[ir.Node, str] = {}
    sites = (matches[name] for name in chosen if matches[name].kind != CHANNELS)
    for name, node in itertools.chain.from_iterable(((site.name, node) for node in site.nodes) for site in sites):
        if owners.setdefault(node, name) != name:
            raise InputError(f"tuning.forms: '{owners[node]}' and '{name}' both hold '{node.name}'.", "keep one.")
    return chosen
