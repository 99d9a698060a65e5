"""A large offset that all logits share is computed apart, so that fp16 keeps the differences between them."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from pipeline.graph.execution import cpu
from pipeline.graph.files.normalize import load_normalized
from pipeline.graph.generation import fixed_cache, output_layer
from pipeline.graph.precision import hazards, mixed
from pipeline.graph.precision.simulate import simulation
from pipeline.runtime.generation.cpu_runner import CpuStepRunner
from tests import decoders


def fixed_gpt2(*, offset):
    """Returns a decoder with a tied embedding, whose last normalization shifts every logit by about `offset`."""
    source = load_normalized(decoders.save(Path(), decoders.gpt2(layers=1))["decoder"])
    fixed = fixed_cache.to_fixed_cache(source, max_length=8)
    head = [node for node in fixed.decoder.graph if node.op_type == "Gemm"][-1]
    table = head.inputs[1]
    bias = [node for node in fixed.decoder.graph if node.op_type == "LayerNormalization"][-1].inputs[2]
    weights, shift = table.const_value.numpy().copy(), bias.const_value.numpy().copy()
    weights[:, 0], shift[0] = 1, offset
    table.const_value, bias.const_value = ir.tensor(weights, name=table.name), ir.tensor(shift, name=bias.name)
    assert len(table.consumers()) == 2
    return fixed


def centred_logits(fixed, *, fp16):
    model = fixed.decoder.clone()
    if fp16:
        mixed.narrow(model, ir.DataType.FLOAT16, hazards.marked(model))
    with cpu.open_model(simulation(model)) as run:
        runner = CpuStepRunner(fixed.layout, lambda feeds: run(feeds) | {"next_token": 0, "next_position": 0})
        runner.start(1, {})
        runner.feed(np.array([[5, 9, 3]]), np.array([0]), np.array([2]))
    logits = runner.read_logits()
    return logits.mean(), logits - logits.mean()


def test_a_large_offset_is_separated_exactly_and_fp16_then_errs_far_less():
    fixed = fixed_gpt2(offset=-200)
    (mean, expected), (_, before) = (centred_logits(fixed, fp16=fp16) for fp16 in (False, True))
    assert output_layer.separate_offset(fixed.decoder, fixed.layout)
    (new_mean, exact), (_, after) = (centred_logits(fixed, fp16=fp16) for fp16 in (False, True))
    assert new_mean == pytest.approx(mean, abs=1e-3)
    np.testing.assert_allclose(exact, expected, atol=1e-3)
    assert (after - expected).std() < (before - expected).std() / 3


def test_a_decoder_with_no_such_offset_is_left_alone():
    fixed = fixed_gpt2(offset=0)
    assert not output_layer.separate_offset(fixed.decoder, fixed.layout)
