"""Settings for replacing the nodes that TensorRT refuses, or is known to get wrong, by equal graphs."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.config.options import flag, many, option, text


@dataclass(frozen=True)
class LoweringSettings:
    enabled: bool = option(True, flag, "Replace the nodes that TensorRT refuses or is known to get wrong")
    nodes: tuple[str, ...] = option((), many(text), "Node names to replace even though the parser takes them")
    assume_fixed: tuple[str, ...] = option(
        (), many(text), "Known faults, by name, that you have found your TensorRT to be free of"
    )
