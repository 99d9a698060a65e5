"""Reads a user's real inputs, in batches that fit the model. Only the samples that are asked for are decoded."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Point, Profile
from pipeline.core.units import format_shape
from pipeline.data import data_files, prompts, text_files
from pipeline.data.json_lines import JsonLines
from pipeline.data.padding import SequencePadding, mask_of
from pipeline.data.processor import Processor
from pipeline.data.sample_encoder import EncodedSample, SampleEncoder
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision import images
from pipeline.graph.vision.images import UnreadableError

log = logging.getLogger(__name__)
# Where one set of data serves for both, calibration reads one half and verification the other.
Half = Literal["calibration", "held_out"]
_HALVES: tuple[Half, Half] = ("calibration", "held_out")
_LEAST_BATCHES_TO_KEEP_WHOLE = 16
_MOST_WAITING_SHAPES = 16  # with more, a batch is filled with repeats, or all the data might wait in memory
_STACK_BYTES = 1 << 23
_STACK_TEXTS = 1024


@dataclass(frozen=True)
class SampleOrigin:
    """Locates a sample: a row of an array, a sample of a file of lines, or row 0 of an image or audio file."""

    file: Path
    row: int


@dataclass(frozen=True)
class Batch:
    """Holds one batch of the user's data, and where each of its samples came from."""

    feeds: Arrays
    origins: tuple[SampleOrigin, ...]  # of its first samples; any others repeat those, to fill it
    size: int


@dataclass(frozen=True)
class SampleFile:
    """Gives access to the samples of an open data file."""

    count: int
    read: Callable[[int], Arrays]  # one sample, with a batch axis
    # All samples, as row numbers and arrays with a sample for each. Images and audio have none, as decoding is slow.
    stacks: Callable[[], Iterable[tuple[np.ndarray, Arrays]]] = tuple


