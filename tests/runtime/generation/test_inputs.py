"""The forms in which a caller may give prompts."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.generation import GenerationLayout
from pipeline.data.processor import Processor
from pipeline.runtime.generation.inputs import PromptReader
from pipeline.runtime.generation.options import GenerationOptions
from tests import processors

LAYOUT = GenerationLayout(max_length=32, vocabulary_size=96, caches=(), chunk_size=8)
TEXT_ENCODER = {"input_ids": (-1, -1), "attention_mask": (-1, -1)}
AUDIO_ENCODER = {"input_features": (-1, 80, 3000)}


def read(inputs, encoder=None, folder=None, **options):
    reader = PromptReader(LAYOUT, encoder or {}, folder and Processor.load(folder))
    return reader.read(inputs, GenerationOptions(decoder_start_token_id=7).changed(**options))


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([1, 2], [(1, 2)]),
        (np.array([1, 2], np.int32), [(1, 2)]),
        (np.array([[1, 2], [3, 4]]), [(1, 2), (3, 4)]),
        ([[1], np.array([2, 3]), range(2)], [(1,), (2, 3), (0, 1)]),
        ({"input_ids": [[1], [2, 3]]}, [(1,), (2, 3)]),
        ({"input_ids": np.array([[0, 1], [2, 0]]), "attention_mask": np.array([[0, 1], [1, 0]])}, [(1,), (2,)]),
    ],
)
def test_token_ids(inputs, expected):
    assert [prompt.tokens for prompt in read(inputs)] == expected


def test_text_goes_through_the_chat_template_unless_that_is_turned_off(tmp_path):
    word, other = processors.WORDS[4:6]
    template = "{% for message in messages %}" + other + " {{ message.content }} {% endfor %}"
    folder = processors.text_processor(tmp_path, chat_template=template)
    prompts = read([word, [{"role": "user", "content": word}]], folder=folder)
    assert [prompt.tokens for prompt in prompts] == [(5, 4), (5, 4)]
    assert read(word, folder=folder, chat=False)[0].tokens == (processors.CLS, 4, processors.SEP)


def test_a_text_encoder_gets_the_ids_and_the_decoder_its_start_tokens():
    (plain,), (started,) = (
        read(inputs, TEXT_ENCODER) for inputs in ([4, 5], {"input_ids": [4, 5], "decoder_input_ids": [2, 3]})
    )
    assert (plain.tokens, started.tokens) == ((7,), (2, 3))
    assert {name: array.tolist() for name, array in plain.encoder_inputs.items()} == {
        "input_ids": [[4, 5]],
        "attention_mask": [[1, 1]],
    }


def test_long_audio_becomes_windows_that_belong_together(tmp_path):
    sizes = {"feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 30, "n_samples": 480000}
    folder = processors.audio_processor(tmp_path, feature_extractor_type="WhisperFeatureExtractor", **sizes)
    waveform = np.random.default_rng(0).uniform(-0.1, 0.1, 16000 * 31).astype(np.float32)
    soundfile.write("a b.wav", waveform[:8000], 16000)
    prompts = read([waveform, "a b.wav", np.zeros((80, 3000))], AUDIO_ENCODER, folder)
    assert [prompt.continues for prompt in prompts] == [False, True, False, False]
    assert {prompt.encoder_inputs["input_features"].shape for prompt in prompts} == {(1, 80, 3000)}
    with pytest.raises(InputError, match=r"no file at(?s:.*)a recording"):
        read("hello", AUDIO_ENCODER, folder)


def test_an_image_may_be_a_file_an_array_or_a_pillow_image(tmp_path):
    files.write_json(tmp_path / "preprocessor_config.json", {"size": {"height": 8, "width": 8}})
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(10, 12, 3), dtype=np.uint8))
    image.save("a.png")
    first, *others = read([Path("a.png"), np.asarray(image), image], {"pixel_values": (-1, 3, 8, 8)}, tmp_path)
    for prompt in others:
        np.testing.assert_array_equal(prompt.encoder_inputs["pixel_values"], first.encoder_inputs["pixel_values"])


@pytest.mark.parametrize(
    ("inputs", "encoder", "message"),
    [
        ([], None, "no prompt"),
        ([[1], []], None, "is empty"),
        ([1, 96], None, "96 is not in the model's vocabulary"),
        ([-1], TEXT_ENCODER, "-1 is not in"),
        ([1.5], None, "whole numbers"),
        ([1, [2]], None, "cannot read this list"),
        (None, None, "cannot read this NoneType"),
        ("text", None, r"model\.processor"),
        (Path("a.wav"), None, "reads text"),
        ({"ids": [1]}, None, "give input_ids"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1]]}, None, "different numbers of rows"),
        (np.zeros((1, 80, 6000)), AUDIO_ENCODER, r"takes \[prompts, 80, 3000\]"),
        (np.full((80, 3000), np.nan), AUDIO_ENCODER, "NaN"),
    ],
)
def test_bad_inputs_are_refused(inputs, encoder, message):
    with pytest.raises(InputError, match=message):
        read(inputs, encoder)


def test_a_language_is_refused_where_the_model_has_none_or_not_that_one():
    with pytest.raises(InputError, match="no language tokens"):
        read([1], language="en")
    with pytest.raises(InputError, match=r"no language 'xx'(?s:.*)en, fr"):
        read([1], TEXT_ENCODER, language="xx", lang_to_id={"<|en|>": 1, "<|fr|>": 2}, no_timestamps_token_id=3)
