"""Finds the fastest form of each layer that is far from its limit, from the store or by timing tiny engines."""

from __future__ import annotations

import functools
import logging
from concurrent.futures import Future
from dataclasses import dataclass, field

from pipeline.cache.winners import Measured, WinnerStore
from pipeline.core.errors import expected
from pipeline.core.record.tuning import SiteTrial
from pipeline.graph.forms.catalog import FormCatalog
from pipeline.graph.forms.padded_regions import CHANNELS
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.tuning import sites
from pipeline.tuning.form_trials import FormTrials, NotWantedError
from pipeline.tuning.layer_times import EngineProfile
from pipeline.tuning.sites import FormChoice, SiteGroup
from pipeline.tuning.workers import OutOfTimeError, WorkerPool

log = logging.getLogger(__name__)

MOST_TINY_ENGINES = 48  # for one model, the plain layers among them; each compiles for a second or two
# A site's nth form is worth timing while its time above the limit, divided by n squared, is this share of the engine's.
# Forms come the most promising first, and on an H100 nearly every winner was among its site's first three.
_LEAST_SHARE = LEAST_GAIN / 2


@dataclass
class _GroupState:
    """Holds what the profile, the store and this search say about one group of sites."""

    group: SiteGroup
    ms: float
    limit_ms: float
    excess_ms: float
    forms: list[str]  # those on offer, the most promising first
    saved_ms: dict[str, float | None]  # in one tiny engine, by form
    running: dict[str, Future[float | None]] = field(default_factory=dict)
    timed_now: bool = False

    @property
    def gain_so_far_ms(self) -> float:
        """Returns what the best form yet saves in the whole model. Workers ask while other forms are still timed."""
        timed = [
            outcome.result() for outcome in list(self.running.values()) if outcome.done() and not outcome.exception()
        ]
        return max(ms or 0 for ms in (0, *self.saved_ms.values(), *timed)) * _repeats(self.group)

    @property
    def winner(self) -> tuple[str, float] | None:
        """Returns the form that saves the most, with its saving, if any saves something."""
        gains = {form: ms for form, ms in self.saved_ms.items() if ms is not None and ms > 0}
        return max(gains.items(), key=lambda gain: gain[1], default=None)


class SiteSearch:
    """Spends a fixed number of tiny engines on the sites with the most time above their limits."""

    def __init__(self, profile: EngineProfile, winners: WinnerStore) -> None:
        self._profile, self._winners, self._least_ms = profile, winners, _LEAST_SHARE * profile.compute_ms
        self._states: list[_GroupState] = []
        self.finished = True

    def rank(self, catalog: FormCatalog, groups: list[SiteGroup]) -> None:
        """Orders the groups by their time above their limits, and reads what the store knows about each."""
        for group in groups:
            layers = self._profile.layers_of({node for site in group.sites for node in site.nodes})
            excess_ms, known = sum(layer.excess_ms for layer in layers), self._winners.read(group.subject).saved_ms
            if known or excess_ms >= self._least_ms:
                forms = catalog.forms(group.sites[0])
                state = _GroupState(
                    group,
                    ms=sum(layer.ms for layer in layers),
                    limit_ms=sum(min(layer.limit_ms, layer.ms) for layer in layers),
                    excess_ms=excess_ms,
                    forms=forms,
                    saved_ms={form: known[form] for form in forms if form in known},
                )
                self._states.append(state)
        self._states.sort(key=lambda state: -state.excess_ms)

    def start(self, trials: FormTrials, workers: int, deadline: float) -> None:
        """Queues the forms that are worth timing and that the store does not know."""
        wanted = [(state, form) for state, form in self._worth_timing() if form not in state.saved_ms]
        plain = {}
        for index, (state, form) in enumerate(wanted):
            # Each plain layer starts a turn of the workers ahead of its first form, which needs it.
            for soon in (other.group for other, _ in wanted[index : index + workers]):
                if soon not in plain:
                    plain[soon] = trials.start_plain(soon, deadline)
            still_wanted = functools.partial(self._is_still_worth_timing, state, form)
            state.running[form] = trials.start_form(plain[state.group], form, still_wanted, deadline)

    def covered_nodes(self) -> frozenset[str]:
        """Returns the nodes of the single layers and sibling layers whose forms are known or queued."""
        groups = (state.group for state in self._states if state.saved_ms or state.running)
        return frozenset(
            node for group in groups for site in group.sites if site.kind != CHANNELS for node in site.nodes
        )

    def wait(self, pool: WorkerPool) -> list[FormChoice]:
        """Waits for the tiny engines, stores what they showed, and returns the winners that can be applied together."""
        for state in self._states:
            timed: dict[str, float | None] = {}
            for form, outcome in state.running.items():
                try:
                    timed[form] = pool.result(outcome)
                except NotWantedError:
                    pass
                except OutOfTimeError:
                    self.finished = False
                except Exception as error:  # one form must not cost the search; the cause may pass, so it is not stored
                    entry = state.group.sites[0].entry(form)
                    log.info("The form %s was not timed: %s", entry, error, exc_info=expected(error) is None)
                    state.saved_ms[form], state.timed_now = None, True
            if timed:
                self._winners.add(state.group.subject, Measured(timed))
                state.saved_ms, state.timed_now = state.saved_ms | timed, True
        return sites.without_overlaps(choice for state in self._states for choice in self._choices(state))

    def trials(self) -> tuple[SiteTrial, ...]:
        """Returns the record of each group that has results, the furthest from its limit first."""
        return tuple(_trial(state) for state in self._states if state.saved_ms)

    def _worth_timing(self) -> list[tuple[_GroupState, str]]:
        """Lists the forms by how much they may save. Those that are known count too, so that a repeat times nothing."""
        hopes = [
            (state.excess_ms / rank**2, state, form)
            for state in self._states
            for rank, form in enumerate(state.forms, 1)
        ]
        chosen: list[tuple[_GroupState, str]] = []
        for hope_ms, state, form in sorted(hopes, key=lambda hope: -hope[0]):
            plain_engines = len({state.group, *(other.group for other, _ in chosen)})
            if hope_ms < self._least_ms or len(chosen) + plain_engines >= MOST_TINY_ENGINES:
                break
            chosen.append((state, form))
        return chosen

    def _is_still_worth_timing(self, state: _GroupState, form: str) -> bool:
        """Tells whether the site's best form so far leaves enough time above the limit to try this one too."""
        gain_ms, rank = state.gain_so_far_ms, state.forms.index(form) + 1
        return (state.excess_ms - gain_ms) / rank**2 >= _LEAST_SHARE * max(0, self._profile.compute_ms - gain_ms)

    def _choices(self, state: _GroupState) -> list[FormChoice]:
        if not state.winner:
            return []
        form, saved_ms = state.winner
        # A tiny engine can overstate a saving, as when the layer runs beside others in the whole model.
        return sites.choices_for(state.group, form, min(saved_ms, state.ms / _repeats(state.group) or saved_ms))


def _repeats(group: SiteGroup) -> float:
    return sum(site.repeats for site in group.sites)


def _trial(state: _GroupState) -> SiteTrial:
    group = state.group
    return SiteTrial(
        site=group.sites[0].name,
        count=len(group.sites),
        ms=state.ms,
        limit_ms=state.limit_ms,
        saved_ms={form: ms and ms * _repeats(group) for form, ms in state.saved_ms.items()},
        winner=state.winner[0] if state.winner else None,
        timed_now=state.timed_now,
    )
