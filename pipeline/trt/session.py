"""Loads an engine, and holds the execution contexts that run it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

from pipeline.core.errors import BuildError, InputError, PipelineError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point, Profile, ShapeRange
from pipeline.trt import library, plan_file
from pipeline.trt.cuda import open_cuda
from pipeline.trt.cuda.memory import DeviceBuffer
from pipeline.trt.library import LibrarySpec


@dataclass(frozen=True)
class EngineTensor:
    """Describes an engine's input or output. A dynamic dimension is -1."""

    name: str
    dtype: np.dtype
    shape: Shape
    on_host: bool = False
    is_shape_tensor: bool = False


class LoadedEngine:
    """Holds a deserialized engine with its tensors, profiles and runtime cache."""

    contexts_created: ClassVar[int] = 0  # by all engines of this process

    def __init__(
        self, target: LibrarySpec, plan: Path, runtime_cache: bytes | None = None, *, like: LoadedEngine | None = None
    ) -> None:
        """Loads a plan. `like` is an engine with mostly the same layers, whose runtime cache this one shares."""
        assert target.device is not None, "TensorRT's runtime can crash where there is no GPU"
        self.lib, self.cuda = library.load(target), open_cuda(target.cuda, target.device)
        trt = self.lib.trt
        self._runtime = trt.Runtime(self.lib.logger)
        self._runtime.engine_host_code_allowed = True  # version-compatible plans carry their runtime
        self.engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self.engine is None:
            plan_file.check(plan)
            raise InputError(
                f"{target.backend} {trt.__version__} cannot load '{plan}': {self.lib.last_errors()}",
                "load a plan with the TensorRT that built it and on a GPU that it targets, or build it again here.",
            )
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        input_names = {name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT}
        self.inputs = {name: self._tensor(name) for name in names if name in input_names}
        self.outputs = {name: self._tensor(name) for name in names if name not in input_names}
        self.aliases = self.lib.aliases(self.engine, self.outputs)
        self.profiles = [self._profile(index) for index in range(self.engine.num_optimization_profiles)]
        self.scratch_bytes = self.lib.scratch_bytes(self.engine)
        self._configs = {choice: self.lib.runtime_config(self.engine, specialize=choice) for choice in (True, False)}
        self._lock = threading.Lock()
        self._cache: Any = None
        self.cache_taken = False
        self.first_context_s: float | None = None
        if self.lib.compiles_at_run_time:
            self._cache = like._cache if like else self._configs[True].create_runtime_cache()
            self.cache_taken = bool(
                runtime_cache and self._cache.deserialize(runtime_cache) and not self.lib.logged("error")
            )
            for config in self._configs.values():
                config.set_runtime_cache(self._cache)

    def _tensor(self, name: str) -> EngineTensor:
        engine, trt = self.engine, self.lib.trt
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise InputError(
                f"the engine's tensor '{name}' is not in linear format.", "build it with linear I/O formats."
            )
        dtype = np.dtype(self.lib.dtype_name(engine.get_tensor_dtype(name)))
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return EngineTensor(
            name, dtype, tuple(engine.get_tensor_shape(name)), on_host, engine.is_shape_inference_io(name)
        )

    def _profile(self, index: int) -> Profile:
        def span(tensor: EngineTensor) -> ShapeRange:
            if tensor.is_shape_tensor:
                values = self.engine.get_tensor_profile_values(index, tensor.name)
                if not values:  # what the bindings make of a null from the library
                    raise self.failure(f"give the values that '{tensor.name}' may take")
                return ShapeRange(*map(tuple, values))
            if -1 in tensor.shape:
                return ShapeRange(*map(tuple, self.engine.get_tensor_profile_shape(tensor.name, index)))
            return ShapeRange(*[tensor.shape] * 3)

        return {name: span(tensor) for name, tensor in self.inputs.items()}

    def pick_profile(self, point: Point) -> int:
        """Picks the profile that allows these shapes and is tuned for the nearest; of equals, a fixed one."""

        def distance(index: int) -> float:
            pairs = (zip(point[name], span.opt, strict=True) for name, span in self.profiles[index].items())
            return sum(abs(math.log((abs(a) + 1) / (abs(b) + 1))) for pair in pairs for a, b in pair)

        fitting = [index for index, profile in enumerate(self.profiles) if shapes.holds(profile, point)]
        if not fitting:
            ends = (
                [shapes.describe(shapes.corner(profile, end)) for end in ("min", "max")] for profile in self.profiles
            )
            allowed = "; or ".join(" to ".join(dict.fromkeys(pair)) for pair in ends)
            raise InputError(f"the engine does not take {shapes.describe(point)}.", f"give it {allowed}.")
        return min(fitting, key=lambda index: (distance(index), not shapes.is_fixed(self.profiles[index])))

    def create_context(self, *, specialize: bool) -> Any:
        """Creates an execution context. With `specialize`, TensorRT-RTX compiles kernels for each shape."""
        with self._lock:
            started = time.perf_counter()
            context = self.engine.create_execution_context(self._configs[specialize])
            self.first_context_s = self.first_context_s or time.perf_counter() - started
            LoadedEngine.contexts_created += 1
        if context is None:
            raise self.failure("create an execution context")
        return context

    def runtime_cache(self) -> bytes | None:
        """Returns the serialized runtime cache, or None for classic TensorRT."""
        return None if self._cache is None else bytes(self._cache.serialize())

    def failure(self, action: str) -> BuildError:
        """Returns an error that says what TensorRT could not do, with its last messages."""
        return BuildError(
            f"TensorRT could not {action}: {self.lib.last_errors()}", "check the shapes and free GPU memory."
        )

    def close(self) -> None:
        """Releases the engine and the runtime in the order that TensorRT needs: each must outlive the one before."""
        self._configs.clear()
        self._cache = self.engine = None
        self._runtime = None