@dataclass(frozen=True)
class DataLoader:
    """Draws samples from all over the data, in an order that the seed decides, and groups them into batches."""

    listing: data_files.DataListing
    inputs: Sequence[TensorInfo]
    point: Point
    preprocess: PreprocessSettings
    warn: Callable[[str], None] = log.warning
    seed: int = 0
    half: Half | None = None
    excluded: frozenset[SampleOrigin] = frozenset()
    processor: Processor | None = None
    profiles: Sequence[Profile] = ()  # text and audio are truncated to fit them
    images_at_point: bool = False  # even those that would keep their proportions, at a size within the first profile
    # The file that was opened last, since a .npz is loaded whole and a .jsonl is indexed.
    _last_opened: dict[Path, SampleFile] = field(default_factory=dict, compare=False, repr=False)

    @functools.cached_property
    def fed_inputs(self) -> list[TensorInfo]:
        """Returns the inputs that the data supplies, which are all but shape tensors."""
        return [tensor for tensor in self.inputs if not tensor.is_shape_tensor]

    @functools.cached_property
    def batch_size(self) -> int | None:
        """Returns the first dimension that all inputs share. Without one, samples cannot be regrouped."""
        sizes = {self.point[tensor.name][0] if tensor.shape else None for tensor in self.fed_inputs}
        return sizes.pop() if len(sizes) == 1 else None

    @functools.cached_property
    def padding(self) -> SequencePadding:
        """Returns what pads this data's sequences."""
        return SequencePadding(self.fed_inputs, self.processor)

    @functools.cached_property
    def max_length(self) -> int | None:
        """Returns the most tokens or audio samples that the profiles allow in a batch of the first opt's size."""
        if not (self.processor and self.profiles and (measured := self.padding.measured_input)):
            return None
        return self.padding.max_length(self.profiles, self.profiles[0][measured.name].opt[0])

    @functools.cached_property
    def _turns(self) -> dict[Path, int]:
        """Maps each file to the half that gets its odd sample.

        Files take turns in their folder, so each half shares every class.
        """
        return {file: number % 2 for number, file in enumerate(itertools.chain(*self.listing.by_folder(0)))}

    def in_half(self, origins: Iterable[SampleOrigin]) -> set[SampleOrigin]:
        """Returns those of the samples that are in this reader's half."""
        rows: dict[Path, list[int]] = {}
        for origin in origins:
            rows.setdefault(origin.file, []).append(origin.row)
        return {
            SampleOrigin(file, row)
            for file, candidates in rows.items()
            for row in (np.intersect1d(candidates, self._rows(file)).tolist() if self.half else candidates)
        }

    def at(self, point: Point) -> DataLoader:
        """Returns a reader of the same samples for other shapes, which images are resized to."""
        moved = replace(self, point=point, images_at_point=True)
        return moved if (moved.batch_size is None) == (self.batch_size is None) else replace(moved, _last_opened={})

    def open(self, file: Path) -> SampleFile:
        """Opens a file without decoding its samples."""
        fed = self.fed_inputs
        if file.suffix.lower() in data_files.AUDIO:
            encoder = self._encoder(file, "audio")
            return SampleFile(1, lambda row: self._with_warning(encoder.audio(file), "recordings"))
        if is_single_sample(file):
            allowed = self.profiles[0][fed[0].name] if self.profiles and not self.images_at_point else None
            image = images.ImageInput(fed[0], self.point[fed[0].name], self.preprocess, allowed)
            return SampleFile(1, lambda row: _fitted({"": image.read(file)}, fed, self.point, _place_of(file)))
        if file not in self._last_opened:
            self._last_opened.clear()
            self._last_opened[file] = self._open_samples(file)
        return self._last_opened[file]

    def _open_samples(self, file: Path) -> SampleFile:
        fed = self.fed_inputs
        if file.suffix.lower() in data_files.ARRAYS:
            return _open_arrays(file, fed, self.point, by_row=self.batch_size is not None)
        if file.suffix.lower() == data_files.LINES:
            names = [tensor.name for tensor in fed]
            lines = JsonLines(file, names, prompts.optional_inputs(fed))
            has_tokenizer = self.processor is not None and self.processor.has_tokenizer
            if not text_files.is_text_record(lines.first_record(), names, has_tokenizer=has_tokenizer):
                return SampleFile(
                    len(lines), lambda row: _fitted(lines[row], fed, self.point, lambda: lines.place(row)), lines.stacks
                )
        return self._open_texts(file)

    def _open_texts(self, file: Path) -> SampleFile:
        encoder, texts = self._encoder(file, "text"), text_files.read_texts(file)

        def encode(row: int) -> EncodedSample:
            return encoder.text(texts[row].text, texts[row].pair, f"line {texts[row].line} of '{file}'")

        def stacks() -> Iterator[tuple[np.ndarray, Arrays]]:
            for start in range(0, len(texts), _STACK_TEXTS):
                by_length: dict[int, dict[int, Arrays]] = {}
                for row in range(start, min(start + _STACK_TEXTS, len(texts))):
                    feeds = encode(row).feeds
                    by_length.setdefault(self.padding.length(feeds), {})[row] = feeds
                for group in by_length.values():
                    yield np.array(list(group)), self.padding.stacked(list(group.values()))

        return SampleFile(len(texts), lambda row: self._with_warning(encode(row), "texts"), stacks)

    def _encoder(self, file: Path, kind: str) -> SampleEncoder:
        if self.processor is None:
            raise InputError(
                f"'{file}' holds {kind}, and the model has no processor to turn that into its inputs.",
                "set model.processor to the model's hub name, as hf://owner/repo, or to the folder with its "
                f"{'tokenizer.json' if kind == 'text' else 'preprocessor_config.json'}.",
            )
        return SampleEncoder(self.processor, self.fed_inputs, self.point, self.max_length)

    def _with_warning(self, sample: EncodedSample, kind: str) -> Arrays:
        """Returns a sample's arrays, and warns if it was truncated, in the same words for every sample."""
        if sample.truncated_to:
            self.warn(
                f"some {kind} in '{self.listing.path}' are truncated to {sample.truncated_to}, which is the most that "
                "the model and its profiles take."
            )
        return sample.feeds

    def batches(self, origins: Iterable[SampleOrigin] | None = None) -> Iterator[Batch]:
        """Yields the given samples, or else all of them, in batches of the point's size.

        Arrays keep their other dimensions, so samples go together if they are alike in shape, or if an attention mask
        or a processor lets the shorter ones be padded.
        """
        fed, size = self.fed_inputs, self.batch_size
        fixed = synthetic.feeds([tensor for tensor in self.inputs if tensor.is_shape_tensor], self.point, 0)
        samples = self._samples(origins)
        if size is None:
            yield from (Batch(_typed(sample, fed) | fixed, (origin,), 1) for origin, sample in samples)
            return

        def stack(group: list[tuple[SampleOrigin, Arrays]]) -> Batch:
            feeds = self.padding.stacked(list(itertools.islice(itertools.cycle(sample for _, sample in group), size)))
            return Batch(_typed(feeds, fed) | fixed, tuple(origin for origin, _ in group), size)

        waiting: dict[object, list[tuple[SampleOrigin, Arrays]]] = {}
        for origin, arrays in samples:
            ragged = self.padding.sequences(arrays)
            kind = tuple(array.shape[2 if name in ragged else 1 :] for name, array in arrays.items())
            for row in range(_count(arrays, origin.file)):  # a line may hold a whole batch
                waiting.setdefault(kind, []).append(
                    (origin, {name: array[row : row + 1] for name, array in arrays.items()})
                )
                if len(waiting[kind]) == size:
                    yield stack(waiting.pop(kind))
            if len(waiting) > _MOST_WAITING_SHAPES:
                yield stack(waiting.pop(max(waiting, key=lambda kind: len(waiting[kind]))))
        yield from map(stack, waiting.values())

    def _samples(self, origins: Iterable[SampleOrigin] | None) -> Iterator[tuple[SampleOrigin, Arrays]]:
        """Decodes samples. A damaged file is left out with a warning, unless there is nothing else to draw."""
        errors, any_read = list[UnreadableError](), origins is not None

        def report() -> None:
            while any_read and errors:
                self.warn(f"{errors.pop().message} It is left out.")

        if origins is None and (warning := self.listing.unsupported_warning()):
            self.warn(warning)
        for origin in self._origins(errors.append) if origins is None else origins:
            if origin in self.excluded:
                continue
            try:
                sample = self.open(origin.file).read(origin.row)
            except UnreadableError as error:
                errors.append(error)
                continue
            any_read = True
            report()
            yield origin, sample
        report()
        if errors and not self.half:  # the other half may be sound
            raise errors[0]

    def _origins(self, on_damage: Callable[[UnreadableError], None]) -> Iterator[SampleOrigin]:
        """Takes a batch's worth from each file, then ever more from those that hold more, so few are opened often."""
        groups = self.listing.by_folder(self.seed)
        if self.half:
            side = _HALVES.index(self.half)
            groups = [
                [file for file in group if not is_single_sample(file) or self._turns[file] == side] for group in groups
            ]
        size, left, done = self.batch_size or 1, data_files.interleave(groups), 0
        while left:
            unfinished, share = [], 1 + 3 * done
            for file in left:
                try:
                    rows = self._rows(file)
                except UnreadableError as error:
                    on_damage(error)
                    continue
                # The rows of a batch stay together and in order, since a first axis may be time and not samples.
                whole = np.argsort(data_files.random_keys(self.seed, len(rows) // size), kind="stable") * size
                starts = np.append(whole, len(whole) * size) if len(rows) % size else whole
                for start in starts[done:] if len(left) == 1 else starts[done : done + share]:
                    yield from (SampleOrigin(file, row) for row in rows[start : start + size].tolist())
                if len(left) > 1 and len(starts) > done + share:
                    unfinished.append(file)
            left, done = unfinished, done + share

    def _rows(self, file: Path) -> np.ndarray:
        """Returns the rows of a file that are in this reader's half.

        Of each two neighbours, chance gives one to each half. That splits every class evenly, whether the rows are
        sorted by class or take the classes in turn. In a long file the neighbours are whole batches.
        """
        count = self.open(file).count
        rows, size = np.arange(count), self.batch_size or 1
        if not self.half:
            return rows
        units = rows // size if count >= _LEAST_BATCHES_TO_KEEP_WHOLE * size else rows
        coins = (data_files.random_keys(0, units[-1] // 2 + 1) % 2).astype(np.int64)
        if units[-1] % 2 == 0:
            coins[-1] = self._turns[file]  # the last one has no neighbour
        return rows[(units + coins[units // 2]) % 2 == _HALVES.index(self.half)]


def calibration_batches(reader: DataLoader, *, hold_out: bool) -> Iterator[Arrays]:
    """Yields the batches to calibrate on. With `hold_out`, half of the samples are left for verification."""
    drawn = replace(reader, half="calibration" if hold_out else None).batches()
    first = next(drawn, None)
    return (batch.feeds for batch in (itertools.chain([first], drawn) if first else reader.batches()))


def is_single_sample(file: Path) -> bool:
    """Tells whether a data file is an image or a recording, which is any file but arrays and lines."""
    return file.suffix.lower() not in (*data_files.ARRAYS, data_files.LINES, *data_files.TEXT)


def _place_of(file: Path) -> Callable[[], str]:
    return lambda: f"'{file}'"


def _open_arrays(file: Path, inputs: Sequence[TensorInfo], point: Point, *, by_row: bool) -> SampleFile:
    arrays = _fitted(data_files.load_arrays(file), inputs, point, _place_of(file))
    if not by_row:
        return SampleFile(
            1, lambda row: arrays, lambda: [(np.arange(1), {name: array[None] for name, array in arrays.items()})]
        )
    count = _count(arrays, file)

    def stacks() -> Iterator[tuple[np.ndarray, Arrays]]:
        step = max(1, _STACK_BYTES * count // (sum(array.nbytes for array in arrays.values()) or 1))
        for start in range(0, count, step):
            yield (
                np.arange(start, min(start + step, count)),
                {name: array[start : start + step] for name, array in arrays.items()},
            )

    return SampleFile(count, lambda row: {name: array[row : row + 1] for name, array in arrays.items()}, stacks)


def sample_count(file: Path, inputs: Sequence[TensorInfo]) -> int:
    """Counts the samples in a file, without decoding them."""
    if is_single_sample(file):
        return 1
    if file.suffix.lower() in data_files.TEXT:
        return len(text_files.read_texts(file))
    fed = [tensor for tensor in inputs if not tensor.is_shape_tensor]
    if file.suffix.lower() == data_files.LINES:
        return len(JsonLines(file, [tensor.name for tensor in fed]))
    any_point = {tensor.name: tuple(1 if isinstance(size, str) else size for size in tensor.shape) for tensor in fed}
    return _open_arrays(file, fed, any_point, by_row=True).count


def _count(arrays: Arrays, file: Path) -> int:
    counts = {name: len(np.atleast_1d(array)) for name, array in arrays.items()}
    if len(set(counts.values())) > 1 or not all(counts.values()):
        raise InputError(f"the arrays in '{file}' hold {counts} samples.", "give each input the same, positive number.")
    return max(counts.values())


def _typed(arrays: Arrays, inputs: Sequence[TensorInfo]) -> Arrays:
    """Casts the arrays to their inputs' types, and refuses values that those types cannot hold."""
    with np.errstate(over="ignore"):
        typed = {
            tensor.name: np.array(arrays[tensor.name], synthetic.numpy_type(tensor.dtype), order="C")
            for tensor in inputs
        }
    for name, array in typed.items():
        saved = arrays[name]
        if saved.dtype != array.dtype and array.dtype.kind not in "bO":
            lost = array != saved if array.dtype.kind in "iu" else np.isinf(array) & np.isfinite(saved)
            if lost.any():
                raise InputError(
                    f"the data for input '{name}' holds {saved[lost].flat[0]:g}, which its type {array.dtype} cannot.",
                    "scale the data as the model expects it.",
                )
    return typed


def _fitted(saved: Arrays, inputs: Sequence[TensorInfo], point: Point, place: Callable[[], str]) -> Arrays:
    """Returns what a file or a line holds as an array for each input, with a batch axis. `place` names it in errors."""
    optional = prompts.optional_inputs(inputs)
    needed = [tensor.name for tensor in inputs if tensor.name not in optional]
    if len(needed) == len(saved) == 1:
        saved = dict(zip(needed, saved.values(), strict=True))
    arrays = prompts.completed(
        {tensor.name: _batched(saved[tensor.name], len(tensor.shape)) for tensor in inputs if tensor.name in saved},
        inputs,
        point,
    )
    if missing := [tensor.name for tensor in inputs if tensor.name not in arrays]:
        keys = ", ".join(dict.fromkeys([*needed, *missing]))
        raise InputError(f"{place()} has no data for: {', '.join(missing)}.", f"save a .npz with the keys {keys}.")
    if (mask := mask_of(inputs)) and isinstance(mask.shape[1], int):
        arrays = SequencePadding(inputs).to_length(arrays, mask.shape[1])
    return {
        tensor.name: _checked(arrays[tensor.name], saved.get(tensor.name, arrays[tensor.name]).shape, tensor, place)
        for tensor in inputs
    }


def _batched(array: np.ndarray, rank: int) -> np.ndarray:
    """Gives an array the input's rank, if it is one sample with no batch axis or a stack of batches."""
    if array.ndim == rank - 1:
        return array[None]
    return array.reshape(len(array) * array.shape[1], *array.shape[2:]) if array.ndim == rank + 1 and rank else array


def _checked(array: np.ndarray, saved: tuple[int, ...], tensor: TensorInfo, place: Callable[[], str]) -> np.ndarray:
    rank = len(tensor.shape)
    pairs = zip(array.shape[1:], tensor.shape[1:], strict=False)
    if array.ndim != rank or any(isinstance(declared, int) and declared != size for size, declared in pairs):
        raise InputError(
            f"{place()} holds {format_shape(saved)}, but input '{tensor.name}' is {format_shape(tensor.shape)}.",
            "save the data in the model's layout, with samples along the first axis.",
        )
    kinds = "UO" if tensor.dtype == "object" else "biuf"
    if array.dtype.kind not in kinds or (array.dtype.kind == "f" and "float" not in tensor.dtype):
        raise InputError(
            f"{place()} holds {array.dtype}, but input '{tensor.name}' is {tensor.dtype}.",
            f"save it as {tensor.dtype}.",
        )
    return array
