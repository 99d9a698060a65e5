"""Makes the batches of inputs, real and synthetic, that a model is verified on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import UNNAMED, ModelInfo, TensorInfo
from pipeline.core.signature.shapes import Point, Profile
from pipeline.core.units import GIB, MIB
from pipeline.data import batching, contrast
from pipeline.data.padding import SequencePadding
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision.images import ImageInput

_MOST_EXTRA_BYTES = GIB  # the inputs and outputs of all cases are held in memory
_MOST_CHEAP_BYTES = 32 * MIB
_MOST_CHEAP_SAMPLES = 4096
_STRETCHED_SAMPLES = 16
_LEAST_LEVELS_TO_STRETCH = 8  # fewer hold no picture, so a synthetic one takes their place


class OutsideProfilesError(InputError):
    """Some of the data has a shape that the engine cannot take."""


@dataclass(frozen=True)
class Case:
    """Holds one batch of inputs to verify on, and where its samples came from."""

    label: str
    point: Point
    feeds: Arrays
    real: bool
    samples: int = 1
    fresh: int = 1  # how many of them, from the first, count as evidence; the others repeat, or only reach a shape
    origins: tuple[batching.SampleOrigin, ...] = ()  # of the fresh samples, if they are real
    frames: Arrays = field(default_factory=dict)  # what the engine takes in place of some feeds
    picked: bool = False  # its real samples were chosen for being extreme or rare, so they are no fair sample
    stretched: bool = False  # its images are the user's, with their contrast stretched over the whole pixel range
    recorded: bool = False  # a call of one part of a larger model, so its first axis need not be a batch


@dataclass(frozen=True)
class SamplingPlan:
    """Says how much of the user's data to draw at random."""

    batches: int
    least_samples: int = 0  # more batches are taken for this many, while they fit in memory
    output_bytes: int = 0  # of one batch
    cheap_batches: int = 0  # as many as this are taken where the model is fast, while they take little memory


@dataclass(frozen=True)
class SyntheticInputs:
    """Makes inputs where there is no data."""

    inputs: Sequence[TensorInfo]
    images: Mapping[str, ImageInput] = field(default_factory=dict)  # the inputs whose pixel range is declared
    seed: int = 0
    least_samples: int = 0

    def at(self, point: Point, number: int) -> Arrays:
        """Returns the feeds of the case with this number."""
        rng = np.random.default_rng([self.seed, number])
        pictures = {name: image.synthetic(point[name], rng) for name, image in self.images.items()}
        others = [tensor for tensor in self.inputs if tensor.name not in pictures]
        feeds = synthetic.feeds(others, point, self.seed, number) | pictures
        return {tensor.name: feeds[tensor.name] for tensor in self.inputs}


def drawn_cases(reader: batching.DataLoader, profiles: Sequence[Profile], draw: SamplingPlan) -> list[Case]:
    """Returns a fair sample of the data."""
    cases, samples, size_bytes = list[Case](), 0, 0
    for batch in reader.batches():
        cases.append(_real_case(f"data batch {len(cases)}", batch, reader, profiles))
        samples += len(batch.origins)
        size_bytes += draw.output_bytes + sum(array.nbytes for array in batch.feeds.values())
        needs_more = len(cases) < draw.batches or (samples < draw.least_samples and size_bytes <= _MOST_EXTRA_BYTES)
        more_is_cheap = (
            len(cases) < draw.cheap_batches and samples < _MOST_CHEAP_SAMPLES and size_bytes < _MOST_CHEAP_BYTES
        )
        if not (needs_more or more_is_cheap):
            break
    return cases


def picked_cases(
    reader: batching.DataLoader, profiles: Sequence[Profile], origins: Sequence[batching.SampleOrigin]
) -> list[Case]:
    """Returns the cases of samples that were picked as extreme or rare."""
    cases = []
    for batch in reader.batches(sorted(origins, key=lambda origin: (origin.file, origin.row))):
        first = batch.origins[0]
        place = (
            f"'{first.file.name}'"
            if batching.is_single_sample(first.file)
            else f"sample {first.row} of '{first.file.name}'"
        )
        label = f"the extreme or rare {place}" + (f" and {len(batch.origins) - 1} more" if batch.origins[1:] else "")
        try:
            cases.append(replace(_real_case(label, batch, reader, profiles), picked=True))
        except OutsideProfilesError as error:
            reader.warn(f"{error.message} The engine cannot take such samples, so they are left out.")
    return cases


