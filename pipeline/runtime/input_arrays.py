"""Checks what callers pass to an engine: numpy arrays, or GPU arrays with `__cuda_array_interface__`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.trt.session import EngineTensor

_LEGACY_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class GpuArray:
    """Refers to a caller's array in GPU memory."""

    pointer: int
    shape: Shape
    stream: int
    owner: object  # kept alive until the engine is done with the memory


Array = np.ndarray | GpuArray


def gpu_array(tensor: EngineTensor, value: Any) -> GpuArray | None:
    """Returns a checked reference to a GPU array, or None if the value is not one."""
    interface = None if isinstance(value, np.ndarray) else getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if tensor.on_host:
        raise InputError(f"'{tensor.name}' is a shape tensor, which lives on the host.", "pass a numpy array.")
    if dtype.str != tensor.dtype.str:
        raise InputError(f"the GPU array for '{tensor.name}' is {dtype}.", f"convert it to {tensor.dtype}.")
    step = dtype.itemsize
    for size, stride in zip(reversed(shape), reversed(interface.get("strides") or ()), strict=False):
        if size > 1 and stride != step:
            raise InputError(f"the GPU array for '{tensor.name}' is not contiguous.", "pass a contiguous copy.")
        step *= size
    return GpuArray(interface["data"][0], shape, interface.get("stream") or _LEGACY_DEFAULT_STREAM, value)


def _family(dtype: np.dtype) -> str:
    return "float" if "float" in dtype.name else "integer" if dtype.kind in "iu" else dtype.name


def _host_array(tensor: EngineTensor, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype != tensor.dtype:
        # uint8 pixels for a float input nearly always mean that normalization was forgotten.
        if _family(array.dtype) != _family(tensor.dtype):
            raise InputError(f"input '{tensor.name}' takes {tensor.dtype}, not {array.dtype}.", "convert it first.")
        if _family(tensor.dtype) == "integer" and not np.array_equal(array, array.astype(tensor.dtype)):
            raise InputError(f"input '{tensor.name}' has values that {tensor.dtype} cannot hold.", "check the data.")
    return array


def read_inputs(tensors: Mapping[str, EngineTensor], inputs: Any) -> tuple[dict[str, Array], Point]:
    """Returns the inputs by name, and their shapes. An engine with one input takes a bare array."""
    if not isinstance(inputs, Mapping):
        inputs = dict.fromkeys(list(tensors)[:1], inputs)
    if inputs.keys() != tensors.keys():
        raise InputError(
            f"the engine's inputs are {list(tensors)}, not {list(inputs)}.", "pass a dict with those keys."
        )
    arrays: dict[str, Array] = {}
    point = {}
    for name, tensor in tensors.items():
        array = arrays[name] = gpu_array(tensor, inputs[name]) or _host_array(tensor, inputs[name])
        is_values = tensor.is_shape_tensor and isinstance(array, np.ndarray)
        point[name] = tuple(np.ravel(inputs[name]).tolist()) if is_values else array.shape
    return arrays, point
