"""Lists what tuning could try, and how much time the profile says that each could save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.signature import shapes
from pipeline.graph import rewrites
from pipeline.graph.rewrites.matches import RewriteMatch, find_matches
from pipeline.runtime.inspector import LayerProfile
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.trt.trtexec import exports
from pipeline.trt.trtexec.observed import TrtexecResults
from pipeline.verify.evaluation import Attempt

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
class SettingChanges:
    """Holds changes to the settings that tuning varies, each under its own name. None leaves a setting as it is."""

    precision: str | None = None
    rewrites: tuple[str, ...] = ()  # added to the user's user_rewrites
    opt_profile: bool | None = None
    aux_streams: int | None = None
    optimization_level: int | None = None
    streams: int | None = None
    cuda_graph: bool | None = None

    @property
    def chosen(self) -> set[str]:
        """Returns the names of the fields that are set, other than the rewrites."""
        return {name for name, value in vars(self).items() if value is not None and name != "rewrites"}

    def conflicts_with(self, other: SettingChanges) -> bool:
        """Says whether both set one setting, or both have a form of one rewrite."""
        both_have_rivals = all(set(changes.rewrites) & set(_RIVALS) for changes in (self, other))
        return both_have_rivals or bool(self.chosen & other.chosen)

    def applied_to(self, settings: Settings) -> Settings:
        """Returns the settings with these changes."""

        def changes_to(group: object) -> dict[str, Any]:
            return {name: getattr(self, name) for name in self.chosen if hasattr(group, name)}

        return replace(
            settings,
            precision=self.precision or settings.precision,
            tuning=replace(settings.tuning, rewrites=(*settings.tuning.rewrites, *self.rewrites)),
            builder=replace(settings.builder, **changes_to(settings.builder)),
            benchmark=replace(settings.benchmark, **changes_to(settings.benchmark)),
        )


@dataclass(frozen=True)
class TuningOption:
    """Holds a change to try, and what the profile says of it."""

    changes: SettingChanges
    pattern: tuple[str, ...] = ()  # of the nodes that its rewrites change
    at_stake_ms: float | None = None
    futile: str | None = None  # why it cannot matter


@dataclass(frozen=True)
class LayerTimeShares:
    """Holds where an engine's time goes."""

    source: str
    shares: dict[str | None, float]  # by layer
    nodes: Mapping[str, Sequence[str]]  # by layer
    streams: int  # 0 if unknown

    @staticmethod
    def of(layers: LayerProfile, kernels: KernelProfile | None) -> LayerTimeShares:
        """Reads the shares from CUPTI's kernel times if there are any, or else from TensorRT's layer times."""
        times: dict[str | None, float] = defaultdict(float)
        timed = (
            [(kernel.layer, kernel.share_ms) for kernel in kernels.kernels] if kernels else layers.average_ms.items()
        )
        for layer, ms in timed:
            times[layer] += ms
        observed, total_ms = TrtexecResults(), sum(times.values())
        exports.add({"Layers": []} | layers.information, Path("layers.json"), observed)
        return LayerTimeShares(
            "cupti" if kernels else "tensorrt",
            {layer: ms / total_ms for layer, ms in times.items()} if total_ms else {None: 1.0},
            {name: info.nodes for name, info in observed.layer_info.items()},
            layers.streams,
        )

    def share_of(self, match: RewriteMatch) -> float:
        """Sums the time share of the layers that hold a node which it changes, or only constants which it folds."""
        held = {layer: set(self.nodes.get(layer or "", ())) for layer in self.shares}
        # A node that no layer names may be in any layer that names none.
        lost = bool(match.nodes.difference(*held.values()))
        touched = {
            layer: bool(nodes & match.nodes or nodes <= match.constants) if nodes else lost
            for layer, nodes in held.items()
        }
        return sum(share for layer, share in self.shares.items() if touched[layer])


