"""Spells out a ConvTranspose's padding, where TensorRT's parser would read it otherwise than ONNX defines it.

Given `output_shape`, the parser crops an odd border from the wrong side, which shifts the result by a pixel. Given
`auto_pad`, it ignores `output_shape` and `output_padding`. All agree on plain `pads`.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import all_nodes, attribute, set_attribute


def make_explicit(model: ir.Model, points: Sequence[Point], shape_tensors: frozenset[str] = frozenset()) -> None:
    """Replaces each ConvTranspose's implicit padding by `pads`, in place.

    A node whose padding depends on a size that varies among `points` is left as it is.
    """
    nodes = [node for node in all_nodes(model.graph) if node.op_type == "ConvTranspose" and not node.domain]
    sized = any(attribute(node, "output_shape") for node in nodes)
    analysis = ShapeAnalysis.of_main_graph(model, points, shape_tensors) if sized else None
    for node in nodes:
        source, weights = node.inputs[:2]
        kernel = attribute(node, "kernel_shape")
        if not kernel and weights is not None and weights.const_value is not None:
            kernel = weights.const_value.shape.numpy()[2:]
        if not kernel:
            continue
        if analysis and attribute(node, "output_shape"):
            input_sizes = {tensor.shape[2:] for tensor in analysis.at_corners(source)}
            if len(input_sizes) == 1 and (sizes := input_sizes.pop()):
                _spell_out(node, kernel, sizes)
        elif attribute(node, "auto_pad", "NOTSET") != "NOTSET":
            _spell_out(node, kernel, (1,) * len(kernel))  # the same for every size


def _spell_out(node: ir.Node, kernel: Sequence[int], sizes: Shape) -> None:
    rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    extras, output_shape = attribute(node, "output_padding", [0] * rank), attribute(node, "output_shape", [])[-rank:]
    starts, ends = [], []
    for axis in range(rank):
        covered = strides[axis] * (sizes[axis] - 1) + dilations[axis] * (kernel[axis] - 1) + 1
        full = covered + extras[axis]
        size = (
            output_shape[axis] if output_shape else min(full, strides[axis] * sizes[axis]) if "SAME" in mode else full
        )
        crop = max(0, full - size)
        starts.append(crop // 2 if mode == "SAME_UPPER" else crop - crop // 2)
        ends.append(covered - starts[-1] - size)
    if any(-end >= stride for end, stride in zip(ends, strides, strict=True)):
        return  # more than output_padding may add
    for name in ("auto_pad", "output_shape"):
        node.attributes.pop(name, None)
    set_attribute(node, "pads", [*starts, *(max(0, end) for end in ends)])
    set_attribute(node, "output_padding", [max(0, -end) for end in ends])
