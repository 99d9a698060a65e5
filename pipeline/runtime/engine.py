"""Provides the runtime that users call, and that verify and benchmark use."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature import processing, shapes
from pipeline.core.signature.token_padding import TokenPadding
from pipeline.core.units import GIB
from pipeline.runtime.inference_stream import InferenceStream, LanePool, Results
from pipeline.runtime.input_arrays import read_inputs
from pipeline.runtime.padded_shapes import PaddedShapes
from pipeline.runtime.uncrowded import UncrowdedFirst
from pipeline.trt.cuda.memory import PinnedPool
from pipeline.trt.session import EngineTensor, LoadedEngine

_DETECTOR_OUTPUTS = frozenset(
    {processing.BOXES, processing.SCORES, processing.LABELS, processing.COUNT, processing.LIMITED}
)


def _warn_of_limits(results: Results) -> Results:
    """Returns the results, after a warning if they are those of `model.postprocess.nms` and report a limit."""
    limited = results.get(processing.LIMITED)
    if isinstance(limited, np.ndarray) and results.keys() >= _DETECTOR_OUTPUTS and limited.any():
        reasons = processing.describe_limits(int(np.bitwise_or.reduce(limited.astype(int), axis=None)))
        text = f"suppression reached a limit, so {reasons}. The output `limited` says on which frames."
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return results


class Engine:
    """Runs a TensorRT engine on arrays; `pipeline.open_engine` makes one. Threads may share it."""

    def __init__(
        self,
        session: LoadedEngine,
        *,
        max_graphs: int = 8,
        cuda_graphs: bool = True,
        streams: int = 4,
        pinned_bytes: int = 2 * GIB,
        padding: TokenPadding | None = None,
        uncrowded: LoadedEngine | None = None,
        on_close: Callable[[LoadedEngine], None] | None = None,
    ) -> None:
        self.session, self.pool = session, PinnedPool(session.cuda, pinned_bytes)
        self.lane_pool = LanePool(session, self.pool, max_graphs=max_graphs, use_graphs=cuda_graphs)
        self.cuda_graphs, self._streams, self._on_close = cuda_graphs, streams, on_close
        self._padded = PaddedShapes(session, padding) if padding and max_graphs else None
        self._uncrowded = uncrowded and UncrowdedFirst(
            uncrowded, self.pool, max_graphs=max_graphs, use_graphs=cuda_graphs
        )

    @property
    def inputs(self) -> Mapping[str, EngineTensor]:
        return self.session.inputs

    @property
    def outputs(self) -> Mapping[str, EngineTensor]:
        return self.session.outputs

    @property
    def profiles(self) -> Sequence[shapes.Profile]:
        return self.session.profiles

    def __call__(self, inputs: Any, out: Mapping[str, Any] | None = None) -> Results:
        """Run once. `inputs` is a dict by name, or one array. The returned arrays are the caller's to keep.

        Outputs named in `out` are written to those GPU arrays instead of being copied to the host.
        """
        lane = self.lane_pool.take()
        try:
            return _warn_of_limits(self._submit(lane, inputs, out)())
        finally:
            self.lane_pool.release_block(lane)

    def _submit(
        self, lane: InferenceStream, inputs: Any, out: Mapping[str, Any] | None = None
    ) -> Callable[[], Results]:
        """Queues one inference, and returns a function that waits for its results."""
        arrays, point = read_inputs(self.inputs, inputs)
        if not out and (quicker := self._padded or self._uncrowded):
            return quicker.submit(lane, arrays, point)
        lane.submit(arrays, point, out)
        return lane.finish

    def stream(self, batches: Iterable[Any], streams: int | None = None) -> Iterator[dict[str, np.ndarray]]:
        """Run many inputs, overlapping their copies and compute. Results come in order.

        A host array may be refilled once the next item is asked for; a GPU array, once its result has come.
        """
        depth = self._streams if streams is None else streams
        if depth < 1:
            raise InputError(f"streams={depth} is not valid.", "use 1 or more.")
        with self.lane_pool.reserve(depth) as lanes:
            in_flight: deque[Callable[[], Results]] = deque()
            for lane, inputs in zip(itertools.cycle(lanes), batches):
                self.lane_pool.activate()
                lane.streaming = True
                in_flight.append(self._submit(lane, inputs))
                lane.wait_for_inputs()
                if len(in_flight) == depth:
                    yield _warn_of_limits(in_flight.popleft()())
            while in_flight:
                self.lane_pool.activate()
                yield _warn_of_limits(in_flight.popleft()())

    def generate(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuses, since only a generative model has a loop."""
        raise InputError(
            "this is a single engine, which is called once and does not generate.",
            "for an ONNX decoder with past key and value inputs, build with generation.max_length=N.",
        )

    def pinned_inputs(self, sizes: Mapping[str, Sequence[int]] | None = None) -> dict[str, np.ndarray]:
        """Arrays to fill and pass in, which saves a copy. Shapes default to the first profile's opt."""
        self.lane_pool.activate()
        point = shapes.corner(self.profiles[0], "opt") | {name: tuple(size) for name, size in (sizes or {}).items()}
        if point.keys() != self.inputs.keys():
            raise InputError(f"the engine's inputs are {list(self.inputs)}, not {list(point)}.", "use those names.")
        self.session.pick_profile(point)
        return {
            name: np.array(point[name], tensor.dtype).reshape(tensor.shape)
            if tensor.is_shape_tensor
            else self.pool.empty(point[name], tensor.dtype)
            for name, tensor in self.inputs.items()
        }

    def close(self) -> None:
        """Free all GPU memory. Arrays that were returned stay valid."""
        if self.lane_pool.closed:
            return
        self.lane_pool.activate()
        self.lane_pool.closed = True
        if self._on_close:
            self._on_close(self.session)
        self.lane_pool.close()
        if self._uncrowded:
            self._uncrowded.close()
        self.pool.close()
        self.session.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # at exit, CUDA may be gone already
            self.close()
