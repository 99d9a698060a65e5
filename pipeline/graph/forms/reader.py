"""Reads layers, their weights and their activations from a graph, as exporters write them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.graph.analysis import static_shapes
from pipeline.graph.analysis.shape_analysis import ShapeAnalysis
from pipeline.graph.edit import PRODUCT_OPS, attribute, is_float, is_op, only_consumer, operand, subgraphs, weights_of
from pipeline.graph.forms.layers import (
    Convolution,
    InstanceNormalization,
    Operands,
    Pool,
    Product,
    Reduction,
    TransposedConvolution,
    Window,
)
from pipeline.graph.forms.sizes import Shape, Size, Varying, shape_of
from pipeline.graph.forms.writer import FormWriter

# Elementwise, with no second operand, and finite at 0.
ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Selu", "HardSigmoid", "HardSwish", "Softplus", "Gelu", "Mish"}
)
_REDUCTIONS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_ASSUMED_SIZE = 32  # of an axis that depends on the data; it only reaches estimates


class LayerReader:
    """Describes the nodes of a model's main graph as layers.

    The timed shapes are those of the analysis's corner `timed_corner`, or else of the middle one by size.
    """

    def __init__(self, model: ir.Model, analysis: ShapeAnalysis, timed_corner: int | None = None) -> None:
        self.model, self.analysis, self._timed_corner = model, analysis, timed_corner
        self._made_of_weights: set[ir.Value] = set()
        for node in model.graph:
            if static_shapes.can_evaluate(node) and all(map(self.is_constant, filter(None, node.inputs))):
                self._made_of_weights.update(node.outputs)

    def shape(self, value: ir.Value | None, input_index: int = 0) -> Shape | None:
        """Returns the shape of a value that is this input of a layer, if it is known at every corner."""
        if self.analysis.shape(value) is None:
            return None
        shapes = [tensor.shape for tensor in self.analysis.at_corners(value)]
        middle = sorted(shapes, key=math.prod)[len(shapes) // 2]
        return shape_of([middle if self._timed_corner is None else shapes[self._timed_corner], *shapes], input_index)

    def is_constant(self, value: ir.Value | None) -> bool:
        """Tells whether a value is the same for all inputs, as a weight is behind a Cast or a weight normalization."""
        return value in self._made_of_weights or (
            value is not None and (value.const_value is not None or self.analysis.fixed(value) is not None)
        )

    def constant(self, value: ir.Value | None) -> np.ndarray:
        """Computes a value for which `is_constant` holds."""
        assert value is not None
        array = weights_of(value)
        if array is None and (array := self.analysis.fixed(value)) is None:
            node = value.producer()
            assert node is not None and not subgraphs(node)
            inputs = {str(source.name): self.constant(source) for source in node.inputs if source is not None}
            results = static_shapes.evaluate(node, inputs, self.model.opset_imports)
            if not results:
                raise InputError(
                    f"the weights '{value.name}' come from a {node.op_type} that cannot be computed here.",
                    "export the model with its constants folded, or leave out the rewrite or form that reads them.",
                )
            array = results[node.outputs.index(value)]
        return array

    def _weight_shape(self, node: ir.Node) -> tuple[int, ...] | None:
        """Returns the shape of a node's weights, if they and any bias are float constants."""
        weights = node.inputs[1]
        if not is_float(weights) or not all(map(self.is_constant, filter(None, node.inputs[1:]))):
            return None
        tensors = self.analysis.at_corners(weights)
        return tensors[0].shape if tensors and tensors[0].size else None

    def _image_shape(self, value: ir.Value | None, channels: int, rank: int) -> Shape:
        unknown = (Varying((_ASSUMED_SIZE,), "Shape", (0, axis)) for axis in range(rank))
        batch, _, *space = self.shape(value) or unknown
        return (batch, channels, *space)

    def convolution(self, node: ir.Node | None) -> Convolution | None:
        """Describes a Conv with constant weights, if its padding is the same at all shapes."""
        if node is None or not is_op(node, "Conv") or not (weights := self._weight_shape(node)):
            return None
        groups = attribute(node, "group", 1)
        shape = self._image_shape(node.inputs[0], weights[1] * groups, len(weights))
        windows = _windows(node, weights[2:], shape[2:])
        return Convolution(shape, windows, weights[0], groups) if windows else None

    def transposed_convolution(self, node: ir.Node) -> TransposedConvolution | None:
        """Describes a ConvTranspose with constant weights and explicit padding."""
        if not is_op(node, "ConvTranspose") or not (weights := self._weight_shape(node)):
            return None
        if attribute(node, "output_shape") or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
            return None
        shape, groups = self._image_shape(node.inputs[0], weights[0], len(weights)), attribute(node, "group", 1)
        extras = attribute(node, "output_padding", [0] * (len(weights) - 2))
        pairs = zip(_windows(node, weights[2:], shape[2:]), extras, strict=True)
        windows = tuple(replace(window, after=window.after - extra) for window, extra in pairs)
        return TransposedConvolution(shape, windows, weights[1] * groups, groups)

    def product(self, node: ir.Node) -> Product | None:
        """Describes a MatMul or a Gemm of computed rows with a constant matrix."""
        if not is_op(node, "MatMul", "Gemm") or attribute(node, "transA") or self.is_constant(node.inputs[0]):
            return None
        weights, shape = self._weight_shape(node), self.shape(node.inputs[0])
        bias = self.analysis.shape(node.inputs[2]) if operand(node, 2) else ()
        if not weights or len(weights) != 2 or not shape or bias is None or any(size != 1 for size in bias[:-1]):
            return None
        inputs, outputs = weights[::-1] if attribute(node, "transB") else weights
        return Product((*shape[:-1], inputs), outputs)

    def pool(self, node: ir.Node) -> Pool | None:
        """Describes a MaxPool with no indices, or an AveragePool."""
        shape = self.shape(node.inputs[0]) if is_op(node, "MaxPool", "AveragePool") else None
        if not shape or len(node.outputs) > 1 or not is_float(node.inputs[0]) or not isinstance(shape[1], int):
            return None
        declared = _windows(node, attribute(node, "kernel_shape"), shape[2:])
        windows = tuple(map(_rounding_up, declared, shape[2:])) if attribute(node, "ceil_mode") else declared
        is_padded = any(window.before or window.after for window in declared)
        counts_padding = is_padded and bool(attribute(node, "count_include_pad"))
        # What ceil_mode adds never counts, and runtimes disagree about a window that lies wholly in the padding.
        if not windows or (counts_padding and windows != declared) or any(w.after >= w.kernel for w in windows):
            return None
        return Pool(shape, windows, node.op_type, counts_padding)

    def reduction(self, node: ir.Node) -> Reduction | None:
        """Describes a mean, a sum or a maximum over known axes."""
        is_global = is_op(node, *_REDUCTIONS)
        shape = self.shape(node.inputs[0]) if is_global or is_op(node, "ReduceMean", "ReduceSum", "ReduceMax") else None
        if not shape or not is_float(node.inputs[0]):
            return None
        if is_global:
            return Reduction(shape, _REDUCTIONS[node.op_type], tuple(range(2, len(shape))), keeps_axes=True)
        axes = self.analysis.reduced_axes(node, len(shape))
        if len(axes) == len(shape):  # or they are not known
            return None
        return Reduction(shape, node.op_type, tuple(sorted(axes)), bool(attribute(node, "keepdims", 1)))

    def normalization(self, node: ir.Node) -> InstanceNormalization | None:
        """Describes an InstanceNormalization with a constant scale and shift."""
        shape = self.shape(node.inputs[0]) if is_op(node, "InstanceNormalization") else None
        fits = shape and len(shape) > 2 and self._weight_shape(node)
        return InstanceNormalization(shape, attribute(node, "epsilon", 1e-5)) if shape and fits else None

    def operands(self, node: ir.Node) -> Operands:
        """Returns the data of a node that was described, and its weights as the layer lays them out."""
        data = node.inputs[0]
        assert data is not None
        if is_op(node, "InstanceNormalization"):
            return Operands(data, *map(self.constant, node.inputs[1:]))
        if not is_op(node, *PRODUCT_OPS):
            return Operands(data)
        weights = self.constant(node.inputs[1])
        if node.op_type == "ConvTranspose":
            by_group = weights.reshape(attribute(node, "group", 1), -1, *weights.shape[1:]).swapaxes(1, 2)
            weights = by_group.reshape(-1, *by_group.shape[2:])
        elif attribute(node, "transB"):
            weights = weights.T
        bias = np.zeros(weights.shape[0 if node.op_type.startswith("Conv") else 1], weights.dtype)
        if operand(node, 2):
            bias[:] = self.constant(node.inputs[2]).ravel() * attribute(node, "beta", 1)
        if (alpha := attribute(node, "alpha", 1)) != 1:
            weights = (weights * alpha).astype(weights.dtype)
        return Operands(data, weights, bias)


