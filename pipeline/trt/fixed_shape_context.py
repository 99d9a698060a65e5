"""Holds an execution context that keeps one set of shapes, and works in memory that its caller lays out."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.trt.session import LoadedEngine


class FixedShapeContext:
    """Runs an engine at one set of shapes, as a CUDA graph from the second run on.

    Several of these can share tensors and scratch memory, which `ExecutionContext` keeps to itself.
    """

    def __init__(self, session: LoadedEngine, point: Point, stream: int, *, use_graph: bool) -> None:
        self._session, self._stream, self._use_graph = session, stream, use_graph
        self.graph: int | None = None
        self._warm = False
        self.profile = profile = session.pick_profile(point)
        session.lib.messages.clear()
        self._native = native = session.create_context(specialize=True)
        if profile and not native.set_optimization_profile_async(profile, stream):
            raise session.failure(f"select profile {profile}")
        for name, tensor in session.inputs.items():
            if -1 in tensor.shape and not native.set_input_shape(name, point[name]):
                raise session.failure(f"set the shape of '{name}'")
        try:
            self.output_shapes: dict[str, Shape] = {
                name: tuple(native.get_tensor_shape(name)) for name in session.outputs
            }
        except (ValueError, RuntimeError):  # the rank is then -1
            raise session.failure("work out the shapes of the outputs") from None
        for name, tensor in (*session.inputs.items(), *session.outputs.items()):
            if tensor.on_host or -1 in self.output_shapes.get(name, ()):
                raise InputError(
                    f"the engine's tensor '{name}' is a shape or has a size that depends on the data.",
                    "export the model so that its sizes follow from the shapes of its inputs.",
                )
        # The engine's own figure is for the largest shapes of any profile.
        self.scratch_bytes: int = native.update_device_memory_size_for_shapes() or session.scratch_bytes

    def set_addresses(self, addresses: Mapping[str, int], scratch: int) -> None:
        """Says where every input and output is, and the scratch memory."""
        self._drop_graph()  # a graph holds the addresses that it was captured with
        for name in (*self._session.inputs, *self._session.outputs):
            if not self._native.set_tensor_address(name, addresses[name]):
                raise self._session.failure(f"bind '{name}'")
        self._session.lib.set_scratch(self._native, scratch, self.scratch_bytes)

    def enqueue(self, then: Callable[[], None]) -> None:
        """Enqueues one inference and the copies that `then` enqueues. They are captured with it, so must not change."""

        def run() -> bool:
            if launched := self._native.execute_async_v3(self._stream):
                then()
            return launched

        if self.graph is None and self._warm and self._use_graph:
            self.graph = self._session.cuda.capture(self._stream, run)
            self._use_graph = self.graph is not None
        if self.graph is not None:
            self._session.cuda.launch(self.graph, self._stream)
        elif not run():
            raise self._session.failure("run the engine")
        self._warm = True

    def _drop_graph(self) -> None:
        if self.graph is not None:
            self._session.cuda.destroy_graph(self.graph)
        self.graph, self._warm = None, False

    def close(self) -> None:
        """Frees the CUDA graph and the context."""
        self._drop_graph()
        self._native = None
