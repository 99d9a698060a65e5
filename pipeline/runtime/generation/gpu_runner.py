"""Runs the engines of a generative model on the GPU, where the cache and the chosen tokens stay."""

from __future__ import annotations

import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, LOGITS, POSITION, GenerationLayout
from pipeline.core.signature.shapes import Point
from pipeline.core.signature.token_choice import CONTROLS, NEXT_POSITION, NEXT_SEEN, NEXT_TOKEN, SEEN, SUPPRESSED
from pipeline.runtime.generation.batch_memory import TOKEN_BYTES, BatchMemory
from pipeline.runtime.generation.step_runner import DECODER, ENCODER, SAMPLER
from pipeline.trt import context_memory
from pipeline.trt.cuda.memory import DeviceBuffer, PinnedPool
from pipeline.trt.fixed_shape_context import FixedShapeContext
from pipeline.trt.session import LoadedEngine

_P = ParamSpec("_P")
_R = TypeVar("_R")


def closed_error() -> InputError:
    """Returns the error for using a model after `close`."""
    return InputError("the engine is closed.", "open it again with open_engine.")


def _on_the_gpu(
    method: Callable[Concatenate[GpuStepRunner, _P], _R],
) -> Callable[Concatenate[GpuStepRunner, _P], _R]:
    """Lets any thread call a method: it gets the CUDA context, and `close` waits for it."""

    @functools.wraps(method)
    def guarded(runner: GpuStepRunner, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        with runner.lock:
            if runner.closed:
                raise closed_error()
            runner.cuda.activate()
            return method(runner, *arguments, **keywords)

    return guarded


@dataclass
class _BatchShape:
    """Holds what belongs to one number of rows and one shape of the encoder's inputs."""

    memory: BatchMemory
    contexts: dict[tuple[str, int], FixedShapeContext] = field(default_factory=dict)  # by part and tokens in a row


class GpuStepRunner:
    """Implements `StepRunner` with TensorRT engines, on a stream of its own.

    Every batch shape lays its tensors over the same block of memory, and all contexts share one scratch buffer. Both
    grow to what the largest batch so far has needed.
    """

    steps_ahead = 1

    def __init__(
        self, layout: GenerationLayout, sessions: Mapping[str, LoadedEngine], *, cuda_graphs: bool = True
    ) -> None:
        self.layout, self._sessions, self._cuda_graphs = layout, sessions, cuda_graphs
        self.cuda, self.lock, self.closed = sessions[DECODER].cuda, threading.Lock(), False
        self.cuda.activate()
        self.stream = self.cuda.create_stream()
        self._block, self._scratch = DeviceBuffer(self.cuda), DeviceBuffer(self.cuda)
        self._pinned = PinnedPool(self.cuda, budget_bytes=2**26)
        self._shapes: dict[object, _BatchShape] = {}
        self._batch: _BatchShape
        self._placed: set[FixedShapeContext] = set()  # those that know where the block and the scratch are now
        # Each choice is copied to a pinned array, and an event says when it is there.
        self._mailboxes = deque(
            (self._pinned.empty((layout.max_batch,), np.dtype(np.int64)), self.cuda.create_event())
            for _ in range(self.steps_ahead + 1)
        )
        self._unread: deque[tuple[np.ndarray, int]] = deque()

    @_on_the_gpu
    def start(self, rows: int, encoder_inputs: Mapping[str, np.ndarray]) -> None:
        self._unread.clear()
        encoder = self._sessions.get(ENCODER)
        point = {name: encoder_inputs[name].shape for name in encoder.inputs} if encoder else {}
        if (key := (rows, *point.values())) not in self._shapes:
            self._prepare(rows, point)
        self._batch = self._shapes[key]
        self._grow(self._block, self._memory.size_bytes)
        self.cuda.fill_zeros(self._block.pointer, self._memory.size_bytes, self.stream)
        if encoder:
            for name, tensor in encoder.inputs.items():
                self._upload(self._memory.encoder_offsets[name], encoder_inputs[name].astype(tensor.dtype, copy=False))
            self._context(ENCODER).enqueue(lambda: None)

    def _prepare(self, rows: int, encoder_point: Point) -> None:
        """Makes the contexts for this many rows at every length, so that no later length waits for kernels."""
        encoder = self._sessions.get(ENCODER)
        padded: list[Point] = [dict.fromkeys(encoder_point, (rows, length)) for length in self.layout.encoder_lengths]
        for point in padded or [encoder_point]:
            if (key := (rows, *point.values())) in self._shapes:
                continue
            shape = _BatchShape(BatchMemory(self.layout, self._sessions[DECODER], rows))
            if encoder:
                shape.contexts[ENCODER, 1] = context = self._new_context(ENCODER, point)
                shape.memory.add_encoder(encoder, {**point, **context.output_shapes})
            for tokens in {1} if encoder else {1, self.layout.chunk_size}:  # start tokens are fed as steps
                shape.contexts[DECODER, tokens] = self._new_context(DECODER, shape.memory.decoder_point(tokens))
            self._shapes[key] = shape

    def _new_context(self, part: str, shapes: Point) -> FixedShapeContext:
        session = self._sessions[part]
        point = {name: shapes[name] for name in session.inputs}
        return FixedShapeContext(session, point, self.stream, use_graph=self._cuda_graphs)

    @property
    def _memory(self) -> BatchMemory:
        return self._batch.memory

    def _grow(self, buffer: DeviceBuffer, size_bytes: int) -> None:
        if size_bytes > buffer.size_bytes or not buffer.pointer:
            self.cuda.sync_stream(self.stream)
            self._placed.clear()
            buffer.reserve(size_bytes)

    def _context(self, part: str, tokens: int = 1) -> FixedShapeContext:
        """Returns a part's context for this batch, ready to run. One that was not prepared is made now."""
        if (context := self._batch.contexts.get((part, tokens))) is None:
            point = self._memory.sampler_point() if part == SAMPLER else self._memory.decoder_point(tokens)
            context = self._batch.contexts[part, tokens] = self._new_context(part, point)
        if context not in self._placed:
            self._grow(self._scratch, context.scratch_bytes)
            offsets = self._memory.encoder_offsets if part == ENCODER else self._memory.offsets
            if part == SAMPLER:  # it runs after the decoder has passed its own choice on, and replaces that
                offsets = offsets | {NEXT_TOKEN: offsets[INPUT_IDS]}
            addresses = {name: self._block.pointer + offset for name, offset in offsets.items()}
            context.set_addresses(addresses, self._scratch.pointer)
            self._placed.add(context)
        return context

    def _address(self, name: str) -> int:
        return self._block.pointer + self._memory.offsets[name]

    def _upload(self, offset: int, array: np.ndarray) -> None:
        """Copies from ordinary memory, which CUDA has read by the time that the call returns."""
        array = np.ascontiguousarray(array)
        self.cuda.copy_in(self._block.pointer + offset, array.ctypes.data, array.nbytes, self.stream)

    @_on_the_gpu
    def suppress(self, suppressed: np.ndarray) -> None:
        self._upload(self._memory.offsets[SUPPRESSED], suppressed)

    @_on_the_gpu
    def penalize(self, seen: np.ndarray) -> None:
        self._upload(self._memory.offsets[SEEN], seen)

    @_on_the_gpu
    def feed(self, input_ids: np.ndarray, position: np.ndarray, last_index: np.ndarray) -> None:
        offsets = self._memory.offsets
        inputs = np.zeros(offsets[INPUT_IDS] // TOKEN_BYTES + input_ids.size, np.int64)
        for name, values in ((POSITION, position), (LAST_INDEX, last_index), (INPUT_IDS, input_ids)):
            inputs[offsets[name] // TOKEN_BYTES :][: values.size] = values.ravel()
        self._upload(0, inputs)
        self._context(DECODER, input_ids.shape[1]).enqueue(self._pass_outputs_on)

    @_on_the_gpu
    def step(self) -> None:
        self._context(DECODER).enqueue(self._pass_outputs_on)

    def _pass_outputs_on(self) -> None:
        size_bytes = self._memory.feedback_bytes
        self.cuda.copy_on_device(self._address(POSITION), self._address(NEXT_POSITION), size_bytes, self.stream)

    def _pass_seen_on(self) -> None:
        size_bytes = self._memory.rows * self.layout.vocabulary_size
        self.cuda.copy_on_device(self._address(SEEN), self._address(NEXT_SEEN), size_bytes, self.stream)

    @_on_the_gpu
    def choose(self, controls: np.ndarray | None) -> None:
        if controls is not None:
            self._upload(self._memory.offsets[CONTROLS], controls)
            self._context(SAMPLER).enqueue(self._pass_seen_on)
        self._mailboxes.rotate()
        tokens, event = self._mailboxes[0]
        self.cuda.copy_out(tokens.ctypes.data, self._address(INPUT_IDS), self._memory.rows * TOKEN_BYTES, self.stream)
        self.cuda.record(event, self.stream)
        self._unread.append((tokens, event))

    @_on_the_gpu
    def read_tokens(self) -> list[int]:
        tokens, event = self._unread.popleft()
        self.cuda.sync_event(event)
        return tokens[: self._memory.rows].tolist()

    @_on_the_gpu
    def read_logits(self) -> np.ndarray:
        logits = self._pinned.empty((self._memory.rows, self.layout.vocabulary_size), np.dtype(np.float32))
        self.cuda.copy_out(logits.ctypes.data, self._address(LOGITS), logits.nbytes, self.stream)
        self.cuda.sync_stream(self.stream)
        return logits.copy()

    @property
    def step_graph(self) -> int | None:
        """Returns the CUDA graph of the last batch's step, or None if none has been captured."""
        context = self._batch.contexts.get((DECODER, 1))
        return context.graph if context else None

    @property
    def cache_bytes(self) -> int:
        """Returns the size of the last batch's keys and values, those of cross-attention included."""
        return self._memory.cache_bytes

    def memory_bytes(self) -> dict[str, int]:
        """Returns the GPU memory that the runner takes. The cache is among the buffers."""
        counts = Counter(
            (part, context.profile) for shape in self._shapes.values() for (part, _), context in shape.contexts.items()
        )
        contexts = sum(
            count * context_memory.bytes_for_each(self._sessions[part], profile, self.stream)
            for (part, profile), count in counts.items()
        )
        return {"buffers": self._block.size_bytes, "scratch": self._scratch.size_bytes, "contexts": contexts}

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.closed = True
            self.cuda.activate()
            self.cuda.sync_stream(self.stream)
            for context in (context for shape in self._shapes.values() for context in shape.contexts.values()):
                context.close()
            self._unread.clear()
            while self._mailboxes:
                self.cuda.destroy_event(self._mailboxes.pop()[1])
            for owner in (self._block, self._scratch, self._pinned):
                owner.close()
            self.cuda.destroy_stream(self.stream)