def _windows(node: ir.Node, kernel: Sequence[int], space: Shape) -> tuple[Window, ...]:
    """Returns a node's window along each axis, or none if its padding depends on a size that varies."""
    rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    windows = tuple(map(Window, kernel, strides, dilations, pads[:rank], pads[rank:]))
    if not mode.startswith("SAME"):
        return windows
    padded = []
    for window, size in zip(windows, space, strict=True):
        if isinstance(size, Varying) and window.stride > 1:
            return ()
        total = max(0, window.span - 1 - (0 if isinstance(size, Varying) else (size - 1) % window.stride))
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        padded.append(replace(window, before=before, after=total - before))
    return tuple(padded)


def _rounding_up(window: Window, size: Size) -> Window:
    """Returns the window with the further padding that `ceil_mode` stands for."""
    if isinstance(size, Varying):
        return replace(window, after=window.after + window.stride - 1)
    return replace(window, after=window.after + -(size + window.before + window.after - window.span) % window.stride)


def activation_of(value: ir.Value) -> list[ir.Node]:
    """Returns the nodes of the activation that alone reads a value: one, or Sigmoid and Mul for SiLU."""
    if (user := only_consumer(value)) and is_op(user, *ACTIVATIONS):
        return [user]
    users = sorted(value.consumers(), key=lambda node: node.op_type, reverse=True)
    silu = [node.op_type for node in users] == ["Sigmoid", "Mul"] and only_consumer(users[0].outputs[0]) is users[1]
    return users if silu and not value.is_graph_output() else []


