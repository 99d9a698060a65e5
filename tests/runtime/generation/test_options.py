"""What a checkpoint and a caller ask for is honoured, reported or refused."""

from pathlib import Path

import numpy as np
import pytest

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data.processor import Processor
from pipeline.runtime.generation.options import GenerationOptions, checkpoint_options


def read(**contents):
    for name, content in contents.items():
        files.write_json(Path(f"{name}.json"), content)
    return checkpoint_options(Processor.load(Path()))


def test_what_is_not_implemented_is_named_and_what_does_nothing_is_not():
    asked = {"num_beams": 4, "typical_p": 1.0, "min_p": 0.1, "return_timestamps": False, "length_penalty": 2.0}
    options, (note,) = read(generation_config=asked | {"eos_token_id": 2, "pad_token_id": 1, "new_idea": True})
    assert options.eos_token_id == (2,)
    assert sorted(word.rstrip(",") for word in note.split() if "=" in word) == [
        "min_p=0.1",
        "new_idea=True",
        "num_beams=4",
    ]


def test_an_older_checkpoint_keeps_its_rules_in_its_config():
    decoder = {"decoder_start_token_id": 2, "eos_token_id": 5, "num_beams": 1, "d_model": 64}
    options, notes = read(config={"decoder": decoder, "eos_token_id": None, "min_length": 3, "vocab_size": 9})
    assert (options.decoder_start_token_id, options.eos_token_id, options.min_length, notes) == (2, (5,), 3, [])


def test_a_damaged_rule_names_its_file():
    with pytest.raises(InputError, match=r"generation_config\.json, top_p=7 is not valid"):
        read(generation_config={"top_p": 7})


def test_the_caller_replaces_the_checkpoints_options():
    checkpoint = GenerationOptions(do_sample=True, top_k=20, max_new_tokens=2048, eos_token_id=(2,))
    assert checkpoint.changed(temperature=None, num_beams=1) == checkpoint
    assert not checkpoint.changed(do_sample=False).samples
    assert checkpoint.changed(max_length=30).max_new_tokens is None
    assert checkpoint.changed(eos_token_id=np.array([3, 4])).eos_token_id == (3, 4)
    assert checkpoint.changed(seed=2**63 + 1).seed == 2**63 + 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"num_beams": 4}, "does not implement num_beams"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"temperature": float("nan")}, "temperature=nan is not valid"),
        ({"top_p": 1.5}, "from 0 to 1"),
        ({"seed": -1}, "at least 0"),
    ],
)
def test_bad_options_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        GenerationOptions().changed(**changes)
