"""Applies the nodes that a search has found to need more precision, or offers them as overrides."""

from __future__ import annotations

import dataclasses
from operator import attrgetter

from pipeline.build.graph_spec import GraphSpec
from pipeline.build.stored_fixes import PrecisionFix
from pipeline.core import system
from pipeline.core.overrides import Overrides, override
from pipeline.core.record.build import Repair
from pipeline.core.record.step import Facts, Step
from pipeline.core.record.verify import SuggestedFix
from pipeline.verify.evaluation import Attempt, Proposal

FP32 = "casting.keep_nodes"
UNQUANTIZED = "calibration.skip_nodes"
_WORDS = {FP32: "kept in fp32", UNQUANTIZED: "left unquantized"}
_MOST_SHOWN = 12
_MOST_REPAIRS = 3


def pinned(spec: GraphSpec, setting: str, names: list[str]) -> GraphSpec:
    """Returns the spec with these nodes added to the setting."""
    if setting == UNQUANTIZED:
        return dataclasses.replace(spec, skip_nodes=(*spec.skip_nodes, *names))
    casting = dataclasses.replace(spec.casting, keep_nodes=(*spec.casting.keep_nodes, *names))
    return dataclasses.replace(spec, casting=casting)


def worth_it(passing: list[str] | None, suspects: list[str]) -> list[str]:
    """Returns the nodes that pass, or none where they are so many that they are simply the wider precision."""
    return passing if passing and len(passing) <= max(_MOST_SHOWN, len(suspects) // 2) else []


def may_apply(attempt: Attempt) -> bool:
    """Says whether the run may apply pins itself. It may not where the user has chosen the types."""
    settings = attempt.settings
    asked = settings.verify.repair == "apply" and settings.casting.protect and settings.precision != "native"
    return asked and len(attempt.repairs) < _MOST_REPAIRS


def overrides(attempt: Attempt, remedy: PrecisionFix) -> Overrides:
    """Returns the overrides that add a remedy's nodes to the user's own."""
    return {remedy.setting: [*attrgetter(remedy.setting)(attempt.settings), *remedy.nodes]}


def describe(attempt: Attempt, remedy: PrecisionFix) -> tuple[SuggestedFix, dict[str, bytes]]:
    """Returns the record of these pins, and the config file that has them."""
    changes = overrides(attempt, remedy)
    saved = attempt.trial(changes).experiment("repaired")
    return SuggestedFix(
        remedy.setting, remedy.nodes, override(remedy.setting, changes[remedy.setting]), saved.command
    ), saved.files


def propose(attempt: Attempt, step: Step[Facts], remedy: PrecisionFix) -> Proposal[Facts]:
    """Proposes another attempt with the remedy, and notes the repair."""
    pins, saved = describe(attempt, remedy)
    shown = ", ".join(remedy.nodes[:3]) + (f" and {len(remedy.nodes) - 3} more" if remedy.nodes[3:] else "")
    attempt.context.note(f"repaired {_counted(pins)} ({shown}). Without that, {remedy.failure}")
    repair = Repair(pins.setting, pins.nodes, pins.override, pins.command, remedy.failure)
    return Proposal(step, overrides(attempt, remedy), repair, files=saved)


def advice(pins: SuggestedFix) -> str:
    """Tells the user how to apply these pins."""
    how = f"add {system.shell_quote(pins.override)}, or run" if len(pins.nodes) <= _MOST_SHOWN else "run"
    return f"{_counted(pins)}: {how}\n       {pins.command}"


def _counted(pins: SuggestedFix) -> str:
    return f"with {len(pins.nodes)} node{'s' if pins.nodes[1:] else ''} {_WORDS[pins.setting]}"
