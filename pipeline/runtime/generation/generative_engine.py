"""Provides the object that `open_engine` returns for a generative model."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.generation import LOGITS, GenerationLayout
from pipeline.runtime.engine import Engine
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.gpu_runner import GpuStepRunner, closed_error
from pipeline.runtime.generation.inputs import PromptReader
from pipeline.runtime.generation.options import GenerationOptions, checkpoint_options
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.results import GeneratedTokens, Token, collect
from pipeline.runtime.generation.step_runner import DECODER, ENCODER

if TYPE_CHECKING:
    from pipeline.data.processor import Processor
    from pipeline.data.text_stream import TextStream

_CALLS_AT_ONCE = 4  # each needs a cache of its own


class GenerativeEngine:
    """Generates tokens with the engines of one model; `pipeline.open_engine` makes one. Threads may share it."""

    def __init__(self, layout: GenerationLayout, engines: Mapping[str, Engine], processor: Processor | None) -> None:
        self.layout, self.processor = layout, processor
        self.options, self._notes = checkpoint_options(processor)
        encoder_inputs = engines[ENCODER].inputs if ENCODER in engines else {}
        self._reader = PromptReader(layout, {name: tensor.shape for name, tensor in encoder_inputs.items()}, processor)
        self._tokenizer = processor if processor and processor.has_tokenizer else None
        self.runners: list[GpuStepRunner] = []
        # An abandoned stream returns its runner when it is collected, which can be at any point, so this has no lock.
        self._idle: deque[GpuStepRunner] = deque()
        self._lock, self._calls, self._closed = threading.Lock(), threading.Semaphore(_CALLS_AT_ONCE), False
        self.engines = engines

    @overload
    def generate(
        self, inputs: Any, max_new_tokens: int | None = None, *, stream: Literal[False] = False, **options: Any
    ) -> list[GeneratedTokens]: ...

    @overload
    def generate(
        self, inputs: Any, max_new_tokens: int | None = None, *, stream: Literal[True], **options: Any
    ) -> Iterator[Token]: ...

    def generate(
        self, inputs: Any, max_new_tokens: int | None = None, *, stream: bool = False, **options: Any
    ) -> list[GeneratedTokens] | Iterator[Token]:
        """Returns a list of new token ids for each prompt, or with `stream` yields the ids as they come.

        `inputs` is one prompt or a list of them: token ids, text, a conversation, audio, an image, or the encoder's
        arrays by name. `options` are those of `GenerationOptions`, and replace the checkpoint's own.
        """
        if self._closed:
            raise closed_error()
        chosen = self.options.changed(max_new_tokens=max_new_tokens, **options)
        prompts = self._reader.read(inputs, chosen)
        loop.check(prompts, chosen, self.layout)
        notes, self._notes = self._notes, []
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        if stream:
            return self._with_text(self._tokens(prompts, chosen))
        with self._calls:
            results = collect(self._tokens(prompts, chosen))
        for tokens in results:
            tokens.text = self._tokenizer.decode(tokens) if self._tokenizer else None
        return results

    def _tokens(self, prompts: Sequence[Prompt], options: GenerationOptions) -> Iterator[Token]:
        with self._runner() as runner:
            for token in loop.stream(runner, prompts, options):
                if token.stop_reason == "cache_full":
                    text = (
                        f"prompt {token.prompt_index} reached the end of the cache, which holds "
                        f"{self.layout.max_length} tokens. Build with a larger generation.max_length for more."
                    )
                    warnings.warn(text, RuntimeWarning, stacklevel=4)
                yield token

    def _with_text(self, tokens: Iterator[Token]) -> Iterator[Token]:
        texts: dict[int, TextStream] = {}
        for token in tokens:
            if self._tokenizer:
                if token.prompt_index not in texts:
                    texts[token.prompt_index] = self._tokenizer.text_stream()
                text = texts[token.prompt_index]
                token.text = text.add(int(token)) + (text.finish() if token.stop_reason else "")
            yield token

    @contextlib.contextmanager
    def _runner(self) -> Iterator[GpuStepRunner]:
        """Lends an idle runner, or a new one."""
        with self._lock:
            if self._closed:
                raise closed_error()
            if not self._idle:
                sessions = {name: engine.session for name, engine in self.engines.items()}
                self.runners.append(GpuStepRunner(self.layout, sessions, cuda_graphs=self.engines[DECODER].cuda_graphs))
                self._idle.append(self.runners[-1])
            runner = self._idle.pop()
        try:
            yield runner
        finally:
            self._idle.append(runner)

    def __call__(self, inputs: Any) -> dict[str, np.ndarray]:
        """Returns a decoder-only model's `logits` after each token, as [batch, tokens, vocabulary].

        `inputs` has `input_ids` and perhaps `attention_mask`; masked tokens get zeros. Each token takes a step.
        """
        if ENCODER in self.engines:
            raise InputError("a model with an encoder is not called as a single engine is.", "use .generate().")
        rows, real = self._reader.read_padded(inputs)
        logits = np.zeros((*real.shape, self.layout.vocabulary_size), np.float32)
        with self._calls, self._runner() as runner:
            firsts, rests = [Prompt(row[:1]) for row in rows], [(*row[1:], 0) for row in rows]
            logits[real] = np.concatenate(loop.teacher_force(runner, firsts, rests))
        return {LOGITS: logits}

    def close(self) -> None:
        """Frees all GPU memory. A generation that is under way raises InputError at its next token."""
        with self._lock:
            self._closed = True
            with contextlib.ExitStack() as closing:  # in reverse, and all of them even if one fails
                for engine in self.engines.values():
                    closing.callback(engine.close)
                for runner in self.runners:
                    closing.callback(runner.close)

    def __enter__(self) -> GenerativeEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # at exit, CUDA may be gone already
            self.close()
