"""Text and audio become a model's inputs through its processor."""

import shutil

import numpy as np
import pytest
import soundfile

from pipeline.cache.entries import Store
from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange
from pipeline.data import batching, data_files, input_cases
from pipeline.data.processor import Processor
from pipeline.data.sample_encoder import SampleEncoder
from pipeline.data.text_files import read_texts
from pipeline.sources import processor_source
from tests.processors import CLS, PAD, SEP, audio_processor, ids, text_processor

TOKENS = [TensorInfo(name, "int64", ("n", "t")) for name in ("input_ids", "attention_mask", "token_type_ids")]
WAVEFORM = [TensorInfo("input_values", "float32", ("n", "t"))]


@pytest.fixture
def processor(tmp_path):
    return Processor.load(text_processor(tmp_path / "processor"))


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def drawn(path, processor, inputs=TOKENS, lengths=(1, 4, 8), batch=2):
    """Returns the first batch that verification would draw, with its rows in the data's order, and the warnings."""
    profile = {tensor.name: ShapeRange(*((batch, length) for length in lengths)) for tensor in inputs}
    warnings = []
    reader = batching.DataLoader(
        data_files.find(path),
        inputs,
        shapes.corner(profile, "opt"),
        PreprocessSettings(),
        warnings.append,
        processor=processor,
        profiles=[profile],
    )
    case = input_cases.drawn_cases(reader, [profile], input_cases.SamplingPlan(1))[0]
    order = sorted(range(case.fresh), key=lambda row: (case.origins[row].file, case.origins[row].row))
    return {name: array[order] for name, array in case.feeds.items()}, warnings


def tone(path, seconds=0.5, rate=16000, channels=(1.0,)):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.outer(wave, channels), rate)
    return path


