"""Writes tiny processors, as the files that a hub repository has."""

import json

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "cat", "dog", "sat", "on", "mat"]
CLS, SEP, PAD = 1, 2, 3


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def text_processor(folder, **config):
    """Writes a BERT-like tokenizer. Its file asks for fixed padding and truncation, as many on the hub do."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "padding": {
            "strategy": {"Fixed": 32},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": PAD,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [{"id": number, "content": word, **flags} for number, word in enumerate(WORDS[:4])],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", CLS], "sep": ["[SEP]", SEP]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: number for number, word in enumerate(WORDS)},
        },
    }
    _write(folder / "tokenizer.json", tokenizer)
    _write(folder / "tokenizer_config.json", {"pad_token": "[PAD]", "model_max_length": 1e30} | config)
    return folder


def audio_processor(folder, **config):
    defaults = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000, "do_normalize": True}
    _write(folder / "preprocessor_config.json", defaults | config)
    return folder


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")
