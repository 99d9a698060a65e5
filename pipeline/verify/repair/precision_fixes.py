"""Applies the nodes that a search has found to need more precision, or offers them as overrides."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pipeline.build.stored_fixes import PrecisionFix
from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.core import system
from pipeline.core.overrides import override
from pipeline.core.record.build import Repair
from pipeline.core.record.step import Facts, Step
from pipeline.core.record.verify import SuggestedFix
from pipeline.verify.evaluation import Attempt, Proposal

# The settings that a fix can add nodes to, by the names that records and the store have for them
FP32 = "casting.keep_nodes"
UNQUANTIZED = "calibration.skip_nodes"
EIGHT_BIT = "calibration.int8_nodes"
LOWER = "lowering.nodes"
_WORDS = {FP32: "kept in fp32", UNQUANTIZED: "left unquantized", EIGHT_BIT: "given 8-bit weights"}
_MOST_SHOWN = 12
_MOST_REPAIRS = 3


def with_fp32_nodes(settings: Settings, names: Sequence[str]) -> Settings:
    """Returns the settings with these nodes kept in fp32 too."""
    casting = dataclasses.replace(settings.casting, keep_nodes=(*settings.casting.keep_nodes, *names))
    return dataclasses.replace(settings, casting=casting)


def with_unquantized_nodes(settings: Settings, names: Sequence[str]) -> Settings:
    """Returns the settings with these nodes left unquantized too."""
    calibration = dataclasses.replace(settings.calibration, skip_nodes=(*settings.calibration.skip_nodes, *names))
    return dataclasses.replace(settings, calibration=calibration)


def with_int8_nodes(settings: Settings, names: Sequence[str]) -> Settings:
    """Returns the settings with the weights of these nodes in 8 bits too."""
    calibration = dataclasses.replace(settings.calibration, int8_nodes=(*settings.calibration.int8_nodes, *names))
    return dataclasses.replace(settings, calibration=calibration)


def with_lowered_nodes(settings: Settings, names: Sequence[str]) -> Settings:
    """Returns the settings with these nodes lowered too."""
    lowering = dataclasses.replace(settings.lowering, nodes=(*settings.lowering.nodes, *names))
    return dataclasses.replace(settings, lowering=lowering)


def with_fix(settings: Settings, fix: PrecisionFix) -> Settings:
    """Returns the settings with a fix's nodes added to the user's own."""
    add_nodes = {
        FP32: with_fp32_nodes,
        UNQUANTIZED: with_unquantized_nodes,
        EIGHT_BIT: with_int8_nodes,
        LOWER: with_lowered_nodes,
    }[fix.setting]
    return add_nodes(settings, fix.nodes)


def worth_it(passing: list[str] | None, suspects: list[str]) -> list[str]:
    """Returns the nodes that pass, or none where they are so many that they are simply the wider precision."""
    return passing if passing and len(passing) <= max(_MOST_SHOWN, len(suspects) // 2) else []


def may_apply(attempt: Attempt) -> bool:
    """Says whether the run may apply pins itself. It may not where the user has chosen the types."""
    settings = attempt.settings
    asked = settings.verify.repair == "apply" and settings.casting.protect and settings.precision != "native"
    return asked and len(attempt.repairs) < _MOST_REPAIRS


def describe(attempt: Attempt, fix: PrecisionFix) -> tuple[SuggestedFix, dict[str, bytes]]:
    """Returns the record of a fix, and the config file that has it."""
    fixed = with_fix(attempt.settings, fix)
    saved = attempt.experiment("repaired", fixed)
    to_paste = override(fix.setting, overrides_between(attempt.settings, fixed)[fix.setting])
    return SuggestedFix(fix.setting, fix.nodes, to_paste, saved.command), saved.files


def propose(attempt: Attempt, step: Step[Facts], fix: PrecisionFix) -> Proposal[Facts]:
    """Proposes another attempt with the fix, and notes the repair."""
    pins, saved = describe(attempt, fix)
    shown = ", ".join(fix.nodes[:3]) + (f" and {len(fix.nodes) - 3} more" if fix.nodes[3:] else "")
    attempt.context.note(f"repaired {_counted(pins)} ({shown}). Without that, {fix.failure}")
    repair = Repair(pins.setting, pins.nodes, pins.override, pins.command, fix.failure)
    return Proposal(step, with_fix(attempt.settings, fix), repair, files=saved)


def advice(pins: SuggestedFix) -> str:
    """Tells the user how to apply these pins."""
    how = f"add {system.shell_quote(pins.override)}, or run" if len(pins.nodes) <= _MOST_SHOWN else "run"
    return f"{_counted(pins)}: {how}\n       {pins.command}"


def _counted(pins: SuggestedFix) -> str:
    return f"with {len(pins.nodes)} node{'s' if pins.nodes[1:] else ''} {_WORDS[pins.setting]}"
