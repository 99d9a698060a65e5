"""Turns the arguments of `infer` into an engine's inputs, with the readers that verification uses."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.signature import shapes
from pipeline.core.units import format_shape
from pipeline.data import data_files, text_files
from pipeline.data.padding import sequence_input
from pipeline.data.sample_encoder import SampleEncoder
from pipeline.data.tokenizer import TextTokenizer
from pipeline.deploy.answering.deployed_model import DeployedModel
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.vision import images
from pipeline.report.text import short

Warn = Callable[[str], None]
TEXT_FILES = (*data_files.TEXT, data_files.LINES)
_OTHER_FILES = (*images.SUFFIXES, *data_files.AUDIO, *data_files.ARRAYS, ".mp3", ".json", ".pdf")


@dataclass(frozen=True)
class Sample:
    """Holds one input of the user's, as a batch of one."""

    name: str  # the path of a file, or a text itself
    feeds: Arrays
    truncated_to: str | None

    def describe(self) -> Values:
        """Returns what a result says of its input."""
        return {"input": self.name, "truncated_to": self.truncated_to}


@dataclass(frozen=True)
class ArraySample(Sample):
    """Holds the arrays of a file, which the model is called on as they are."""


@dataclass(frozen=True)
class ImageSample(Sample):
    """Holds an image, with the reader that maps the input's pixels back to those of the file."""

    path: Path
    reader: images.ImageInput


@dataclass(frozen=True)
class TokenizedSample(Sample):
    """Holds a text or a pair of texts, with its tokens."""

    pair: str | None
    ids: list[int]  # without padding
    tokenizer: TextTokenizer

    def describe(self) -> Values:
        return super().describe() | ({} if self.pair is None else {"pair": self.pair})


def read(arguments: Sequence[str], model: DeployedModel, warn: Warn) -> Iterator[Sample]:
    """Checks the arguments at once, and returns samples that are decoded as they are asked for."""
    processor = model.facts.processor
    if all(_names_a_file(argument, data_files.ARRAYS) for argument in arguments):
        return (_arrays(path, model) for path in listed(arguments, data_files.ARRAYS, "arrays", warn))
    if len(model.inputs) == 1 and len(model.inputs[0].shape) == 4:
        reader, name = _image_reader(model), model.inputs[0].name
        paths = listed(arguments, images.SUFFIXES, "images", warn)
        return (ImageSample(short(path), {name: reader.read(path)}, None, path, reader) for path in paths)
    if processor and processor.takes_audio:
        encoder, paths = _encoder(model), listed(arguments, data_files.AUDIO, "WAV or FLAC audio", warn)
        sounds = ((path, encoder.audio(path)) for path in paths)
        return (Sample(short(path), sound.feeds, sound.truncated_to) for path, sound in sounds)
    if processor and processor.has_tokenizer:
        encoder, texts = _encoder(model), _texts(arguments, model)
        return (_tokenized(text, pair, encoder) for text, pair in texts)
    described = ", ".join(f"'{tensor.name}' ({tensor.dtype} {format_shape(tensor.shape)})" for tensor in model.inputs)
    raise InputError(
        f"'{model.name}' takes {described}, which is not one image, and it has no tokenizer or feature extractor.",
        "for text or audio, build it with model.processor=. Otherwise give an .npz file with an array for each input.",
    )


def _arrays(path: Path, model: DeployedModel) -> ArraySample:
    arrays, names = data_files.load_arrays(path), [tensor.name for tensor in model.inputs]
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if arrays.keys() != set(names):
        raise InputError(
            f"'{path}' holds {', '.join(filter(None, arrays)) or 'no named array'}, and the model takes "
            f"{', '.join(names)}.",
            "save an array for each input with numpy.savez, under that input's name.",
        )
    return ArraySample(short(path), arrays, None)


def _image_reader(model: DeployedModel) -> images.ImageInput:
    """Returns a reader for the first profile, which leaves out the steps that the engine does."""
    (tensor,), settings = model.inputs, model.preprocess
    if model.processing.frames:
        settings = PreprocessSettings(settings.resize, "nhwc", settings.frame_channels or settings.channels)
    elif tensor.name in model.pixel_inputs:
        settings = replace(settings, layout="nhwc", scale=1.0, mean=(0.0,), std=(1.0,))
    allowed = model.profiles[0][tensor.name]
    return images.ImageInput(tensor, allowed.opt, settings, allowed)


