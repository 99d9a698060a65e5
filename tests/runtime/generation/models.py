"""The tiny models of `tests.decoders`, as the source runs them and in their fixed-cache form on onnxruntime."""

import functools

import numpy as np
import onnx_ir as ir
import onnxruntime
from msgspec.structs import replace

from pipeline.graph.files import load, normalize
from pipeline.graph.generation import fixed_cache, token_choice
from pipeline.graph.generation.growing_cache import GrowingCacheDecoder
from pipeline.runtime.generation.cpu_runner import CpuStepRunner
from tests import decoders

MAX_LENGTH = 40
FEATURES = np.random.default_rng(0).standard_normal((3, decoders.MEL_BINS, decoders.FRAMES), np.float32)


def on_cpu(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, dict(feeds)), strict=True))


def protos(name):
    return decoders.llama(layers=1) if name == "llama" else getattr(decoders, name)()


@functools.cache
def source(name):
    """Returns each graph with a function that runs it, the decoder last."""
    graphs = [protos(name)] if name == "llama" else protos(name)
    models = [normalize.normalize(ir.from_proto(proto)) for proto in graphs]
    return [(model, on_cpu(model)) for model in models]


def source_logits(name, tokens, encoder_inputs=None):
    """Returns the source's logits after each token, from one call with no cache."""
    *encoder, (model, run) = source(name)
    encoded = encoder[0][1](encoder_inputs) if encoder else {}
    return GrowingCacheDecoder(load.describe(model).inputs, run, encoded).feed(np.array([tokens]))[0]


def greedy(name, prompt, count, encoder_inputs=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(source_logits(name, tokens, encoder_inputs)[-1].argmax()))
    return tokens[len(prompt) :]


def text_inputs(ids):
    return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}


@functools.cache
def sampler():
    return on_cpu(token_choice.sampler_model(decoders.VOCABULARY))


@functools.cache
def _fixed(name):
    models = [model for model, _ in reversed(source(name))]
    fixed = fixed_cache.to_fixed_cache(*models, max_length=MAX_LENGTH, max_batch=4, max_encoder_length=48)
    token_choice.add_greedy_choice(fixed.decoder, fixed.layout)
    return fixed.layout, on_cpu(fixed.decoder), fixed.encoder and on_cpu(fixed.encoder)


def cpu_runner(name):
    """Returns a runner whose prompts go in chunks of 8, so that a short cache holds several."""
    layout, decoder, encoder = _fixed(name)
    return CpuStepRunner(replace(layout, chunk_size=8), decoder, encoder, sampler())
