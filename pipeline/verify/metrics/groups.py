"""Finds a class or a flag that loses more of its own answers than chance explains.

A limit on all answers together cannot see a rare class. A plain limit on each class would fail healthy models, since
among many classes one with two samples loses one of them. So each class gets a one-sided binomial test, with
Bonferroni's correction for the number of classes that are tested.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

LEAST_EXAMPLES = 3  # with fewer, the loss of them all can be chance
_FALSE_ALARM_RATE = 0.02  # if every group loses exactly the share that it may


def worst_group(groups: Mapping[str, tuple[int, int]], allowed_loss: float) -> str | None:
    """Returns the group that most clearly loses more than the allowed share. A group is (kept, total)."""
    tested = {name: (total - kept, total) for name, (kept, total) in groups.items() if total >= LEAST_EXAMPLES}
    chances = {
        name: _chance_of_losing(lost, total, allowed_loss)
        for name, (lost, total) in tested.items()
        if lost > allowed_loss * total
    }
    worst = min(chances, key=chances.__getitem__, default=None)
    return worst if worst is not None and chances[worst] < _FALSE_ALARM_RATE / len(tested) else None


def _chance_of_losing(lost: int, total: int, rate: float) -> float:
    """Returns the binomial probability of this many losses or more, for a count above the mean."""
    if rate <= 0:
        return 0.0
    ways = math.lgamma(total + 1) - math.lgamma(lost + 1) - math.lgamma(total - lost + 1)
    term = math.exp(ways + lost * math.log(rate) + (total - lost) * math.log1p(-rate))
    chance = 0.0
    while term > chance * 1e-9:
        chance += term
        term *= (total - lost) / (lost + 1) * rate / (1 - rate)
        lost += 1
    return chance