def test_a_pair_has_special_tokens_and_types_but_not_the_files_own_padding(processor):
    arrays = processor.encode_text("the cat", "sat")
    assert arrays["input_ids"].tolist() == [[CLS, *ids("the cat"), SEP, *ids("sat"), SEP]]
    assert arrays["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]
    assert processor.tokenizer.decode(arrays["input_ids"][0]) == "the cat sat"


def test_the_models_own_limit_truncates_the_longer_text_and_keeps_the_last_token(tmp_path):
    processor = Processor.load(text_processor(tmp_path, model_max_length=6))
    arrays = processor.encode_text("cat", "the dog sat on the mat", max_length=100)
    assert arrays["input_ids"].tolist() == [[CLS, *ids("cat"), SEP, *ids("the dog"), SEP]]


def test_the_digest_follows_the_processors_files_alone(processor):
    before = processor_source.identity(str(processor.folder))
    (processor.folder / "model.safetensors").write_bytes(b"weights")
    assert processor_source.identity(str(processor.folder)) == before
    written(processor.folder / "config.json", '{"id2label": {"1": "good", "0": "bad"}, "architectures": ["Tiny"]}')
    assert processor_source.identity(str(processor.folder)) != before
    changed = Processor.load(processor.folder)
    assert (changed.class_names, changed.architecture) == ({0: "bad", 1: "good"}, "Tiny")


def test_only_a_hub_repositorys_small_files_are_downloaded_and_only_once(tmp_path, processor, monkeypatch):
    names, downloads = ["model.safetensors", "tokenizer.json", "tokenizer_config.json"], []

    def download(repository, name, revision, local_dir):
        downloads.append((repository, revision, name))
        local_dir.mkdir(exist_ok=True)
        shutil.copy(processor.folder / name, local_dir)

    monkeypatch.setattr("pipeline.sources.hub_client.list_files", lambda repository: names)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for _ in range(2):
        assert processor_source.fetch("hf://owner/tiny@v1", Store(tmp_path / "store"), lambda *_: None) == processor
    assert downloads == [("owner/tiny", "v1", name) for name in names[1:]]


def test_a_hub_name_without_its_scheme_gets_the_right_setting():
    with pytest.raises(InputError, match=r"model\.processor=hf://owner/tiny-bert"):
        processor_source.identity("owner/tiny-bert")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.TXT", "the cat\r\n\r\na café, too\r\n", [("the cat", None, 1), ("a café, too", None, 3)]),
        ("a.txt", "a\tb\nc\td", [("a", "b", 1), ("c", "d", 2)]),
        ("a.csv", 'id,Text\r\n1,"a,\r\nb"\r\n2,c\r\n', [("a,\nb", None, 2), ("c", None, 4)]),
        ("a.csv", "context;question\na, b;c\n", [("c", "a, b", 2)]),
        ("a.csv", '"a, b"\nc\n', [("a, b", None, 1), ("c", None, 2)]),
        ("a.csv", '"a; b"\n"c, d"\ne; f\n', [("a; b", None, 1), ("c, d", None, 2), ("e; f", None, 3)]),
        ("a.tsv", 'sentence\tlabel\n"a" b\t1\n', [('"a" b', None, 2)]),
        ("a.jsonl", '{"id": "x", "query": "a", "passage": "b"}\n', [("a", "b", 1)]),
        ("a.jsonl", '{"review": "a", "stars": 5}\n', [("a", None, 1)]),
        ("a.jsonl", '"a"\n\n["b", "c"]\n', [("a", None, 1), ("b", "c", 3)]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_texts_are_read_as_people_save_them(tmp_path, name, content, expected, encoding):
    assert read_texts(written(tmp_path / name, content, encoding)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "holds no text"),
        ("a.txt", "a\tb\nc\nd\te\n", "line 2 .* is not a pair"),
        ("a.csv", "id,body\n1,a\n", "line 1 .* names no column of text: it has 'id', 'body'"),
        ("a.csv", "text,label\na,1\nb, c,0\n", "line 3 .* has 3 columns"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3 .* is not valid CSV"),
        ("a.jsonl", '{"text": "a"}\n\n{"txt": "b"}\n', "line 3 .* no text under the key 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 .* not valid JSON"),
        ("a.jsonl", '{"id": "a", "body": "b"}\n', r"line 1 .* none of its keys \(id, body\)"),
        ("a.jsonl", '\n{"input_ids": [0.5], "attention_mask": [1], "token_type_ids": [0]}', "line 2 .* holds float"),
    ],
)
def test_data_that_does_not_fit_names_its_line(tmp_path, processor, name, content, message):
    with pytest.raises(InputError, match=message):
        drawn(written(tmp_path / name, content), processor)


def test_a_batch_is_padded_with_the_pad_token_up_to_the_profiles_min(tmp_path, processor):
    feeds, warnings = drawn(written(tmp_path / "a.txt", "cat\nthe dog\n"), processor, lengths=(5, 6, 8))
    assert feeds["input_ids"].tolist() == [[CLS, *ids("cat"), SEP, PAD, PAD], [CLS, *ids("the dog"), SEP, PAD]]
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
    assert not feeds["token_type_ids"].any()
    assert not warnings


def test_text_is_fitted_to_a_fixed_length_and_truncation_is_said(tmp_path, processor):
    inputs = [TensorInfo("tokens", "int32", ("n", 4))]
    data = written(tmp_path / "a.jsonl", '{"text": "cat"}\n{"text": "the dog sat on the mat"}\n')
    feeds, warnings = drawn(data, processor, inputs, lengths=(4, 4, 4))
    assert feeds["tokens"].tolist() == [[CLS, *ids("cat"), SEP, PAD], [CLS, *ids("the dog"), SEP]]
    assert feeds["tokens"].dtype == np.int32
    assert "truncated to 4 tokens" in warnings[0]


def test_a_decoders_prompt_gets_positions_and_an_empty_cache(processor):
    inputs = [TensorInfo(name, "int64", ("n", "t")) for name in ("input_ids", "attention_mask", "position_ids")]
    inputs.append(TensorInfo("past_key_values.0.key", "float32", ("n", 2, "past", 4)))
    feeds = SampleEncoder(processor, inputs, {"past_key_values.0.key": (1, 2, 5, 4)}).text("the cat").feeds
    assert feeds["position_ids"].tolist() == [[0, 1, 2, 3]]
    assert feeds["past_key_values.0.key"].shape == (1, 2, 0, 4)


def test_whispers_encoder_gets_a_spectrogram_of_its_fixed_length(tmp_path):
    folder = audio_processor(tmp_path / "processor", feature_extractor_type="WhisperFeatureExtractor", chunk_length=1)
    encoder = SampleEncoder(Processor.load(folder), [TensorInfo("mel", "float32", ("n", 80, 100))], {})
    short, long = (encoder.audio(tone(tmp_path / "a.wav", seconds)) for seconds in (0.5, 2))
    assert (short.truncated_to, long.truncated_to) == (None, "1 s")
    assert short.feeds["mel"][0, :, 25].argmax() == 11  # the band around 440 Hz
    assert np.ptp(short.feeds["mel"][0, :, 55:]) == 0


def test_another_models_tokenizer_is_refused(tmp_path, processor):
    inputs = [TensorInfo("input_ids", "int64", ("n", "t"), domain="index", limit=ids("cat")[0] + 1)]
    with pytest.raises(InputError, match=r"line 2 .* whose table has"):
        drawn(written(tmp_path / "a.txt", "the cat\nthe mat\n"), processor, inputs)


def test_text_and_audio_need_a_processor_of_their_kind(tmp_path, processor):
    text, sound = written(tmp_path / "a.jsonl", '{"text": "cat"}'), tone(tmp_path / "a.wav")
    for data in (text, written(tmp_path / "a.txt", "cat"), sound):
        with pytest.raises(InputError, match=r"set model\.processor"):
            drawn(data, None)
    with pytest.raises(InputError, match="cannot read audio"):
        drawn(sound, processor, WAVEFORM)
    with pytest.raises(InputError, match="makes int64 1x3 from line 1"):
        drawn(text, processor, WAVEFORM)


def test_a_folder_holds_one_kind_of_data_and_never_text(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name in ("README.txt", "labels.csv"):
        (folder / name).touch()
    with pytest.raises(InputError, match="only from a file that is named"):
        data_files.find(folder)
    for name in ("cover.jpg", "a.wav"):
        (folder / name).touch()
    assert data_files.find(folder).names == ["cover.jpg"]
    for name in ("b.FLAC", "c.mp3"):
        (folder / name).touch()
    listing = data_files.find(folder)
    assert (listing.names, listing.unsupported) == (["a.wav", "b.FLAC"], ["c.mp3"])


def test_audio_becomes_mono_at_the_processors_rate(tmp_path):
    processor = Processor.load(audio_processor(tmp_path / "processor", do_normalize=False))
    (values,) = processor.feature_extractor.encode(tone(tmp_path / "a.flac", rate=44100, channels=(1, 0)), None)[0][
        "input_values"
    ]
    expected = 0.25 * np.sin(2 * np.pi * 440 * np.arange(8000) / 16000)
    np.testing.assert_allclose(values[200:-200], expected[200:-200], atol=1e-3)


def test_recordings_are_truncated_then_normalized_then_padded(tmp_path):
    processor = Processor.load(audio_processor(tmp_path / "processor"))
    tone(tmp_path / "clips" / "a.wav", seconds=0.25)
    tone(tmp_path / "clips" / "b.wav", seconds=3)
    (tmp_path / "clips" / "c.wav").write_bytes(b"damaged")
    feeds, warnings = drawn(tmp_path / "clips", processor, WAVEFORM, lengths=(400, 8000, 16000), batch=3)
    short, long = feeds["input_values"]
    assert (len(long), short[4000:].any()) == (16000, False)
    assert [short[:4000].std(), long.std()] == pytest.approx([1, 1], abs=1e-4)
    assert any("truncated to 1 s" in warning for warning in warnings)
    assert any("c.wav' cannot be read as audio" in warning for warning in warnings)


def test_unknown_features_are_refused(tmp_path):
    processor = Processor.load(audio_processor(tmp_path, feature_extractor_type="ASTFeatureExtractor"))
    with pytest.raises(InputError, match="ASTFeatureExtractor"):
        processor.feature_extractor.encode(tone(tmp_path / "a.wav"), None)


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"])
def test_audio_features_are_those_of_transformers(tmp_path, kind):
    extractor = getattr(pytest.importorskip("transformers"), kind)()
    written(tmp_path / "preprocessor_config.json", extractor.to_json_string())
    wave = np.random.default_rng(0).uniform(-0.3, 0.5, 12345).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", wave, 16000, subtype="FLOAT")
    actual = Processor.load(tmp_path).feature_extractor.encode(tmp_path / "a.wav", None)[0]
    for name, expected in extractor(wave, sampling_rate=16000, return_attention_mask=True, return_tensors="np").items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-4)
