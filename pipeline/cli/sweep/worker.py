"""Runs a job in its own process. This is apart from the launchers, so that the process need not import Hydra."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pipeline import runner
from pipeline.core.overrides import Values
from pipeline.trt.cuda.devices import find_driver


def run(values: Values, folder: Path, number: int, swept: Sequence[str]) -> None:
    """Runs one job of a sweep.

    Jobs that name no GPU take the visible ones in turn.
    """
    if values["builder"]["device"] is None and len(gpus := find_driver().gpus) > 1:
        values["builder"]["device"] = number % len(gpus)
    runner.run(values, folder, watched=True, swept=swept)
