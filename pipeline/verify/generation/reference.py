"""Generates with the user's own growing-cache graphs on onnxruntime, and stores every step's logits.

The loop here takes one sequence at a time, with no padding, chunks or fixed cache, so it shares no such fault with the
loop that is checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.cache import keys
from pipeline.core.record.generation import INPUT_IDS, GenerationLayout
from pipeline.job_context import JobContext
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import ATTENTION_MASK, Prompt
from pipeline.runtime.generation.start_tokens import DETECT_LANGUAGE
from pipeline.runtime.generation.token_rules import TokenRules
from pipeline.verify.generation import samples
from pipeline.verify.generation.source import GenerativeSource, ReferenceSpec

_FORCED_STEPS = 4
_LONGEST_CHECKED = 2048  # tokens; the CPU has to attend over them all
_TOKENS_AT_ONCE = 512  # an export returns the logits of every token that it is fed
_Feed = Callable[[Sequence[int]], np.ndarray]  # appends tokens, and returns the logits after the last


@dataclass(frozen=True)
class ReferenceSequence:
    """Holds a prompt and the tokens after it. Its logits and its encoder's inputs are in files."""

    place: str  # for messages, as in "line 3 of 'prompts.txt'"
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    batch: int  # the sequences with the same number are run together
    sample: int | None = None  # None for a made-up one, whose tokens the model did not choose
    continues: bool = False  # it is a further window of the recording before it
    detects_language: bool = False


@dataclass(frozen=True)
class ReferenceSample:
    """Names a sample of the data."""

    index: int  # among all of the data's samples
    title: str  # the prompt, or else where it is
    file: str | None


@dataclass(frozen=True)
class ReferenceIndex:
    """Lists what the source model generated."""

    sequences: tuple[ReferenceSequence, ...]  # those of the samples come first
    samples: tuple[ReferenceSample, ...]
    total: int  # samples in the data


@dataclass(frozen=True)
class GenerationReference:
    """Refers to the source model's stored tokens and logits."""

    spec: ReferenceSpec
    index: ReferenceIndex = dataclasses.field(compare=False)
    folder: Path = dataclasses.field(compare=False)

    @property
    def generated(self) -> list[ReferenceSequence]:
        """Returns the sequences that the source model chose the tokens of."""
        return [sequence for sequence in self.index.sequences if sequence.sample is not None]

    def prompt(self, number: int) -> Prompt:
        """Returns a sequence's prompt, with any language filled in."""
        with np.load(self.folder / f"{number}.npz") as arrays:
            return Prompt(self.index.sequences[number].prompt, dict(arrays))

    def prompt_as_given(self, number: int) -> Prompt:
        """Returns a sequence's prompt as `generate` gets it, which may leave the language to be detected."""
        prompt, sequence = self.prompt(number), self.index.sequences[number]
        tokens = (prompt.tokens[0], DETECT_LANGUAGE, *prompt.tokens[2:]) if sequence.detects_language else prompt.tokens
        return Prompt(tokens, prompt.encoder_inputs)

    def logits(self, number: int) -> np.ndarray:
        """Returns the logits that each of a sequence's tokens follows, as [tokens, vocabulary]."""
        return np.asarray(np.load(self.folder / f"{number}.npy"))


def choice_scores(logits: np.ndarray, rules: TokenRules, step: int, seen: Sequence[int], penalty: float) -> np.ndarray:
    """Returns the scores that a token is chosen by, in which a suppressed token has minus infinity."""
    scores, repeated = logits.astype(np.float32), list(set(seen))
    scores[repeated] = np.where(scores[repeated] > 0, scores[repeated] / penalty, scores[repeated] * penalty)
    scores[rules.suppressed(rules.constraint(step), len(scores))] = -np.inf
    return scores


def get_or_create(spec: ReferenceSpec, context: JobContext) -> GenerationReference:
    """Returns the stored reference, or generates it."""

    def make(folder: Path) -> ReferenceIndex:
        drawn, total = samples.draw(spec)
        with _opened(spec.source) as start:
            writer = _SequenceWriter(start, spec, folder)
            for number, sample in enumerate(drawn):
                context.progress("generating with the source model", number, len(drawn))
                writer.add_sample(number, sample)
            writer.add_length_checks(drawn[0].prompts[0])
        titles = (ReferenceSample(sample.index, _title(sample.entry), sample.entry.file) for sample in drawn)
        return ReferenceIndex(tuple(writer.sequences), tuple(titles), total)

    stored = keys.get_or_create(context.store, "generated_references", spec, ReferenceIndex, make)
    return GenerationReference(spec, stored.value, stored.entry.folder)


def _title(entry: samples.Entry) -> str:
    content = entry.content
    if isinstance(content, list) and isinstance(content[-1], dict):
        content = content[-1].get("content")
    return content if isinstance(content, str) else entry.file or entry.place


