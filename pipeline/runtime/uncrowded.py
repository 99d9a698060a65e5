"""Runs a detector's frames on its engine for uncrowded frames, and again on the full engine if they are crowded."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.core.signature import processing
from pipeline.core.signature.shapes import Point
from pipeline.runtime.inference_stream import InferenceStream, LanePool, Results
from pipeline.runtime.input_arrays import Array, GpuArray
from pipeline.trt.cuda.memory import PinnedPool
from pipeline.trt.session import LoadedEngine

_MOST_SKIPPED = 32  # frames that go straight to the full engine while a scene stays crowded


def is_crowded(results: Mapping[str, np.ndarray]) -> bool:
    """Tells whether the engine for uncrowded frames has given up on any frame of a batch."""
    return bool(results[processing.COUNT].min(initial=0) == processing.CROWDED)


class UncrowdedFirst:
    """Chooses the engine for each call. After a crowded frame, the next few go straight to the full one."""

    def __init__(self, session: LoadedEngine, pool: PinnedPool, *, max_graphs: int, use_graphs: bool) -> None:
        self._session, self._lanes = session, LanePool(session, pool, max_graphs=max_graphs, use_graphs=use_graphs)
        self._partners: dict[InferenceStream, InferenceStream] = {}  # for each lane of the full engine
        self._to_skip, self._last_skipped = 0, 0

    def submit(self, full: InferenceStream, arrays: Mapping[str, Array], point: Point) -> Callable[[], Results]:
        """Queues one inference, and returns a function that waits for its results."""
        if self._to_skip > 0:
            self._to_skip -= 1
            full.submit(arrays, point)
            return full.finish
        if full not in self._partners:
            full.context(point)  # or else the first crowded frame would wait for its kernels
            self._partners[full] = self._lanes.take()
        lane = self._partners[full]
        if lane.busy:  # a stream was abandoned
            lane.finish()
        lane.streaming = full.streaming
        lane.submit(arrays, point)
        if lane.streaming:
            lane.wait_for_inputs()
        return lambda: self._finish(lane, full, arrays, point)

    def _finish(
        self, lane: InferenceStream, full: InferenceStream, arrays: Mapping[str, Array], point: Point
    ) -> Results:
        if not is_crowded(results := lane.finish()):
            self._last_skipped = 0
            return results
        self._to_skip = self._last_skipped = min(2 * self._last_skipped + 1, _MOST_SKIPPED)
        buffers = lane.context(point).buffers  # the caller may have refilled its host arrays by now
        on_gpu = {
            name: array
            if isinstance(array, GpuArray)
            else GpuArray(buffers[name].pointer, array.shape, lane.stream, lane)
            for name, array in arrays.items()
        }
        full.submit(on_gpu, point)
        return full.finish()

    def close(self) -> None:
        """Frees the engine for uncrowded frames."""
        self._lanes.close()
        self._session.close()
