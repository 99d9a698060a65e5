"""Groups samples into batches that an engine's profiles allow, runs them, and splits the outputs by sample."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import UNNAMED
from pipeline.data.padding import SequencePadding, mask_of
from pipeline.deploy.answering.deployed_model import DeployedModel
from pipeline.deploy.answering.samples import ArraySample, Sample
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.tensor_errors import widen_floats


def run(
    engine: Callable[[Arrays], Arrays], samples: Iterable[Sample], model: DeployedModel
) -> Iterator[tuple[Sample, Arrays]]:
    """Yields each sample in order, with its outputs as a batch of one."""
    for kind, of_one_kind in itertools.groupby(samples, type):
        if kind is ArraySample:
            yield from ((sample, _as_arrays(engine(sample.feeds))) for sample in of_one_kind)
        else:
            yield from _run_in_batches(engine, of_one_kind, model)


def _as_arrays(outputs: Mapping[str, Any]) -> Arrays:
    """Widens floats. A step on onnxruntime may also give lists and mappings, which become arrays of objects."""
    arrays = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    others = {name: np.fromiter(value, object) for name, value in outputs.items() if name not in arrays}
    return widen_floats(arrays) | others


def _run_in_batches(
    engine: Callable[[Arrays], Arrays], samples: Iterable[Sample], model: DeployedModel
) -> Iterator[tuple[Sample, Arrays]]:
    for group in _groups(samples, model):
        feeds = _batch(group, model)
        assert feeds
        size, outputs = len(next(iter(feeds.values()))), _as_arrays(engine(feeds))
        for row, sample in enumerate(group):
            by_row = {name: array[row : row + 1] for name, array in outputs.items() if array.shape[:1] == (size,)}
            yield sample, outputs | by_row


def _groups(samples: Iterable[Sample], model: DeployedModel) -> Iterator[list[Sample]]:
    """Yields runs of neighbouring samples, each as long as one batch allows."""
    batch = model.inputs[0].shape[0]
    can_split = batch != UNNAMED and all(tensor.shape[:1] == (batch,) for tensor in model.outputs)
    group: list[Sample] = []
    for sample in samples:
        if _fit(sample.feeds, 1, model) is None:
            raise _does_not_fit(sample, model)
        if group and not (can_split and _can_join(group, sample, model)):
            yield group
            group = []
        group.append(sample)
    if group:
        yield group


def _can_join(group: Sequence[Sample], sample: Sample, model: DeployedModel) -> bool:
    """Tells whether a sample can share a batch. Without an attention mask, padding would change its answer."""
    padding, members = SequencePadding(model.inputs, model.facts.processor), [*group, sample]
    is_alike = all(array.shape == group[0].feeds[name].shape for name, array in sample.feeds.items())
    if mask_of(model.inputs) is None and not is_alike:
        return False
    longest = max(members, key=lambda member: padding.length(member.feeds))
    return _fit(longest.feeds, len(members), model) is not None


def _fit(feeds: Arrays, count: int, model: DeployedModel) -> tuple[int, Arrays] | None:
    """Returns the smallest batch that takes `count` samples like this one, and the sample as it is padded there."""
    padding, first = SequencePadding(model.inputs, model.facts.processor), model.inputs[0].name
    for profile in sorted(model.profiles, key=lambda profile: profile[first].min[0]):
        size = max(count, profile[first].min[0])
        padded = padding.to_length(feeds, profile[tensor.name].min[1] if (tensor := padding.measured_input) else 0)
        if shapes.holds(profile, {name: (size, *array.shape[1:]) for name, array in padded.items()}):
            return size, padded
    return None


def _batch(group: Sequence[Sample], model: DeployedModel) -> Arrays | None:
    """Stacks the samples, and repeats them where the engine takes no smaller batch."""
    padding = SequencePadding(model.inputs, model.facts.processor)
    longest = max((sample.feeds for sample in group), key=padding.length)
    if (fit := _fit(longest, len(group), model)) is None:
        return None
    size, padded = fit
    filled = list(itertools.islice(itertools.cycle(sample.feeds for sample in group), size))
    return padding.to_length(padding.stacked(filled), padding.length(padded))


def _does_not_fit(sample: Sample, model: DeployedModel) -> InputError:
    point = synthetic.shapes_of(model.inputs, sample.feeds)
    return InputError(
        f"'{sample.name}' becomes {shapes.describe(point)}, which none of the engine's profiles allows.",
        "build the engine with model.profiles that include these shapes.",
    )
