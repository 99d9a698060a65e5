"""Processors read conversations, long recordings and images, and decode tokens, as transformers does."""

import json
from pathlib import Path

import numpy as np
import pytest

from pipeline.core.errors import InputError
from pipeline.data.processor import Processor
from pipeline.data.text_stream import TextStream
from tests import processors
from tests.processors import CLS, SEP, ids

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == "system" %}{{ raise_exception("no system turn") }}{% endif %}
  {% generation %}{{ message.content }} on{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}mat{% endif %}"""
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 80, "chunk_length": 3}
RATE = 16000


def chat_processor(template):
    return Processor.load(
        processors.text_processor(Path("chat"), chat_template=template, bos_token={"content": "[CLS]"})
    )


def test_a_text_becomes_the_users_turn_unless_chat_is_off():
    processor = chat_processor(TEMPLATE)
    assert processor.encode_prompt("the cat") == [CLS, *ids("the cat on mat")]
    assert processor.encode_prompt("the cat", chat=False) == [CLS, *ids("the cat"), SEP]
    turns = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "{{ dog }}"}]
    assert processor.decode(processor.encode_prompt(turns)) == "cat on dog on mat"
    with pytest.raises(InputError, match="no system turn"):
        processor.encode_prompt([{"role": "system", "content": "cat"}])
    Path("chat/chat_template.jinja").write_text("\ufeffdog", encoding="utf-8")
    assert Processor.load(Path("chat")).encode_prompt("cat") == ids("dog")


@pytest.mark.parametrize(
    ("template", "problem"),
    [("{{ messages.append(1) }}", "unsafe"), ("{% for %}", "not valid Jinja"), (None, "no chat template")],
)
def test_a_template_that_cannot_be_used_is_an_input_error(template, problem):
    with pytest.raises(InputError, match=problem):
        chat_processor(template).encode_prompt("cat", chat=True)


def test_a_stream_holds_back_incomplete_characters_and_keeps_spaces():
    def decode(tokens):
        return bytes(token for token in tokens if token).decode(errors="replace").removeprefix(" ")

    stream = TextStream(decode)
    assert [stream.add(token) for token in b"a\0 \xc3\xa9 b\xc3"] == ["a", "", " ", "", "é", " ", "b", ""]
    assert stream.finish() == "\N{REPLACEMENT CHARACTER}"


def test_a_long_recording_is_divided_at_its_pauses_and_nothing_is_dropped():
    processor = Processor.load(processors.audio_processor(Path("audio"), **WHISPER))
    waveform = np.random.default_rng(0).uniform(-1, 1, 7 * RATE)
    for pause_s in (2.3, 4.7):
        waveform[int((pause_s - 0.15) * RATE) : int((pause_s + 0.15) * RATE)] = 0
    windows = list(processor.audio_windows(waveform))
    np.testing.assert_allclose([(w.start_s, w.end_s) for w in windows], [(0, 2.3), (2.3, 4.7), (4.7, 7)], atol=1e-3)
    assert {window.features.shape for window in windows} == {processor.features_shape} == {(80, 300)}
    assert [window.end_s for window in processor.audio_windows(waveform[: 3 * RATE], 2 * RATE)] == [1.5]
    with pytest.raises(InputError, match="not a waveform"):
        next(processor.audio_windows(np.zeros((2, RATE))))


def image_processor(**config):
    Path("preprocessor_config.json").write_text(json.dumps(config), encoding="utf-8")
    return Processor.load(Path())


def test_an_image_is_stretched_and_normalized_and_other_steps_are_refused():
    pixels = np.full((5, 9, 3), (255, 0, 255), np.uint8)
    np.testing.assert_allclose(
        image_processor(size=4).encode_image(pixels), np.ones((3, 4, 4)) * [[[1]], [[-1]], [[1]]]
    )
    with pytest.raises(InputError, match="do_center_crop"):
        image_processor(size=4, do_center_crop=True).encode_image(pixels)


@pytest.mark.torch
def test_spectrograms_images_and_conversations_equal_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    random = np.random.default_rng(0)
    waveform, pixels = random.uniform(-1, 1, RATE).astype(np.float32), random.integers(0, 256, (40, 90, 3), np.uint8)
    (extractor := transformers.WhisperFeatureExtractor()).save_pretrained("audio")
    (window,) = Processor.load(Path("audio")).audio_windows(waveform)
    np.testing.assert_allclose(window.features, extractor(waveform, sampling_rate=RATE).input_features[0], atol=1e-4)
    (resizer := transformers.ViTImageProcessor(size={"height": 32, "width": 48})).save_pretrained("image")
    encoded = Processor.load(Path("image")).encode_image(pixels)
    np.testing.assert_allclose(encoded, resizer(pixels).pixel_values[0], atol=2.1 / 255)  # one level of a pixel
    processor, turns = chat_processor(TEMPLATE), [{"role": "user", "content": "the cat"}]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="chat/tokenizer.json", bos_token="[CLS]")
    expected = tokenizer.apply_chat_template(turns, chat_template=TEMPLATE, add_generation_prompt=True)
    assert processor.encode_prompt(turns) == expected["input_ids"]
