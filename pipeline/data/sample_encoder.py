"""Turns one text or one audio file into an array for each of a model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Point
from pipeline.core.units import format_shape
from pipeline.data import prompts
from pipeline.data.padding import SequencePadding, mask_of, sequence_input
from pipeline.data.processor import Processor
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays

_CHECK_THE_PROCESSOR = "check that model.processor is this model's own"


@dataclass(frozen=True)
class EncodedSample:
    """Holds a batch of one, in the types of the model's inputs."""

    feeds: Arrays
    truncated_to: str | None  # as in "256 tokens", if the sample was longer


@dataclass(frozen=True)
class SampleEncoder:
    """Runs a processor, and fits what it gives to a model's inputs. `SequencePadding` then makes batches."""

    processor: Processor
    inputs: Sequence[TensorInfo]
    point: Point  # any shapes that the model takes; they give the sizes of a decoder's empty cache
    max_length: int | None = None  # in tokens or audio samples, as the profiles allow

    def text(self, text: str, pair: str | None = None, place: str = "the text") -> EncodedSample:
        """Encodes a text or a pair. Errors call it `place`."""
        arrays, truncated = self.processor.tokenize(text, pair, self._limit)
        if not arrays["input_ids"].size:
            raise InputError(f"{place} gives no tokens.", "remove it, or write some text there.")
        feeds = self._fitted(arrays, "input_ids", place)
        for tensor in self.inputs:
            if tensor.domain == "index" and 0 < tensor.limit <= (highest := feeds[tensor.name].max(initial=0)):
                raise InputError(
                    f"{place} gives {highest} for input '{tensor.name}', whose table has {tensor.limit} rows.",
                    f"{_CHECK_THE_PROCESSOR}.",
                )
        return EncodedSample(feeds, f"{self.processor.token_limit(self._limit)} tokens" if truncated else None)

    def audio(self, path: Path) -> EncodedSample:
        """Encodes an audio file."""
        extractor = self.processor.feature_extractor
        arrays, truncated = extractor.encode(path, self._limit)
        feeds = self._fitted(arrays, "input_features" if extractor.log_mel else "input_values", f"'{path}'")
        seconds = (extractor.sample_limit(self._limit) or 0) / extractor.rate
        return EncodedSample(feeds, f"{seconds:g} s" if truncated else None)

    @property
    def _fixed_length(self) -> int | None:
        tensor = sequence_input(self.inputs)
        return tensor.shape[1] if tensor and isinstance(tensor.shape[1], int) else None

    @property
    def _limit(self) -> int | None:
        return self._fixed_length or self.max_length

    def _fitted(self, arrays: Arrays, content: str, place: str) -> Arrays:
        """Names the processor's arrays as the model does, and adds those that follow from them."""
        values, mask = arrays[content], mask_of(self.inputs)
        others = [tensor for tensor in self.inputs if tensor != mask]
        target = sequence_input(self.inputs) if values.ndim == 2 else next(iter(others), None)
        if target and content not in (tensor.name for tensor in self.inputs):
            arrays = arrays | {target.name: values}
        if mask:
            arrays = arrays | {mask.name: arrays["attention_mask"]}
        taken = {tensor.name: arrays[tensor.name] for tensor in self.inputs if tensor.name in arrays}
        feeds = prompts.completed(taken, self.inputs, self.point)
        if missing := [tensor.name for tensor in self.inputs if tensor.name not in feeds]:
            raise InputError(
                f"the model takes {', '.join(missing)}, which the processor does not make from {place}.",
                f"{_CHECK_THE_PROCESSOR}, or give the data as a .npz with an array for each input.",
            )
        feeds = SequencePadding(self.inputs, self.processor).to_length(feeds, self._fixed_length or 0)
        for tensor in self.inputs:
            array = feeds[tensor.name]
            sizes = zip(array.shape[1:], tensor.shape[1:], strict=False)
            fits = array.ndim == len(tensor.shape) and all(isinstance(size, str) or size == has for has, size in sizes)
            is_other_kind = array is values and (array.dtype.kind == "f") != ("float" in tensor.dtype)
            if is_other_kind or not fits:
                raise InputError(
                    f"the processor makes {array.dtype} {format_shape(array.shape)} from {place}, but input "
                    f"'{tensor.name}' is {tensor.dtype} {format_shape(tensor.shape)}.",
                    f"{_CHECK_THE_PROCESSOR}, and that the data is of the kind that the model takes.",
                )
        return {
            tensor.name: np.asarray(feeds[tensor.name], synthetic.numpy_type(tensor.dtype)) for tensor in self.inputs
        }
