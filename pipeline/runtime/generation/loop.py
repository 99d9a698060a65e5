"""Runs the generation loop, which is the same on TensorRT and on onnxruntime."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.record.generation import GenerationLayout
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt, check_fits, encoder_batch, feed_prompts, fill_batch
from pipeline.runtime.generation.results import GeneratedTokens, StopReason, Token, collect
from pipeline.runtime.generation.start_tokens import DETECT_LANGUAGE
from pipeline.runtime.generation.step_runner import StepRunner
from pipeline.runtime.generation.token_rules import Constraint, TokenRules

_Choice = tuple[int, StopReason | None]  # a token, and why it is the last if it is


def check(prompts: Sequence[Prompt], options: GenerationOptions, layout: GenerationLayout) -> None:
    """Raises InputError unless every prompt can get at least one new token."""
    forced = [options.forced_bos_token_id, *options.forced_eos_token_id, *dict(options.forced_decoder_ids).values()]
    highest = max(filter(None, [*forced, *(options.lang_to_id or {}).values()]), default=0)
    if highest >= (size := layout.vocabulary_size):
        raise InputError(
            f"the forced or language token {highest} is not in the model's vocabulary of {size}.",
            "use the model's own generation_config.json.",
        )
    if len({token for token in options.suppress_tokens if token < size}) == size:
        raise InputError("suppress_tokens leaves no token to choose.", "allow at least one.")
    for prompt in prompts:
        check_fits(prompt, layout)
        if options.max_new_tokens is None and options.max_length and len(prompt.tokens) >= options.max_length:
            raise InputError(
                f"a prompt of {len(prompt.tokens)} tokens already reaches max_length={options.max_length}.",
                "pass max_new_tokens=.",
            )


def generate(runner: StepRunner, prompts: Sequence[Prompt], options: GenerationOptions) -> list[GeneratedTokens]:
    """Returns the new tokens of each prompt. There may be more prompts than the engines take at once."""
    check(prompts, options, runner.layout)
    return collect(stream(runner, prompts, options))


def stream(runner: StepRunner, prompts: Sequence[Prompt], options: GenerationOptions) -> Iterator[Token]:
    """Yields the new tokens of prompts that passed `check`, as they come. Each prompt's are in order."""
    seeds = np.random.SeedSequence(options.seed)
    windows, language = _WindowJoiner(prompts), None
    for first in range(0, len(prompts), runner.layout.max_batch):
        batch = prompts[first : first + runner.layout.max_batch]
        filled = _start(runner, batch)
        tokens = _with_languages(runner, filled, options, language)
        language = tokens[len(batch) - 1][1:2]
        decoding = _BatchDecoding(runner, tokens, options, seeds.spawn(len(batch)))
        for row, choice in decoding.run():
            yield from windows.add(first + row, choice)


def teacher_force(
    runner: StepRunner, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]]
) -> list[np.ndarray]:
    """Feeds each prompt and then its continuation, one token at a time, whatever the model would choose.

    Returns for each prompt the logits from which each of those tokens is chosen, as float32 [tokens, vocabulary].
    """
    layout, results = runner.layout, []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        check_fits(Prompt((*prompt.tokens, *continuation[:-1]), prompt.encoder_inputs), layout, new_tokens=0)
    for first in range(0, len(prompts), layout.max_batch):
        wanted = continuations[first : first + layout.max_batch]
        filled = _start(runner, prompts[first : first + layout.max_batch])
        padded = [*wanted, *[()] * (len(filled) - len(wanted))]
        sequences = [(*prompt.tokens, *tokens) for prompt, tokens in zip(filled, padded, strict=True)]
        feed_prompts(runner, [prompt.tokens for prompt in filled])
        steps = [runner.read_logits()]
        for index in range(max(map(len, wanted)) - 1):
            places = [min(len(p.tokens) + index, len(tokens) - 1) for p, tokens in zip(filled, sequences, strict=True)]
            input_ids = np.array([[tokens[place]] for tokens, place in zip(sequences, places, strict=True)])
            runner.feed(input_ids, np.array(places), np.zeros(len(filled), np.int64))
            steps.append(runner.read_logits())
        results += [np.stack([step[row] for step in steps])[: len(tokens)] for row, tokens in enumerate(wanted)]
    return results


def _start(runner: StepRunner, prompts: Sequence[Prompt]) -> list[Prompt]:
    """Starts a batch, and returns a prompt for each of its rows."""
    filled = fill_batch(prompts, runner.layout)
    runner.start(len(filled), encoder_batch(filled, runner.layout))
    return filled


def _with_languages(
    runner: StepRunner, prompts: Sequence[Prompt], options: GenerationOptions, language: tuple[int, ...] | None
) -> list[tuple[int, ...]]:
    """Returns each prompt's tokens, with the language that Whisper hears where that was left open.

    A further window keeps the language of the one before it, which for the first row is `language`.
    """
    if not any(DETECT_LANGUAGE in prompt.tokens[1:2] for prompt in prompts):
        return [prompt.tokens for prompt in prompts]
    suppressed = np.ones((len(prompts), runner.layout.vocabulary_size), bool)
    suppressed[:, list((options.lang_to_id or {}).values())] = False
    runner.suppress(suppressed)
    feed_prompts(runner, [prompt.tokens[:1] for prompt in prompts])
    runner.choose(None)
    resolved = []
    for prompt, heard in zip(prompts, runner.read_tokens(), strict=True):
        if DETECT_LANGUAGE not in prompt.tokens[1:2]:
            language = prompt.tokens[1:2]
        elif not (prompt.continues and language):
            language = (heard,)
        resolved.append((*prompt.tokens[:1], *language, *prompt.tokens[2:]))
    return resolved


