"""Pads sequences of different lengths, so that they share a batch and fit a profile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile
from pipeline.data.processor import Processor
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays


def mask_of(inputs: Sequence[TensorInfo]) -> TensorInfo | None:
    """Returns the input whose zeros make a model pass over padding."""
    masks = [tensor for tensor in inputs if "attention_mask" in tensor.name.lower() and len(tensor.shape) == 2]
    return masks[0] if len(masks) == 1 else None


def sequence_input(inputs: Sequence[TensorInfo]) -> TensorInfo | None:
    """Returns the input for a processor's tokens or waveform: by its usual name, or as the only one that is left."""
    tables = [tensor for tensor in inputs if len(tensor.shape) == 2]
    named = [tensor for tensor in tables if tensor.name in ("input_ids", "input_values")]
    others = [tensor for tensor in tables if tensor != mask_of(inputs) and tensor.name != "token_type_ids"]
    candidates = named or others
    return candidates[0] if len(candidates) == 1 else None


@dataclass(frozen=True)
class SequencePadding:
    """Pads a model's sequences at the end: with the processor's own value if there is one, and else with zeros.

    Nothing is padded for a model that has neither an attention mask nor a processor of text or audio.
    """

    inputs: Sequence[TensorInfo]
    processor: Processor | None = None

    @property
    def measured_input(self) -> TensorInfo | None:
        """Returns the input whose second axis is a sample's length."""
        makes_sequences = self.processor and (self.processor.has_tokenizer or self.processor.takes_audio)
        return mask_of(self.inputs) or (sequence_input(self.inputs) if makes_sequences else None)

    def length(self, arrays: Arrays) -> int:
        """Returns the length of the sequences, or 0 if the model has none that can be padded."""
        tensor = self.measured_input
        return arrays[tensor.name].shape[1] if tensor and arrays[tensor.name].ndim == 2 else 0

    def max_length(self, profiles: Sequence[Profile], batch_size: int) -> int | None:
        """Returns the longest sequence that any profile allows in a batch of this size."""
        if (tensor := sequence_input(self.inputs)) is None:
            return None
        spans = [profile[tensor.name] for profile in profiles]
        return max((span.max[1] for span in spans if span.min[0] <= batch_size <= span.max[0]), default=None)

    def sequences(self, arrays: Arrays) -> list[str]:
        """Returns the inputs that are as long as the measured one."""
        measured, length = self.measured_input, self.length(arrays)
        alike = [
            tensor.name
            for tensor in self.inputs
            if measured
            and tensor.shape[1:]
            and (isinstance(tensor.shape[1], str) or tensor.shape[1] == measured.shape[1])
        ]
        return [name for name in alike if arrays[name].shape[1:2] == (length,)]

    def to_length(self, arrays: Arrays, length: int) -> Arrays:
        """Pads each sequence up to this length."""
        more, padded = length - self.length(arrays), dict(arrays)
        for name in self.sequences(arrays) if more > 0 else ():
            widths = [(0, more if axis == 1 else 0) for axis in range(arrays[name].ndim)]
            padded[name] = np.pad(arrays[name], widths, constant_values=self._filling(name))
        return padded

    def stacked(self, samples: Sequence[Arrays]) -> Arrays:
        """Joins samples into a batch, padded to the longest."""
        longest = max(map(self.length, samples))
        padded = [self.to_length(sample, longest) for sample in samples]
        return {name: np.concatenate([sample[name] for sample in padded]) for name in padded[0]}

    def in_a_profile(self, feeds: Arrays, profiles: Sequence[Profile]) -> Arrays | None:
        """Returns a batch as it is, or else padded to a profile's least length. None means that it fits no profile."""
        measured = self.measured_input
        for length in [0, *sorted(profile[measured.name].min[1] for profile in profiles if measured)]:
            padded = self.to_length(feeds, length)
            if any(shapes.holds(profile, synthetic.shapes_of(self.inputs, padded)) for profile in profiles):
                return padded
        return None

    def _filling(self, name: str) -> float:
        tensor = sequence_input(self.inputs)
        if self.processor is None or tensor is None or tensor.name != name:
            return 0
        if "float" in tensor.dtype:
            return self.processor.feature_extractor.padding_value if self.processor.takes_audio else 0
        return self.processor.pad_token_id if self.processor.has_tokenizer else 0
