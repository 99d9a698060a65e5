"""Declares the settings for conversion to a narrower type, and for quantization to int8, fp8 and int4."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pipeline.config.options import existing_path, flag, many, number, one_of, option, text, whole

PRECISIONS = ("native", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4")
CALIBRATED = ("int8", "fp8")  # these quantize activations too, and so need their ranges
QUANTIZED = (*CALIBRATED, "int4")


def _block_size(value: object) -> int:
    return int(one_of("16", "32", "64", "128")(str(value)))


@dataclass(frozen=True)
class CastingSettings:
    """Sets which nodes stay in fp32, and the types of inputs and outputs."""

    protect: bool = option(True, flag, "Keep in fp32 what would overflow, underflow, or decide a shape or index")
    headroom: float = option(4.0, number(1), "Measured ranges must fit fp16 with this factor to spare")
    keep_nodes: tuple[str, ...] = option((), many(text), "Node names to keep in fp32; `*` and `?` are wildcards")
    keep_ops: tuple[str, ...] = option((), many(text), "Operators to keep in fp32")
    io: str | None = option(None, one_of("fp16", "fp32"), "Give float inputs and outputs this type: `fp16` or `fp32`")
    uint8_inputs: tuple[str, ...] = option(
        (), many(text), "Image inputs to take as uint8 NHWC, with `model.preprocess` normalization in the graph"
    )


@dataclass(frozen=True)
class CalibrationSettings:
    """Sets how int8 and fp8 get their ranges, how int4 rounds weights, and which nodes stay unquantized."""

    data: Path | None = option(None, existing_path, "Real inputs: .npy, .npz, or a folder of those or of images")
    method: str | None = option(
        None,
        one_of("mse", "minmax", "entropy", "percentile"),
        "`mse`, `minmax`, `entropy` or `percentile`; by default `mse` for int8 and `minmax` for fp8",
    )
    percentile: float | None = option(
        None,
        number(50, 100),
        "Share of values that `percentile` keeps unclipped, 99.999 by default; it picks that method",
    )
    batches: int = option(512, whole(1), "Most batches to read")
    ranges: Path | None = option(None, existing_path, "A `ranges.json` from an earlier run, in place of data")
    skip_nodes: tuple[str, ...] = option((), many(text), "Node names to leave unquantized, in fp16; with wildcards")
    int8_nodes: tuple[str, ...] = option(
        (), many(text), "With int4, node names whose weights get 8 bits; with wildcards"
    )
    block_size: int = option(64, _block_size, "With int4, the most weights that share a scale: 16, 32, 64 or 128")
    search_trials: int = option(32, whole(0), "Most trials to find the nodes that need more bits; 0 turns that off")
    search_s: float | None = option(None, number(0), "Most seconds for that, no limit if null; 0 turns it off")
