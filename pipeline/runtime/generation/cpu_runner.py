"""Runs the fixed-cache graphs on the CPU, for the graph check."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping

import numpy as np

from pipeline.core.record.generation import INPUT_IDS, LAST_INDEX, LOGITS, POSITION, GenerationLayout
from pipeline.core.signature.token_choice import CONTROLS, NEXT_POSITION, NEXT_SEEN, NEXT_TOKEN, SEEN, SUPPRESSED

RunGraph = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


class CpuStepRunner:
    """Implements `StepRunner` over functions that each run one graph, such as `graph.execution.cpu` opens.

    They must cast their inputs to the graph's types. The sampler is needed only to sample or to penalize repetition.
    """

    steps_ahead = 0

    def __init__(
        self,
        layout: GenerationLayout,
        decoder: RunGraph,
        encoder: RunGraph | None = None,
        sampler: RunGraph | None = None,
    ) -> None:
        self.layout = layout
        self._decoder, self._encoder, self._sampler = decoder, encoder, sampler
        self._tensors: dict[str, np.ndarray] = {}
        self._unread: deque[list[int]] = deque()

    def start(self, rows: int, encoder_inputs: Mapping[str, np.ndarray]) -> None:
        layout = self.layout
        self._unread.clear()
        self._tensors = {name: np.zeros((rows, layout.vocabulary_size), bool) for name in (SUPPRESSED, SEEN)}
        for cache in layout.caches:
            self._tensors[cache.input] = np.zeros((rows, cache.heads, layout.max_length, cache.width), np.float32)
        if self._encoder:
            encoded = self._encoder(encoder_inputs)
            self._tensors |= {name: encoded[name] for name in layout.encoder_outputs}

    def suppress(self, suppressed: np.ndarray) -> None:
        self._tensors[SUPPRESSED] = suppressed.copy()

    def penalize(self, seen: np.ndarray) -> None:
        self._tensors[SEEN] = seen.copy()

    def feed(self, input_ids: np.ndarray, position: np.ndarray, last_index: np.ndarray) -> None:
        kept = (SUPPRESSED, *self.layout.encoder_outputs, *(cache.input for cache in self.layout.caches))
        feeds = {INPUT_IDS: input_ids, POSITION: position, LAST_INDEX: last_index}
        outputs = self._decoder(feeds | {name: self._tensors[name] for name in kept})
        self._tensors |= {cache.input: outputs[cache.output] for cache in self.layout.caches}
        self._tensors |= {name: outputs[name] for name in (LOGITS, NEXT_TOKEN, NEXT_POSITION)}

    def step(self) -> None:
        position = self._tensors[NEXT_POSITION]
        self.feed(self._tensors[NEXT_TOKEN][:, None], position, np.zeros_like(position))

    def choose(self, controls: np.ndarray | None) -> None:
        if controls is not None:
            assert self._sampler is not None
            feeds = {name: self._tensors[name] for name in (LOGITS, SUPPRESSED, SEEN)}
            outputs = self._sampler(feeds | {CONTROLS: controls.copy()})
            self._tensors |= {NEXT_TOKEN: outputs[NEXT_TOKEN], SEEN: outputs[NEXT_SEEN]}
        self._unread.append(self._tensors[NEXT_TOKEN].tolist())

    def read_tokens(self) -> list[int]:
        return self._unread.popleft()

    def read_logits(self) -> np.ndarray:
        return self._tensors[LOGITS].astype(np.float32)

    def close(self) -> None:
        self._tensors = {}
