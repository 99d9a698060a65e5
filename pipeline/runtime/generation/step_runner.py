"""Declares what the generation loop needs of whatever runs the graphs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from pipeline.core.record.generation import GenerationLayout

ENCODER, DECODER, SAMPLER = "encoder", "decoder", "sampler"  # the names of the parts


class StepRunner(Protocol):
    """Runs the encoder, decoder and sampler for one batch at a time, and holds that batch's cache.

    Work may be queued, and only the `read_` methods wait for it. Arrays may be changed once a call has returned.
    """

    layout: GenerationLayout
    steps_ahead: int  # how many more choices are worth queuing while one is waited for

    def start(self, rows: int, encoder_inputs: Mapping[str, np.ndarray]) -> None:
        """Drops the last batch, empties the cache, allows every token, and runs the encoder if there is one."""

    def suppress(self, suppressed: np.ndarray) -> None:
        """Sets the tokens that later choices leave out, as bool [rows, vocabulary]."""

    def penalize(self, seen: np.ndarray) -> None:
        """Sets the tokens that have occurred, as bool [rows, vocabulary]. The sampler adds those that it chooses."""

    def feed(self, input_ids: np.ndarray, position: np.ndarray, last_index: np.ndarray) -> None:
        """Runs the decoder on these tokens: one for each row, or `layout.chunk_size`."""

    def step(self) -> None:
        """Runs the decoder on the tokens that were chosen last."""

    def choose(self, controls: np.ndarray | None) -> None:
        """Takes the decoder's greedy tokens, or with `controls` the sampler's, for `step` and `read_tokens`."""

    def read_tokens(self) -> list[int]:
        """Returns each row's token of the oldest choice that has not been read."""

    def read_logits(self) -> np.ndarray:
        """Returns the logits of the decoder's last run, as float32 [rows, vocabulary]."""

    def close(self) -> None:
        """Frees the cache and whatever else the runner holds."""
