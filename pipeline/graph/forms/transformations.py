"""Lists the transformations. Forms that are offered compose them in this order; a user may write any order."""

from __future__ import annotations

from functools import partial

from pipeline.graph.forms import attention, folding, merging, operators, padding, regrouping, resizing
from pipeline.graph.forms.attention import Attention
from pipeline.graph.forms.composition import Transformation
from pipeline.graph.forms.folding import UpsampledConvolution
from pipeline.graph.forms.layers import (
    Convolution,
    InstanceNormalization,
    Pool,
    Product,
    Reduction,
    TransposedConvolution,
)
from pipeline.graph.forms.merging import ParallelLayers
from pipeline.graph.forms.resizing import Resampling

TRANSFORMATIONS = (
    Transformation("merge", ParallelLayers, merging.merge),
    Transformation("as_direct", TransposedConvolution, folding.as_direct),
    Transformation("as_direct_shifted", TransposedConvolution, partial(folding.as_direct, shifted=True)),
    Transformation("before_upsampling", UpsampledConvolution, folding.before_upsampling),
    Transformation("before_upsampling_shifted", UpsampledConvolution, partial(folding.before_upsampling, shifted=True)),
    Transformation("as_copies", Resampling, resizing.as_copies),
    Transformation("as_products", Resampling, resizing.as_products),
    Transformation("batch_to_channels", Pool, regrouping.batch_to_channels, regrouping.batch_factors_worth_timing, 1),
    Transformation("axis_to_batch", Pool, regrouping.axis_to_batch, regrouping.axes_of_volumes, 1),
    Transformation("as_reduction", Pool, operators.pool_as_reduction),
    Transformation("as_slices", Pool, operators.pool_as_slices),
    Transformation("split_axes", Pool, padding.split_axes),
    Transformation("as_convolution", Pool, operators.pool_as_convolution),
    Transformation("as_reductions", InstanceNormalization, operators.normalization_as_reductions),
    Transformation(
        "as_reductions_last", InstanceNormalization, partial(operators.normalization_as_reductions, channels_last=True)
    ),
    Transformation("channels_last", Reduction, regrouping.channels_last),
    Transformation("pool_first", Reduction, padding.pool_first, padding.pools_worth_timing, 1),
    Transformation("split_sum", Reduction, padding.reduce_in_parts, padding.parts_of_long_reductions, 1),
    Transformation("as_product", Reduction, operators.reduction_as_product),
    Transformation(
        "batch_to_channels", Convolution, regrouping.batch_to_channels, regrouping.batch_factors_worth_timing, 1
    ),
    Transformation("dilation_to_batch", Convolution, regrouping.dilation_to_batch),
    Transformation("merge_groups", Convolution, regrouping.merge_groups, regrouping.group_factors_worth_timing, 1),
    Transformation("split_groups", Convolution, padding.split_groups, lambda conv: [()] if conv.groups <= 4 else []),
    Transformation(
        "pad_inputs", Convolution, padding.pad_conv_inputs, padding.multiples_before_folding, 1, only_prepares=True
    ),
    Transformation("fold_space", Convolution, folding.fold_space, folding.phases_worth_timing, None),
    Transformation("taps_to_inputs", Convolution, regrouping.taps_to_inputs, regrouping.axes_of_narrow_inputs, 1),
    Transformation("axis_to_batch", Convolution, regrouping.axis_to_batch, regrouping.axes_of_volumes, 1),
    Transformation("taps_to_outputs", Convolution, regrouping.taps_to_outputs, regrouping.first_axis_of_few_taps, 1),
    Transformation("as_shifted_products", Convolution, operators.as_shifted_products),
    Transformation("as_slices", Convolution, operators.conv_as_slices),
    Transformation("as_product", Convolution, operators.conv_as_product),
    Transformation("pad_inputs", Convolution, padding.pad_conv_inputs, padding.multiples_for_inputs, 1),
    Transformation("pad_outputs", Convolution, padding.pad_conv_outputs, padding.multiples_for_outputs, 1),
    Transformation("as_sums", Product, operators.product_as_sums, operators.if_few_rows_or_columns),
    Transformation("split_sum", Product, padding.split_sum, padding.parts_of_long_sums, 1),
    Transformation("pad_inputs", Product, padding.pad_product_inputs, lambda layer: [(8,)], 1),
    Transformation("pad_outputs", Product, padding.pad_product_outputs, lambda layer: [(8,)], 1),
    Transformation("fold_bias", Attention, attention.fold_bias),
    Transformation("pad_heads", Attention, attention.pad_heads, attention.multiples_for_heads, 1),
    Transformation("pad_values", Attention, attention.pad_values),
)
