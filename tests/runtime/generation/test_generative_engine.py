"""`open_engine(...).generate`, on the double and again on a real GPU."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.core import files
from pipeline.core.overrides import override
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.prompts import Prompt
from pipeline.trt.session import LoadedEngine
from tests import decoders, processors
from tests.runtime.generation import models

PROMPTS = [[3], list(range(10, 40)), [5, 6, 7, 8, 9], [2, 1], [44] * 7]
RULES = {"llama": {"bos_token_id": 1}, "t5": {"decoder_start_token_id": 0, "num_beams": 4}}
_runs = {}


def build(name, folder):
    """Runs the pipeline on one of the tiny models. Only the decoder-only one is benchmarked."""
    paths = decoders.save(folder, models.protos(name))
    files.write_json(processors.text_processor(folder / "processor") / "generation_config.json", RULES[name])
    run = pipeline.run(
        override("model.parts", {part: str(path) for part, path in paths.items()}),
        override("model.processor", str(folder / "processor")),
        override("engines_dir", str(folder / "engines")),
        f"generation={{max_length:{models.MAX_LENGTH},max_new_tokens:5,max_encoder_length:48}}",
        "benchmark={duration_s:0,warmup_ms:0,iterations:2,layers:false,batch_curve:false}",
        "precision=fp32",
        "stages=[build,benchmark]" if name == "llama" else "stages=[build]",
        folder=folder / "run",
    )
    assert run.exit_code == 0, run.record["error"]
    return run


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def built(request, tmp_path, tmp_path_factory):
    """Returns the run of a model. Each is built once, and the double of each later test is told of its plans."""
    if request.param == "double":
        request.getfixturevalue("driver_double")

    def run_of(name):
        (state := tmp_path / "double").mkdir(exist_ok=True)
        if (key := (name, request.param)) not in _runs:
            _runs[key] = build(name, folder := tmp_path_factory.mktemp(name))
            shutil.copytree(state, folder / "double")
        shutil.copytree(_runs[key].folder.parent / "double", state, dirs_exist_ok=True)
        return _runs[key]

    return run_of


@pytest.fixture
def engine(built):
    with pipeline.open_engine(built("llama").folder) as engine:
        yield engine


def expected(prompts, count):
    return [models.greedy("llama", prompt, count) for prompt in prompts]


def test_batches_of_every_size_give_the_sources_tokens(engine):
    for prompts in (PROMPTS[:1], PROMPTS, PROMPTS[:1]):  # the memory grows, and the first contexts are used again
        assert engine.generate(prompts, max_new_tokens=5) == expected(prompts, 5)


def test_sampling_and_rules_give_what_the_graphs_give_on_the_cpu(engine):
    for options in ({"temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 3}, {"no_repeat_ngram_size": 1}):
        options |= {"max_new_tokens": 8, "repetition_penalty": 1.3}
        prompts = [*map(Prompt, PROMPTS[2:])]
        on_cpu = loop.generate(models.cpu_runner("llama"), prompts, engine.options.changed(**options))
        assert engine.generate(PROMPTS[2:], **options) == on_cpu != expected(PROMPTS[2:], 8)


@pytest.mark.slow
def test_an_encoder_decoder_takes_texts_of_any_length_and_reports_what_it_does_not_implement(built):
    texts = [[5], list(range(40)), [7, 8, 9]]
    wanted = [models.greedy("t5", [0], 4, models.text_inputs(ids)) for ids in texts]
    with pipeline.open_engine(built("t5").folder) as engine:
        with pytest.warns(RuntimeWarning, match="num_beams=4"):
            assert engine.generate(texts, max_new_tokens=4) == wanted
        assert [engine.generate(ids, max_new_tokens=4)[0] for ids in texts] == wanted


@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:.*num_beams")
def test_a_new_length_makes_no_context(built, name, monkeypatch):
    with pipeline.open_engine(built(name).folder) as engine:
        engine.generate([3], max_new_tokens=1)
        monkeypatch.delattr(LoadedEngine, "create_context")
        assert [len(engine.generate([3] * length, max_new_tokens=2)[0]) for length in (2, 9, 38)] == [2, 2, 2]


def test_calling_a_decoder_only_model_gives_the_logits_after_every_token(engine):
    ids = np.arange(2 * models.MAX_LENGTH).reshape(2, -1)
    logits = engine({"input_ids": ids, "attention_mask": ids % 77 > 2})["logits"]
    np.testing.assert_allclose(logits[0, 3:], models.source_logits("llama", ids[0, 3:]), atol=1e-3)
    np.testing.assert_allclose(logits[1, :-3], models.source_logits("llama", ids[1, :-3]), atol=1e-3)
    assert not logits[0, :3].any()


def test_a_stream_gives_the_same_tokens_and_text(engine):
    texts, words = [" ".join(processors.WORDS[4:7]), processors.WORDS[5]], range(4, len(processors.WORDS))
    options = {"max_new_tokens": 4, "suppress_tokens": set(range(decoders.VOCABULARY)) - set(words)}
    streamed = list(engine.generate(texts, stream=True, **options))
    for index, whole in enumerate(engine.generate(texts, **options)):
        tokens = [token for token in streamed if token.prompt_index == index]
        assert (tokens, "".join(token.text for token in tokens)) == (whole, whole.text)
        assert whole.text
        assert [token.stop_reason for token in tokens] == [None, None, None, "max_new_tokens"]


def test_the_end_of_the_cache_is_reported_and_a_longer_prompt_is_refused_before_streaming(engine):
    prompt = list(range(models.MAX_LENGTH - 2))
    with pytest.warns(RuntimeWarning, match="prompt 0 reached the end of the cache"):
        full, other = engine.generate([prompt, [3]], max_new_tokens=6)
    assert ([full], full.stop_reason, [other]) == (expected([prompt], 2), "cache_full", expected([[3]], 6))
    with pytest.raises(pipeline.InputError, match="no room in the cache"):
        engine.generate([1] * models.MAX_LENGTH, stream=True)


def test_streams_and_threads_do_not_disturb_each_other(engine):
    first, second = (engine.generate(prompt, max_new_tokens=5, stream=True) for prompt in PROMPTS[:2])
    assert np.transpose(list(zip(first, second, strict=True))).tolist() == expected(PROMPTS[:2], 5)
    for _ in range(3):
        next(engine.generate(PROMPTS[2], stream=True))  # abandoned, with a step still queued
    assert len(engine.runners) == 2
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda prompt: engine.generate(prompt, max_new_tokens=5)[0], PROMPTS))
    assert results == expected(PROMPTS, 5)


def test_closing_ends_an_open_stream(engine):
    stream = engine.generate(PROMPTS[0], stream=True)
    next(stream)
    engine.close()
    for use in (lambda: next(stream), lambda: engine.generate(PROMPTS[0])):
        with pytest.raises(pipeline.InputError, match="closed"):
            use()


@pytest.mark.parametrize("built", ["double"], indirect=True)
def test_a_step_is_one_graph_launch_with_nothing_uploaded_allocated_or_left_behind(engine, driver_double):
    def counts(prompt, count):
        before = np.array([driver_double.launches, driver_double.pageable_copies, driver_double.live()])
        engine.generate(prompt, max_new_tokens=count)
        return ([driver_double.launches, driver_double.pageable_copies, driver_double.live()] - before).tolist()

    for _ in range(2):
        counts(PROMPTS[2], 3)
    assert (counts(PROMPTS[1], 3), counts(PROMPTS[4], 12)) == ([3, 2, 0], [12, 2, 0])
    stream, before = engine.generate(PROMPTS[4], stream=True), driver_double.launches
    next(stream)
    assert driver_double.launches == before + 2  # the second token is under way when the first arrives
    engine.close()
    gc.collect()
    assert driver_double.live() == 0


def test_the_benchmark_gives_the_first_token_the_rate_and_the_memory(built):
    run = built("llama")
    timed = run.record["stages"]["benchmark"]
    speed = timed["generation"]
    assert (timed["status"], speed["new_tokens"], timed["method"]["cuda_graph"]) == ("passed", 5, True)
    assert 0 < speed["first_token_ms"]["median"] < timed["latency_ms"]["median"]
    assert speed["cache_bytes"] == 2 * 2 * models.MAX_LENGTH * decoders.WIDTH * 4
    assert speed["memory_bytes"] > speed["engine_bytes"] + speed["cache_bytes"]
    assert f"{speed['tokens_per_s']:,.0f} tokens/s" in Path(run.folder, "report.html").read_text(encoding="utf-8")
