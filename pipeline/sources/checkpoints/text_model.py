"""Describes a model that takes a tokenizer's output, for transformers and sentence-transformers alike."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import InputError
from pipeline.core.signature.shapes import Point
from pipeline.sources.checkpoints.specs import BATCH
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel, default_profile

_PROSE = "the old ferry left Lisbon at 7 and nobody on board knew why it turned back before noon, in calm water"
_LONGEST = 512
_USUAL_LENGTH = 128
# The largest default batch keeps parameters x tokens under this, because the CPU has to check the largest shape.
_MOST_WORK = 4e11


def text_model(
    module: torch.nn.Module, call: Callable[[Tensors], Any], encoder: Any, tokenizer: Any, max_length: int
) -> TorchModel:
    """Describes a text model. `encoder` is the transformers model inside it, and `tokenizer` may be None."""
    accepted = inspect.signature(encoder.forward).parameters
    produced = tokenizer.model_input_names if tokenizer else ("attention_mask",)
    names = ["input_ids", *(n for n in ("attention_mask", "token_type_ids") if n in produced and n in accepted)]
    if tokenizer and tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise InputError("the checkpoint's tokenizer has no padding token.", "set pad_token, and save it again.")
        tokenizer.pad_token = tokenizer.eos_token
    max_length = min(max_length, _positions(encoder) or _LONGEST)
    longest = min(max_length, _LONGEST)
    parameters = sum(parameter.numel() for parameter in module.parameters())
    largest_batch = next((size for size in (64, 32, 16) if parameters * longest * size <= _MOST_WORK), 8)
    has_pairs = "token_type_ids" in names and getattr(encoder.config, "type_vocab_size", 0) > 1

    def make_inputs(point: Point) -> Tensors:
        (batch, length), generator = point["input_ids"], random.Random(0)
        lengths = [length, *(generator.randint(1, length) for _ in range(batch - 1))]
        if tokenizer is None:
            mask = (torch.arange(length) < torch.tensor(lengths)[:, None]).long()
            ids = torch.randint(encoder.config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0))
            return {name: ids if name == "input_ids" else mask for name in names}
        texts = [" ".join(generator.choices(_PROSE.split(), k=words)) for words in lengths]
        encoded = tokenizer(
            texts, texts if has_pairs else None, padding="max_length", truncation=True, max_length=max(length, 8)
        )
        return {name: torch.tensor(encoded[name])[:, :length].contiguous() for name in names}

    def save_processor(folder: Path) -> None:
        encoder.config.save_pretrained(folder)
        if tokenizer:
            if backend := getattr(tokenizer, "backend_tokenizer", None):  # it keeps the options of its last call
                backend.no_padding()
                backend.no_truncation()
            tokenizer.model_max_length = max_length
            tokenizer.save_pretrained(folder)

    is_causal = any(getattr(layer, "is_causal", False) for layer in encoder.modules()) or encoder.can_generate()
    has_window = any(value for key, value in encoder.config.to_dict().items() if "window" in key or "local_att" in key)
    sequence = (2, min(_USUAL_LENGTH, longest // 2), longest)
    return TorchModel(
        module,
        call,
        shapes=dict.fromkeys(names, (3, min(longest - 1, 19))),
        make_inputs=make_inputs,
        dynamic_axes={name: {0: BATCH, 1: "sequence"} for name in names},
        settings={"model.profiles": default_profile(names, (1, min(8, largest_batch // 4), largest_batch), sequence)},
        save_processor=save_processor,
        masks_only_padding=not (is_causal or has_window),
    )


def _positions(encoder: Any) -> int | None:
    """Returns how many tokens have a position embedding. RoBERTa and its like start counting after the padding."""
    table = getattr(getattr(encoder.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1
    positions = getattr(encoder.config, "max_position_embeddings", None)
    return positions if positions and positions > 0 else None
