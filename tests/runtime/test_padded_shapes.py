"""Text of any length runs at a few prepared shapes, if padding was seen to change no result."""

import numpy as np
import onnxruntime as ort
import pytest

import pipeline
from pipeline.core.signature.token_padding import padded_batch, padded_lengths
from tests import support

ENCODER = """
g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 8] tokens, float[n, 8] total) {{
    vectors = Gather(table, input_ids)
    tokens = Tanh(vectors)
    one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()
    mask = Cast<to=1>(attention_mask)
    column = Unsqueeze(mask, two)
    masked = Mul(tokens, column)
    {total}
}}"""
MASKED_SUM = "total = ReduceSum<keepdims=0>(masked, one)"
SPAN = "{min:1x1,opt:2x24,max:6x100}"


def build(tmp_path, total=MASKED_SUM):
    path = support.save(tmp_path / "m.onnx", ENCODER.format(total=total), table=(50, 8))
    profiles = f"model.profiles=[{{input_ids:{SPAN},attention_mask:{SPAN}}}]"
    run = pipeline.run(f"model.onnx={path}", profiles, "precision=fp32", "stages=[build]")
    assert run.exit_code == 0, run.record["error"]
    return run, ort.InferenceSession(path)


def sentences(batch, length):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {"input_ids": rng.integers(0, 50, mask.shape), "attention_mask": mask.astype(np.int64)}


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "double":
        request.getfixturevalue("driver_double")


def count_contexts(engine, monkeypatch):
    made, create = [], engine.session.create_context
    monkeypatch.setattr(engine.session, "create_context", lambda **options: made.append(1) or create(**options))
    return made


def test_new_lengths_make_no_context_and_give_the_unpadded_results(tmp_path, device, monkeypatch):
    run, source = build(tmp_path)
    axes = {"tokens": ["batch", "length", "other"], "total": ["batch", "other"]}
    assert {name: list(each) for name, each in run.record["stages"]["parse"]["padding"]["outputs"].items()} == axes
    with pipeline.open_engine(run.folder) as engine:
        made = count_contexts(engine, monkeypatch)
        engine(sentences(1, 5))
        assert len(made) == 1
        engine(sentences(3, 9))
        made.clear()
        batches = [sentences(batch, length) for batch in (1, 3, 4) for length in (1, 17, 24, 65, 100)]
        results = [engine(feeds) for feeds in batches]
        assert not made
        for feeds, outputs in zip(batches * 2, [*results, *engine.stream(batches, streams=2)], strict=True):
            for name, expected in zip(axes, source.run(None, feeds), strict=True):
                assert outputs[name].shape == expected.shape and outputs[name].flags.c_contiguous
                np.testing.assert_allclose(outputs[name], expected, atol=1e-3)
        with pytest.raises(pipeline.InputError, match="1x101"):
            engine(sentences(1, 101))


def test_padding_can_be_turned_off(tmp_path, driver_double, monkeypatch):
    with pipeline.open_engine(build(tmp_path)[0].folder, pad_tokens=False) as engine:
        made = count_contexts(engine, monkeypatch)
        for length in (5, 6, 7):
            engine(sentences(1, length))
        assert len(made) == 3


@pytest.mark.parametrize(
    "total",
    [
        "total = ReduceMean<keepdims=0, axes=[1]>(masked)",  # divides by the padded length
        "sums = ReduceSum<keepdims=0>(masked, one) total = Softmax<axis=0>(sums)",  # mixes the sentences
    ],
)
def test_a_model_that_padding_would_change_is_not_padded(tmp_path, total):
    assert "padding" not in build(tmp_path, total)[0].record["stages"]["parse"]


def test_the_sizes_are_few_and_lie_within_the_profile():
    assert [padded_batch(batch, usual=6, largest=20) for batch in (1, 3, 5, 7, 17)] == [1, 4, 6, 8, 20]
    assert padded_lengths(1, shortest=2, usual=128, longest=512) == [64, 128, 256, 512]
    assert padded_lengths(64, shortest=20, usual=50, longest=200) == [32, 50, 64, 96, 128, 192, 200]
