"""Declares the settings of a model that generates tokens."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.config.options import option, whole


@dataclass(frozen=True)
class GenerationSettings:
    """Holds the sizes that a generative model's engines are built for, and how much of its output is checked."""

    max_length: int | None = option(
        None, whole(2, 2**20), "Tokens that the cache holds, prompt included; makes a single ONNX decoder generate"
    )
    max_batch: int = option(4, whole(1, 256), "Prompts that run at once; further ones wait their turn")
    max_encoder_length: int = option(512, whole(1, 2**16), "Tokens that a text encoder reads")
    max_new_tokens: int = option(64, whole(1, 2**20), "Tokens that verify and benchmark generate for each prompt")
