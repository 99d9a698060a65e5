"""Lists what tuning could try, and how much time the profile says that each could save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.overrides import Overrides
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.signature import shapes
from pipeline.graph import rewrites
from pipeline.graph.rewrites.matches import RewriteMatch, find_matches
from pipeline.runtime.inspector import LayerProfile
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.sources.source_model import RewrittenModel
from pipeline.trt.trtexec import exports
from pipeline.trt.trtexec.observed import TrtexecResults
from pipeline.verify.evaluation import Attempt

REWRITES = "tuning.rewrites"
_NOT_FOR_SPEED = ("split_clips",)
_RIVALS = ("conv_before_shuffle", "conv_before_shuffle_offset")  # two forms of one pattern
# Some rewrites pay only together. A group is tried if all of it matches, but for the helpers.
_HELPERS = frozenset({"pixel_shuffle", "pad_channels"})
_GROUPS = (
    *(("pixel_shuffle", name, "pad_channels") for name in _RIVALS),
    *(("pixel_shuffle", "deconv_as_shuffle", name, "pad_channels") for name in _RIVALS),
    ("pixel_shuffle", "conv_before_shuffle_offset"),
    ("merge_siblings", "pad_channels"),
)


@dataclass(frozen=True)
class TuningOption:
    changes: Overrides
    pattern: tuple[str, ...] = ()  # of the nodes that its rewrites change
    at_stake_ms: float | None = None
    futile: str | None = None  # why it cannot matter

    @property
    def choices(self) -> set[str]:
        """Moves that make the same choice cannot be combined."""
        rival = any(name in _RIVALS for name in self.changes.get(REWRITES, ()))
        return set(self.changes) - {REWRITES} | ({_RIVALS[0]} if rival else set())


@dataclass(frozen=True)
class LayerTimeShares:
    """Holds where an engine's time goes."""

    source: str
    shares: dict[str | None, float]  # by layer
    nodes: Mapping[str, Sequence[str]]  # by layer
    streams: int  # 0 if unknown

    @staticmethod
    def of(layers: LayerProfile, kernels: KernelProfile | None) -> LayerTimeShares:
        times: dict[str | None, float] = defaultdict(float)
        for layer, ms in [(x.layer, x.share_ms) for x in kernels.kernels] if kernels else layers.average_ms.items():
            times[layer] += ms
        observed, total_ms = TrtexecResults(), sum(times.values())
        exports.add({"Layers": []} | layers.information, Path("layers.json"), observed)
        return LayerTimeShares(
            "cupti" if kernels else "tensorrt",
            {layer: ms / total_ms for layer, ms in times.items()} if total_ms else {None: 1.0},
            {name: info.nodes for name, info in observed.layer_info.items()},
            layers.streams,
        )

    def share_of(self, footprint: RewriteMatch) -> float:
        """Sum the time share of the layers that hold a node which it changes, or only constants which it folds."""
        held = {layer: set(self.nodes.get(layer or "", ())) for layer in self.shares}
        # A node that no layer names may be in any layer that names none.
        lost = bool(footprint.nodes.difference(*held.values()))
        touched = {
            layer: bool(nodes & footprint.nodes or nodes <= footprint.constants) if nodes else lost
            for layer, nodes in held.items()
        }
        return sum(share for layer, share in self.shares.items() if touched[layer])


def footprints(attempt: Attempt) -> list[RewriteMatch]:
    """Survey each rewrite, and each group of them, that matches something which the user's own have not changed."""
    source, own = attempt.samples.source, attempt.settings.tuning.rewrites
    groups = [(name,) for name in rewrites.REWRITES if name not in _NOT_FOR_SPEED] + list(_GROUPS)
    groups = [kept for group in groups if (kept := tuple(name for name in group if name not in own))]
    try:
        model = RewrittenModel(source, own).model()
        footprints = list(find_matches(model, groups, shapes.all_corners(source.profiles), source.shape_tensors))
    except InputError as error:
        attempt.context.note(f"no rewrite was tried: {error.message}")
        return []
    whole = (
        footprint
        for group, footprint in zip(groups, footprints, strict=True)
        if set(group) - _HELPERS <= set(footprint.matched)
    )
    return list({footprint.matched: footprint for footprint in whole if footprint.matched}.values())


def precisions(attempt: Attempt) -> list[TuningOption]:
    settings = attempt.settings
    return [TuningOption({"precision": name}) for name in settings.tuning.precisions if name != settings.precision]


def ranked(
    attempt: Attempt, footprints: Sequence[RewriteMatch], profile: LayerTimeShares, compute_ms: float
) -> list[TuningOption]:
    """List the moves that keep the precision, those with the most at stake first."""

    def move(footprint: RewriteMatch) -> TuningOption:
        share = profile.share_of(footprint)
        futile = f"what it changes takes {share:.1%} of the time" if share < LEAST_GAIN else None
        return TuningOption({REWRITES: list(footprint.matched)}, footprint.pattern, share * compute_ms, futile)

    by_stake = sorted(map(move, footprints), key=lambda option: -(option.at_stake_ms or 0))
    return [*_for_the_workload(attempt), *by_stake, *_for_the_builder(attempt, profile)]


def _for_the_workload(attempt: Attempt) -> Iterator[TuningOption]:
    settings, source = attempt.settings, attempt.samples.source
    untried = [] if settings.builder.opt_profile else shapes.missing_opt_profiles(source.profiles)
    if source.point_to_time(settings.benchmark.shapes) in shapes.all_corners(untried):
        yield TuningOption({"builder.opt_profile": True})
    if settings.tuning.objective == "throughput":
        yield from (
            TuningOption({"benchmark.streams": count}) for count in (2, 4, 8) if count != settings.benchmark.streams
        )


def _for_the_builder(attempt: Attempt, profile: LayerTimeShares) -> Iterator[TuningOption]:
    """List the builder options to try. What the user set is not searched."""
    settings, can = attempt.settings, attempt.context.host.can
    if settings.builder.aux_streams is None:
        yield TuningOption(
            {"builder.aux_streams": 0}, futile="it uses one stream already" if profile.streams == 1 else None
        )
        yield TuningOption(
            {"builder.aux_streams": 7}, futile="it uses several streams already" if profile.streams > 1 else None
        )
    if settings.builder.optimization_level is None:
        futile = None if can.uses_timing_cache else f"{can.title} times no kernels while it builds"
        yield TuningOption({"builder.optimization_level": 5}, futile=futile)
    if settings.benchmark.cuda_graph:
        yield TuningOption({"benchmark.cuda_graph": False})


def combined(moves: Sequence[TuningOption]) -> Iterator[TuningOption]:
    """Combine the first move with the second, and so on, leaving out any that conflicts with an earlier one."""
    total = TuningOption({})
    for move in moves:
        names = {*total.changes.get(REWRITES, ()), *move.changes.get(REWRITES, ())}
        changes = (
            total.changes | move.changes | ({REWRITES: [x for x in rewrites.REWRITES if x in names]} if names else {})
        )
        if not total.choices & move.choices and changes != total.changes:
            total = TuningOption(changes) if total.changes else move
            yield total