@contextlib.contextmanager
def _opened(source: GenerativeSource) -> Iterator[Callable[[Mapping[str, np.ndarray]], Callable[[], _Feed]]]:
    """Opens the graphs. Yields a function that runs the encoder, and returns one that starts an empty cache."""
    from pipeline.graph.execution import cpu
    from pipeline.graph.generation.growing_cache import GrowingCacheDecoder

    def new_cache(encoded: Mapping[str, np.ndarray]) -> _Feed:
        decoder = GrowingCacheDecoder(source.decoder_inputs, run_decoder, encoded)

        def feed(tokens: Sequence[int]) -> np.ndarray:
            for first in range(0, len(tokens), _TOKENS_AT_ONCE):
                logits = decoder.feed(np.array([tokens[first : first + _TOKENS_AT_ONCE]], np.int64))
            return np.array(logits[0, -1], np.float32)

        return feed

    def encode(inputs: Mapping[str, np.ndarray]) -> Callable[[], _Feed]:
        encoded = run_encoder(inputs) if run_encoder else {}
        encoded |= {name: array for name, array in inputs.items() if name == ATTENTION_MASK}
        return lambda: new_cache(encoded)

    with contextlib.ExitStack() as stack:
        run_decoder = stack.enter_context(cpu.open_file(source.decoder.path))
        run_encoder = stack.enter_context(cpu.open_file(source.encoder.path)) if source.encoder else None
        yield encode


class _SequenceWriter:
    """Runs sequences through the source model, and saves them in a folder by their number."""

    def __init__(
        self, encode: Callable[[Mapping[str, np.ndarray]], Callable[[], _Feed]], spec: ReferenceSpec, folder: Path
    ) -> None:
        self._encode, self._options, self._layout, self._folder = encode, spec.options, spec.source.layout, folder
        self.sequences: list[ReferenceSequence] = []

    def add_sample(self, number: int, sample: samples.Sample) -> None:
        """Generates greedily for each window of a sample."""
        language = None
        for window, prompt in enumerate(sample.prompts):
            new_cache, start = self._encode(prompt.encoder_inputs), prompt.tokens
            detects = DETECT_LANGUAGE in start[1:2]
            if detects:
                language = language or _heard_language(new_cache()(start[:1]), self._options)
                start = (start[0], language, *start[2:])
            tokens, logits = _greedy(new_cache(), start, self._options, self._layout)
            sequence = ReferenceSequence(
                place=sample.entry.place + (f", window {window + 1}" if sample.prompts[1:] else ""),
                prompt=start,
                tokens=tokens,
                batch=len(self.sequences) // self._layout.max_batch,
                sample=number,
                continues=window > 0,
                detects_language=detects and window == 0,
            )
            self._save(sequence, prompt.encoder_inputs, logits)

    def add_length_checks(self, example: Prompt) -> None:
        """Adds made-up sequences at lengths that the data may lack, from the tokens that were seen so far.

        One passes a prompt's first chunk, in a batch with a very short one. Another runs alone to the cache's end.
        """
        layout, batch = self._layout, self.sequences[-1].batch + 1
        seen = [token for sequence in self.sequences for token in (*sequence.prompt, *sequence.tokens)]
        longest = min(layout.max_length, _LONGEST_CHECKED)
        steps = min(_FORCED_STEPS, longest - 1)
        shapes = (  # the prompt's length, the share of the longest text that the encoder gets, and the batch
            (min(layout.chunk_size + 3, longest - steps), 0.3, batch),
            (1, 0, batch),
            (longest - steps, 1, batch + 1),
        )
        for length, share, number in shapes:
            filler = tuple(itertools.islice(itertools.cycle(seen), length + steps))
            encoder_inputs = _resized(example.encoder_inputs, layout, share)
            feed = self._encode(encoder_inputs)()
            logits = [feed(filler[:length]), *(feed([token]) for token in filler[length:-1])]
            place = f"a made-up prompt of {length} {'token' if length == 1 else 'tokens'}"
            self._save(ReferenceSequence(place, filler[:length], filler[length:], number), encoder_inputs, logits)

    def _save(
        self, sequence: ReferenceSequence, encoder_inputs: Mapping[str, np.ndarray], logits: Sequence[np.ndarray]
    ) -> None:
        np.savez(self._folder / f"{len(self.sequences)}.npz", allow_pickle=False, **encoder_inputs)
        np.save(self._folder / f"{len(self.sequences)}.npy", np.stack(logits))
        self.sequences.append(sequence)


def _heard_language(logits: np.ndarray, options: GenerationOptions) -> int:
    return max((options.lang_to_id or {}).values(), key=logits.__getitem__)


def _greedy(
    feed: _Feed, prompt: Sequence[int], options: GenerationOptions, layout: GenerationLayout
) -> tuple[tuple[int, ...], list[np.ndarray]]:
    """Returns the new tokens, up to an end token or a limit, and the logits that each was chosen from."""
    rules, room = TokenRules(options, prompt), layout.max_length - len(prompt)
    tokens: list[int] = []
    logits = []
    for step in range(min(rules.max_new_tokens or room, room)):
        logits.append(feed(tokens[-1:] or prompt))
        scores = choice_scores(logits[-1], rules, step, [*prompt, *tokens], options.repetition_penalty)
        tokens.append(int(scores.argmax()))
        rules.add(tokens[-1])
        if tokens[-1] in options.eos_token_id:
            break
    return tuple(tokens), logits


def _resized(inputs: Mapping[str, np.ndarray], layout: GenerationLayout, share: float) -> Mapping[str, np.ndarray]:
    """Repeats or cuts a text encoder's inputs to a share of the longest length. Other inputs have only one size."""
    if not layout.encoder_lengths:
        return inputs
    longest = min(layout.encoder_lengths[-1], _LONGEST_CHECKED)
    length = max(int(share * longest), min(inputs[INPUT_IDS].shape[1], 2))
    return {name: np.resize(array, (1, length)) for name, array in inputs.items()}
