"""Scans a user's data to decide which samples are verified.

Each is stored, so a repeated run makes none.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.cache import keys
from pipeline.core.signature.info import TensorInfo
from pipeline.data import rare_classes
from pipeline.data.batching import DataLoader, SampleOrigin, is_single_sample
from pipeline.data.data_files import interleave
from pipeline.data.extremes import Extremes
from pipeline.data.processor import Processor
from pipeline.data.user_data import UserData
from pipeline.graph.vision.images import UnreadableError
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs
from pipeline.sources.source_model import SourceModel

Place = tuple[int, int]  # a file's number in the listing, and a row in it
_KIND = "scans"
_MOST_STORED = 1024
_MOST_DAMAGED = 4
_WORK_OF_AN_ELEMENT = 16  # writing one to memory takes about as long as this many multiply-adds
_USES_OF_A_WEIGHT = 256  # assumed where shapes cannot be followed


@dataclass(frozen=True)
class DataScan:
    """Holds how many samples the data has, and which of them are extreme or damaged."""

    samples: int
    scanned: int  # all but images and recordings
    image_bytes: int  # of all image and audio files together
    extremes: tuple[Place, ...]  # the most telling first
    damaged: tuple[Place, ...]


@dataclass(frozen=True)
class RareSamples:
    """Holds where the samples of rare classes are, and how many samples the model was run on to find them."""

    places: tuple[Place, ...]  # the most telling first
    surveyed: int = 0


@dataclass(frozen=True)
class _ScanSpec:
    data: UserData
    inputs: tuple[TensorInfo, ...]
    by_row: bool
    processor: Processor | None
    max_length: int | None


@dataclass(frozen=True)
class _SurveySpec:
    source: SourceModel
    data: UserData
    seed: int
    half: str | None
    batches: int


@dataclass(frozen=True)
class _RareLabelsSpec:
    scan: _ScanSpec
    labels: UserData
    seed: int


@dataclass(frozen=True)
class _WorkSpec:
    source: SourceModel


@dataclass(frozen=True)
class _Work:
    multiply_adds: int


def origins(data: UserData, places: Iterable[Place]) -> list[SampleOrigin]:
    """Converts stored pairs of file number and row to paths and rows."""
    return [SampleOrigin(data.listing.files[number], row) for number, row in places]


def _places(data: UserData, samples: Iterable[SampleOrigin]) -> tuple[Place, ...]:
    numbers = {file: number for number, file in enumerate(data.listing.files)}
    return tuple((numbers[origin.file], origin.row) for origin in itertools.islice(samples, _MOST_STORED))


def _scan_spec(data: UserData, reader: DataLoader) -> _ScanSpec:
    return _ScanSpec(data, tuple(reader.fed_inputs), reader.batch_size is not None, reader.processor, reader.max_length)


def scan(data: UserData, reader: DataLoader, context: JobContext) -> DataScan:
    """Counts the samples, and finds those with extreme values.

    Images are not decoded, since their values cannot leave 0 to 255. The smallest and the largest file stand for the
    flattest and the busiest image. Nor are recordings, where those files are the shortest and the longest.
    """

    def make(folder: Path) -> DataScan:
        extremes, image_sizes, damaged, scanned = Extremes[int](), {}, [], 0
        for number, file in enumerate(data.listing.files):
            if is_single_sample(file):
                image_sizes[number] = file.stat().st_size
                continue
            context.progress("scanning the data", number, len(data.listing.files))
            try:
                opened = reader.open(file)
            except UnreadableError:
                damaged.append((number, 0))
                continue
            scanned += opened.count
            for rows, arrays in opened.stacks():
                for tensor in (fed_input for fed_input in reader.fed_inputs if fed_input.name in arrays):
                    extremes.add(tensor, arrays[tensor.name], number, rows)
        by_size = sorted(image_sizes, key=image_sizes.__getitem__)
        places = dict.fromkeys([*((number, 0) for number in by_size[:1] + by_size[-1:]), *extremes.ranked()])
        return DataScan(
            samples=scanned + len(image_sizes),
            scanned=scanned,
            image_bytes=sum(image_sizes.values()),
            extremes=tuple(places)[:_MOST_STORED],
            damaged=tuple(damaged[:_MOST_DAMAGED]),
        )

    return keys.get_or_create(context.store, _KIND, _scan_spec(data, reader), DataScan, make).value


def find_rare_answers(
    source: SourceModel, data: UserData, reader: DataLoader, batches: int, context: JobContext
) -> RareSamples:
    """Runs the source model on the first batches, and finds the samples with rare answers or extreme outputs."""

    def make(folder: Path) -> RareSamples:
        from pipeline.graph.execution import cpu
        from pipeline.sources.source_runner import open_source

        outputs = class_outputs(source)
        seen, answers, extremes = (
            list[SampleOrigin](),
            {tensor.name: list[np.ndarray]() for tensor in outputs},
            Extremes[int](),
        )
        with open_source(source, context) as run:
            for number, batch in enumerate(itertools.islice(reader.batches(), batches)):
                context.progress("looking for rare answers", number, batches)
                try:
                    results = run(pixel_inputs.source_feeds(source, batch.feeds))
                except cpu.CannotRunError:  # it may be a sample that no profile allows
                    continue
                fresh = len(batch.origins)
                for tensor in outputs:
                    if (values := results[tensor.name]).shape[:1] == (batch.size,) and values.size:
                        answers[tensor.name].append(rare_classes.compact(values[:fresh]))
                seen += batch.origins
        groups = []
        for tensor in outputs:
            parts = answers[tensor.name]
            if sum(map(len, parts)) == len(seen) and len({part.shape[1] for part in parts}) == 1:
                table = np.concatenate(parts)
                groups += rare_classes.answer_groups(table)
                if table.dtype.kind == "f":
                    extremes.add(tensor, table, 0, np.arange(len(seen)))
        rows = interleave(
            [rare_classes.chosen_rows(groups), [row for _, row in extremes.ranked()][: rare_classes.SAMPLES_OF_A_CLASS]]
        )
        return RareSamples(_places(data, (seen[row] for row in rows)), len(seen))

    spec = _SurveySpec(source, data, reader.seed, reader.half, batches)
    return keys.get_or_create(context.store, _KIND, spec, RareSamples, make).value


def class_outputs(source: SourceModel) -> list[TensorInfo]:
    """Returns the outputs that may hold a class for each sample."""
    outputs = [tensor for tensor in source.info.outputs if not source.outputs or tensor.name in source.outputs]
    return [
        tensor for tensor in outputs if rare_classes.is_table(tensor.shape) and tensor.dtype not in ("object", "string")
    ]


def rare_by_label(data: UserData, labels: UserData, reader: DataLoader, context: JobContext) -> RareSamples:
    """Finds the samples of the classes that are rare in a file of labels."""

    def make(folder: Path) -> RareSamples:
        from pipeline.data.label_files import rare_samples

        return RareSamples(_places(data, rare_samples(labels.listing.path, reader)))

    spec = _RareLabelsSpec(_scan_spec(data, reader), labels, reader.seed)
    return keys.get_or_create(context.store, _KIND, spec, RareSamples, make).value


def multiply_adds_per_batch(source: SourceModel, context: JobContext) -> int:
    """Counts the multiply-adds of one batch at the first profile's opt, with memory traffic in the same unit.

    It is counted and not timed, so that a busy host checks the same samples.
    """

    def make(folder: Path) -> _Work:
        from pipeline.graph.analysis import cost, static_shapes

        model = source.graph()
        facts = static_shapes.propagate(model, source.opt, source.shape_tensors)
        results = [value for node in model.graph for value in node.outputs if value.uses() or value.is_graph_output()]
        work = sum(cost.multiply_adds(node, facts) for node in model.graph)
        work += _WORK_OF_AN_ELEMENT * (
            source.info.parameters + sum(facts[value].size for value in results if value in facts)
        )
        if not all(value in facts for value in results):
            work = max(work, _USES_OF_A_WEIGHT * source.info.parameters)
        return _Work(work)

    return keys.get_or_create(context.store, _KIND, _WorkSpec(source), _Work, make).value.multiply_adds