def rewrite_matches(attempt: Attempt) -> list[RewriteMatch]:
    """Finds each rewrite, and each group of them, that matches something which the user's own have not changed."""
    source, user_rewrites = attempt.samples.source, attempt.settings.tuning.rewrites
    groups = [(name,) for name in rewrites.REWRITES if name not in _NOT_FOR_SPEED] + list(_GROUPS)
    groups = [kept for group in groups if (kept := tuple(name for name in group if name not in user_rewrites))]
    try:
        model = attempt.rewritten_model.model()
        matches = list(find_matches(model, groups, shapes.all_corners(source.profiles), source.shape_tensors))
    except InputError as error:
        attempt.context.note(f"no rewrite was tried: {error.message}")
        return []
    whole = (match for group, match in zip(groups, matches, strict=True) if set(group) - _HELPERS <= set(match.matched))
    return list({match.matched: match for match in whole if match.matched}.values())


def precisions(attempt: Attempt) -> list[TuningOption]:
    """Lists the other precisions that the user allows."""
    settings = attempt.settings
    return [
        TuningOption(SettingChanges(precision=name))
        for name in settings.tuning.precisions
        if name != settings.precision
    ]


def ranked(
    attempt: Attempt, matches: Sequence[RewriteMatch], profile: LayerTimeShares, compute_ms: float
) -> list[TuningOption]:
    """Lists the options that keep the precision, those with the most at stake first."""

    def option_for(match: RewriteMatch) -> TuningOption:
        share = profile.share_of(match)
        futile = f"what it changes takes {share:.1%} of the time" if share < LEAST_GAIN else None
        return TuningOption(SettingChanges(rewrites=tuple(match.matched)), match.pattern, share * compute_ms, futile)

    by_stake = sorted(map(option_for, matches), key=lambda option: -(option.at_stake_ms or 0))
    return [*_for_the_workload(attempt), *by_stake, *_for_the_builder(attempt, profile)]


def _for_the_workload(attempt: Attempt) -> Iterator[TuningOption]:
    settings, source = attempt.settings, attempt.samples.source
    untried = [] if settings.builder.opt_profile else shapes.missing_opt_profiles(source.profiles)
    if source.point_to_time(settings.benchmark.shapes) in shapes.all_corners(untried):
        yield TuningOption(SettingChanges(opt_profile=True))
    if settings.tuning.objective == "throughput":
        yield from (
            TuningOption(SettingChanges(streams=count)) for count in (2, 4, 8) if count != settings.benchmark.streams
        )


def _for_the_builder(attempt: Attempt, profile: LayerTimeShares) -> Iterator[TuningOption]:
    """Lists the builder options to try. What the user set is not searched."""
    settings, can = attempt.settings, attempt.context.host.can
    if settings.builder.aux_streams is None:
        yield TuningOption(
            SettingChanges(aux_streams=0), futile="it uses one stream already" if profile.streams == 1 else None
        )
        yield TuningOption(
            SettingChanges(aux_streams=7), futile="it uses several streams already" if profile.streams > 1 else None
        )
    if settings.builder.optimization_level is None:
        futile = None if can.uses_timing_cache else f"{can.title} times no kernels while it builds"
        yield TuningOption(SettingChanges(optimization_level=5), futile=futile)
    if settings.benchmark.cuda_graph:
        yield TuningOption(SettingChanges(cuda_graph=False))


def combined(options: Sequence[TuningOption]) -> Iterator[TuningOption]:
    """Combines the first option with the second, and so on, leaving out any that conflicts with an earlier one."""
    total = no_change = SettingChanges()
    for option in options:
        names = {*total.rewrites, *option.changes.rewrites}
        merged = replace(
            total,
            rewrites=tuple(name for name in rewrites.REWRITES if name in names),
            **{name: getattr(option.changes, name) for name in option.changes.chosen},
        )
        if not total.conflicts_with(option.changes) and merged != total:
            together = option if total == no_change else TuningOption(merged)
            total = together.changes
            yield together