class _BatchDecoding:
    """Generates for one batch that has been started. Rows beyond the seeds only fill the batch."""

    def __init__(
        self,
        runner: StepRunner,
        prompts: Sequence[Sequence[int]],
        options: GenerationOptions,
        seeds: Sequence[np.random.SeedSequence],
    ) -> None:
        self._runner, self._prompts, self._options = runner, prompts, options
        self._rules = [TokenRules(options, tokens) for tokens in prompts[: len(seeds)]]
        self._suppressed = np.zeros((len(prompts), runner.layout.vocabulary_size), bool)
        self._constraints: dict[int, Constraint] = {}
        self._randoms = [np.random.default_rng(seed) for seed in seeds] if options.samples else []
        self._controls = None
        if options.samples or options.repetition_penalty != 1:
            top_k = min(options.top_k or runner.layout.vocabulary_size, runner.layout.vocabulary_size)
            temperature = options.temperature if options.samples else 0
            controls = [temperature, top_k, options.top_p, options.repetition_penalty, 0, 0]
            self._controls = np.tile(np.array(controls, np.float32), (len(prompts), 1))

    def run(self) -> Iterator[tuple[int, _Choice]]:
        """Yields each token with its row. The next step is queued before a token is waited for, so the GPU is busy."""
        limits = {row: self._limit(row) for row in range(len(self._rules))}  # of the rows that go on
        ahead = 0 if self._rules[0].need_last_token else self._runner.steps_ahead
        queued = 0
        for index in itertools.count():
            while queued < min(index + 1 + ahead, max(count for count, _ in limits.values())):
                self._queue(queued, rows=list(limits))
                queued += 1
            tokens = self._runner.read_tokens()
            for row, (count, limit_reason) in list(limits.items()):
                self._rules[row].add(tokens[row])
                reason = limit_reason if index + 1 == count else None
                forced_end = index + 1 == self._rules[row].max_new_tokens and self._options.forced_eos_token_id
                if tokens[row] in self._options.eos_token_id and not forced_end:
                    reason = "end_token"
                if reason:
                    del limits[row]
                yield row, (tokens[row], reason)
            if not limits:
                return

    def _limit(self, row: int) -> tuple[int, StopReason]:
        """Returns the most tokens that a row may get, and what sets that number."""
        room, asked = self._runner.layout.max_length - len(self._prompts[row]), self._rules[row].max_new_tokens
        if asked and (asked < room or self._options.max_new_tokens == room):
            return asked, "max_new_tokens"
        return room, "cache_full"  # also for a checkpoint's max_length that is the cache's, as Whisper's is

    def _queue(self, index: int, rows: Sequence[int]) -> None:
        """Queues the choice of the new token with this index."""
        runner, changed = self._runner, False
        for row in rows:
            if (constraint := self._rules[row].constraint(index)) != self._constraints.get(row):
                self._constraints[row], changed = constraint, True
                self._suppressed[row] = self._rules[row].suppressed(constraint, runner.layout.vocabulary_size)
        if changed:
            runner.suppress(self._suppressed)
        if index:
            runner.step()
        else:
            self._feed_prompts()
        if self._controls is not None:
            for controls, random in zip(self._controls, self._randoms, strict=False):
                controls[-2:] = random.random(2, np.float32)
        runner.choose(self._controls)

    def _feed_prompts(self) -> None:
        if self._options.repetition_penalty != 1:
            seen = np.zeros_like(self._suppressed)
            for row, tokens in zip(seen, self._prompts, strict=True):
                row[list(tokens)] = True
            self._runner.penalize(seen)
        feed_prompts(self._runner, self._prompts)


class _WindowJoiner:
    """Turns the choices for prompts into the tokens of results. The windows of one recording make one result."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._continues = [prompt.continues for prompt in prompts] + [False]
        self._result = [count - 1 for count in itertools.accumulate(not prompt.continues for prompt in prompts)]
        self._waiting = [deque[_Choice]() for _ in prompts]
        self._current = {self._result[index]: index for index, prompt in enumerate(prompts) if not prompt.continues}
        self._cut_short: dict[int, StopReason] = {}

    def add(self, prompt_index: int, choice: _Choice) -> Iterator[Token]:
        """Yields the tokens that can be given out now. Those of a window wait until the one before it has ended."""
        result = self._result[prompt_index]
        self._waiting[prompt_index].append(choice)
        while waiting := self._waiting[self._current[result]]:
            token_id, reason = waiting.popleft()
            token = Token(token_id)
            token.prompt_index = result
            if reason and self._continues[self._current[result] + 1]:
                self._current[result] += 1
                if reason == "end_token":
                    continue
                self._cut_short[result] = reason
            elif reason:
                token.stop_reason = self._cut_short.get(result, reason)
            yield token
