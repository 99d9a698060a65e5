"""Engines are checked on text and audio, and `model.postprocess.pooling` makes an encoder's give embeddings."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import soundfile

from pipeline.core.signature.processing import Pooling, PrePostProcessing
from pipeline.graph.vision import host_processing, wrapping
from tests import support
from tests.processors import WORDS, audio_processor, ids, text_processor

HIDDEN = "g (float[n, t, 2] x, int64[n, t] attention_mask) => (float[n, t, 2] y) { y = Identity(x) }"
ENCODER = """
g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 16] last_hidden_state) {
    vectors = Gather(table, input_ids)
    mixed = MatMul(vectors, w)
    last_hidden_state = Tanh(mixed)
}"""
SPEECH = """
g (float[n, t] input_values) => (float[n, f, 16] last_hidden_state) {
    axes = Constant<value_ints=[1]>()
    channel = Unsqueeze(input_values, axes)
    frames = Conv<strides=[80]>(channel, w)
    last_hidden_state = Transpose<perm=[0, 2, 1]>(frames)
}"""
PROFILES = "model.profiles=[{input_ids:{min:1x4,opt:2x6,max:4x8},attention_mask:{min:1x4,opt:2x6,max:4x8}}]"


@pytest.fixture
def encoder(tmp_path):
    path = support.save(tmp_path / "encoder.onnx", ENCODER, table=(len(WORDS), 16), w=(16, 16))
    return f"model.onnx={path}", PROFILES, f"model.processor={text_processor(tmp_path / 'processor')}"


@pytest.mark.parametrize(
    ("method", "mask", "expected"),
    [
        ("mean", "attention_mask", [[2, 3], [9, 10], [0, 0]]),
        ("last", "attention_mask", [[3, 4], [10, 11], [0, 0]]),
        ("cls", None, [[1, 2], [np.nan, 7], [1, 1]]),
        ("mean", None, [[np.nan, 4], [np.nan, 9], [1, 1]]),
        ("last", None, [[np.nan, 6], [10, 11], [1, 1]]),
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_the_graph_and_the_reference_pool_only_what_the_mask_keeps(method, mask, expected, opset):
    tokens = np.array([[[1, 2], [3, 4], [np.nan, 6]], [[np.nan, 7], [8, 9], [10, 11]], [[1, 1]] * 3], np.float32)
    feeds = {"x": tokens, "attention_mask": np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]], np.int64)}
    pooling = Pooling("y", 2, method, mask, normalize=False)
    model = wrapping.wrap(support.graph(HIDDEN, opset=opset), PrePostProcessing(pooling=pooling), {})
    support.assert_valid(model)
    np.testing.assert_allclose(support.evaluate(model, **feeds)["embedding"], expected)
    np.testing.assert_allclose(host_processing.embeddings(tokens, pooling, feeds)["embedding"], expected)


@pytest.mark.parametrize("method", ["mean", "last"])
def test_sentences_verify_an_fp16_engine_that_pools_in_fp32(cli, tmp_path, encoder, method):
    data = tmp_path / "sentences.txt"
    data.write_text("the cat sat\ndog\nthe dog sat on the mat on the cat\n", encoding="utf-8")
    pooling = f"model.postprocess.pooling={method}", "model.postprocess.normalize=true"
    run = cli(*encoder, *pooling, "precision=fp16", f"verify.data={data}").ok()
    assert "truncated to 8 tokens" in run.notes
    assert run["parse"]["processor"]["folder"] == str(tmp_path / "processor")
    assert '"embeddings"' in (run.folder / "run.json").read_text(encoding="utf-8")
    built = ir.from_proto(onnx.load(run["build"]["onnx"]))
    assert [(value.name, value.dtype) for value in built.graph.outputs] == [("embedding", ir.DataType.FLOAT)]
    feeds = {"input_ids": np.array([ids("the cat dog dog")]), "attention_mask": np.array([[1, 1, 0, 0]])}
    (tokens,) = support.evaluate(ir.load(tmp_path / "encoder.onnx"), **feeds)["last_hidden_state"]
    expected = tokens[:2].mean(axis=0) if method == "mean" else tokens[1]
    (actual,) = support.evaluate(built, **feeds)["embedding"]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=2e-3)


def test_sentences_are_scored_against_their_labels(cli, tmp_path):
    text = """
    g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, 2] logits) {
        votes = Gather(table, input_ids)
        logits = ReduceMean<axes=[1], keepdims=0>(votes)
    }"""
    table = np.zeros((len(WORDS), 2), np.float32)
    table[ids("cat dog")] = 9 * np.eye(2)
    labels = np.random.default_rng(0).integers(0, 2, 40)
    rows = [f"{number},the {('cat', 'dog')[label]}" for number, label in enumerate(labels)]
    (tmp_path / "pets.csv").write_text("\n".join(["id,text", "", *rows]), encoding="utf-8")
    np.save(tmp_path / "labels.npy", labels)
    run = cli(
        f"model.onnx={support.save(tmp_path / 'pets.onnx', text, table=table)}",
        PROFILES,
        f"model.processor={text_processor(tmp_path / 'processor')}",
        f"verify.data={tmp_path / 'pets.csv'}",
        f"verify.labels={tmp_path / 'labels.npy'}",
        "precision=fp16",
    ).ok()
    assert run["verify"]["graph"]["scores"] == [{"name": "accuracy", "source": 1, "found": 1, "samples": 40}]


def test_a_folder_of_recordings_calibrates_and_verifies(cli, tmp_path):
    model, rng = support.save(tmp_path / "speech.onnx", SPEECH, w=(16, 1, 160)), np.random.default_rng(0)
    (tmp_path / "clips").mkdir()
    for number, length in enumerate((100, 900, 1500, 2000, 2500, 5000)):
        soundfile.write(tmp_path / "clips" / f"{number}.flac", rng.uniform(-0.5, 0.5, length), 16000)
    run = cli(
        f"model.onnx={model}",
        "model.profiles=[{input_values:{min:1x400,opt:2x1600,max:2x3200}}]",
        f"model.processor={audio_processor(tmp_path / 'processor')}",
        "precision=int8",
        f"calibration.data={tmp_path / 'clips'}",
    ).ok()
    assert "truncated to 0.2 s" in run.notes
    assert run["verify"]["coverage"]["total"] == 6


def test_pooling_is_refused_where_it_cannot_apply(cli, conv, encoder):
    cli(conv, "model.postprocess.pooling=mean").refused("[batch, tokens, width]", "'y' (1x8x8x8)")
    cli(*encoder, "model.postprocess.normalize=true").refused("add model.postprocess.pooling=mean")
    cli(*encoder, "model.postprocess.pooling=cls", "model.postprocess.top_k=2").refused("exclude each other")
