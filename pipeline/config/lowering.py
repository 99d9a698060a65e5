"""Settings for replacing the nodes that TensorRT refuses, or is known to get wrong, by equal graphs."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.config.options import flag, many, number, option, text
from pipeline.core.errors import InputError


@dataclass(frozen=True)
class LoweringSettings:
    enabled: bool = option(True, flag, "Replace the nodes that TensorRT refuses or is known to get wrong")
    nodes: tuple[str, ...] = option((), many(text), "Node names to replace even though the parser takes them")
    fallback: bool = option(False, flag, "Run on onnxruntime the nodes that can be neither built nor lowered")
    fallback_nodes: tuple[str, ...] = option((), many(text), "Further node names for the fallback to run there")
    headroom: float = option(
        2.0, number(1), "With the fallback, engines take this many times the largest data-dependent size seen"
    )
    assume_fixed: tuple[str, ...] = option(
        (), many(text), "Known faults, by name, that you have found your TensorRT to be free of"
    )

    def __post_init__(self) -> None:
        if self.fallback_nodes and not self.fallback:
            raise InputError("lowering.fallback_nodes needs the fallback.", "add lowering.fallback=true.")
