"""Compares a fixed-cache decoder with the graph that it was made from."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, LOGITS, POSITION, GenerationLayout
from pipeline.graph.edit import DT, all_values
from pipeline.graph.execution import cpu
from pipeline.graph.files import load
from pipeline.graph.generation.growing_cache import GrowingCacheDecoder

_PROMPT_LENGTHS = (5, 2)
_STEPS = 2
_SPECIAL_IDS = 4  # some models give the padding token, which is among the first, no position
# Of the largest difference, relative to the spread of the logits. Both sides round in their own order.
_LIMITS = {DT.FLOAT: 1e-3, DT.FLOAT16: 3e-2}


def check_against_source(
    source: ir.Model,
    decoder: ir.Model,
    layout: GenerationLayout,
    *,
    source_encoded: Mapping[str, np.ndarray],
    encoded: Mapping[str, np.ndarray],
) -> None:
    """Refuses the decoder unless it gives the source's logits for two unequal prompts and the steps after them.

    The two mappings hold what each side's encoder gave for one input.
    """
    lengths = np.minimum(_PROMPT_LENGTHS, layout.max_length - 1)
    steps = min(_STEPS, layout.max_length - int(lengths.max()))
    first_id = min(_SPECIAL_IDS, layout.vocabulary_size - 1)
    token_ids = np.random.default_rng(0).integers(first_id, layout.vocabulary_size, (2, lengths.max() + steps))
    expected = _source_logits(source, token_ids, lengths=lengths, steps=steps, encoded=source_encoded)
    actual = _fixed_cache_logits(decoder, layout, token_ids, lengths=lengths, steps=steps, encoded=encoded)
    is_finite = np.isfinite(expected)
    error = np.abs(actual[is_finite] - expected[is_finite]).max(initial=0)
    spread = np.ptp(expected[is_finite]) if is_finite.any() else np.nan
    is_half = any(value.dtype == DT.FLOAT16 for value in all_values(decoder.graph))
    if not error <= _LIMITS[DT.FLOAT16 if is_half else DT.FLOAT] * spread:
        raise InputError(
            "the decoder cannot be given a fixed-size cache: with one, its logits differ by "
            f"{error:.3g} in a range of {spread:.3g}. It must mix tokens, or use their positions, outside attention.",
            "export it with plain causal attention, or give its checkpoint as model.checkpoint.",
        )


def _source_logits(
    source: ir.Model, token_ids: np.ndarray, *, lengths: np.ndarray, steps: int, encoded: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Returns logits of [rows, 1 + steps, vocabulary]. Each row runs alone, so it needs no padding.

    The calls end at other tokens than the fixed-cache decoder's do, since that must not matter.
    """
    inputs, rows = load.describe(source).inputs, []
    with cpu.open_model(source) as run:
        for index, length in enumerate(lengths):
            decoder, text = GrowingCacheDecoder(inputs, run, encoded), token_ids[[index], : length + steps]
            calls = np.split(text, [1], axis=1) if index else [text]
            rows.append(np.concatenate([decoder.feed(call)[0] for call in calls])[length - 1 :])
    return np.array(rows, np.float32)


def _fixed_cache_logits(
    decoder: ir.Model,
    layout: GenerationLayout,
    token_ids: np.ndarray,
    *,
    lengths: np.ndarray,
    steps: int,
    encoded: Mapping[str, np.ndarray],
) -> np.ndarray:
    rows, zeros = np.arange(len(lengths)), np.zeros_like(lengths)
    state = {name: encoded[name].repeat(len(rows), axis=0) for name in layout.encoder_outputs}
    for cache in layout.caches:
        state[cache.input] = np.zeros((len(rows), cache.heads, layout.max_length, cache.width), np.float32)
    calls = [(token_ids[:, : lengths.max()], zeros, lengths - 1)]
    calls += [(token_ids[rows, lengths + step][:, None], lengths + step, zeros) for step in range(steps)]
    logits = []
    with cpu.open_model(decoder) as run:
        for tokens, position, last_index in calls:
            outputs = run(state | {INPUT_IDS: tokens, POSITION: position, LAST_INDEX: last_index})
            state |= {cache.input: outputs[cache.output] for cache in layout.caches}
            logits.append(outputs[LOGITS])
    return np.stack(logits, axis=1).astype(np.float32)
