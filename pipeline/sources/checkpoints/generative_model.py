"""Describes a transformers checkpoint that generates: its parts, its limits and its processor."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import InputError
from pipeline.sources import generation_lengths
from pipeline.sources.checkpoints import generative_parts
from pipeline.sources.checkpoints.checkpoint import USE_MODULE
from pipeline.sources.checkpoints.comparison import LIMIT
from pipeline.sources.checkpoints.specs import DECODER, ENCODER, PAST, PRESENT
from pipeline.sources.checkpoints.torch_model import TorchModel

_COPIED_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerativeModel:
    """Holds a loaded model that becomes a graph for each of its parts."""

    parts: dict[str, TorchModel]
    settings: dict[str, int]  # by dotted key
    limits: dict[str, int]  # the most that each of those may be, where the checkpoint says
    save_processor: Callable[[Path], None]

    @property
    def dependencies(self) -> dict[str, str]:
        """Returns no files, since all that such a checkpoint reads is in its folder."""
        return {}


def describe(model: Any, tokenizer: Any, folder: Path, name: str) -> GenerativeModel | None:
    """Describes a model that generates. Returns None for a decoder that keeps anything but keys and values."""
    config = model.config
    if config.is_encoder_decoder:
        features_shape = _features_shape(model, name)
        parts = generative_parts.encoder_decoder_parts(model, features_shape)
        if not _continues_from_cache(model, parts):
            raise InputError(f"'{name}' keeps more than keys and values from one token to the next.", USE_MODULE)
    elif not (parts := _decoder_only_parts(model)):
        return None

    def save_processor(target: Path) -> None:
        config.save_pretrained(target)
        model.generation_config.to_json_file(target / "generation_config.json")
        if tokenizer:
            tokenizer.save_pretrained(target)
        for file in filter(Path.is_file, (folder / file for file in _COPIED_FILES)):
            shutil.copyfile(file, target / file.name)

    has_text_encoder = ENCODER in parts and "input_ids" in parts[ENCODER].shapes
    limits = generation_lengths.limits_of(config.to_dict(), has_text_encoder=has_text_encoder)
    return GenerativeModel(
        parts=parts,
        settings=generation_lengths.defaults_within(limits, has_encoder=ENCODER in parts),
        limits=limits,
        save_processor=save_processor,
    )


def _features_shape(model: Any, name: str) -> tuple[int, ...] | None:
    """Returns the shape of one image or spectrogram, or None if the encoder reads text."""
    config = getattr(model.config, "encoder", model.config)
    if model.main_input_name == "input_ids":
        return None
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        return config.num_mel_bins, 2 * config.max_source_positions
    if model.main_input_name == "pixel_values" and (size := getattr(config, "image_size", None)):
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    raise InputError(
        f"'{name}' is a {type(model).__name__}, whose encoder reads neither text, images nor Whisper's spectrograms.",
        f"pick the part to build: {USE_MODULE}",
    )


def _decoder_only_parts(model: Any) -> dict[str, TorchModel]:
    try:
        parts = generative_parts.decoder_only_parts(model)
        return parts if _continues_from_cache(model, parts) else {}
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # a recurrent state, or no cache at all
        log.info("The model does not run on a cache of keys and values", exc_info=True)
        return {}


@torch.no_grad()
def _continues_from_cache(model: Any, parts: dict[str, TorchModel]) -> bool:
    """Tells whether the parts, fed a prompt and then a token, score it as the whole model does with no cache."""
    decoder, encoder = parts[DECODER], parts.get(ENCODER)
    past = {name: torch.zeros(*shape[:2], 0, shape[3]) for name, shape in decoder.shapes.items() if PAST in name}
    tokens = decoder.make_inputs(decoder.shapes)["input_ids"]
    source = encoder.make_inputs(encoder.shapes) if encoder else {}
    outputs = encoder.run(source) if encoder else {}
    batch, length = tokens.shape
    for start, end in ((0, length - 1), (length - 1, length)):
        past |= {name.replace(PRESENT, PAST): tensor for name, tensor in outputs.items() if PRESENT in name}
        inputs = {
            "input_ids": tokens[:, start:end],
            "attention_mask": torch.ones(batch, end, dtype=torch.int64),
            "position_ids": torch.arange(start, end).expand(batch, -1),
            "encoder_attention_mask": source.get("attention_mask"),
        }
        outputs = decoder.run({name: (inputs | past)[name] for name in decoder.shapes})
    whole = source | {"decoder_input_ids" if encoder else "input_ids": tokens}
    expected = model(**whole, use_cache=False).logits[:, -1]
    return bool((outputs["logits"][:, -1] - expected).abs().max() <= LIMIT * expected.abs().max())
