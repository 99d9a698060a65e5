"""The fixed-cache form of a decoder computes what its source does, and what has no such form is refused."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.core.errors import InputError
from pipeline.graph.edit import DT, Editor, expose
from pipeline.graph.execution import cpu
from pipeline.graph.files import load
from pipeline.graph.files.normalize import normalize
from pipeline.graph.generation import engine_form, profiles
from pipeline.graph.generation.fixed_cache import to_fixed_cache
from pipeline.graph.generation.growing_cache import GrowingCacheDecoder
from pipeline.graph.precision import mixed
from pipeline.graph.precision.simulate import simulation
from tests import decoders

MAX_LENGTH = 24


def loaded(models):
    """Returns the decoder, and the encoder or None."""
    encoder, decoder = models if isinstance(models, tuple) else (None, models)
    return tuple(model and normalize(ir.serde.deserialize_model(model)) for model in (decoder, encoder))


def in_fp16(model):
    narrowed, _ = loaded(model)
    for value in narrowed.graph.initializers.values():
        if value.dtype == DT.FLOAT:
            value.const_value = ir.tensor(np.asarray(value.const_value.numpy().clip(min=-3e4)))
    mixed.narrow(narrowed, DT.FLOAT16, {}, DT.FLOAT16)
    return ir.serde.serialize_model(narrowed)


def encoder_feeds(encoder, rng):
    """Returns an input for each of two rows, and the two as a padded batch."""
    if "input_features" in [value.name for value in encoder.graph.inputs]:
        features = rng.standard_normal((2, decoders.MEL_BINS, decoders.FRAMES), np.float32)
        return [{"input_features": row[None]} for row in features], {"input_features": features}
    batch = {"input_ids": rng.integers(0, decoders.VOCABULARY, (2, 12)), "attention_mask": np.arange(12) < [[9], [4]]}
    rows = [{name: array[row : row + 1, :length] for name, array in batch.items()} for row, length in enumerate((9, 4))]
    return rows, batch


SOURCES = {
    "llama": decoders.llama,
    "one shared head": lambda: decoders.llama(layers=1, cached_heads=1),
    "sliding window, no masks": lambda: decoders.llama(1, window=5, position_ids=False, attention_mask=False),
    "fp16": lambda: in_fp16(decoders.llama(layers=1)),
    "gpt2": lambda: decoders.gpt2(layers=1),
    "counted positions": lambda: decoders.gpt2(layers=1, counted=True),
    "bias by key": lambda: decoders.gpt2(layers=1, slopes=True),
    "attention operator": lambda: decoders.gpt2(layers=1, fused="Attention"),
    "onnxruntime's attention": lambda: decoders.gpt2(layers=1, fused="MultiHeadAttention"),
    "t5": decoders.t5,
    "merged whisper": decoders.whisper,
    "genai": decoders.genai,
    "genai, packed and sliding": lambda: decoders.genai(layers=1, packed=True, window=5, width="kv_cache_dim"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_rows_at_different_positions_get_the_sources_logits_up_to_the_end_of_a_dirty_cache(source):
    rng = np.random.default_rng(1)
    decoder, encoder = loaded(SOURCES[source]())
    fixed = to_fixed_cache(decoder, encoder, max_length=MAX_LENGTH)
    texts = rng.integers(0, decoders.VOCABULARY, (2, MAX_LENGTH))
    encoded, state = [None, None], {}
    if encoder:
        rows, batch = encoder_feeds(encoder, rng)
        with cpu.open_model(encoder) as before, cpu.open_model(fixed.encoder) as after:
            encoded, state = [before(row) for row in rows], after(batch)
    with cpu.open_model(decoder) as run:
        inputs = fixed.source_inputs
        expected = [GrowingCacheDecoder(inputs, run, encoded[row]).feed(texts[[row]])[0] for row in range(2)]
    for cache in fixed.layout.caches:
        state[cache.input] = rng.standard_normal((2, cache.heads, MAX_LENGTH, cache.width), np.float32)
    position = np.zeros(2, int)
    with cpu.open_model(fixed.decoder) as run:
        for counts in np.array([(8, 3), (2, 8), (1, 1), (8, 1), (4, 4), (1, 1)]):
            places = np.arange(counts.max())
            tokens = np.take_along_axis(texts, position[:, None] + places, axis=1) * (places < counts[:, None])
            outputs = run(state | {"input_ids": tokens, "position": position, "last_index": counts - 1})
            state |= {cache.input: outputs[cache.output] for cache in fixed.layout.caches}
            position = position + counts
            wanted = [logits[end - 1] for logits, end in zip(expected, position, strict=True)]
            np.testing.assert_allclose(outputs["logits"], wanted, atol=3e-2 if source == "fp16" else 2e-4)
    assert position.max() == MAX_LENGTH


@pytest.mark.parametrize("cached_heads", [2, 4])
def test_no_attention_has_a_single_query(cached_heads):
    decoder = to_fixed_cache(*loaded(decoders.llama(1, cached_heads)), max_length=8).decoder
    attention = next(node for node in decoder.graph if node.op_type == "Attention")
    step = {"input_ids": np.ones((1, 1)), "position": np.ones(1), "last_index": np.zeros(1)}
    with cpu.open_model(expose(decoder, [attention.inputs[0].name])) as run:
        caches = {value.name: np.zeros((1, *value.shape[1:])) for value in decoder.graph.inputs[3:]}
        [queries] = run(step | caches).values()
    assert queries.shape == (1, cached_heads, 2, decoders.WIDTH)


def test_each_matrix_is_stored_once_with_its_outputs_first():
    decoder = to_fixed_cache(*loaded(decoders.gpt2(layers=1)), max_length=8).decoder
    gemms = [node for node in decoder.graph if node.op_type == "Gemm"]
    assert [node.inputs[1].shape[0] // decoders.WIDTH for node in gemms] == [12, 4, 8, 4, 6]
    assert {node.op_type for node in gemms[-1].inputs[1].consumers()} == {"Gather", "Gemm"}


def with_sums(max_batch):
    """Returns an fp16 decoder before and after it is finished for TensorRT-RTX, and its layout."""
    fixed = to_fixed_cache(*loaded(decoders.llama(1)), max_length=8, max_batch=max_batch)
    mixed.narrow(fixed.decoder, DT.FLOAT16, {})
    made = profiles.decoder_profiles(fixed.layout, load.describe(fixed.decoder).inputs)
    engine_form.finish(summed := fixed.decoder.clone(), made, sums_in_steps=True)
    engine_form.finish(fixed.decoder, made)
    return fixed.decoder, summed, fixed.layout


def test_a_step_by_sums_and_a_prompt_by_products_equal_the_gemms_and_share_their_weights():
    plain, summed, layout = with_sums(max_batch=2)
    assert [node.op_type for node in summed.graph if node.op_type in ("Gemm", "Einsum")] == [*["Einsum"] * 4, "Gemm"]
    assert load.describe(summed).parameters == load.describe(plain).parameters
    assert sorted(node.name for node in simulation(summed).graph if node.op_type == "Gemm") == sorted(
        node.name for node in plain.graph if node.op_type == "Gemm"
    )
    with cpu.open_model(plain) as before, cpu.open_model(summed) as after:
        for tokens in (1, 3):
            feeds = {cache.input: np.ones((2, cache.heads, 8, cache.width)) for cache in layout.caches}
            feeds |= {"input_ids": np.arange(2 * tokens).reshape(2, -1), "position": np.array([0, 4])}
            feeds["last_index"] = np.full(2, tokens - 1)
            np.testing.assert_allclose(after(feeds)["logits"], before(feeds)["logits"], atol=2e-2)


def test_attention_that_tensorrt_has_no_kernel_for_is_written_out(monkeypatch):
    decoder = to_fixed_cache(*loaded(decoders.gpt2(layers=1, slopes=True)), max_length=8).decoder
    feeds = {value.name: np.ones((1, *value.shape[1:])) for value in decoder.graph.inputs[3:]}
    feeds |= {"input_ids": np.array([[3, 4]]), "position": np.array([2]), "last_index": np.array([0])}
    engine_form.finish(in_fp32 := decoder.clone(), ())
    with cpu.open_model(decoder) as fused, cpu.open_model(in_fp32) as plain:
        np.testing.assert_allclose(plain(feeds)["logits"], fused(feeds)["logits"], atol=1e-5)
    monkeypatch.setattr(decoders, "WIDTH", 4)
    monkeypatch.setattr(decoders, "HIDDEN", 4 * decoders.HEADS)
    narrow_heads = to_fixed_cache(*loaded(decoders.llama(1)), max_length=8).decoder
    assert "Attention" not in {node.op_type for node in (*in_fp32.graph, *narrow_heads.graph)}


def test_large_batches_keep_their_products():
    assert "Einsum" not in {node.op_type for node in with_sums(max_batch=16)[1].graph}


def test_shared_heads_are_cached_once_and_4_bit_weights_stay():
    assert {cache.heads for cache in to_fixed_cache(*loaded(decoders.llama(1)), max_length=8).layout.caches} == {2}
    fixed = to_fixed_cache(*loaded(decoders.genai(1)), max_length=8)
    assert {node.op_type for node in fixed.decoder.graph} & {"MatMul", "Gemm", "MatMulNBits"} == {"MatMulNBits"}


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", DT.FLOAT16), ("bf16", DT.BFLOAT16)])
def test_caches_and_the_encoders_results_take_the_decoders_type_with_no_cast(precision, dtype):
    fixed = to_fixed_cache(*loaded(decoders.t5()), max_length=8, precision=precision)
    assert fixed.layout.encoder_outputs == ("encoder_mask", "cross.0.key", "cross.0.value")
    mixed.narrow(fixed.decoder, dtype, {})
    engine_form.finish(decoder := fixed.decoder, ())
    engine_form.finish(encoder := fixed.encoder, ())
    held = [value for value in decoder.graph.inputs if value.name.startswith(("cache", "cross"))]
    assert len(held) == 4
    assert {value.dtype for value in (*held, *decoder.graph.outputs[1:], *encoder.graph.outputs[1:])} == {dtype}
    assert "Cast" not in {node.op_type for value in held for node in value.consumers()}
    assert {value.producer().op_type for value in decoder.graph.outputs[1:]} == {"TensorScatter"}


def test_a_cache_whose_update_is_kept_in_fp32_stays_fp32():
    decoder = to_fixed_cache(*loaded(decoders.llama(1)), max_length=8).decoder
    update = next(node for node in decoder.graph if node.op_type == "TensorScatter")
    mixed.narrow(decoder, DT.FLOAT16, {update: "too large"})
    engine_form.finish(decoder, ())
    updates = [node for node in decoder.graph if node.op_type == "TensorScatter"]
    assert [node.inputs[0].dtype for node in updates] == [DT.FLOAT, DT.FLOAT16]
    assert all(node.inputs[0].is_graph_input() and node.outputs[0].is_graph_output() for node in updates)


def test_the_profiles_hold_a_step_and_a_chunk_of_every_batch():
    fixed = to_fixed_cache(*loaded(decoders.t5()), max_length=8, max_batch=3, max_encoder_length=200)
    assert fixed.layout.encoder_lengths == (50, 200)
    made = profiles.decoder_profiles(fixed.layout, load.describe(fixed.decoder).inputs)
    for batch, tokens, length in np.array(np.meshgrid((1, 2, 3), (1, 8), (50, 200))).reshape(3, -1).T:
        assert any(
            one["input_ids"].holds((batch, tokens)) and one["encoder_mask"].holds((batch, length)) for one in made
        )


def inserted_after(op, index, new_op, *constants, **attributes):
    """Returns an edit that passes the result of a decoder's node through one more operator."""

    def edit(decoder):
        value, editor = [node for node in decoder.graph if node.op_type == op][index].outputs[0], Editor(decoder)
        operands = [editor.constant(np.asarray(constant), "operand") for constant in constants]
        new = editor.add(new_op, [value, *operands], value, name="inserted", **attributes)
        editor.replace(value, new, keep=new.producer())

    return edit


