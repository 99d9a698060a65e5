"""The generation loop on onnxruntime, against the source model run with no cache."""

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.start_tokens import start_tokens
from tests.runtime.generation.models import FEATURES, MAX_LENGTH, cpu_runner, greedy, source_logits, text_inputs

PROMPTS = [tuple(np.random.default_rng(length).integers(96, size=length).tolist()) for length in (1, 19, 8, 3, 9, 4, 2)]
WHISPER = GenerationOptions(
    decoder_start_token_id=90,
    lang_to_id={f"<|l{token}|>": token for token in range(20, 80)},
    task_to_id={"transcribe": 91, "translate": 92},
    forced_decoder_ids=((1, None), (2, 91)),
    no_timestamps_token_id=93,
)


def generate(prompts, **options):
    return loop.generate(cpu_runner("llama"), [*map(Prompt, prompts)], GenerationOptions().changed(**options))


def heard(row):
    return {"input_features": FEATURES[[row]]}


def test_more_unequal_prompts_than_a_batch_holds_each_get_the_sources_tokens():
    results = generate(PROMPTS, max_new_tokens=6)
    assert results == [greedy("llama", prompt, 6) for prompt in PROMPTS]
    assert {tokens.stop_reason for tokens in results} == {"max_new_tokens"}


def test_texts_of_unequal_length_are_padded_for_the_encoder():
    texts = [text_inputs(ids) for ids in ([5], list(range(40)), [7, 8, 9])]
    results = loop.generate(
        cpu_runner("t5"), [Prompt((0,), inputs) for inputs in texts], GenerationOptions(max_new_tokens=5)
    )
    assert results == [greedy("t5", [0], 5, inputs) for inputs in texts]


def test_each_row_stops_for_its_own_reason_while_the_others_go_on():
    long, ending, other = tuple(range(MAX_LENGTH - 2)), PROMPTS[1], PROMPTS[2]
    expected = [greedy("llama", long, 2), greedy("llama", ending, 8), greedy("llama", other, 8)]
    end = next(token for token in expected[1] if token not in expected[0] + expected[2])
    results = generate([long, ending, other], max_new_tokens=8, eos_token_id=[end])
    assert results == [expected[0], expected[1][: expected[1].index(end) + 1], expected[2]]
    assert [tokens.stop_reason for tokens in results] == ["cache_full", "end_token", "max_new_tokens"]


def test_the_cache_is_blamed_only_where_more_was_asked_for():
    prompt = tuple(range(MAX_LENGTH - 3))
    reasons = [generate([prompt], max_new_tokens=count)[0].stop_reason for count in (3, 4, None)]
    assert reasons == ["max_new_tokens", "cache_full", "cache_full"]
    assert generate([prompt], max_length=MAX_LENGTH)[0].stop_reason == "cache_full"


def test_prompts_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match=r"40 tokens leaves no room(?s:.*)generation\.max_length"):
        generate([(1,), tuple(range(MAX_LENGTH))])
    with pytest.raises(InputError, match="already reaches max_length=3"):
        generate([(1, 2, 3)], max_length=3)
    with pytest.raises(InputError, match=r"49 tokens is longer(?s:.*)generation\.max_encoder_length"):
        loop.generate(cpu_runner("t5"), [Prompt((0,), text_inputs([1] * 49))], GenerationOptions())


def test_rules_that_leave_no_token_are_refused():
    with pytest.raises(InputError, match="token 96 is not in the model's vocabulary"):
        generate([(1,)], forced_bos_token_id=96)
    with pytest.raises(InputError, match="leaves no token"):
        generate([(1,)], suppress_tokens=range(100))


def test_teacher_forcing_gives_the_logits_of_the_given_tokens():
    prompts = [*PROMPTS[:4], tuple(range(MAX_LENGTH - 2))]
    continuations = [[5, 6, 7], [8], [1] * 12, [9, 2], [3, 4]]
    results = loop.teacher_force(cpu_runner("llama"), [*map(Prompt, prompts)], continuations)
    for prompt, tokens, logits in zip(prompts, continuations, results, strict=True):
        np.testing.assert_allclose(logits, source_logits("llama", [*prompt, *tokens])[len(prompt) - 1 : -1], atol=1e-4)


def test_a_seed_repeats_the_draws_and_each_prompt_has_its_own():
    def drawn(count, seed):
        return generate([PROMPTS[3]] * count, max_new_tokens=8, temperature=2, seed=seed)

    six = drawn(6, seed=1)
    assert len(set(map(tuple, six))) == 6
    assert drawn(2, seed=1) == six[:2] != drawn(2, seed=2)
    assert drawn(1, seed=None) != drawn(1, seed=None)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"top_k": 9, "do_sample": False}])
def test_options_that_leave_one_token_are_greedy(options):
    assert generate(PROMPTS[:1], max_new_tokens=6, **options) == [greedy("llama", PROMPTS[0], 6)]


def test_suppressed_and_forced_tokens_apply_where_they_should():
    (first,) = greedy("llama", PROMPTS[0], 1)
    (tokens,) = generate(PROMPTS[:1], max_new_tokens=4, begin_suppress_tokens=[first], forced_decoder_ids=[[3, first]])
    assert tokens[0] == np.argsort(-source_logits("llama", PROMPTS[0])[-1])[1]
    assert tokens[2:] == [first, *greedy("llama", [*PROMPTS[0], *tokens[:3]], 1)]
    assert set(generate(PROMPTS[:1], max_new_tokens=6, suppress_tokens=range(2, 96))[0]) <= {0, 1}


def language_of(row):
    return 20 + int(source_logits("whisper", [90], heard(row))[-1, 20:80].argmax())


def test_whisper_detects_each_recordings_language():
    prompts = [Prompt(start_tokens(WHISPER), heard(row)) for row in range(3)]
    assert len({language_of(row) for row in range(3)}) > 1
    results = loop.generate(cpu_runner("whisper"), prompts, WHISPER.changed(max_new_tokens=4))
    assert results == [greedy("whisper", [90, language_of(row), 91, 93], 4, heard(row)) for row in range(3)]


def test_the_windows_of_a_recording_make_one_result_in_the_language_of_the_first():
    rows = (1, 0, 1, 2, 0, 1)  # the second recording's windows fall into two batches
    prompts = [Prompt(start_tokens(WHISPER), heard(row), continues=index > 1) for index, row in enumerate(rows)]
    windows = [greedy("whisper", [90, language_of(0), 91, 93], 5, heard(row)) for row in rows[1:]]
    end = windows[0][2]
    expected = [token for window in windows for token in window[: [*window, end].index(end)]]
    options = WHISPER.changed(max_new_tokens=5, eos_token_id=end)
    _, joined = loop.generate(cpu_runner("whisper"), prompts, options)
    assert joined == expected + ([end] if end in windows[-1] else [])
    assert joined.stop_reason == ("end_token" if all(end in window for window in windows) else "max_new_tokens")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (90, -1, 91, 93)),
        ({"language": "L21"}, (90, 21, 91, 93)),
        ({"task": "translate"}, (90, -1, 92, 93)),
        ({"forced_decoder_ids": [[1, 25], [2, 92], [3, 93]]}, (90, 25, 92, 93)),
        ({"lang_to_id": {}, "forced_decoder_ids": [[1, 93]]}, (90, 93)),
    ],
)
def test_whispers_start_tokens(changes, expected):
    assert start_tokens(WHISPER.changed(**changes)) == expected
