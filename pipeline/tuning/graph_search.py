"""Searches for a faster engine in one precision: times each change alone, then the winners together."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence

from pipeline.cache.winners import Measured, WinnerStore
from pipeline.core import files
from pipeline.core.process import in_background
from pipeline.core.record.tuning import SiteTrial
from pipeline.core.units import format_ms
from pipeline.graph.forms.catalog import FormCatalog
from pipeline.runtime.statistics import LEAST_GAIN
from pipeline.tuning import combinations, limits, sites, subjects, tuning_options
from pipeline.tuning.candidates import Candidate, CandidateBenchmarker
from pipeline.tuning.combinations import Combination, Combiner, Saving
from pipeline.tuning.form_trials import FormTrials
from pipeline.tuning.layer_times import EngineProfile
from pipeline.tuning.races import WORTH_ADDING, RaceResult, Races
from pipeline.tuning.site_search import SiteSearch
from pipeline.tuning.sites import FormChoice
from pipeline.tuning.tuning_options import SettingChanges, TuningOption
from pipeline.tuning.workers import WorkerPool
from pipeline.verify.evaluation import Attempt

log = logging.getLogger(__name__)

# Shares of the time that is left, by which the last tiny engine and the last single change must have started.
_TINY_UNTIL, _SINGLES_UNTIL = 0.4, 0.7
_LEAST_MISSED = 3 * LEAST_GAIN  # of the engine's time, for it to be worth looking for the forms that misled


class GraphSearch:
    """Runs the search from one base, whose settings are those of `attempt`."""

    def __init__(self, attempt: Attempt, base: Candidate, races: Races, pool: WorkerPool) -> None:
        self._attempt, self._base, self._races, self._pool = attempt, base, races, pool
        self._winners = WinnerStore(attempt.context.store, subjects.timed_on(attempt.context.host))
        self._architecture = subjects.of_architecture(attempt)
        self._results: dict[SettingChanges, RaceResult | None] = {}  # None for a candidate that was not timed
        self._combinations: dict[SettingChanges, Combination] = {}
        self.profiled_by: str | None = None
        self.site_trials: tuple[SiteTrial, ...] = ()

    def run(self, benchmarker: CandidateBenchmarker) -> RaceResult | None:
        """Returns the fastest candidate that verifies, or None if that is the base."""
        earlier = subjects.stored_changes(self._winners, self._architecture)
        if earlier == SettingChanges():
            self._attempt.context.note("an earlier search of this architecture on this GPU found nothing faster.")
            return None
        if earlier and (best := self._first_verified(self._race([earlier]))):
            return best
        self._pool.start_workers(count=None)
        profiled = in_background(benchmarker.profile, self._base)
        catalog = sites.catalog_or_note(self._attempt)
        profile = profiled()
        log.info("The engine is profiled.")
        self.profiled_by = profile.source
        savings, forms = self._time_alone(catalog, profile)
        return self._combine(Combiner(self._attempt), savings, forms, profile.compute_ms)

    def remember(self, best: RaceResult | None) -> None:
        """Stores which changes were kept, for other models and for hosts that cannot time them."""
        changes = best.option.changes if best else SettingChanges()
        combination = self._combinations.get(changes)
        options = [saving.option for saving in combination.savings] if combination else [best.option] if best else []
        for option in options:
            if option.match:
                kept = Measured(kept=(subjects.rewrite_name(option),))
                self._winners.add(subjects.of_rewrite(self._attempt, option), kept)
        for group, form in {(choice.group, choice.form) for choice in combination.forms} if combination else ():
            self._winners.add(group.subject, Measured(kept=(form,)))
        races = self._races
        if self.profiled_by and races.finished and not (races.refused_a_winner or races.doubts_a_loser):
            subjects.store_changes(self._winners, self._architecture, changes)

    def _time_alone(self, catalog: FormCatalog | None, profile: EngineProfile) -> tuple[list[Saving], list[FormChoice]]:
        """Times forms in tiny engines, and the other changes in the whole model. Returns those that help."""
        attempt, base, now = self._attempt, self._base, time.monotonic()
        left_s = self._races.deadline - now
        assert base.built.graph
        search = SiteSearch(profile, self._winners)
        with files.scratch_folder() as folder:
            if catalog:
                search.rank(catalog, sites.groups_of(catalog, attempt, base.built.graph))
                search.start(
                    FormTrials(attempt, base, catalog, self._pool, folder), self._pool.size, now + _TINY_UNTIL * left_s
                )
            matches = tuning_options.rewrite_matches(attempt)
            options = tuning_options.for_rewrites(matches, profile, search.covered_nodes())
            options += tuning_options.for_settings(attempt, profile)
            wait_for_savings = self._start_alone(options, now + _SINGLES_UNTIL * left_s)
            forms = search.wait(self._pool)
        self._races.finished &= search.finished
        self.site_trials = search.trials()
        least_ms = WORTH_ADDING * profile.compute_ms
        savings = [saving for saving in wait_for_savings() if saving.saved_ms > least_ms]
        return savings, forms if sum(choice.saved_ms for choice in forms) > least_ms else []

    def _start_alone(self, options: Sequence[TuningOption], deadline: float) -> Callable[[], list[Saving]]:
        """Queues the options that may matter and that the store does not know. The result waits for all the savings."""
        base, savings, untried = self._base, [], []
        for option in options:
            known = self._winners.read(subjects.of_rewrite(self._attempt, option)).saved_ms if option.match else {}
            if option.futile:
                self._races.record(base, option, f"skipped: {option.futile}")
            elif (saved_ms := known.get(subjects.rewrite_name(option))) is None:
                untried.append(option)
            else:
                effect = f"saved {format_ms(saved_ms)}" if saved_ms > 0 else "saved nothing"
                self._races.record(base, option, f"skipped: alone it {effect} on this pattern and GPU before")
                savings.append(Saving(option, saved_ms))
        wait_for_races = self._races.start(base, untried, base.kernels, deadline)

        def wait() -> list[Saving]:
            for result in wait_for_races():
                option, saved_ms = result.option, result.comparison.saved_ms
                self._results[option.changes] = result
                if option.match and not result.comparison.is_disturbed:
                    measured = Measured({subjects.rewrite_name(option): saved_ms})
                    self._winners.add(subjects.of_rewrite(self._attempt, option), measured)
                if limits.may_be_combined(result.comparison):
                    savings.append(Saving(option, saved_ms))
            return savings

        return wait

    def _combine(
        self, combiner: Combiner, savings: list[Saving], forms: list[FormChoice], compute_ms: float
    ) -> RaceResult | None:
        """Races the combinations. If the first disappoints or does not verify, looks for the forms at fault."""
        alternatives = combiner.alternatives(savings, forms)
        self._race_combinations(alternatives)
        hope = max(alternatives, key=lambda combination: (bool(combination.forms), self._saved_ms(combination)))
        missed_ms = hope.expected_ms - self._saved_ms(hope)
        disappoints = missed_ms > max(_LEAST_MISSED * compute_ms, sum(choice.saved_ms for choice in hope.forms) / 2)
        best = next(iter(self._races.winners(self._timed())), None)
        if not disappoints and best and self._races.verifies(best):
            return best
        if hope.forms and (disappoints or self._races.refused_a_winner or not self._results.get(hope.changes)):
            self._leave_out_forms(combiner, hope)
        return self._first_verified(self._timed())

    def _leave_out_forms(self, combiner: Combiner, hope: Combination) -> None:
        """Races a combination without each set of its forms in turn, and then without all the sets that did harm."""

        def without(left_out: set[FormChoice]) -> Combination:
            return combiner.of(hope.savings, [choice for choice in hope.forms if choice not in left_out])

        suspects = combinations.suspects(hope.forms)
        variants = [without(suspect) for suspect in suspects]
        self._race_combinations(variants)
        harmful = [
            suspect
            for suspect, variant in zip(suspects, variants, strict=True)
            if self._results.get(variant.changes) and self._saved_ms(variant) > self._saved_ms(hope)
        ]
        if len(harmful) > 1:
            self._race_combinations([without(set().union(*harmful))])

    def _race_combinations(self, combined: Iterable[Combination]) -> None:
        by_changes = {combination.changes: combination for combination in combined}
        self._combinations = by_changes | self._combinations
        self._race([changes for changes in by_changes if changes.count])

    def _race(self, candidates: Sequence[SettingChanges]) -> list[RaceResult]:
        """Races those of the candidates that have not been raced, and returns their results."""
        options = [TuningOption(changes) for changes in candidates if changes not in self._results]
        # Runtime caches cannot be merged. That of the best candidate so far has the most of what the next ones need.
        best = max(self._timed(), key=lambda result: result.comparison.speedup, default=None)
        results = self._races.run(self._base, options, (best.comparison.candidate if best else self._base).kernels)
        self._results |= {option.changes: None for option in options}
        self._results |= {result.option.changes: result for result in results}
        return results

    def _timed(self) -> list[RaceResult]:
        return list(filter(None, self._results.values()))

    def _saved_ms(self, combination: Combination) -> float:
        result = self._results.get(combination.changes)
        return result.comparison.saved_ms if result else 0.0

    def _first_verified(self, results: Iterable[RaceResult]) -> RaceResult | None:
        return next((result for result in self._races.winners(results) if self._races.verifies(result)), None)
