"""A .jsonl of tokens alone serves a decoder, whichever of its cache's sizes are symbolic."""

from pathlib import Path

import pytest

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import TensorInfo
from pipeline.data.batching import DataLoader
from pipeline.graph.execution import synthetic

POINT = {"input_ids": (1, 1), "attention_mask": (1, 8), "position_ids": (1, 1), "past.key": (1, 2, 7, 16)}
CACHES = [
    ("batch", 2, "past_sequence_length", "kv_cache_dim"),
    ("batch", "heads", "past", 16),
    ("batch", "?", "?", "?"),
]


def inputs(cache):
    integers = [TensorInfo(name, "int64", ("batch", name)) for name in POINT if name != "past.key"]
    return [*integers, TensorInfo("past.key", "float32", cache)]


def first_sample(line, cache):
    Path("p.jsonl").write_text(line, encoding="utf-8")
    return DataLoader(None, inputs(cache), POINT, PreprocessSettings()).open(Path("p.jsonl")).read(0)


@pytest.mark.parametrize("cache", CACHES)
def test_the_cache_is_empty_and_has_the_profiles_other_sizes(cache):
    sample = first_sample('{"input_ids": [5, 6, 7]}', cache)
    assert sample["past.key"].shape == (1, 2, 0, 16)
    assert sample["attention_mask"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("cache", CACHES)
def test_synthetic_positions_follow_the_caches_length(cache):
    assert synthetic.feeds(inputs(cache), POINT, 0)["position_ids"].tolist() == [[7]]


@pytest.mark.parametrize(
    ("line", "words"), [('{"tokens": [1, 2]}', "it has no key 'input_ids'"), ("[1, 2]", "it is not a JSON object")]
)
def test_a_line_without_the_tokens_says_so(line, words):
    with pytest.raises(InputError, match=f"line 1 of 'p.jsonl' is not a sample: {words}"):
        first_sample(line, CACHES[0])
