"""Builds a graph node by node, scaling each convolution so that its activations stay near 1."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from pipeline.graph.execution.synthetic import channel_axis, picture

Dimensions = Sequence[int | str]


class NetworkBuilder:
    """Builds an ONNX model with seeded weights.

    Each node runs on a probe image as it is added, which gives channel counts and the scales.
    """

    def __init__(self, width: float, opset: int) -> None:
        self._width, self._opset = width, opset
        self._rng = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._probes: dict[str, np.ndarray] = {}

    def scaled(self, channels: int) -> int:
        """Scales a channel count by the model's width, to a multiple of 8."""
        return max(8, round(channels * self._width / 8) * 8)

    def channels(self, tensor: str) -> int:
        """Returns the number of channels of an NCHW tensor."""
        return self._probes[tensor].shape[1]

    def input(self, name: str, shape: Dimensions, probe_shape: tuple[int, ...]) -> str:
        """Adds a float input, with a probe image of `probe_shape`, and returns its name."""
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        self._probes[name] = picture(probe_shape, channel_axis(probe_shape) or 1, self._rng)
        return name

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        """Adds an initializer, and returns its name."""
        name = f"c{len(self._constants)}"
        self._constants[name] = np.asarray(values, dtype)
        return name

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node, runs it on the probe, and returns the name of its output."""
        name = f"{op}_{len(self._nodes)}"
        node = helper.make_node(op, inputs, [f"{name}_out"], name, **attributes)
        self._nodes.append(node)
        known = self._constants | self._probes
        feeds = {tensor: known[tensor] for tensor in inputs if tensor}
        declared = [
            helper.make_tensor_value_info(tensor, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for tensor, array in feeds.items()
        ]
        graph = helper.make_graph([node], name, declared, [onnx.ValueInfoProto(name=node.output[0])])
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = False
        session = ort.InferenceSession(self._model(graph).SerializeToString(), options, ["CPUExecutionProvider"])
        self._probes[node.output[0]] = session.run(None, feeds)[0]
        return node.output[0]

    def conv(
        self, x: str, channels: int, kernel: int = 3, stride: int = 1, *, transpose: bool = False, shift: float = 0
    ) -> str:
        """Adds a convolution whose weights are scaled so that its output stays near 1. `shift` is added to its bias."""
        pads = [(kernel - 1) // 2 if kernel > stride else 0] * 4
        shape = (self.channels(x), channels) if transpose else (channels, self.channels(x))
        weights = self.constant(self._rng.random((*shape, kernel, kernel), np.float32) - np.float32(0.5))
        bias = self.constant(np.zeros(channels))
        extra = {"output_padding": [stride - 1] * 2} if transpose and kernel > stride > 1 else {}
        op = "ConvTranspose" if transpose else "Conv"
        y = self.op(op, x, weights, bias, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads, **extra)
        # Coarse steps, so that CPUs that round differently still choose the same scale and write the same file.
        spread = math.sqrt(np.mean(np.square(self._probes[y]), dtype=np.float64))
        scale = np.float32(2 ** (-round(8 * math.log2(spread)) / 8))
        self._constants[weights] *= scale
        # With smaller biases, each layer of a deep random network enlarges the rounding error of the one before.
        self._constants[bias] = (self._rng.random(channels, np.float32) - np.float32(0.5)) * 1.25 + np.float32(shift)
        self._probes[y] = self._probes[y] * scale + self._constants[bias][:, None, None]
        return y

    def upsample(self, x: str) -> str:
        """Adds a nearest-neighbour Resize that doubles the height and the width."""
        return self.op(
            "Resize",
            x,
            self.constant([]),
            self.constant([1, 1, 2, 2]),
            mode="nearest",
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )

    def finish(self, outputs: Mapping[str, tuple[str, Dimensions]]) -> onnx.ModelProto:
        """Returns the model. `outputs` gives the tensor and the shape for each output's name."""
        names = {tensor: name for name, (tensor, _) in outputs.items()}
        for node in self._nodes:
            node.input[:] = [names.get(tensor, tensor) for tensor in node.input]
            node.output[:] = [names.get(tensor, tensor) for tensor in node.output]
        declared = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, (_, shape) in outputs.items()
        ]
        weights = [numpy_helper.from_array(array, name) for name, array in self._constants.items()]
        return self._model(helper.make_graph(self._nodes, "untrained", self._inputs, declared, weights))

    def _model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self._opset)], ir_version=7)
