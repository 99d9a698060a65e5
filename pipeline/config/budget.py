"""Reads the absolute limits on latency and memory from the settings, and the precisions that tuning may choose from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.config.settings import Settings
from pipeline.core.units import format_ms, format_size

LATENCY_CAP = "tuning.latency_cap_ms"


@dataclass(frozen=True)
class AbsoluteLimit:
    """Holds one setting that bounds the median latency in milliseconds, or the GPU memory in bytes."""

    key: str
    measure: Literal["latency", "memory"]
    most: float

    def shown(self, value: float) -> str:
        """Returns a value of the limit's measure with its unit, and with more digits if it would read as the limit."""
        rounded, exact = (format_ms, "{:.6g} ms") if self.measure == "latency" else (format_size, "{:,.0f} B")
        return exact.format(value) if value > self.most and rounded(value) == rounded(self.most) else rounded(value)

    def __str__(self) -> str:
        value = f"{self.most:g}" if self.measure == "latency" else format_size(self.most).replace(" ", "")
        return f"{self.key}={value}"


class Excess(NamedTuple):
    """Holds how many times its limits an engine takes, or 1 where it is within them. The smaller is the nearer miss.

    Memory is compared first, since tuning can often cure latency and seldom memory.
    """

    memory: float = 1.0
    latency: float = 1.0

    @property
    def fits(self) -> bool:
        """Tells whether the engine is within every limit."""
        return self == Excess()

    @property
    def outcome(self) -> str | None:
        """Says which limits are exceeded, in the words of a tuning trial. Returns None if none is."""
        names = {"the latency cap": self.latency, "the memory limit": self.memory}
        return None if self.fits else "over " + " and ".join(name for name, times in names.items() if times > 1)


def limits_of(settings: Settings) -> tuple[AbsoluteLimit, ...]:
    """Returns the limits that are set."""
    limits = (
        AbsoluteLimit("gate.max_latency_ms", "latency", settings.gate.max_latency_ms or 0),
        AbsoluteLimit(LATENCY_CAP, "latency", settings.tuning.latency_cap_ms or 0),
        AbsoluteLimit("gate.max_memory", "memory", settings.gate.max_memory or 0),
    )
    return tuple(limit for limit in limits if limit.most)


def tightest(settings: Settings, measure: str) -> float | None:
    """Returns the lowest limit on `latency` or on `memory`, or None if there is none."""
    return min((limit.most for limit in limits_of(settings) if limit.measure == measure), default=None)


def excess(settings: Settings, latency_ms: float, memory_bytes: int) -> Excess:
    """Returns how far these figures are over the limits."""

    def times_limit(measure: str, value: float) -> float:
        return max(1.0, value / most) if (most := tightest(settings, measure)) else 1.0

    return Excess(times_limit("memory", memory_bytes), times_limit("latency", latency_ms))


def seeks_accuracy(settings: Settings) -> bool:
    """Tells whether tuning is to choose the most accurate precision that is within the limits."""
    return settings.tune and settings.tuning.objective == "accuracy"


def searched_precisions(settings: Settings) -> tuple[str, ...]:
    """Returns the precisions that tuning tries beside the job's own.

    Where accuracy is sought and none is named, a quantized one is tried only if it has the data that it needs.
    """
    named = settings.tuning.precisions if settings.tune else ()
    if seeks_accuracy(settings) and not named:
        calibration = settings.calibration
        named = ("fp32", "tf32", "fp16")
        if calibration.data or calibration.ranges:
            named += ("int8", "fp8")
        if settings.gate.max_memory and (calibration.data or settings.verify.data):
            named += ("int4",)  # it saves memory, and seldom time
    return tuple(name for name in dict.fromkeys(named) if name != settings.precision)
