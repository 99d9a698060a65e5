"""Applies exact graph rewrites.

Each matches a pattern in any model, edits in place, and returns whether it did.

Whether one is faster depends on the model and the GPU, so none is applied until asked for or measured.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import prune
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.rewrites import (
    cancel_transposes,
    chain_pools,
    conv_before_shuffle,
    conv_by_rows,
    deconv_as_conv,
    deconv_as_shuffle,
    dilated_as_products,
    fold_constants,
    gates_as_sums,
    merge_siblings,
    pad_channels,
    pad_products,
    pixel_shuffle,
    plain_attention,
    pointwise_as_gemm,
    pool_in_steps,
    select_early,
    space_to_depth,
    split_clips,
    unfuse_gelu,
)

Rewrite = Callable[[ir.Model, ShapeAnalysis], bool]

# In the order of application: earlier ones make patterns for later ones.
REWRITES: dict[str, Rewrite] = {
    "fold_constants": fold_constants.rewrite,
    "pixel_shuffle": pixel_shuffle.rewrite,
    "cancel_transposes": cancel_transposes.rewrite,
    "deconv_as_conv": deconv_as_conv.rewrite,
    "deconv_as_shuffle": deconv_as_shuffle.rewrite,
    "conv_before_shuffle_offset": conv_before_shuffle.rewrite_offset,
    "conv_before_shuffle": conv_before_shuffle.rewrite,
    "plain_attention": plain_attention.rewrite,
    "select_early": select_early.rewrite,
    "unfuse_gelu": unfuse_gelu.rewrite,
    "space_to_depth": space_to_depth.rewrite,
    "dilated_as_products": dilated_as_products.rewrite,
    "merge_siblings": merge_siblings.rewrite,
    "chain_pools": chain_pools.rewrite,
    "pad_channels": pad_channels.rewrite,
    "pad_products": pad_products.rewrite,
    "conv_by_rows": conv_by_rows.rewrite,
    "pointwise_as_gemm": pointwise_as_gemm.rewrite,
    "gates_as_sums": gates_as_sums.rewrite,
    "pool_in_steps": pool_in_steps.rewrite,
    "split_clips": split_clips.rewrite,
}
_OPSET = 11  # Slice takes inputs, and DepthToSpace has a mode


def upgraded(model: ir.Model) -> ir.Model:
    """Returns the model at an opset that the rewrites can write."""
    return at_opset(model, _OPSET, "rewriting")


def apply(
    model: ir.Model,
    names: Sequence[str],
    points: Sequence[Point],
    shape_tensors: frozenset[str] = frozenset(),
    analysis: ShapeAnalysis | None = None,
) -> tuple[ir.Model, list[str]]:
    """Returns the rewritten model, and the names of the rewrites that matched.

    `analysis`, which must be that of `model`, saves following its shapes again.
    """
    for name in names:
        if name not in REWRITES:
            raise InputError(f"tuning.rewrites: there is no rewrite '{name}'.", choices(name, REWRITES))
    matched = []
    for name, rewrite in REWRITES.items():
        if name in names:
            model = upgraded(model)
            analysis = analysis or ShapeAnalysis.of_main_graph(model, points, shape_tensors)
            if rewrite(model, analysis):
                prune(model)
                matched.append(name)
                analysis = None
    return model, matched
