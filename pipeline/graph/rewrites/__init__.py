"""Applies exact graph rewrites.

Each matches a pattern in any model, edits in place, and returns whether it did.

Whether one is faster depends on the model and the GPU, so none is applied until asked for or measured.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import prune
from pipeline.graph.forms.catalog import upgraded
from pipeline.graph.rewrites import (
    cancel_transposes,
    chain_pools,
    fixed_forms,
    fold_constants,
    pad_products,
    pixel_shuffle,
    plain_attention,
    select_early,
    split_clips,
    unfuse_gelu,
)
from pipeline.graph.rewrites.fixed_forms import Rewrite

# In the order of application: earlier ones make patterns for later ones.
REWRITES: dict[str, Rewrite] = {
    "fold_constants": fold_constants.rewrite,
    "pixel_shuffle": pixel_shuffle.rewrite,
    "cancel_transposes": cancel_transposes.rewrite,
    "deconv_as_conv": fixed_forms.deconv_as_conv,
    "deconv_as_shuffle": fixed_forms.deconv_as_shuffle,
    "conv_before_shuffle_offset": fixed_forms.conv_before_shuffle_offset,
    "conv_before_shuffle": fixed_forms.conv_before_shuffle,
    "plain_attention": plain_attention.rewrite,
    "select_early": select_early.rewrite,
    "unfuse_gelu": unfuse_gelu.rewrite,
    "space_to_depth": fixed_forms.space_to_depth,
    "dilated_as_products": fixed_forms.dilated_as_products,
    "merge_siblings": fixed_forms.merge_siblings,
    "chain_pools": chain_pools.rewrite,
    "pad_channels": fixed_forms.pad_channels,
    "pad_products": pad_products.rewrite,
    "conv_by_rows": fixed_forms.conv_by_rows,
    "pointwise_as_gemm": fixed_forms.pointwise_as_gemm,
    "gates_as_sums": fixed_forms.gates_as_sums,
    "pool_in_steps": fixed_forms.pool_in_steps,
    "split_clips": split_clips.rewrite,
}
# These give a form to every layer within fixed limits, so timing each layer's forms covers them.
AS_FORMS = frozenset(name for name, rewrite in REWRITES.items() if rewrite.__module__ == fixed_forms.__name__)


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
