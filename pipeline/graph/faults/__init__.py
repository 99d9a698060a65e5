"""Holds the table of graph patterns that TensorRT accepts and then computes wrongly.

A build with no GPU cannot catch these, so a release is taken to have a fault unless there is evidence that it does
not. Each fault was seen with TensorRT-RTX 1.4 on an H100 or H200, which is the only release that has run here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from pipeline.core.errors import InputError, choices
from pipeline.graph.edit import all_nodes
from pipeline.graph.faults import early_reads, patterns


@dataclass(frozen=True)
class Fault:
    """Describes a pattern that TensorRT gets wrong, and how to avoid it."""

    name: str
    symptom: str  # completes "TensorRT may ..."
    matches: Callable[[ir.Node], bool]
    safe_form: str  # the name of the lowering rule that avoids it
    # The pattern depends on the precision, or its safe form would hide a node from calibration and tuning.
    after_conversion: bool = False
    free_from: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the first good release, by back end
    way_out: str = "export the model without it"  # for when the safe form cannot be used


TF32_PRODUCTS = Fault(
    "tf32_products",
    "compute convolutions and matrix products in TF32 although precision=fp32 turns that off",
    patterns.is_fp32_product,
    "split_operands",
    after_conversion=True,
    # https://github.com/NVIDIA/TensorRT/issues/4052 measures a MobileNetV3 at fp32's accuracy with the flag cleared.
    free_from={"tensorrt": (8, 6)},
    way_out="use precision=tf32, which allows that rounding",
)
FP8_CONVOLUTION = Fault(
    "fp8_convolution",
    "crash on an fp8 convolution, or leave its result unscaled",
    patterns.is_fp8_convolution,
    "float_weights",
    after_conversion=True,
)
FAULTS = (
    Fault(
        "attention_lengths",
        "ignore an Attention's nonpad_kv_seqlen, and attend to the padding",
        patterns.is_attention_with_lengths,
        "function_body",
    ),
    Fault(
        "attention_grid",
        "exchange the rows and columns of a fused attention's result that is reshaped to a grid",
        patterns.is_transposed_attention_grid,
        "heads_before_grid",
    ),
    Fault(
        "grid_sample_mode",
        "take the nearest pixel in a GridSample whose mode is 'linear' or 'cubic'",
        patterns.is_grid_sample_with_new_mode_name,
        "default_mode",
        free_from={"tensorrt_rtx": (1, 7)},  # its parser sets the layer's mode rightly, which a test reads back
    ),
    Fault(
        "grid_sample_zeros",
        "give NaN, and not 0, for an infinite coordinate in a GridSample with zero padding",
        patterns.is_unclamped_grid_sample,
        "finite_grid",
    ),
    Fault(
        "trilu_default",
        "keep the lower triangle in a Trilu that leaves `upper` at its default of 1",
        patterns.is_trilu_without_upper,
        "explicit_upper",
    ),
    Fault(
        "group_norm",
        "give wrong values for a GroupNorm before a SiLU, or have no kernel for it",
        patterns.is_group_norm,
        "normalizations",
    ),
    Fault(
        "simplified_norm",
        "give wrong values for SimplifiedLayerNormalization, with or without a skip",
        patterns.is_simplified_normalization,
        "normalizations",
    ),
    Fault(
        "batch_first_rnn",
        "give wrong values for a recurrent layer with layout=1",
        patterns.is_batch_first_rnn,
        "batch_first",
    ),
    Fault(
        "narrow_gru",
        "never finish compiling a GRU of few hidden units",
        patterns.is_narrow_gru,
        "wider_gru",
    ),
    Fault(
        "vector_product_chain",
        "give wrong values for a chain of small vector-matrix products that it fuses with their neighbours",
        patterns.is_chained_product,
        "vector_products",
    ),
    Fault(
        "short_last_block",
        "divide quantized weights into equal blocks, and so apply the wrong scales, where the last block is shorter",
        patterns.has_short_last_block,
        "zero_points",
    ),
    Fault(
        "clip_upper_bound",
        "drop the upper bound of a Clip that starts at 0, when it fuses the Clip with its neighbours",
        patterns.is_fusable_bounded_relu,
        "upper_bound_first",
        after_conversion=True,
    ),
    Fault(
        "merged_convolutions",
        "merge two adjacent 1x1 convolutions into one, with an error of several percent",
        patterns.is_mergeable_convolution,
        "kept_apart",
        after_conversion=True,
    ),
    Fault(
        "early_residual",
        "read the other operand of a node that is fused into an fp32 convolution before that operand is written",
        early_reads.joins_convolution_and_recent_tensor,
        "unfused",
        after_conversion=True,
    ),
    FP8_CONVOLUTION,
    Fault(
        "fp16_channel_scales",
        "give wrong values for a quantized product whose weights have an fp16 scale for each channel",
        patterns.has_fp16_channel_scales,
        "scales_after_product",
        after_conversion=True,
    ),
    Fault(
        "one_block_rows",
        "give wrong values for quantized weights whose rows are one block each",
        patterns.has_one_block_in_a_row,
        "blocks_as_channels",
        after_conversion=True,
    ),
    Fault(
        "fp32_int4_product",
        "fail to compile a matrix product in fp32 whose weights are int4 in blocks",
        patterns.gives_int4_blocks_to_fp32_product,
        "blocks_as_channels",
        after_conversion=True,
        way_out="use precision=fp16",
    ),
    TF32_PRODUCTS,
)


def affecting(backend: str, version: str = "", assume_fixed: Collection[str] = ()) -> tuple[Fault, ...]:
    """List the faults that a release may have. A back end that is not known, "", may have any."""
    names = [fault.name for fault in FAULTS]
    for name in assume_fixed:
        if name not in names:
            raise InputError(f"lowering.assume_fixed: there is no known fault '{name}'.", choices(name, names))
    release = tuple(int(part) for part in version.split(".") if part.isdigit())
    return tuple(
        fault
        for fault in FAULTS
        if fault.name not in assume_fixed and not (backend in fault.free_from and release >= fault.free_from[backend])
    )


def before_conversion(faults: Sequence[Fault] = FAULTS) -> tuple[Fault, ...]:
    """Select the faults that are avoided in the source graph, before its precision is set."""
    return tuple(fault for fault in faults if not fault.after_conversion)


def find(model: ir.Model, faults: Sequence[Fault]) -> dict[ir.Node, Fault]:
    """Map each node that matches a fault, in subgraphs too, to the first fault that it matches."""
    return {node: fault for node in all_nodes(model.graph) for fault in reversed(faults) if fault.matches(node)}