class ExecutionContext:
    """Holds an execution context with device buffers of its own, bound to one set of shapes at a time."""

    def __init__(self, session: LoadedEngine, scratch: DeviceBuffer, *, specialize: bool, use_graph: bool) -> None:
        self._session, self._cuda, self._scratch = session, session.cuda, scratch
        self.native = session.create_context(specialize=specialize)
        self.buffers = {name: DeviceBuffer(self._cuda) for name in (*session.inputs, *session.outputs)}
        self.buffers |= {output: self.buffers[name] for output, name in session.aliases.items()}
        self.host: dict[str, np.ndarray] = {}  # shape tensors, which TensorRT reads and writes in host memory
        self.shapes: dict[str, Shape] = {}
        self.point: Point | None = None
        self.profile = 0
        self.data_dependent: list[str] = []
        self.graph: int | None = None
        self._use_graph, self._warm = use_graph, False
        self._addresses: dict[str, int] = {}
        self._allocator = _output_allocator(session.lib.trt, self.buffers, self.shapes)

    def bind(self, point: Point, stream: int, profile: int) -> None:
        """Sets the profile and the input shapes, and allocates the buffers for them."""
        if point == self.point and profile == self.profile:
            return
        session, native = self._session, self.native
        self.point = None
        self._drop_graph()
        session.lib.messages.clear()
        if profile != self.profile and not native.set_optimization_profile_async(profile, stream):
            raise session.failure(f"select profile {profile}")
        self.profile = profile
        for name, tensor in session.inputs.items():
            self.shapes[name] = tensor.shape if tensor.is_shape_tensor else point[name]
            if -1 in tensor.shape and not native.set_input_shape(name, point[name]):
                raise session.failure(f"set the shape of '{name}'")
            self._allocate(tensor)
            if tensor.is_shape_tensor:
                self.host[name][...] = np.reshape(point[name], tensor.shape)
        # infer_shapes is not used: where shapes do not fit, it crashes the bindings of TensorRT 10.0 to 10.12.
        try:
            self.shapes.update({name: tuple(native.get_tensor_shape(name)) for name in session.outputs})
        except (ValueError, RuntimeError):  # the rank is then -1
            raise InputError(
                f"the engine cannot run {shapes.describe(point)}: {session.lib.last_errors()}", "check the shapes."
            ) from None
        self.data_dependent = [name for name in session.outputs if -1 in self.shapes[name]]
        for name, tensor in session.outputs.items():
            if name in self.data_dependent:
                native.set_output_allocator(name, self._allocator)
            else:
                self._allocate(tensor)
        session.lib.set_scratch(native, self._scratch.reserve(session.scratch_bytes), session.scratch_bytes)
        self.point = dict(point)

    def _allocate(self, tensor: EngineTensor) -> None:
        if tensor.on_host:
            self.host[tensor.name] = np.zeros(self.shapes[tensor.name], tensor.dtype)
            self._point_at(tensor.name, self.host[tensor.name].ctypes.data)
        else:
            self._point_at(tensor.name, self.buffers[tensor.name].reserve(self.size_bytes(tensor)))

    def size_bytes(self, tensor: EngineTensor) -> int:
        """Returns the size of a tensor at the bound shapes."""
        return math.prod(self.shapes[tensor.name]) * tensor.dtype.itemsize

    def _point_at(self, name: str, pointer: int) -> None:
        if self._addresses.get(name) != pointer:
            self._drop_graph()  # a graph holds the addresses that it was captured with
            if not self.native.set_tensor_address(name, pointer):
                raise self._session.failure(f"bind '{name}'")
            self._addresses[name] = pointer

    def borrow(self, pointers: Mapping[str, int]) -> None:
        """Uses the caller's device memory for these tensors, and this context's buffers for the rest."""
        for name, buffer in self.buffers.items():
            if name not in self.host and name not in self.data_dependent:
                self._point_at(name, pointers.get(name) or buffer.pointer)  # an empty array has none

    def enqueue(self, stream: int) -> None:
        """Enqueues one inference.

        The first run of a binding is plain, as capture requires; the second is captured; later ones replay.
        """
        if self.graph is None and self._warm and self._use_graph and not self.data_dependent:
            self.graph = self._cuda.capture(stream, lambda: self.native.execute_async_v3(stream))
            self._use_graph = self.graph is not None
        if self.graph is not None:
            self._cuda.launch(self.graph, stream)
        elif not self.native.execute_async_v3(stream):
            raise self._session.failure("run the engine")
        self._warm = True

    def _drop_graph(self) -> None:
        if self.graph is not None:
            self._cuda.destroy_graph(self.graph)
        self.graph, self._warm = None, False

    def close(self) -> None:
        """Frees the CUDA graph, the context and its buffers."""
        self._drop_graph()
        self.native = None
        for buffer in self.buffers.values():
            buffer.close()


def _output_allocator(trt: Any, buffers: Mapping[str, DeviceBuffer], found_shapes: dict[str, Shape]) -> Any:
    """Returns an allocator for outputs whose size is known only while the engine runs."""

    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return buffers[tensor_name].reserve(size)
            except PipelineError:
                return 0  # exceptions are swallowed here; null makes the run fail

        def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            found_shapes[tensor_name] = tuple(shape)

    return Allocator()
