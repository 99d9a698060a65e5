"""Verdicts on answer spans, entities, transcripts and rankings."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from pipeline.config.verify import TASKS
from pipeline.core.errors import InputError
from pipeline.verify.metrics import METRICS
from pipeline.verify.metrics.entities import decode_entities
from pipeline.verify.metrics.spans import answer_positions, best_span
from pipeline.verify.metrics.transcripts import ctc_labels, ctc_text
from pipeline.verify.metrics.vocabulary import TaskVocabulary
from tests import support
from tests.verify.judging import judge, normal, rounded, softmax

ROUNDING = [("fp16", 0.002), ("int8", 0.03)]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "B-ORG", "I-ORG"]
LETTERS = ["<pad>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


@pytest.fixture
def processor(tmp_path):
    def write(**contents):
        for name, content in contents.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return tmp_path

    return write


def scores_for(labels, classes):
    labels = np.asarray(labels)
    return np.float32(10 * np.eye(classes)[labels] + normal(*labels.shape, classes) / 2)


def overtaken(scores, at, label, lead):
    """Returns a source model in which `label` is `lead` behind at these places, and a copy in which it wins."""
    expected = scores.copy()
    expected[(*at, label)] = scores[at].max(axis=-1) - lead
    actual = expected.copy()
    actual[(*at, label)] += lead + 0.01
    return expected, actual


def test_every_task_that_can_be_set_has_a_metric():
    assert set(TASKS) == set(METRICS)


@pytest.mark.parametrize("task", ["spans", "entities", "transcripts", "rankings", "depth"])
def test_a_task_that_does_not_fit_the_outputs_is_refused(task):
    with pytest.raises(InputError, match=f"cannot be read as {task}"):
        judge(normal(4, 10), normal(4, 10), task=task)


def test_a_broken_vocabulary_is_an_input_error(processor):
    with pytest.raises(InputError, match="vocabulary of the processor"):
        TaskVocabulary.load(processor(config={"id2label": {"first": "O"}}))


def questions(count=64):
    """Returns logits whose answer is tokens 10 to 12, after a question of 5 tokens and before padding from 20 on."""
    logits = {"start_logits": scores_for([10] * count, 24), "end_logits": scores_for([12] * count, 24)[::-1].copy()}
    tokens = np.tile([101, 7, 7, 7, 7, 102, *[8] * 13, 102, 0, 0, 0, 0], (count, 1))
    return logits, {"input_ids": tokens, "attention_mask": np.int64(tokens > 0)}


def test_the_best_span_is_in_order_short_and_allowed():
    starts, ends = np.zeros((2, 64))
    starts[[5, 20]], ends[[3, 22, 60]] = [4, 5], [9, 1, 8]
    assert best_span(starts - 20 * (np.arange(64) > 20) - 20 * (np.arange(64) < 5), ends) == (20, 22, 6)
    assert best_span(starts, ends, (np.arange(64) > 3) & (np.arange(64) < 30) & (np.arange(64) != 20)) == (5, 22, 5)


def test_the_context_is_found_by_token_types_or_by_the_separator():
    _, feeds = questions(1)
    types = {"token_type_ids": np.int64([np.arange(24) > 5])}
    assert list(np.flatnonzero(answer_positions(feeds, (1, 24), 102))) == list(range(6, 19))
    assert list(np.flatnonzero(answer_positions(feeds | types, (1, 24)))) == list(range(6, 20))
    assert list(np.flatnonzero(answer_positions(feeds, (1, 24)))) == list(range(20))


@pytest.mark.parametrize(("precision", "error"), ROUNDING)
def test_spans_survive_rounding_and_noise_in_the_padding(precision, error):
    expected, feeds = questions()
    actual = {name: np.where(feeds["attention_mask"], rounded(side, error), 50) for name, side in expected.items()}
    check = judge(expected, actual, precision, task="spans", feeds=feeds)
    assert (check.reason, check.summary, check.shortfalls) == (None, "same answer span on 64 of 64", ())


@pytest.mark.parametrize(
    ("precision", "rows", "lead", "result"),
    [
        ("fp16", 1, 0.05, "passed"),
        ("fp16", 1, 0.6, "failed"),
        ("int8", 2, 0.6, "passed"),
        ("int8", 5, 0.6, "failed"),
    ],
)
def test_a_span_that_ends_elsewhere_counts_unless_it_is_a_near_tie(precision, rows, lead, result):
    logits, feeds = questions()
    sides = [logits | {"end_logits": ends} for ends in overtaken(logits["end_logits"], (np.arange(rows),), 14, lead)]
    check = judge(*sides, precision, task="spans", feeds=feeds)
    assert (check.status, check.outputs[0].span_agreement) == (result, 1 - rows / 64)
    assert result == "passed" or "changes the answer: same answer span" in check.reason


def test_a_span_in_the_question_is_no_answer(processor):
    logits, feeds = questions()
    sides = [logits | {"start_logits": starts} for starts in overtaken(logits["start_logits"], (0,), 2, 0.6)]
    folder = processor(tokenizer={"model": {"vocab": {}}, "added_tokens": [{"id": 102, "content": "[SEP]"}]})
    assert judge(*sides, task="spans", feeds=feeds).status == "failed"
    assert judge(*sides, task="spans", feeds=feeds, processor=folder).status == "passed"


def test_a_change_to_no_answer_fails():
    logits, feeds = questions()
    pairs = {name: overtaken(side, (0,), 0, 0.4) for name, side in logits.items()}
    sides = [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]
    feeds["token_type_ids"] = np.tile(np.int64(np.arange(24) > 5), (64, 1))
    assert "same answer span on 63 of 64" in judge(*sides, task="spans", feeds=feeds).reason


def test_a_quantized_check_of_spans_needs_enough_questions():
    logits, feeds = questions(8)
    assert "only 8 of the 20 questions" in judge(logits, logits, "int8", task="spans", feeds=feeds).shortfalls[0]


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-PER I-PER O B-LOC B-LOC", [("PER", 0, 1), ("LOC", 3, 3), ("LOC", 4, 4)]),
        ("I-PER I-LOC I-LOC O I-LOC", [("PER", 0, 0), ("LOC", 1, 2), ("LOC", 4, 4)]),
        ("S-PER B-PER E-PER I-PER U-PER", [("PER", 0, 0), ("PER", 1, 2), ("PER", 3, 3), ("PER", 4, 4)]),
        ("LOC LOC O B I", [("LOC", 0, 1), ("entity", 3, 4)]),
    ],
)
def test_tags_are_grouped_into_entities(tags, entities):
    assert decode_entities(tags.split()) == entities


def sentences():
    """Returns the tag scores of sentences with a person and a place each, of which 6 also have an organization."""
    labels = np.tile([0, 1, 2, 0, 3, 0, 0, 0, 0, 0], (64, 1))
    labels[:6, 6] = 5
    return scores_for(labels, len(TAGS))


@pytest.fixture
def tagger(processor):
    folder = processor(config={"id2label": dict(enumerate(TAGS))}, vocab={"[CLS]": 101})
    tokens = np.tile([101, *[7] * 7, 0, 0], (64, 1))
    feeds = {"input_ids": tokens, "attention_mask": np.int64(tokens > 0)}
    return {"task": "entities", "processor": folder, "feeds": feeds}


@pytest.mark.parametrize(("precision", "error"), ROUNDING)
def test_entities_survive_rounding_and_tags_outside_the_text(precision, error, tagger):
    expected, actual = overtaken(sentences(), (slice(None), 0), 3, 0.5)
    actual[:, 8:, 1] = 50
    check = judge(expected, rounded(actual, error), precision, rms_error=0.05, **tagger)
    assert (check.reason, check.summary, check.shortfalls) == (None, "F1 1.000, with 134 of 134 entities the same", ())


@pytest.mark.parametrize(("lead", "result"), [(0.05, "passed"), (0.5, "failed")])
def test_one_entity_that_is_cut_short_fails_unless_it_is_a_near_tie(lead, result, tagger):
    check = judge(*overtaken(sentences(), (9, 2), 0, lead), **tagger)
    assert (check.status, check.outputs[0].entity_f1) == (result, 133 / 134)


def test_a_quantized_tagger_may_lose_a_few_entities_but_no_type(tagger):
    assert judge(*overtaken(sentences(), (slice(6), 4), 0, 0.5), "int8", **tagger).reason is None
    check = judge(*overtaken(sentences(), (slice(6), 6), 0, 0.5), "int8", **tagger)
    assert "entities of type ORG: only 0 of 6 match" in check.reason


def test_a_quantized_check_of_entities_names_the_types_that_it_lacks(tagger):
    nothing, people = (scores_for(np.tile([0, label] + [0] * 8, (64, 1)), len(TAGS)) for label in (0, 1))
    assert "only 0 of the 20 entities" in judge(nothing, nothing, "int8", **tagger).shortfalls[0]
    assert "too rare: LOC, ORG" in judge(people, people, "int8", **tagger).shortfalls[0]


def speech(text, clips=1):
    """Returns scores in which each letter takes a frame, and is followed by two blank ones."""
    frames = [label for letter in text.replace(" ", "|") for label in (LETTERS.index(letter), 0, 0)]
    return scores_for([frames] * clips, len(LETTERS))


@pytest.fixture
def recogniser(processor):
    folder = processor(vocab={letter: number for number, letter in enumerate(LETTERS)}, config={"pad_token_id": 0})
    return {"task": "transcripts", "processor": folder}


def test_ctc_merges_repeats_and_drops_blanks(recogniser):
    assert ctc_labels(np.eye(3)[[1, 1, 0, 1, 2, 2, 0]], blank=0) == [1, 1, 2]
    assert ctc_text(speech("HELLO ALL ")[0], TaskVocabulary.load(recogniser["processor"])) == "HELLO ALL"
    pieces = TaskVocabulary(tokens={0: "\u2581he", 1: "llo", 2: "\u2581all"}, blank=3)
    assert ctc_text(np.eye(4)[[0, 1, 3, 2]], pieces) == "hello all"


@pytest.mark.parametrize(("precision", "error"), ROUNDING)
def test_transcripts_survive_rounding_and_a_letter_that_comes_late(precision, error, recogniser):
    expected, actual = overtaken(speech("THE CAT SAT ON IT", 12), (slice(None), 1), LETTERS.index("T"), 0.5)
    check = judge(expected, rounded(actual, error), precision, **recogniser)
    assert (check.reason, check.summary, check.shortfalls) == (None, "word error rate 0.0% on 60 words", ())


@pytest.mark.parametrize(
    ("precision", "clips", "lead", "result"),
    [("fp16", 1, 0.05, "passed"), ("fp16", 1, 0.5, "failed"), ("int8", 2, 0.5, "passed"), ("int8", 4, 0.5, "failed")],
)
def test_a_misheard_word_counts_unless_it_is_a_near_tie(precision, clips, lead, result, recogniser):
    sides = overtaken(speech("THE CAT SAT ON IT", 12), (slice(clips), 12), LETTERS.index("B"), lead)
    check = judge(*sides, precision, **recogniser)
    assert (check.status, check.outputs[0].word_error_rate) == (result, clips / 60)


def test_words_that_only_the_engine_hears_fail(recogniser):
    sides = overtaken(scores_for([[0] * 20], len(LETTERS)), (0, 5), 4, 0.5)
    assert "1 word where the source model has none" in judge(*sides, **recogniser).reason


@pytest.mark.parametrize("name", ["attention_mask", "input_values"])
def test_the_frames_of_padded_audio_do_not_count(name):
    expected, actual = speech("AB CD", 2), speech("AB CD", 2)
    actual[1, 9:] = speech("XY")
    signal = np.float32(np.arange(4800) < np.array([[4800], [2880]]))
    check = judge(expected, actual, "int8", task="transcripts", feeds={name: signal})
    assert (check.reason, check.summary) == (None, "label error rate 0.0% on 8 labels")
    assert "only 8 of the 50 labels" in check.shortfalls[0]
    assert judge(expected, actual, "int8", task="transcripts", feeds={name: signal + 1}).status == "failed"


def one_by_one(scores):
    return list(np.float32(scores).reshape(len(scores), 1, -1))


@pytest.mark.parametrize(("precision", "error"), ROUNDING)
def test_a_ranking_survives_rounding_and_counts_every_pair(precision, error):
    expected = np.concatenate([4 * normal(40), normal(24) / 10 - 11])
    actual = rounded(expected, error)
    check = judge(one_by_one(expected), one_by_one(actual), precision, task="rankings")
    pairs = itertools.combinations(range(64), 2)
    same = sum((expected[one] > expected[other]) == (actual[one] > actual[other]) for one, other in pairs)
    assert (check.reason, check.shortfalls, check.outputs[0].pair_agreement) == (None, (), same / 2016)
    assert same < 2016


@pytest.mark.parametrize("form", ["logit", "two logits", "probability"])
def test_two_samples_of_different_batches_that_swap_places_fail(form):
    expected, actual = np.array([[-6, 0, 0.3, 6], [-6, 0.2, 0.1, 6]] * 8).reshape(8, 2, 4).transpose(1, 0, 2)
    sides = [np.concatenate([side[0], expected[1:].reshape(-1)]) for side in (expected, actual)]
    if form != "logit":
        sides = [np.stack([-side / 2, side / 2], axis=1) for side in sides]
    sides = [softmax(side) for side in sides] if form == "probability" else sides
    op = "Softmax" if form == "probability" else "Gemm"
    assert "same order for" in judge(*map(one_by_one, sides), op=op, task="rankings").reason


def test_a_quantized_check_of_a_ranking_needs_scores_that_differ():
    few, alike = normal(8, 1), 10 + normal(64, 1) / 1000
    assert "only 8 of the 20 scores" in judge(few, few, "int8", task="rankings").shortfalls[0]
    assert "only 0 of the 100 pairs" in judge(alike, alike, "int8", task="rankings").shortfalls[0]


def test_a_run_names_entities_as_its_processor_does_and_notices_a_change_to_it(cli, processor):
    graph = "g (int64[8,12] input_ids) => (float[8,12,3] logits) { logits = Gather(table, input_ids) }"
    support.save(Path("m.onnx"), graph, table=np.eye(3, dtype=np.float32))
    np.save("tokens.npy", np.tile([0, 1, 2], (8, 4)))
    for last_tag, entities in (("I-PER", 32), ("B-PER", 64)):
        folder = processor(config={"id2label": dict(enumerate(["O", "B-PER", last_tag]))})
        settings = (f"model.processor={folder}", "verify.task=entities", "verify.data=tokens.npy", "stages=[verify]")
        summary = cli("model.onnx=m.onnx", *settings).ok()["verify"]["graph"]["summary"]
        assert summary == f"F1 1.000, with {entities} of {entities} entities the same"
