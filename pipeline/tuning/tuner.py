"""Tunes an engine: settles the precision, searches the graph, and proposes the best settings that verify."""

from __future__ import annotations

import contextlib
import dataclasses

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.config import budget
from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.tuning import TuningFacts
from pipeline.tuning import untimed
from pipeline.tuning.candidates import Candidate, CandidateBenchmarker
from pipeline.tuning.finalists import Finalists
from pipeline.tuning.graph_search import GraphSearch
from pipeline.tuning.precision_choice import PrecisionChoice
from pipeline.tuning.races import RaceResult, Races
from pipeline.tuning.workers import WorkerPool, worker_count
from pipeline.verify.evaluation import Attempt, Proposal, evaluate


def tune(attempt: Attempt, built: BuildResult) -> Proposal[TuningFacts]:
    """Searches for settings that give a better engine within the limits, and proposes them."""
    settings = attempt.settings
    if settings.engine or "build" not in settings.stages:
        return Proposal(Skip("tuning builds engines, so it needs the build stage and no engine=").step())
    facts = TuningFacts(settings.tuning.objective, speedup=None, changes={}, command="", finished=False, trials=())
    if built.cannot_run:
        learned = untimed.apply_winners(attempt, built)
        if learned.settings is None:
            return Proposal(learned.skip.step())
        return _propose(attempt, learned.settings, learned.skip.step(), replace(facts, timed_on=learned.timed_on))
    if "verify" not in settings.stages and (problem := evaluate(attempt.quiet(), settings).problem):
        return Proposal(Skip(f"the plain build does not verify: {problem}").step())
    if settings.tuning.gpu:
        attempt.context.note("tuning.gpu has no effect on a host that times the candidates itself.")
    facts = replace(facts, speedup=1.0)
    best, facts = _search(attempt, built, facts) if settings.tuning.budget_s else (settings, facts)
    if not facts.finished:
        attempt.context.note("tuning.budget_s ran out before every candidate was tried.")
    return _propose(attempt, best, Step("passed"), facts)


class _Search:
    """Holds the state of one timed search, which may go through the graph in several precisions."""

    def __init__(self, attempt: Attempt, benchmarker: CandidateBenchmarker, pool: WorkerPool) -> None:
        self._attempt, self._benchmarker, self._pool = attempt, benchmarker, pool
        self._races = Races(attempt, benchmarker, pool)
        self._finalists = Finalists(attempt, benchmarker, self._races)
        self._graph_searches: list[tuple[GraphSearch, RaceResult | None]] = []

    def best(self, plain: Candidate) -> Candidate:
        """Returns the best candidate for the objective."""
        choice = PrecisionChoice(self._attempt, self._races, self._finalists, self._search_graph)
        return choice.most_accurate(plain) if budget.seeks_accuracy(plain.settings) else choice.fastest(plain)

    def _search_graph(self, base: Candidate) -> Candidate:
        attempt = dataclasses.replace(self._attempt, settings=base.settings)
        search = GraphSearch(attempt, base, self._races, self._pool)
        winner = search.run(self._benchmarker)
        self._graph_searches.append((search, winner))
        return winner.comparison.candidate if winner else base

    def conclude(self, plain: Candidate, best: Candidate, facts: TuningFacts) -> tuple[Settings, TuningFacts]:
        """Confirms the best candidate or falls back on the plain build. Returns its settings, and the full record."""
        settings, speedup, has_lost = plain.settings, 1.0, False
        if budget.limits_of(settings) or budget.searched_precisions(settings):
            facts = replace(
                facts,
                max_latency_ms=budget.tightest(settings, "latency"),
                max_memory_bytes=budget.tightest(settings, "memory"),
            )
            over = self._finalists.measure(best).excess.outcome
            is_needed = budget.seeks_accuracy(settings) or not self._finalists.measure(plain).fits
        else:
            over, is_needed = None, False
        if best is not plain:
            # Timed afresh with nothing else running, since the best of many trials is partly luck.
            self._benchmarker.load_in_main_process(best)
            final = self._benchmarker.compare(plain, best, self._attempt.context.child)
            has_lost = not (final.wins or is_needed)
            self._races.doubts_a_loser |= has_lost and final.is_disturbed
            lost = "did not win its final race against the plain build" if has_lost else None
            self._races.conclude(best, over or lost or "kept")
            best, speedup = (plain, 1.0) if over or has_lost else (best, final.speedup)
        for search, winner in self._graph_searches:
            search.remember(None if has_lost else winner)
        candidates = self._finalists.record(best)
        searches = [search for search, _ in self._graph_searches]
        return best.settings, replace(
            facts,
            speedup=speedup,
            finished=self._races.finished,
            trials=tuple(self._races.trials.values()),
            sites=searches[-1].site_trials if searches else (),
            profiled_by=searches[-1].profiled_by if searches else None,
            candidates=candidates,
            error_measure=self._finalists.error_measure if candidates else None,
        )


def _search(attempt: Attempt, built: BuildResult, facts: TuningFacts) -> tuple[Settings, TuningFacts]:
    """Returns the best settings that verify, and the facts with the record of the search added."""
    context, benchmarker = attempt.context, CandidateBenchmarker(attempt)
    plain = benchmarker.plain(built)
    workers = attempt.settings.tuning.workers or worker_count(plain.plan.path.stat().st_size, context)
    with contextlib.closing(WorkerPool(workers, context)) as pool:
        search = _Search(attempt, benchmarker, pool)
        best = search.best(plain)
    return search.conclude(plain, best, facts)


def _propose(attempt: Attempt, chosen: Settings, step: Step[TuningFacts], facts: TuningFacts) -> Proposal[TuningFacts]:
    """Saves the chosen settings as an experiment, and asks the runner to go on with them."""
    changes, tuned = overrides_between(attempt.settings, chosen), dataclasses.replace(chosen, tune=False)
    saved = attempt.experiment("tuned", tuned)
    step = replace(step, facts=replace(facts, changes=changes, command=saved.command))
    return Proposal(step, tuned if changes else None, files=saved.files)