def listed(arguments: Sequence[str], suffixes: tuple[str, ...], kind: str, warn: Warn) -> list[Path]:
    """Returns the named files, and those in each named folder in the order of their names."""
    paths: list[Path] = []
    for argument in arguments:
        if (path := _existing(argument)) is None:
            raise InputError(f"'{argument}' does not exist.", f"give files or folders of {kind}, as this model takes.")
        candidates = [path]
        if path.is_dir():
            listing = data_files.find(path)
            candidates = listing.files
            if warning := listing.unsupported_warning():
                warn(warning)
        if not (matching := [file for file in candidates if file.suffix.lower() in suffixes]):
            raise InputError(f"this model takes {kind}, and '{argument}' holds none.", f"give files of {kind}.")
        paths += matching
    return paths


def _existing(argument: str) -> Path | None:
    """Returns the path that an argument names, or None. A sentence may be too long to be a path at all."""
    try:
        path = files.match_case(files.user_path(argument))
    except (OSError, ValueError):
        return None
    return path if argument and os.path.exists(path) else None


def _encoder(model: DeployedModel) -> SampleEncoder:
    assert model.facts.processor
    tensor = sequence_input(model.inputs)
    longest = max(profile[tensor.name].max[1] for profile in model.profiles) if tensor else None
    return SampleEncoder(model.facts.processor, model.inputs, shapes.corner(model.profiles[0], "opt"), longest)


def _texts(arguments: Sequence[str], model: DeployedModel) -> list[tuple[str, str | None]]:
    """Returns the texts and pairs. For a model of pairs, a first text on its own is the question for those after it."""
    texts = [text for argument in arguments for text in _texts_of(argument)]
    if not (model.has_task("spans") or model.has_task("rankings")) or all(pair is not None for _, pair in texts):
        return texts
    if len(texts) < 2 or _names_a_file(arguments[0], TEXT_FILES) or any(pair is not None for _, pair in texts):
        raise InputError(
            "this model takes a question together with a passage.",
            "give the question and then each passage or a file of passages; or give only files of pairs, such as a "
            ".jsonl with the keys question and context.",
        )
    return [(texts[0][0], passage) for passage, _ in texts[1:]]


def _names_a_file(argument: str, suffixes: tuple[str, ...]) -> bool:
    """Tells a path from a sentence: it has a file's suffix, and either exists or has no spaces."""
    return argument.lower().endswith(suffixes) and (len(argument.split()) == 1 or _existing(argument) is not None)


def file_named_by(argument: str, suffixes: tuple[str, ...]) -> Path | None:
    """Returns the file of one of these kinds that an argument names, or None if the argument is a sentence."""
    if not _names_a_file(argument, suffixes):
        return None
    if (path := _existing(argument)) is None or not path.is_file():
        raise InputError(f"there is no file '{argument}'.", "check the path.")
    return path


def _texts_of(argument: str) -> list[tuple[str, str | None]]:
    if path := file_named_by(argument, TEXT_FILES):
        return [(sample.text, sample.pair) for sample in text_files.read_texts(path)]
    return [(sentence(argument), None)]


def sentence(argument: str) -> str:
    """Returns an argument as a text, and refuses one that is empty or names a file of another kind."""
    is_folder = argument.endswith(("/", "\\")) and os.path.isdir(argument)
    if is_folder or (argument.lower().endswith(_OTHER_FILES) and os.path.isfile(argument)):
        raise InputError(
            f"this model takes text, and '{argument}' is no file of text.",
            f"give a sentence in quotes, or a file that ends in {', '.join(TEXT_FILES)}.",
        )
    if not argument.strip():
        raise InputError("one of the texts is empty.", "give a sentence in quotes.")
    try:
        argument.encode("utf-8")
    except UnicodeEncodeError:
        raise InputError(
            f"'{argument}' is not valid in the terminal's encoding.", "save the text in a .txt file, and give that."
        ) from None
    return argument


def _tokenized(text: str, pair: str | None, encoder: SampleEncoder) -> TokenizedSample:
    encoded = encoder.text(text, pair, place=f"'{text}'")
    ids = encoder.processor.encode_text(text, pair, encoder.max_length)["input_ids"][0].tolist()
    return TokenizedSample(
        text, encoded.feeds, encoded.truncated_to, pair=pair, ids=ids, tokenizer=encoder.processor.tokenizer
    )
