"""Runs inference on one CUDA stream: copy in, run, copy out."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.core.errors import InputError, choices
from pipeline.core.signature.shapes import Point, all_corners
from pipeline.core.units import format_shape
from pipeline.runtime import staging
from pipeline.runtime.input_arrays import Array, GpuArray, gpu_array
from pipeline.trt.cuda.memory import DeviceBuffer, PinnedPool, is_pinned
from pipeline.trt.session import EngineTensor, ExecutionContext, LoadedEngine

_ALIGNMENT_BYTES = 256
# A context that has been idle for this many calls gives way to a new shape. Sooner, changing shapes would thrash.
_STALE_CALLS = 1000
# TensorRT-RTX 1.4 leaks some kilobytes at each change of a context's shapes, until that context is destroyed.
_CHANGES_PER_CONTEXT = 500

Results = dict[str, Any]  # numpy arrays, or the caller's own GPU arrays where it passed some


class InferenceStream:
    """Runs one inference at a time, on a CUDA stream of its own.

    Changing a context's shapes spoils its CUDA graph, so each frequent shape has a context of its own.

    They share one scratch buffer, since a lane runs one inference at a time. Other shapes share one plain context.
    """

    def __init__(self, session: LoadedEngine, pool: PinnedPool, *, max_graphs: int, use_graphs: bool = True) -> None:
        self._session, self._cuda, self._pool = session, session.cuda, pool
        self._max_graphs, self._use_graphs = max_graphs, use_graphs
        self.stream = self._cuda.create_stream()
        self._event = self._cuda.create_event()
        self._scratch = DeviceBuffer(self._cuda)
        self._own: OrderedDict[object, tuple[ExecutionContext, int, int]] = (
            OrderedDict()
        )  # with its profile and last call
        self._prepared: dict[object, tuple[ExecutionContext, int]] = {}  # these do not count towards `max_graphs`
        self._shared: ExecutionContext | None = None
        self._calls = self._changes = 0
        self.max_inner_graphs = max_graphs  # a lower limit, for shapes that are no min, opt or max of a profile
        self.streaming = self._reads_callers_memory = False
        self._in_flight: list[object] = []
        self._results: Results = {}

    def context(self, point: Point, profile: int | None = None) -> ExecutionContext:
        """Returns a context that is bound to these shapes. `profile` is one to use instead of the best for them."""
        key = (profile, *point.values())
        self._calls += 1
        if key in self._prepared:
            context, profile = self._prepared[key]
            context.bind(point, self.stream, profile)
            return context
        if key in self._own:
            context, profile, _ = self._own.pop(key)
        else:
            best = self._session.pick_profile(point)  # refuses a bad shape before anything is made for it
            profile = best if profile is None else profile
            if self._own and len(self._own) >= self._max_graphs and self._oldest_is_stale():
                self._own.popitem(last=False)[1][0].close()
            if len(self._own) >= self._graph_limit(point):
                return self._shared_context(point, profile)
            context = ExecutionContext(self._session, self._scratch, specialize=True, use_graph=self._use_graphs)
        self._own[key] = context, profile, self._calls
        context.bind(point, self.stream, profile)
        return context

    def _graph_limit(self, point: Point) -> int:
        is_lowered = self.max_inner_graphs < self._max_graphs and point not in all_corners(self._session.profiles)
        return self.max_inner_graphs if is_lowered else self._max_graphs

    def is_prepared(self, point: Point) -> bool:
        """Tells whether `prepare` has been called for these shapes."""
        return (None, *point.values()) in self._prepared

    def prepare(self, arrays: Mapping[str, Array], point: Point) -> None:
        """Gives these shapes a context that is never given up, and runs it until its CUDA graph is captured."""
        if self.is_prepared(point):
            return
        profile = self._session.pick_profile(point)
        context = ExecutionContext(self._session, self._scratch, specialize=True, use_graph=self._use_graphs)
        self._prepared[(None, *point.values())] = context, profile
        for _ in range(2):
            self.submit(arrays, point)
            self.finish()

    def _shared_context(self, point: Point, profile: int) -> ExecutionContext:
        if self._shared and self._shared.point != point:
            self._changes += 1
            if self._changes % _CHANGES_PER_CONTEXT == 0:
                self._shared.close()
                self._shared = None
        self._shared = self._shared or ExecutionContext(self._session, self._scratch, specialize=False, use_graph=False)
        self._shared.bind(point, self.stream, profile)
        return self._shared

    def _oldest_is_stale(self) -> bool:
        return self._calls - next(iter(self._own.values()))[-1] > _STALE_CALLS

    def submit(
        self,
        arrays: Mapping[str, Array],
        point: Point,
        out: Mapping[str, Any] | None = None,
        profile: int | None = None,
    ) -> None:
        """Queue one inference."""
        self._reads_callers_memory = False
        context, session = self.context(point, profile), self._session
        targets = {name: self._target(context, name, value) for name, value in (out or {}).items()}
        borrowed = {name: target.pointer for name, target in targets.items()}
        borrowed |= {name: borrowed[output] for output, name in session.aliases.items() if output in borrowed}
        for name, array in arrays.items():
            tensor, pointer = session.inputs[name], borrowed.get(name) or context.buffers[name].pointer
            if isinstance(array, GpuArray):
                borrowed[name] = self._from_gpu(tensor, array, pointer, context.size_bytes(tensor))
            elif tensor.on_host:
                context.host[name][...] = array.reshape(context.shapes[name])
            else:
                self._from_host(tensor, array, pointer)
        context.borrow(borrowed)
        self._cuda.record(self._event, self.stream)
        context.enqueue(self.stream)
        if context.data_dependent:
            self._cuda.sync_stream(self.stream)
        self._results = {
            name: targets[name].owner if name in targets else self._to_host(context, tensor)
            for name, tensor in session.outputs.items()
        }

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self._results)

    def wait_for_inputs(self) -> None:
        """Waits until the caller may write to host inputs again."""
        if self._reads_callers_memory:
            self._cuda.sync_event(self._event)

    def finish(self) -> Results:
        """Waits for the queued inference, and returns its outputs."""
        self._cuda.sync_stream(self.stream)
        results, self._results = self._results, {}
        self._in_flight.clear()
        if self._pool.over_budget:  # the caller keeps its results, so they move to ordinary memory
            return {name: array.copy() if isinstance(array, np.ndarray) else array for name, array in results.items()}
        return results

    def _from_host(self, tensor: EngineTensor, array: np.ndarray, pointer: int) -> None:
        as_it_is = array.dtype == tensor.dtype and array.flags.c_contiguous
        # The driver stages ordinary memory in pieces while it sends them, which is quicker than a whole copy first.
        if as_it_is and (not self.streaming or is_pinned(array)):
            self._reads_callers_memory = True
            self._send(pointer, array)
        elif as_it_is and (cut := staging.second_thread_elements(array)):
            self._reads_callers_memory = True  # another library may have pinned it, and then the driver does not wait
            flat, head = array.reshape(-1), self._pool.empty((cut,), tensor.dtype)
            with staging.copying(head, flat[:cut]):
                self._send(pointer + head.nbytes, flat[cut:])
            self._send(pointer, head)
        else:
            self._send(pointer, self._staged(tensor, array))

    def _send(self, pointer: int, array: np.ndarray) -> None:
        self._in_flight.append(array)
        if array.size:
            self._cuda.copy_in(pointer, array.ctypes.data, array.nbytes, self.stream)

    def _staged(self, tensor: EngineTensor, array: np.ndarray) -> np.ndarray:
        staged = self._pool.empty(array.shape, tensor.dtype)
        try:
            staging.copy_into(staged, array, shared=self.streaming)
        except FloatingPointError:
            raise InputError(
                f"input '{tensor.name}' has values that {tensor.dtype} cannot hold.", "scale it."
            ) from None
        return staged

    def _from_gpu(self, tensor: EngineTensor, array: GpuArray, pointer: int, size_bytes: int) -> int:
        """Returns where the engine reads a GPU array: in place, unless it is unaligned or would be overwritten."""
        self._in_flight.append(array)
        self._cuda.wait_for_external_stream(self.stream, array.stream, self._event)
        if array.pointer % _ALIGNMENT_BYTES == 0 and tensor.name not in self._session.aliases.values():
            return array.pointer
        if size_bytes and array.pointer != pointer:
            self._cuda.copy_on_device(pointer, array.pointer, size_bytes, self.stream)
        return pointer

    def _target(self, context: ExecutionContext, name: str, value: Any) -> GpuArray:
        if name not in self._session.outputs:
            raise InputError(f"the engine has no output '{name}'.", choices(name, self._session.outputs))
        array = gpu_array(self._session.outputs[name], value)
        if array is None or name in context.data_dependent or array.pointer % _ALIGNMENT_BYTES:
            raise InputError(
                f"out['{name}'] cannot be written to.", "pass a whole GPU array, for an output of known size."
            )
        if array.shape != context.shapes[name]:
            raise InputError(
                f"out['{name}'] is {format_shape(array.shape)}.", f"make it {format_shape(context.shapes[name])}."
            )
        self._cuda.wait_for_external_stream(self.stream, array.stream, self._event)
        return array

    def _to_host(self, context: ExecutionContext, tensor: EngineTensor) -> np.ndarray:
        if tensor.on_host:
            return context.host[tensor.name].copy()
        array = self._pool.empty(context.shapes[tensor.name], tensor.dtype)
        self._in_flight.append(array)
        if array.size:
            self._cuda.copy_out(array.ctypes.data, context.buffers[tensor.name].pointer, array.nbytes, self.stream)
        return array

    def close(self) -> None:
        self.finish()
        for context, _, _ in self._own.values():
            context.close()
        for context, _ in self._prepared.values():
            context.close()
        if self._shared:
            self._shared.close()
        self._prepared.clear()
        self._own.clear()
        self._shared = None
        self._scratch.close()
        self._cuda.destroy_event(self._event)
        self._cuda.destroy_stream(self.stream)


class LanePool:
    """Lends an engine's lanes to the threads that call it, and makes another whenever all are in use."""

    def __init__(self, session: LoadedEngine, pool: PinnedPool, *, max_graphs: int, use_graphs: bool) -> None:
        self._session, self._pool, self._max_graphs, self._use_graphs = session, pool, max_graphs, use_graphs
        self._lanes: list[InferenceStream] = []
        self._idle: list[InferenceStream] = []
        self._lock = threading.Lock()
        self.closed = False

    def activate(self) -> None:
        """Makes the engine's CUDA context current in this thread."""
        if self.closed:
            raise InputError("the engine is closed.", "open it again.")
        self._session.cuda.activate()

    def take(self) -> InferenceStream:
        self.activate()
        with self._lock:
            if self._idle:
                return self._idle.pop()
            lane = InferenceStream(self._session, self._pool, max_graphs=self._max_graphs, use_graphs=self._use_graphs)
            self._lanes.append(lane)
            return lane

    def release_block(self, lane: InferenceStream) -> None:
        if not self.closed:
            if lane.busy:  # an error or an abandoned stream left work behind
                lane.finish()
            lane.streaming = False
            self._idle.append(lane)

    @contextlib.contextmanager
    def reserve(self, count: int) -> Iterator[list[InferenceStream]]:
        taken: list[InferenceStream] = []
        try:
            taken.extend(self.take() for _ in range(count))
            yield taken
        finally:
            for lane in reversed(taken):
                self.release_block(lane)

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
