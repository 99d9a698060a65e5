"""Runs text of any length at one of a few shapes, each of which has its own kernels and CUDA graph.

Compiling for a shape takes up to a second, and TensorRT-RTX's generic kernels take ten times as long for a sentence.
So all of a batch size's lengths are prepared together, and no later call at that size waits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Point
from pipeline.core.signature.token_padding import MASK, TokenPadding, padded_batch, padded_lengths
from pipeline.graph.execution.token_padding import pad_tokens, trim_output
from pipeline.runtime.inference_stream import InferenceStream, Results
from pipeline.runtime.input_arrays import Array
from pipeline.trt.session import LoadedEngine


class PaddedShapes:
    """Pads the token inputs of one engine. The first shape runs as it is, since many programs use only one."""

    def __init__(self, session: LoadedEngine, padding: TokenPadding) -> None:
        self._session, self._padding = session, padding
        self._first: Shape | None = None
        self._families: dict[Shape, list[Shape]] = {}

    def submit(self, lane: InferenceStream, arrays: Mapping[str, Array], point: Point) -> Callable[[], Results]:
        """Queues one inference, and returns a function that waits for its results."""
        on_host = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
        shape, *others = dict.fromkeys(point.values())
        if len(on_host) < len(arrays) or others or 0 in shape:
            lane.submit(arrays, point)
            return lane.finish
        family = self._family(shape)
        self._first = self._first or shape
        if shape == self._first:
            lane.submit(arrays, point)
            return lane.finish
        self._prepare(lane, self._family(self._first))
        self._prepare(lane, family)
        padded = next(each for each in family if each[1] >= shape[1])
        lane.submit(pad_tokens(on_host, padded), dict.fromkeys(point, padded))
        return lambda: self._trim(lane.finish(), shape)

    def _trim(self, results: Results, shape: Shape) -> Results:
        return {name: trim_output(array, self._padding.outputs[name], shape) for name, array in results.items()}

    def _family(self, shape: Shape) -> list[Shape]:
        """Returns the shapes of all lengths at the batch size that this shape is padded to."""
        if shape not in self._families:
            profile = self._session.profiles[self._session.pick_profile(dict.fromkeys(self._session.inputs, shape))]
            span = next(iter(profile.values()))
            batch = padded_batch(shape[0], usual=span.opt[0], largest=span.max[0])
            lengths = padded_lengths(batch, shortest=span.min[1], usual=span.opt[1], longest=span.max[1])
            self._families[shape] = [(batch, length) for length in lengths]
        return self._families[shape]

    def _prepare(self, lane: InferenceStream, family: list[Shape]) -> None:
        inputs = self._session.inputs
        if lane.is_prepared(dict.fromkeys(inputs, family[0])) and lane.is_prepared(dict.fromkeys(inputs, family[-1])):
            return
        for shape in family:
            feeds = {name: np.full(shape, name == MASK, tensor.dtype) for name, tensor in inputs.items()}
            lane.prepare(feeds, dict.fromkeys(inputs, shape))