def resize_inputs(reader: LayerReader, writer: FormWriter, node: ir.Node, more_channels: int) -> list[ir.Value | None]:
    """Returns what a Resize for which `resizes_space` holds takes after data with this many more channels."""
    sizes = operand(node, 3)
    if sizes is None or not more_channels or attribute(node, "axes"):
        return list(node.inputs[1:])
    change = np.zeros(len(reader.analysis.shape(node.outputs[0]) or ()), np.int64)
    change[1] = more_channels
    if (known := reader.analysis.fixed(sizes)) is not None:
        return [*node.inputs[1:3], writer.integers((known + change).tolist(), "sizes")]
    return [*node.inputs[1:3], writer.add("Add", sizes, writer.integers(change.tolist(), "sizes"))]


def resizes_space(reader: LayerReader, node: ir.Node | None) -> bool:
    """Tells whether the node is a Resize that makes each position a weighted mean of others in the same channel."""
    if node is None or not is_op(node, "Resize") or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    before, after = reader.shape(node.inputs[0]), reader.shape(node.outputs[0])
    if not before or not after or len(before) < 3 or before[:2] != after[:2] or not isinstance(before[1], int):
        return False
    keeps_channels = all(axis % len(before) != 1 for axis in attribute(node, "axes", []))
    return keeps_channels and attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
