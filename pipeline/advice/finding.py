"""What a rule returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    title: str
    numbers: str
    action: str
    at_stake_ms: float | None = None  # a rough figure for what one inference might gain
    level: str = "advice"  # or serious, or harmless
    rule: str = ""

    @property
    def rank(self) -> tuple[int, float]:
        return ("serious", "advice", "harmless").index(self.level), -(self.at_stake_ms or 0)