def stretched_cases(drawn: Sequence[Case], images: Mapping[str, ImageInput], seed: int) -> list[Case]:
    """Returns the first drawn cases with their images stretched over the pixel range, if they use only part of it."""
    ranges = {
        name: contrast.covered_range(image, [case.feeds[name] for case in drawn]) for name, image in images.items()
    }
    narrow = {name: levels for name, levels in ranges.items() if levels}
    cases, rng = list[Case](), np.random.default_rng(seed)
    for case in drawn if narrow else ():
        if sum(earlier.samples for earlier in cases) >= _STRETCHED_SAMPLES:
            break
        feeds = dict(case.feeds)
        for name, (low, high) in narrow.items():
            if high - low < _LEAST_LEVELS_TO_STRETCH:
                feeds[name] = images[name].synthetic(feeds[name].shape, rng)
            else:
                feeds[name] = contrast.stretched(images[name], feeds[name], low, high)
        low, high = next(iter(narrow.values()))
        label = f"{case.label}, stretched from the data's pixel levels of {low} to {high} over 0 to 255"
        cases.append(Case(label, case.point, feeds, real=False, samples=case.samples, fresh=0, stretched=True))
    return cases


def with_corners(
    real: Sequence[Case], profiles: Sequence[Profile], invented: SyntheticInputs, reader: batching.DataLoader | None
) -> list[Case]:
    """Adds each min, opt and max that no case has yet, and more samples if there would be too few."""
    cases, inputs = list(real), invented.inputs

    def add(label: str, point: Point) -> None:
        batch = next(reader.at(point).batches(), None) if reader else None
        fits = batch is not None and synthetic.shapes_of(inputs, batch.feeds) == point
        feeds = batch.feeds if batch and fits else invented.at(point, len(cases))
        size = shapes.batch_size(inputs, point)
        cases.append(Case(label, point, feeds, real=fits, samples=size, fresh=0 if reader else size))

    for (index, profile), which in itertools.product(enumerate(profiles), ("opt", "min", "max")):
        point = shapes.corner(profile, which)
        if all(case.point != point for case in cases):
            add(f"profile {index} {which}", point)
    axes = shapes.batch_axes(inputs)
    if not reader:
        smallest = min(cases, key=lambda case: sum(map(math.prod, case.point.values())))
        if not any(case.point[name][axis] > 1 for case in cases for name, axis in axes.items()):
            add(f"{smallest.label}, again", smallest.point)
        while smallest.samples and sum(case.samples for case in cases) < invented.least_samples:
            add(f"{smallest.label}, case {len(cases)}", smallest.point)
    return cases


def output_bytes(info: ModelInfo, point: Point) -> int:
    """Estimates the size of one batch's outputs. A dimension that no input shares counts as 1."""
    sizes = {name: size for tensor in info.inputs for name, size in zip(tensor.shape, point[tensor.name], strict=False)}
    sizes.pop(UNNAMED, None)
    counts = (
        [sizes.get(size, 1) if isinstance(size, str) else size for size in tensor.shape] for tensor in info.outputs
    )
    return sum(tensor.item_bytes * math.prod(count) for tensor, count in zip(info.outputs, counts, strict=True))


def _real_case(label: str, batch: batching.Batch, reader: batching.DataLoader, profiles: Sequence[Profile]) -> Case:
    inputs = reader.inputs
    if (feeds := SequencePadding(inputs, reader.processor).in_a_profile(batch.feeds, profiles)) is None:
        shape = shapes.describe(synthetic.shapes_of(inputs, batch.feeds))
        raise OutsideProfilesError(
            f"the data in '{batch.origins[0].file}' is {shape}, which no profile allows.",
            "widen the profile, or resize the data.",
        )
    point = synthetic.shapes_of(inputs, feeds)
    return Case(label, point, feeds, real=True, samples=batch.size, fresh=len(batch.origins), origins=batch.origins)


def samples_for_ranges(inputs: Sequence[TensorInfo], cases: Sequence[Case]) -> Iterator[Arrays]:
    """Yields all that comes from the data, but one sample of a synthetic batch, whose others show nothing new."""
    axes = shapes.batch_axes(inputs)
    for case in cases:
        cut = {} if case.real or case.stretched or case.recorded else axes
        yield {name: array.take([0], cut[name]) if name in cut else array for name, array in case.feeds.items()}
