"""Lets Ultralytics' own TensorRT back end run with no GPU.

Its tensors stay on the CPU, and onnxruntime runs the graph that the engine was built from, within the engine's profile.
"""

import contextlib
import ctypes
import sys
import types
from pathlib import Path

import numpy as np
import onnxruntime


class Engine:
    """Both the engine and its execution context."""

    def __init__(self, build):
        self.session = onnxruntime.InferenceSession(build["onnx"])
        self.input, self.outputs = build["inputs"][0], build["outputs"]
        self.tensors = {tensor["name"]: tensor for tensor in (self.input, *self.outputs)}
        self.num_io_tensors = len(self.tensors)
        span = build["profiles"][0][self.input["name"]]
        self.corners = [tuple(span[corner]) for corner in ("min", "opt", "max")]
        self.shape = self.corners[0] if self.corners[0] == self.corners[2] else None

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_dtype(self, name):
        return np.dtype(self.tensors[name]["dtype"]).type

    def get_tensor_mode(self, name):
        return "input" if name == self.input["name"] else "output"

    def get_tensor_profile_shape(self, name, profile):
        return self.corners

    def get_tensor_shape(self, name):
        if name == self.input["name"]:
            return self.shape or [low if low == high else -1 for low, _, high in zip(*self.corners, strict=True)]
        zeros = np.zeros(self.shape, self.input["dtype"])
        return self.session.run([name], {self.input["name"]: zeros})[0].shape

    def set_input_shape(self, name, shape):
        fits = all(low <= size <= high for size, low, _, high in zip(shape, *self.corners, strict=True))
        self.shape = tuple(shape) if fits else self.shape
        return fits

    def execute_v2(self, addresses):
        images = np.empty(self.shape, self.input["dtype"])
        ctypes.memmove(images.ctypes.data, addresses[0], images.nbytes)
        for address, array in zip(addresses[1:], self.session.run(None, {self.input["name"]: images}), strict=True):
            ctypes.memmove(address, array.ctypes.data, array.nbytes)
        return True


def install(monkeypatch, build):
    """`build` is the build stage's part of run.json."""
    import torch
    from ultralytics.nn.backends import tensorrt as backend

    def deserialize(plan):
        assert plan == Path(build["engine"]).read_bytes()
        return Engine(build)

    def logger(severity):
        return None

    logger.INFO = "info"
    library = types.SimpleNamespace(
        __version__="10.16.1",
        Logger=logger,
        Runtime=lambda logger: types.SimpleNamespace(deserialize_cuda_engine=deserialize),
        TensorIOMode=types.SimpleNamespace(INPUT="input"),
        nptype=lambda dtype: dtype,
    )
    cuda = types.SimpleNamespace(device=lambda device: contextlib.nullcontext())
    on_cpu = types.SimpleNamespace(device=lambda name: torch.device("cpu"), from_numpy=torch.from_numpy, cuda=cuda)
    monkeypatch.setitem(sys.modules, "tensorrt", library)
    monkeypatch.setattr(backend, "torch", on_cpu)
    monkeypatch.setattr(backend, "TORCH_1_10", False)  # so that it captures no CUDA graph
    monkeypatch.setattr("ultralytics.nn.autobackend.AutoBackend.warmup", lambda *_, **__: None)  # it needs torchvision
