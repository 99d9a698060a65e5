"""Lists the changes to the whole model that tuning could try, and how much time each could save."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.graph import rewrites
from pipeline.graph.rewrites.matches import RewriteMatch, find_matches
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.sources.source_model import RewrittenModel
from pipeline.tuning.layer_times import EngineProfile
from pipeline.verify.evaluation import Attempt

_NOT_FOR_SPEED = ("split_clips",)
_RIVALS = ("conv_before_shuffle", "conv_before_shuffle_offset")  # two forms of one pattern
# Some rewrites pay only together. A group is tried if all of it matches, but for the helpers.
_HELPERS = frozenset({"pixel_shuffle", "pad_channels"})
_GROUPS = (
    *(("pixel_shuffle", name, "pad_channels") for name in _RIVALS),
    *(("pixel_shuffle", "deconv_as_shuffle", name, "pad_channels") for name in _RIVALS),
    ("pixel_shuffle", "conv_before_shuffle_offset"),
)
# Timing each layer's forms covers these. Padding is carried from layer to layer, which only the whole model shows.
_LAYER_BY_LAYER = rewrites.AS_FORMS - {"pad_channels"}
_LEAST_UNCOVERED = 3 * LEAST_GAIN  # of the time, in layers that were too small for forms of their own


@dataclass(frozen=True)
class SettingChanges:
    """Holds changes to the settings that tuning varies, each under its own name. None leaves a setting as it is."""

    precision: str | None = None
    rewrites: tuple[str, ...] = ()  # added to the user's own, as are the forms
    forms: tuple[str, ...] = ()
    opt_profile: bool | None = None
    aux_streams: int | None = None
    optimization_level: int | None = None
    streams: int | None = None
    cuda_graph: bool | None = None

    @property
    def chosen(self) -> set[str]:
        """Returns the names of the fields that are set, other than the rewrites and the forms."""
        return {name for name, value in vars(self).items() if value is not None} - {"rewrites", "forms"}

    @property
    def count(self) -> int:
        """Returns the number of changes, in which all the forms together are one."""
        return len(self.chosen) + len(self.rewrites) + bool(self.forms)

    def joined_with(self, other: SettingChanges) -> SettingChanges:
        """Returns both sets of changes as one."""
        names = {*self.rewrites, *other.rewrites}
        return replace(
            self,
            rewrites=tuple(name for name in rewrites.REWRITES if name in names),
            forms=(*self.forms, *other.forms),
            **{name: getattr(other, name) for name in other.chosen},
        )

    def conflicts_with(self, other: SettingChanges) -> bool:
        """Says whether both set one setting, or both have a form of one rewrite."""
        both_have_rivals = all(set(changes.rewrites) & set(_RIVALS) for changes in (self, other))
        return both_have_rivals or bool(self.chosen & other.chosen)

    def applied_to(self, settings: Settings) -> Settings:
        """Returns the settings with these changes."""

        def changes_to(group: object) -> dict[str, Any]:
            return {name: getattr(self, name) for name in self.chosen if hasattr(group, name)}

        tuning = settings.tuning
        return replace(
            settings,
            precision=self.precision or settings.precision,
            tuning=replace(tuning, rewrites=(*tuning.rewrites, *self.rewrites), forms=(*tuning.forms, *self.forms)),
            builder=replace(settings.builder, **changes_to(settings.builder)),
            benchmark=replace(settings.benchmark, **changes_to(settings.benchmark)),
        )


@dataclass(frozen=True)
class TuningOption:
    """Holds a change to try, and what the profile says of it."""

    changes: SettingChanges
    match: RewriteMatch | None = None  # what its rewrites change
    at_stake_ms: float | None = None
    futile: str | None = None  # why it cannot matter


def rewrite_matches(attempt: Attempt) -> list[RewriteMatch]:
    """Finds each rewrite, and each group of them, that matches something which the user's own have not changed."""
    source, user_rewrites = attempt.samples.source, attempt.settings.tuning.rewrites
    groups = [(name,) for name in rewrites.REWRITES if name not in _NOT_FOR_SPEED] + list(_GROUPS)
    groups = [kept for group in groups if (kept := tuple(name for name in group if name not in user_rewrites))]
    try:
        model = RewrittenModel(source, user_rewrites).model()
        matches = list(find_matches(model, groups, shapes.all_corners(source.profiles), source.shape_tensors))
    except InputError as error:
        attempt.context.note(f"no rewrite was tried: {error.message}")
        return []
    whole = (match for group, match in zip(groups, matches, strict=True) if set(group) - _HELPERS <= set(match.matched))
    return list({match.matched: match for match in whole if match.matched}.values())


def for_rewrites(
    matches: Sequence[RewriteMatch], profile: EngineProfile, covered: frozenset[str]
) -> list[TuningOption]:
    """Lists an option for each rewrite that matches, those with the most time at stake first.

    `covered` has the nodes whose forms are timed in tiny engines.
    """

    def option_for(match: RewriteMatch) -> TuningOption:
        at_stake_ms = profile.time_changed_by(match.nodes, match.constants)
        share = at_stake_ms / profile.compute_ms
        futile = f"what it changes takes {share:.1%} of the time" if share < LEAST_GAIN else None
        if not futile and _LAYER_BY_LAYER.issuperset(match.matched) and match.nodes & covered:
            uncovered_ms = at_stake_ms - sum(layer.ms for layer in profile.layers_of(match.nodes & covered))
            if uncovered_ms < _LEAST_UNCOVERED * profile.compute_ms:
                futile = "the forms of its layers are timed one by one"
        return TuningOption(SettingChanges(rewrites=tuple(match.matched)), match, at_stake_ms, futile)

    return sorted(map(option_for, matches), key=lambda option: -(option.at_stake_ms or 0))


def for_settings(attempt: Attempt, profile: EngineProfile) -> list[TuningOption]:
    """Lists the options that leave the graph as it is."""
    return [*_for_the_workload(attempt), *_for_the_builder(attempt, profile)]


def _for_the_workload(attempt: Attempt) -> Iterator[TuningOption]:
    settings, source = attempt.settings, attempt.samples.source
    untried = [] if settings.builder.opt_profile else shapes.missing_opt_profiles(source.profiles)
    if source.point_to_time(settings.benchmark.shapes) in shapes.all_corners(untried):
        yield TuningOption(SettingChanges(opt_profile=True))
    if settings.tuning.objective == "throughput":
        yield from (
            TuningOption(SettingChanges(streams=count)) for count in (2, 4, 8) if count != settings.benchmark.streams
        )


def _for_the_builder(attempt: Attempt, profile: EngineProfile) -> Iterator[TuningOption]:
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
