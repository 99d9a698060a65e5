"""The rules of generation_config.json give the tokens that transformers gives, with its own model as the decoder."""

import numpy as np
import pytest

from pipeline.core.record.generation import CacheTensor, GenerationLayout
from pipeline.data.processor import Processor
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.cpu_runner import CpuStepRunner
from pipeline.runtime.generation.options import checkpoint_options
from pipeline.runtime.generation.prompts import Prompt
from tests.runtime.generation import models

pytestmark = pytest.mark.torch
LAYOUT = GenerationLayout(32, 96, (CacheTensor("past", "present", 1, 1),), chunk_size=4, max_batch=2)


@pytest.fixture(scope="module")
def model():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=96, n_embd=16, n_layer=1, n_head=2, initializer_range=0.15)
    return transformers.GPT2LMHeadModel(config).eval()


def runner(model):
    """Returns a runner whose cache holds the token ids themselves."""
    import torch

    def decoder(feeds):
        cache, ends, logits = feeds["past"].copy(), feeds["position"] + feeds["last_index"] + 1, []
        for row, ids, position, end in zip(cache[:, 0, :, 0], feeds["input_ids"], feeds["position"], ends, strict=True):
            row[position : position + len(ids)] = ids
            logits.append(model(torch.tensor(row[None, :end]).long()).logits[0, -1].detach().numpy())
        tokens = np.where(feeds["suppressed"], -np.inf, logits).argmax(axis=1)
        return {"present": cache, "logits": np.array(logits), "next_token": tokens, "next_position": ends}

    return CpuStepRunner(LAYOUT, decoder, sampler=models.sampler())


def theirs(model, prompt, **rules):
    import torch
    import transformers

    model.generation_config = transformers.GenerationConfig(**{"max_new_tokens": 16} | rules)
    return model.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()


RULES = {
    "repetition_penalty": lambda plain: {"repetition_penalty": 1.7},
    "no repeated token": lambda plain: {"no_repeat_ngram_size": 1},
    "no repeated pair": lambda plain: {"no_repeat_ngram_size": 2},
    "min_length": lambda plain: {"eos_token_id": plain[0], "min_length": 9},
    "min_new_tokens": lambda plain: {"eos_token_id": plain[:3], "min_new_tokens": 4},
    "max_length": lambda plain: {"max_new_tokens": None, "max_length": 9, "forced_eos_token_id": 3},
    "forced ends": lambda plain: {"forced_bos_token_id": 7, "forced_eos_token_id": 3, "begin_suppress_tokens": [7, 8]},
    "suppressed": lambda plain: {"suppress_tokens": plain[-1:], "begin_suppress_tokens": plain[:1]},
    "bad words": lambda plain: {"bad_words_ids": [plain[1:3], plain[-1:]]},
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_same_tokens(model, name, tmp_path):
    prompts = [(5,), (9, 4, 9, 4, 30, 2)]
    rules = RULES[name](plain := theirs(model, prompts[0]))
    expected = [theirs(model, prompt, **rules) for prompt in prompts]
    assert expected[0] != plain
    model.generation_config.save_pretrained(tmp_path)
    options, notes = checkpoint_options(Processor.load(tmp_path))
    assert (loop.generate(runner(model), [*map(Prompt, prompts)], options), notes) == (expected, [])
