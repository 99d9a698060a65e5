"""Nodes that a search has found to need fp32, as overrides to reuse."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline import system
from pipeline.overrides import override
from pipeline.stages.job import Job

_MOST_SHOWN = 12


@dataclass(frozen=True)
class Pins:
    keep_nodes: list[str]
    override: str
    command: str

    def advice(self) -> str:
        count = len(self.keep_nodes)
        how = f"add {system.shell_quote(self.override)}, or run" if count <= _MOST_SHOWN else "run"
        return f"with {count} node{'s' * (count > 1)} kept in fp32: {how}\n       {self.command}"


def save(job: Job, found: list[str] | None, suspects: list[str]) -> Pins | None:
    """None if there are none, or so many that they are simply fp32."""
    if not found or len(found) > max(_MOST_SHOWN, len(suspects) // 2):
        return None
    keep = [*job.settings.casting.keep_nodes, *found]
    command = job.changed({"casting.keep_nodes": keep}).save_as_experiment("repaired")
    return Pins(found, override("casting.keep_nodes", keep), command)
