"""The sampler's graph, against a sort-based calculation of the same distribution."""

import functools

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from pipeline.graph.generation.token_choice import sampler_model

VOCABULARY = 47  # not a square, so the last block is padded
LOGITS = (3 * np.random.default_rng(0).standard_normal(VOCABULARY)).astype(np.float32)
NONE = np.zeros(VOCABULARY, bool)


@functools.cache
def session(vocabulary):
    return onnxruntime.InferenceSession(ir.to_proto(sampler_model(vocabulary)).SerializeToString())


def sample(draws, controls, logits=LOGITS, suppressed=NONE, seen=NONE):
    rows = {"logits": logits, "suppressed": suppressed, "seen": seen, "controls": controls}
    feeds = {name: np.tile(row, (len(draws), 1)) for name, row in rows.items()}
    feeds["controls"] = np.hstack([feeds["controls"], draws]).astype(np.float32)
    return session(len(logits)).run(None, feeds)


def distribution(scores, temperature, top_k, top_p):
    order = np.argsort(-scores)[:top_k]
    weights = np.exp((scores[order] - scores.max()) / temperature)
    kept = np.cumsum(weights) - weights <= top_p * weights.sum()
    probabilities = np.zeros(len(scores))
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    return probabilities


@pytest.mark.parametrize(
    "controls", [(1, 47, 1, 1), (4, 47, 1, 1), (4, 5, 1, 1), (3, 47, 0.6, 1), (5, 12, 0.7, 1.8), (1, 47, 0, 1)]
)
def test_tokens_are_drawn_with_the_right_probabilities(controls):
    temperature, top_k, top_p, penalty = controls
    suppressed, seen = np.arange(VOCABULARY) % 5 == LOGITS.argmax() % 5, np.arange(VOCABULARY) % 2 == 0
    scores = np.where(seen, np.where(LOGITS < 0, LOGITS * penalty, LOGITS / penalty), LOGITS)
    expected = distribution(np.where(suppressed, -np.inf, scores), temperature, top_k, top_p)
    grid = (np.arange(100) + 0.5) / 100
    draws = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)
    tokens, _ = sample(draws, controls, suppressed=suppressed, seen=seen)
    shares = np.bincount(tokens, minlength=VOCABULARY) / len(tokens)
    assert not shares[expected == 0].any()
    assert shares[expected > 0.02].all()
    np.testing.assert_allclose(shares, expected, atol=0.012)


def test_top_k_beyond_the_limit_of_tensorrts_operator_keeps_exactly_that_many():
    logits = np.linspace(0, -1, 9000, dtype=np.float32)
    last_draw = np.nextafter(np.float32(1), np.float32(0))
    none = np.zeros(9000, bool)
    tokens, _ = sample([(0, 0), (last_draw, last_draw)], (1, 5000, 1, 1), logits, none, none)
    assert tokens.tolist() == [0, 4999]


def test_a_temperature_of_zero_takes_the_best_token_after_the_penalty_and_marks_it_as_seen():
    best, second = np.argsort(-LOGITS)[:2]
    tokens, seen = sample([(0.99, 0.99)], (0, 47, 1, 100), seen=np.arange(VOCABULARY) == best)
    assert tokens.tolist() == [second]
    assert set(np.flatnonzero(seen)) == {best, second}
