"""Tunes an engine: settles the precision, searches the graph, and proposes the fastest settings that verify."""

from __future__ import annotations

import contextlib
import dataclasses

from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.tuning import TuningFacts
from pipeline.tuning import untimed
from pipeline.tuning.candidates import CandidateBenchmarker
from pipeline.tuning.graph_search import GraphSearch
from pipeline.tuning.precision_choice import choose_precision
from pipeline.tuning.races import Races
from pipeline.tuning.workers import WorkerPool, worker_count
from pipeline.verify.evaluation import Attempt, Proposal, evaluate


def tune(attempt: Attempt, built: BuildResult) -> Proposal[TuningFacts]:
    """Searches for settings that give a faster engine, and proposes them."""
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
    fastest, facts = _search(attempt, built, facts) if settings.tuning.budget_s else (settings, facts)
    if not facts.finished:
        attempt.context.note("tuning.budget_s ran out before every candidate was tried.")
    return _propose(attempt, fastest, Step("passed"), facts)


def _search(attempt: Attempt, built: BuildResult, facts: TuningFacts) -> tuple[Settings, TuningFacts]:
    """Returns the fastest settings that verify, and the facts with the record of the search added."""
    context, benchmarker = attempt.context, CandidateBenchmarker(attempt)
    plain = benchmarker.plain(built)
    workers = attempt.settings.tuning.workers or worker_count(plain.plan.path.stat().st_size, context)
    with contextlib.closing(WorkerPool(workers, context)) as pool:
        races = Races(attempt, benchmarker, pool)
        base = choose_precision(races, plain)
        search = GraphSearch(dataclasses.replace(attempt, settings=base.settings), base, races, pool)
        winner = search.run(benchmarker)
    best, speedup = winner.comparison.candidate if winner else base, 1.0
    if best is not plain:
        # Timed afresh with nothing else running, since the best of many trials is partly luck.
        benchmarker.load_in_main_process(best)
        final = benchmarker.compare(plain, best, context.child)
        if final.wins:
            speedup = final.speedup
        else:
            races.conclude(best, "did not win its final race against the plain build")
            best, winner = plain, None
    search.remember(winner)
    return best.settings, replace(
        facts,
        speedup=speedup,
        finished=races.finished,
        trials=tuple(races.trials.values()),
        sites=search.site_trials,
        profiled_by=search.profiled_by,
    )


def _propose(attempt: Attempt, chosen: Settings, step: Step[TuningFacts], facts: TuningFacts) -> Proposal[TuningFacts]:
    """Saves the chosen settings as an experiment, and asks the runner to go on with them."""
    changes, tuned = overrides_between(attempt.settings, chosen), dataclasses.replace(chosen, tune=False)
    saved = attempt.experiment("tuned", tuned)
    step = replace(step, facts=replace(facts, changes=changes, command=saved.command))
    return Proposal(step, tuned if changes else None, files=saved.files)
