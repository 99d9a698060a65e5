"""Groups a model's sites by signature, and picks a set of forms that can be applied together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from pipeline.build import prepared_graph
from pipeline.build.prepared_graph import PreparedGraph
from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.graph.forms.catalog import FormCatalog, Site
from pipeline.sources.source_model import RewrittenModel
from pipeline.trt.roofline.engine_layers import GraphNode
from pipeline.tuning.layer_times import with_origins
from pipeline.verify.evaluation import Attempt

# A tiny engine has no calibration, so quantized layers are left to the rewrites of the whole model.
_TIMED_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


@dataclass(frozen=True)
class SiteGroup:
    """Holds the sites of a model that have one signature and precision, so that one timing serves them all."""

    sites: tuple[Site, ...]
    precision: str

    @property
    def subject(self) -> list[str]:
        """Returns what the group's results are stored under."""
        return ["site", self.sites[0].signature, self.precision]


@dataclass(frozen=True)
class FormChoice:
    """Holds a form that won for a site, and what it is expected to save in the whole model."""

    site: Site
    form: str
    saved_ms: float
    group: SiteGroup


def catalog_of(attempt: Attempt, rewrites: Sequence[str] = ()) -> FormCatalog:
    """Returns the sites that the model has after the user's rewrites and these."""
    source, settings = attempt.samples.source, attempt.settings
    model = RewrittenModel(source, (*settings.tuning.rewrites, *rewrites)).model()
    point = source.point_to_time(settings.benchmark.shapes)
    return FormCatalog(model, shapes.all_corners(source.profiles), source.shape_tensors, timed_at=point)


def catalog_or_note(attempt: Attempt) -> FormCatalog | None:
    """Returns the model's sites, or None after a note on why its graph cannot be rewritten."""
    try:
        return catalog_of(attempt)
    except InputError as error:
        attempt.context.note(f"no equal form was tried: {error.message}")
        return None


def groups_of(catalog: FormCatalog, attempt: Attempt, graph: PreparedGraph) -> list[SiteGroup]:
    """Groups the sites that tuning may change, each in the precision that it has in the prepared graph."""
    settings, source = attempt.settings, attempt.samples.source
    costs = prepared_graph.costs(graph, source.point_to_time(settings.benchmark.shapes), attempt.context)
    heaviest: dict[str, GraphNode] = {}
    for node in sorted(msgspec.convert(costs.nodes, list[GraphNode], from_attributes=True), key=_work):
        heaviest |= dict.fromkeys(with_origins([node.name]), node) if node.op != "Cast" else {}
    named = {entry.rpartition(":")[0] for entry in settings.tuning.forms}
    users_own = [site for site in catalog.sites if site.name in named]
    alike: dict[tuple[str, str], list[Site]] = defaultdict(list)
    for site in catalog.sites:
        nodes = [heaviest[name] for name in site.nodes if name in heaviest]
        if nodes and site.name not in named and not any(map(site.overlaps, users_own)):
            precision = max(nodes, key=_work).precision
            alike[site.signature, "tf32" if precision == "fp32" != settings.precision else precision].append(site)
    return [
        SiteGroup(tuple(sites), precision) for (_, precision), sites in alike.items() if precision in _TIMED_PRECISIONS
    ]


def _work(node: GraphNode) -> tuple[int, int]:
    return node.flops, sum(node.reads.values())


def choices_for(group: SiteGroup, form: str, saved_ms: float) -> list[FormChoice]:
    """Gives each site of a group a form that saved this much in its tiny engine."""
    return [FormChoice(site, form, saved_ms * site.repeats, group) for site in group.sites]


def without_overlaps(choices: Iterable[FormChoice]) -> list[FormChoice]:
    """Picks choices that share no node, the largest saving first.

    A choice that spans several layers gives way if those layers' own forms save more between them.
    """
    waiting, picked = sorted(choices, key=lambda choice: -choice.saved_ms), []
    while waiting:
        first, *waiting = waiting
        rivals: list[FormChoice] = []
        for other in waiting:
            if first.site.overlaps(other.site) and not any(other.site.overlaps(rival.site) for rival in rivals):
                rivals.append(other)
        if first.saved_ms >= sum(rival.saved_ms for rival in rivals):
            picked.append(first)
            waiting = [other for other in waiting if not first.site.overlaps(other.site)]
    return picked


def still_fitting(choices: Iterable[FormChoice], catalog: FormCatalog) -> list[FormChoice]:
    """Keeps the choices whose sites and forms are also in the catalog of a model that was rewritten since."""
    by_name = {site.name: site for site in catalog.sites}
    return without_overlaps(
        FormChoice(site, choice.form, choice.saved_ms, choice.group)
        for choice in choices
        if (site := by_name.get(choice.site.name)) and choice.form in catalog.forms(site)
    )
