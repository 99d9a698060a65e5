"""Describes layers by their geometry alone, and writes each in its plain form.

A layer holds no weights and no names. So forms can be listed without touching the weights, and a layer's `repr` is
the same in every model that has it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from pipeline.graph.forms import estimates
from pipeline.graph.forms.sizes import Shape, Size, product, rounded_up, timed
from pipeline.graph.forms.writer import FormWriter


@dataclass(frozen=True)
class Operands:
    """Holds what a layer computes on. A layer with no weights has empty ones."""

    data: ir.Value
    weights: np.ndarray = field(default_factory=lambda: np.zeros(0))
    bias: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def tensors(self) -> list[ir.Value]:
        """Returns the computed inputs, in the order in which sizes that vary refer to them."""
        return [self.data]

    @property
    def number_type(self) -> np.dtype:
        """Returns the type of the data, for constants that go with it."""
        assert self.data.dtype is not None
        return self.data.dtype.numpy()

    def on(self, data: ir.Value) -> Operands:
        """Returns the same weights with other data."""
        return replace(self, data=data)


@dataclass(frozen=True)
class Layer(ABC):
    """Describes one computation on a tensor of this shape."""

    shape: Shape

    @property
    @abstractmethod
    def result_shape(self) -> Shape:
        """Returns the shape of the result."""

    @property
    def weight_count(self) -> int:
        """Returns the number of weights."""
        return 0

    @property
    def multiply_adds(self) -> Size:
        """Returns the arithmetic that the layer does, counting products with zero."""
        return product(self.shape)

    @property
    def elements(self) -> Size:
        """Returns how many elements the layer reads and writes."""
        return product(self.shape) + product(self.result_shape) + self.weight_count

    def estimate_us(self) -> float:
        """Estimates the time of the plain form."""
        return estimates.kernel_us(self.elements, self._arithmetic_us())

    def _arithmetic_us(self) -> float:
        return estimates.plain_arithmetic_us(self.multiply_adds)

    def time_to_beat_us(self) -> float:
        """Returns the estimate that a form is held against. It is infinite where the plain form is hard to predict."""
        return math.inf

    def write(self, writer: FormWriter, operands: Operands) -> ir.Value:
        """Adds the plain form. Only a layer that a transformation can produce needs one."""
        raise NotImplementedError


@dataclass(frozen=True)
class Window:
    """Describes how a kernel slides along one axis."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    def __repr__(self) -> str:
        return f"k{self.kernel}s{self.stride}d{self.dilation}p{self.before},{self.after}"

    @property
    def span(self) -> int:
        """Returns the distance from the first tap to the last, both included."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def offsets(self) -> range:
        """Returns where each tap reads, from the start of the window."""
        return range(0, self.span, self.dilation)

    @property
    def tiles(self) -> bool:
        """Returns whether each window starts where the one before it ends."""
        return self.kernel == self.stride == self.span

    def count(self, size: Size) -> Size:
        """Returns the number of windows on an axis of this size."""
        return (size + (self.before + self.after - self.span + self.stride)) // self.stride


@dataclass(frozen=True)
class SlidingLayer(Layer):
    """Describes a layer that slides a window over every axis after the batch and the channels."""

    windows: tuple[Window, ...]

    @property
    def space(self) -> Shape:
        """Returns the input's spatial sizes."""
        return self.shape[2:]

    @property
    def result_space(self) -> Shape:
        """Returns the result's spatial sizes."""
        return tuple(window.count(size) for window, size in zip(self.windows, self.space, strict=True))

    @property
    def channels(self) -> int:
        """Returns the input's channels."""
        return timed(self.shape[1])

    @property
    def kernel(self) -> tuple[int, ...]:
        """Returns the number of taps along each axis."""
        return tuple(window.kernel for window in self.windows)

    @property
    def taps(self) -> int:
        """Returns the number of taps."""
        return math.prod(self.kernel)

    @property
    def padding(self) -> tuple[list[int], list[int]]:
        """Returns the padding in front of every axis of the input, and behind."""
        return [0, 0, *(w.before for w in self.windows)], [0, 0, *(w.after for w in self.windows)]

    def _attributes(self) -> dict[str, object]:
        before, after = self.padding
        strides, dilations = [w.stride for w in self.windows], [w.dilation for w in self.windows]
        attributes = {"kernel_shape": list(self.kernel), "pads": before[2:] + after[2:], "strides": strides}
        return {**attributes, "dilations": dilations} if max(dilations) > 1 else {**attributes}