def with_further_input(decoder):
    decoder.graph.inputs.append(ir.val("past_length", DT.INT64, ir.Shape([1])))


def for_one_token(decoder):
    decoder.graph.inputs[0].shape = ir.Shape(["batch", 1])


@dataclasses.dataclass
class Refusal:
    message: str
    edit: object = None
    max_length: int = MAX_LENGTH


REFUSALS = {
    "capped scores": Refusal("Tanh 'inserted' changes attention scores", inserted_after("Mul", 2, "Tanh")),
    "no causal mask": Refusal("Softmax_0' lets a token attend to later", inserted_after("Where", 0, "Relu")),
    "bias by position": Refusal("not a function of the distance", inserted_after("Cast", 1, "Sqrt")),
    "reads its cache": Refusal("Tanh 'inserted' is not a Concat", inserted_after("Concat", 1, "Tanh")),
    "sums over tokens": Refusal("its logits differ", inserted_after("Relu", 0, "CumSum", 1)),
    "too long": Refusal("no position for token 65", max_length=decoders.POSITIONS + 1),
    "unknown input": Refusal("no value for the decoder's input 'past_length'", with_further_input),
    "one token": Refusal(r"'input_ids' is \[batch, 1\]", for_one_token),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_what_has_no_fixed_cache_form_is_refused_with_its_cause(case):
    refusal, (decoder, _) = REFUSALS[case], loaded(decoders.gpt2(layers=1, slopes=True))
    if refusal.edit:
        refusal.edit(decoder)
    with pytest.raises(InputError, match=refusal.message):
        to_fixed_cache(decoder, max_length=refusal.max_length)


def test_a_decoder_and_an_encoder_must_fit_each_other():
    (decoder, encoder), (alone, _) = loaded(decoders.t5()), loaded(decoders.gpt2(layers=1))
    with pytest.raises(InputError, match="has no encoder"):
        to_fixed_cache(decoder, max_length=8)
    with pytest.raises(InputError, match="takes nothing from the encoder"):
        to_fixed_cache(alone, encoder, max_length=8)


def test_an_audio_encoder_with_open_sizes_needs_a_shape():
    encoder, decoder = decoders.whisper()
    encoder.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("input_features", 1, ["n", "bins", "frames"]))
    with pytest.raises(InputError, match="generation needs one size"):
        to_fixed_cache(*loaded((encoder, decoder)), max_length=8)
    fixed = to_fixed_cache(*loaded((encoder, decoder)), max_length=8, encoder_shapes={"input_features": (1, 8, 20)})
    assert load.describe(fixed.encoder).outputs[0].shape == ("batch", decoders.HEADS, 10, decoders.WIDTH)
