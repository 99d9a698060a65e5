"""Makes the prompts, sounds or images that a generative model is checked on when the user gives none."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.core.record.generation import INPUT_IDS
from pipeline.data.processor import Processor
from pipeline.verify.generation.source import GenerativeSource

_OPENINGS = (
    "The capital of France is",
    "Once upon a time, in a small village by the sea, there lived",
    "To make a good cup of tea, first boil some water. Then",
    "Three reasons to learn a second language are",
)
_REQUESTS = (
    "What is the capital of France?",
    "translate English to German: The house by the river is very old.",
    "summarize: The ferry left at seven, but turned back before noon, because a storm was coming in from the west.",
    "Explain in a few sentences why the sky is blue.",
)
_PRINTED = ("TOTAL 42.50", "The old ferry left at noon")
_TOKEN_COUNTS = (5, 12, 2, 9)
_SOUND_S = (2, 5)


def suited_to(source: GenerativeSource, seed: int) -> list[tuple[str, Any]]:
    """Returns a few samples of unequal length, each with its name. With no processor, they are random numbers."""
    processor, layout, random = source.processor, source.layout, np.random.default_rng(seed)
    if source.encoder is None or any(tensor.name == INPUT_IDS for tensor in source.encoder_inputs):
        longest = layout.encoder_lengths[-1] if layout.encoder_lengths else layout.max_length // 2
        if processor and processor.has_tokenizer:
            texts = _REQUESTS if source.encoder or processor.has_chat_template else _OPENINGS
            if fitting := [text for text in texts if len(processor.encode_prompt(text)) <= longest]:
                return _named("built-in prompt", fitting)
        tables = [tensor.limit for tensor in source.encoder_inputs if tensor.name == INPUT_IDS and tensor.limit]
        vocabulary = min([layout.vocabulary_size, *tables])
        return _named("random prompt", [random.integers(0, vocabulary, min(size, longest)) for size in _TOKEN_COUNTS])
    if processor and processor.takes_audio:
        return _named("built-in sound", [_hum(seconds, processor, random) for seconds in _SOUND_S])
    if processor and processor.takes_images:
        return _named("built-in image", [_printed(text) for text in _PRINTED])
    shape = [int(size) for size in source.encoder_inputs[0].shape[1:]]
    return _named("random input", list(random.standard_normal((2, *shape), np.float32)))


def _named(kind: str, contents: list[Any]) -> list[tuple[str, Any]]:
    return [(f"{kind} {number}", content) for number, content in enumerate(contents, 1)]


def _hum(seconds: int, processor: Processor, random: np.random.Generator) -> np.ndarray:
    """Returns a sound with the pitch, the overtones and the rhythm of a voice, though it has no words."""
    rate = processor.feature_extractor.rate
    time_s = np.arange(seconds * rate) / rate
    phase = 2 * np.pi * np.cumsum(140 + 30 * np.sin(2 * np.pi * 0.7 * time_s)) / rate
    voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 24))
    syllables = np.sin(2 * np.pi * 2 * time_s) ** 2
    return np.asarray(0.1 * voice * syllables + 0.002 * random.standard_normal(len(time_s)), np.float32)


def _printed(text: str) -> np.ndarray:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (24 + 18 * len(text), 56), "white")
    ImageDraw.Draw(image).text((12, 8), text, fill="black", font_size=32)
    return np.asarray(image)
