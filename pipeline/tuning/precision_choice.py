"""Chooses the precision that the rest of the search works in. It comes first, since it decides where the time goes."""

from __future__ import annotations

from pipeline.tuning.candidates import Candidate
from pipeline.tuning.races import Races
from pipeline.tuning.tuning_options import SettingChanges, TuningOption


def choose_precision(races: Races, plain: Candidate) -> Candidate:
    """Races the precisions that the user allows, and returns the fastest that verifies, or else the plain build."""
    settings = plain.settings
    others = [name for name in settings.tuning.precisions if name != settings.precision]
    results = races.run(plain, [TuningOption(SettingChanges(precision=name)) for name in others], plain.kernels)
    fastest = next((result for result in races.winners(results) if races.verifies(result)), None)
    return fastest.comparison.candidate if fastest else plain
