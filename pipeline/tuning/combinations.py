"""Combines the rewrites, options and forms that helped alone into candidates for the whole model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.graph.forms.catalog import FormCatalog
from pipeline.tuning import sites
from pipeline.tuning.sites import FormChoice
from pipeline.tuning.tuning_options import SettingChanges, TuningOption
from pipeline.verify.evaluation import Attempt

_MOST_SUSPECTS = 4


@dataclass(frozen=True)
class Saving:
    """Holds a change to the whole model, and what it saved alone."""

    option: TuningOption
    saved_ms: float


@dataclass(frozen=True)
class Combination:
    """Holds changes that are to be raced together."""

    savings: tuple[Saving, ...]
    forms: tuple[FormChoice, ...]

    @property
    def changes(self) -> SettingChanges:
        """Returns the settings that it changes."""
        total = SettingChanges(forms=tuple(sorted(choice.site.entry(choice.form) for choice in self.forms)))
        for saving in self.savings:
            total = total.joined_with(saving.option.changes)
        return total

    @property
    def expected_ms(self) -> float:
        """Returns what it would save if its parts' savings added up."""
        return sum(saving.saved_ms for saving in self.savings) + sum(choice.saved_ms for choice in self.forms)


def compatible(savings: Iterable[Saving]) -> tuple[Saving, ...]:
    """Takes the largest savings first, and leaves out each that conflicts with those or adds nothing to them."""
    taken: tuple[Saving, ...] = ()
    for saving in sorted(savings, key=lambda saving: -saving.saved_ms):
        so_far = Combination(taken, ()).changes
        if not so_far.conflicts_with(saving.option.changes) and so_far.joined_with(saving.option.changes) != so_far:
            taken = (*taken, saving)
    return taken


def _changes_a_site(saving: Saving, forms: Sequence[FormChoice]) -> bool:
    match = saving.option.match
    return match is not None and any(not match.nodes.isdisjoint(choice.site.nodes) for choice in forms)


class Combiner:
    """Makes combinations for one model. Forms are applied after rewrites, so each is checked to fit still."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._catalogs: dict[tuple[str, ...], FormCatalog] = {}  # by the rewrites before them

    def of(self, savings: Iterable[Saving], forms: Sequence[FormChoice]) -> Combination:
        """Combines these savings with those of the forms that they leave a place for."""
        taken = compatible(savings)
        if not forms or not (rewrites := Combination(taken, ()).changes.rewrites):
            return Combination(taken, tuple(forms))
        if rewrites not in self._catalogs:
            self._catalogs[rewrites] = sites.catalog_of(self._attempt, rewrites)
        return Combination(taken, tuple(sites.still_fitting(forms, self._catalogs[rewrites])))

    def alternatives(self, savings: Sequence[Saving], forms: Sequence[FormChoice]) -> list[Combination]:
        """Returns the combinations to race, the most promising first.

        A rewrite and a form may both change one layer, and only the whole model shows which does it better. So the
        forms go first in one combination and the rewrites in another. The last has no forms, in case they mislead.
        """
        apart = [saving for saving in savings if not _changes_a_site(saving, forms)]
        both = [self.of(apart, forms), self.of(savings, forms)]
        return [*sorted(both, key=lambda combination: -combination.expected_ms), self.of(savings, ())]


def suspects(forms: Sequence[FormChoice]) -> list[set[FormChoice]]:
    """Divides forms into a few sets to leave out in turn, the largest expected saving first.

    Forms that differ only in their sizes go together, since a tiny engine misjudges them for the same reason.
    """
    alike: dict[str, set[FormChoice]] = defaultdict(set)
    for choice in forms:
        alike[re.sub(r"\d+", "", choice.form)].add(choice)
    ordered = sorted(alike.values(), key=lambda choices: -sum(choice.saved_ms for choice in choices))
    if len(ordered) == 1:  # then the layers' signatures are what tells them apart
        groups = dict.fromkeys(choice.group for choice in forms)
        ordered = [{choice for choice in forms if choice.group == group} for group in groups]
    rest = set().union(*ordered[_MOST_SUSPECTS - 1 :])
    return [*ordered[: _MOST_SUSPECTS - 1], *([rest] if rest else [])]
