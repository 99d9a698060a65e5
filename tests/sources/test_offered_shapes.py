"""The shapes that an error offers work when they are pasted."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import reported_cases, support

MODELS = {
    "channels_of_a_conv": (
        "g (float[n, features, frames] x) => (float[n, 4, t] y) { y = Conv(x, w) }",
        {"w": (4, 80, 3)},
        [1, 80, 8],
    ),
    "a_table_of_positions_behind_a_stride": (
        """g (float[?, ?, ?] x) => (float[?, 150, 4] y) {
            c = Conv<strides=[2], pads=[1, 1]>(x, w)  t = Transpose<perm=[0, 2, 1]>(c)  y = Add(t, positions) }""",
        {"w": (4, 80, 3), "positions": (150, 4)},
        [1, 80, 300],
    ),
    "a_head_that_fits_one_image_size": (
        """g (float[n, c, h, w] x) => (float[n, 2] y) {
            p = Conv<strides=[32, 32]>(x, k)  f = Flatten(p)  y = MatMul(f, head) }""",
        {"k": (1, 3, 32, 32), "head": (49, 2)},
        [1, 3, 224, 224],
    ),
}


def offer(cli, model):
    refusal = cli(model).refused("no optimization profile")
    return shlex.split(re.search(r"add (.*) with your own", refusal.err)[1])[0]


@pytest.mark.parametrize("name", MODELS)
def test_offered_sizes_fit_the_weights(cli, name):
    text, weights, shape = MODELS[name]
    model = f"model.onnx={support.save(Path('m.onnx'), text, **weights)}"
    run = cli(model, offer(cli, model)).ok()
    assert run["build"]["profiles"][0]["x"]["opt"] == shape


def test_a_decoders_mask_is_offered_as_long_as_its_cache_and_its_tokens(cli):
    decoder = reported_cases.genai_decoder()
    for cache in decoder.graph.input[2:]:  # as onnxruntime-genai declares it
        cache.type.tensor_type.shape.dim[3].dim_param = "head"
    onnx.save(decoder, "m.onnx")
    paste = offer(cli, "model.onnx=m.onnx")
    assert "tokens:8,total:'past + tokens',past:16,head:16" in paste
    assert cli("model.onnx=m.onnx", paste).ok()["verify"]["graph"]["status"] == "passed"


def test_no_sizes_are_offered_where_none_were_seen_to_work(cli):
    text = "g (float[1, length] x) => (float[7, 11] y) { y = Reshape(x, s) }"
    assert offer(cli, f"model.onnx={support.save(Path('m.onnx'), text, s=np.array([7, 11]))}") == "shapes=x:SHAPE"
