"""Runs a model in other ways: with Polygraphy, a bare CUDA-graph loop, plain copies, and PyTorch."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from cuda.bindings import driver

import pipeline
from pipeline.trt.cuda.bindings_layer import checked


def polygraphy_runner(plan: Path, backend: str) -> Any:
    """Returns Polygraphy's runner for a plan."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(backend == "tensorrt_rtx"))
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes

    return TrtRunner(engine_from_bytes(plan.read_bytes()))


class Bare:
    """Calls TensorRT and CUDA directly, on an engine with one input that the pipeline loaded."""

    def __init__(self, engine: pipeline.Engine, array: np.ndarray) -> None:
        self.context = engine.session.engine.create_execution_context()
        self.stream = checked(driver.cuStreamCreate(1))
        (name,) = engine.inputs
        self.context.set_input_shape(name, array.shape)
        self.name, self.input = name, array
        self.outputs = [
            np.empty(tuple(self.context.get_tensor_shape(key)), tensor.dtype) for key, tensor in engine.outputs.items()
        ]
        self.pointers = [checked(driver.cuMemAlloc(tensor.nbytes)) for tensor in (array, *self.outputs)]
        for key, pointer in zip((name, *engine.outputs), self.pointers, strict=True):
            self.context.set_tensor_address(key, int(pointer))
        self.pageable()
        self.graph: Any = None

    def close(self) -> None:
        """Frees the context and the device memory."""
        self.context = None  # it must go before its engine
        for pointer in self.pointers:
            driver.cuMemFree(pointer)

    def pageable(self) -> None:
        """Runs once, with synchronous copies from and to pageable memory."""
        checked(driver.cuMemcpyHtoD(self.pointers[0], self.input.ctypes.data, self.input.nbytes))
        self.context.execute_async_v3(int(self.stream))
        checked(driver.cuStreamSynchronize(self.stream))
        for pointer, array in zip(self.pointers[1:], self.outputs, strict=True):
            checked(driver.cuMemcpyDtoH(array.ctypes.data, pointer, array.nbytes))

    def resized(self, array: np.ndarray) -> None:
        """Runs once at a shape that is no larger than the first."""
        self.context.set_input_shape(self.name, array.shape)
        self.context.execute_async_v3(int(self.stream))
        checked(driver.cuStreamSynchronize(self.stream))

    def replay(self, calls: int) -> None:
        """Replays a captured CUDA graph this many times, with no copies."""
        if self.graph is None:
            checked(driver.cuStreamBeginCapture(self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
            self.context.execute_async_v3(int(self.stream))
            self.graph = checked(driver.cuGraphInstantiate(checked(driver.cuStreamEndCapture(self.stream)), 0))
        for _ in range(calls):
            driver.cuGraphLaunch(self.graph, self.stream)
        checked(driver.cuStreamSynchronize(self.stream))


def torch_superres(path: Path, images: np.ndarray) -> tuple[Callable[[int], None], Callable[[], np.ndarray]]:
    """Runs the same layers and weights on cuDNN: fp16, channels-last, in a CUDA graph.

    Returns replay and result.
    """
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    graph = onnx.load(path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    layers: list[list[Any]] = []
    for node in (
        candidate for candidate in graph.node if candidate.op_type in ("Conv", "ConvTranspose", "DepthToSpace")
    ):
        if node.op_type == "DepthToSpace":
            shuffled = layers[-1]
            # PyTorch's pixel shuffle takes its channels in the other order.
            order = torch.arange(len(shuffled[2])).reshape(4, -1).T.reshape(-1)
            shuffled[1:] = shuffled[1][order].contiguous(memory_format=torch.channels_last), shuffled[2][order], True
        else:
            weights, bias = (torch.tensor(arrays[name]).cuda().half() for name in node.input[1:])
            op = functional.conv2d if node.op_type == "Conv" else functional.conv_transpose2d
            layers.append([op, weights.contiguous(memory_format=torch.channels_last), bias, False])
    source = torch.from_numpy(images).cuda()

    def forward() -> Any:
        x = source.half().permute(0, 3, 1, 2)
        for index, (op, weights, bias, shuffle) in enumerate(layers):
            x = op(x, weights, bias, padding=1)
            x = x.relu_() if index < len(layers) - 1 else x
            x = functional.pixel_shuffle(x, 2).contiguous(memory_format=torch.channels_last) if shuffle else x
        return x.permute(0, 2, 3, 1).float()

    forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        result = forward()

    def replay(calls: int) -> None:
        for _ in range(calls):
            captured.replay()
        torch.cuda.synchronize()

    return replay, lambda: result.cpu().numpy()
