"""The inputs that a model is verified on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.checks import data, data_files
from pipeline.config.preprocess import Preprocess
from pipeline.core.errors import InputError
from pipeline.core.units import GIB
from pipeline.graph import synthetic
from pipeline.graph.synthetic import Arrays
from pipeline.signature import shapes
from pipeline.signature.info import UNNAMED, ModelInfo, TensorInfo
from pipeline.signature.shapes import Point, Profile

_MOST_EXTRA_BYTES = GIB  # the inputs and outputs of all cases are held in memory


@dataclass(frozen=True)
class Case:
    label: str
    point: Point
    feeds: Arrays
    real: bool
    samples: int = 1
    fresh: int = 1  # how many of them, from the first, count as evidence; the others repeat, or only reach a shape
    origins: tuple[data.Origin, ...] = ()  # of the fresh samples, if they are real
    frames: Arrays = field(default_factory=dict)  # what the engine takes in place of some feeds
    picked: bool = False  # its real samples were chosen for being extreme or rare, so they are no fair sample
    stretched: bool = False  # its images are the user's, with their contrast stretched over the whole pixel range


@dataclass(frozen=True)
class Draw:
    """Which part of the user's data to take."""

    listing: data_files.Listing
    batches: int
    least_samples: int = 0  # more batches are taken for this many, while they fit in memory
    held_out: bool = False  # calibration reads the same data's even batches, so only the odd ones are taken
    output_bytes: int = 0  # of one batch


def make_cases(
    inputs: Sequence[TensorInfo],
    profiles: Sequence[Profile],
    draw: Draw | None,
    preprocess: Preprocess,
    seed: int = 0,
    warn: Callable[[str], None] = data.log.warning,
) -> list[Case]:
    """Real batches first, if any; then each distinct min, opt and max; and a second sample if no case has one."""

    def read(point: Point) -> Iterator[data.Batch]:
        assert draw
        order = 0 if draw.held_out else seed  # calibration's
        return data.Reader(draw.listing, inputs, point, preprocess, warn, order).batches()

    def add(label: str, feeds: Arrays | None, point: Point) -> None:
        made, size = feeds or synthetic.feeds(inputs, point, seed, len(cases)), shapes.batch_size(inputs, point)
        cases.append(Case(label, point, made, bool(feeds), size, 0 if draw else size))

    cases: list[Case] = []
    for batch in _drawn(read(shapes.corner(profiles[0], "opt")), draw, warn) if draw else ():
        feeds = _in_a_profile(batch, inputs, profiles)
        point = synthetic.point_of(inputs, feeds)
        cases.append(
            Case(f"data batch {len(cases)}", point, feeds, True, batch.size, len(batch.origins), batch.origins)
        )
    for (index, profile), which in itertools.product(enumerate(profiles), ("opt", "min", "max")):
        point = shapes.corner(profile, which)
        if all(case.point != point for case in cases):
            found = next(read(point)).feeds if draw else None
            add(
                f"profile {index} {which}",
                found if found and synthetic.point_of(inputs, found) == point else None,
                point,
            )
    axes = shapes.batch_axes(inputs)
    if not draw and not any(case.point[name][axis] > 1 for case in cases for name, axis in axes.items()):
        smallest = min(cases, key=lambda case: sum(map(math.prod, case.point.values())))
        add(f"{smallest.label}, again", None, smallest.point)
    return cases


def output_bytes(info: ModelInfo, point: Point) -> int:
    """About what one batch gives. A dimension that no input shares counts as 1."""
    sizes = {name: size for item in info.inputs for name, size in zip(item.shape, point[item.name], strict=False)}
    sizes.pop(UNNAMED, None)
    counts = ([sizes.get(size, 1) if isinstance(size, str) else size for size in item.shape] for item in info.outputs)
    return sum(item.item_bytes * math.prod(count) for item, count in zip(info.outputs, counts, strict=True))


def _drawn(batches: Iterator[data.Batch], draw: Draw, warn: Callable[[str], None]) -> list[data.Batch]:
    first = list(itertools.islice(batches, int(draw.held_out)))
    taken, samples, size_bytes = [], 0, 0
    for batch in itertools.islice(batches, 0, None, 1 + draw.held_out):
        taken.append(batch)
        samples += len(batch.origins)
        size_bytes += draw.output_bytes + sum(array.nbytes for array in batch.feeds.values())
        if len(taken) >= draw.batches and (samples >= draw.least_samples or size_bytes > _MOST_EXTRA_BYTES):
            break
    if not taken:
        warn("calibration.data has one batch, so the model is verified on what it was calibrated on.")
    return taken or first


def _in_a_profile(batch: data.Batch, inputs: Sequence[TensorInfo], profiles: Sequence[Profile]) -> Arrays:
    """The batch as it is, or else with its sequences padded to a profile's least length."""
    mask = data.mask_of(inputs)
    for length in [0, *sorted(profile[mask.name].min[1] for profile in profiles if mask)]:
        feeds = data.padded(batch.feeds, inputs, length)
        if any(shapes.holds(profile, synthetic.point_of(inputs, feeds)) for profile in profiles):
            return feeds
    shape = shapes.describe(synthetic.point_of(inputs, batch.feeds))
    raise InputError(
        f"the data in '{batch.origins[0].file}' is {shape}, which no profile allows.",
        "widen the profile, or resize the data.",
    )


def samples_for_ranges(inputs: Sequence[TensorInfo], cases: Sequence[Case]) -> Iterator[Arrays]:
    """All real data, but one sample of a synthetic batch: the others are drawn alike, and show nothing new."""
    axes = shapes.batch_axes(inputs)
    for case in cases:
        yield {name: x.take([0], axes[name]) if name in axes and not case.real else x for name, x in case.feeds.items()}