@dataclass(frozen=True)
class Convolution(SlidingLayer):
    """Describes a convolution of any rank. Its weights are [outputs, inputs of a group, *kernel]."""

    outputs: int
    groups: int = 1

    @property
    def group_inputs(self) -> int:
        """Returns the input channels of one group."""
        return self.channels // self.groups

    @property
    def group_outputs(self) -> int:
        """Returns the output channels of one group."""
        return self.outputs // self.groups

    @property
    def is_pointwise(self) -> bool:
        """Returns whether each position is computed from that position alone."""
        return all(window == Window() for window in self.windows)

    @property
    def result_shape(self) -> Shape:
        return (self.shape[0], self.outputs, *self.result_space)

    @property
    def weight_count(self) -> int:
        return self.outputs * self.group_inputs * self.taps

    @property
    def multiply_adds(self) -> Size:
        return product((self.shape[0], *self.result_space)) * self.weight_count

    def _arithmetic_us(self) -> float:
        channels = {"inputs": self.group_inputs, "outputs": self.group_outputs}
        time_us = estimates.convolution_us(self.multiply_adds, **channels, taps=self.taps, grouped=self.groups > 1)
        return time_us * (2 if any(window.dilation > 4 for window in self.windows) else 1)

    def time_to_beat_us(self) -> float:
        return self.estimate_us()

    def write(self, writer: FormWriter, operands: Operands) -> ir.Value:
        weights, bias = writer.constant(operands.weights, "weights"), writer.constant(operands.bias, "bias")
        grouping = {"group": self.groups} if self.groups > 1 else {}
        return writer.add_main("Conv", operands.data, weights, bias, **self._attributes(), **grouping)


@dataclass(frozen=True)
class TransposedConvolution(Layer):
    """Describes a ConvTranspose of any rank. Its weights are laid out as a `Convolution`'s are.

    Each window's padding is what is cropped from the result, less any output padding.
    """

    windows: tuple[Window, ...]
    outputs: int
    groups: int = 1

    @property
    def result_shape(self) -> Shape:
        pairs = zip(self.shape[2:], self.windows, strict=True)
        return (self.shape[0], self.outputs, *((n - 1) * w.stride + (w.span - w.before - w.after) for n, w in pairs))

    @property
    def weight_count(self) -> int:
        return timed(self.shape[1]) * self.outputs // self.groups * math.prod(w.kernel for w in self.windows)

    @property
    def multiply_adds(self) -> Size:
        return product((self.shape[0], *self.shape[2:])) * self.weight_count


@dataclass(frozen=True)
class Product(Layer):
    """Describes a product of the last axis with constant weights [inputs, outputs], and a bias.

    With several groups the data is [groups, rows, inputs], the weights [groups, inputs, outputs], and the bias
    [groups, 1, outputs].
    """

    outputs: int
    groups: int = 1

    @property
    def inputs(self) -> int:
        """Returns the length of each sum."""
        return timed(self.shape[-1])

    @property
    def rows(self) -> Size:
        """Returns the number of rows in all groups."""
        return product(self.shape[:-1])

    @property
    def result_shape(self) -> Shape:
        return (*self.shape[:-1], self.outputs)

    @property
    def weight_count(self) -> int:
        return self.groups * self.inputs * self.outputs

    @property
    def multiply_adds(self) -> Size:
        return self.rows * (self.inputs * self.outputs)

    def _arithmetic_us(self) -> float:
        return estimates.product_us(self.multiply_adds, inputs=self.inputs, outputs=self.outputs)

    def time_to_beat_us(self) -> float:
        return self.estimate_us()

    def write(self, writer: FormWriter, operands: Operands) -> ir.Value:
        weights, bias = writer.constant(operands.weights, "weights"), writer.constant(operands.bias, "bias")
        if len(self.shape) == 2:
            return writer.add_main("Gemm", operands.data, weights, bias)
        result = writer.add_main("MatMul", operands.data, weights)
        return writer.add("Add", result, bias) if operands.bias.any() else result


@dataclass(frozen=True)
class Pool(SlidingLayer):
    """Describes a MaxPool or an AveragePool of any rank. Its padding includes what `ceil_mode` adds."""

    op: str
    counts_padding: bool = True  # whether an average divides by the whole window

    @property
    def result_shape(self) -> Shape:
        return (*self.shape[:2], *self.result_space)

    @property
    def multiply_adds(self) -> Size:
        return product(self.result_shape) * self.taps

    def estimate_us(self) -> float:
        return super().estimate_us() * rounded_up(self.channels, 8) / self.channels

    def write(self, writer: FormWriter, operands: Operands) -> ir.Value:
        counting = {"count_include_pad": int(self.counts_padding)} if self.op == "AveragePool" else {}
        return writer.add_main(self.op, operands.data, **self._attributes(), **counting)


@dataclass(frozen=True)
class Reduction(Layer):
    """Describes a ReduceMean, ReduceSum or ReduceMax, or a global pool."""

    op: str
    axes: tuple[int, ...]
    keeps_axes: bool

    @property
    def result_shape(self) -> Shape:
        sizes = enumerate(self.shape)
        return tuple(1 if axis in self.axes else n for axis, n in sizes if self.keeps_axes or axis not in self.axes)

    def _arithmetic_us(self) -> float:
        one_sum = product(self.shape[axis] for axis in self.axes)
        return max(super()._arithmetic_us(), estimates.reduction_us(one_sum))

    def write(self, writer: FormWriter, operands: Operands) -> ir.Value:
        return writer.reduce(self.op, operands.data, self.axes, keep=self.keeps_axes)


@dataclass(frozen=True)
class InstanceNormalization(Layer):
    """Describes a normalization of each channel of each sample. Its weights and bias have a value for each channel."""

    epsilon: float

    @property
    def result_shape(self) -> Shape:
        return self.shape
