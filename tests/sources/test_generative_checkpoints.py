"""A checkpoint that generates gives its parts by itself, and they write what transformers does."""

import json
from pathlib import Path

import pytest

from pipeline.cli.compose import loader
from pipeline.config.resolved import Config
from pipeline.sources.checkpoints import conversion
from tests.sources.test_checkpoints import WORDS, run, torch  # noqa: F401

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("torch")]

PROMPTS = ["the old ferry left at noon", "calm water"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def save(model, **rules):
    import transformers

    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    model.generation_config.update(**rules)
    model.eval().save_pretrained("model")
    tokenizer.save_pretrained("model")
    Path("prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    return tokenizer


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        **TOKENS, **sizes, num_hidden_layers=1, max_position_embeddings=32, initializer_range=0.3
    )
    return transformers.LlamaForCausalLM(config)


def bart():
    import transformers

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.BartConfig(**TOKENS, **sides, d_model=32, max_position_embeddings=32, init_std=0.3)
    return transformers.BartForConditionalGeneration(config)


@pytest.mark.parametrize(("make", "parts"), [(llama, ["decoder"]), (bart, ["encoder", "decoder"])])
def test_the_parts_generate_what_transformers_does(make, parts):
    tokenizer = save(model := make(), repetition_penalty=1.3, min_new_tokens=4)
    record = run("model.checkpoint=model", "verify.data=prompts.txt", "generation.max_new_tokens=8", "stages=[verify]")
    assert list(record.parts) == [*parts, "sampler"]
    assert record.layout.generation.max_length == 32
    expected = []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=8)[0, 1 if "encoder" in parts else ids.shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    assert [text.generated for text in record.verify.facts.graph.generation.texts] == expected
    rules = json.loads(Path(record.parse.facts.processor.folder, "generation_config.json").read_bytes())
    assert rules["repetition_penalty"] == 1.3
    assert "only 32 positions" in run("model.checkpoint=model", "generation.max_length=33", exit_code=2).error.message


@pytest.mark.parametrize(
    ("overrides", "generates"),
    [(["verify.task=tokens"], False), (["batch=2"], False), (["verify.task=tokens", "generation.max_length=8"], True)],
)
def test_the_settings_of_one_pass_keep_a_language_model_one_engine(overrides, generates):
    from pipeline.sources.checkpoints import from_transformers

    save(llama())
    settings = Config(loader.resolve(["model.checkpoint=model", *overrides])[0]).settings
    loaded = from_transformers.load(conversion._export_spec(settings, context=None))
    assert hasattr(loaded, "parts") == generates
