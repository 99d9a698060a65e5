"""A node that is fused into an fp32 convolution must not read a tensor that may still be being written."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from pipeline.graph.faults.early_reads import joins_convolution_and_recent_tensor
from tests import support

QUANTIZED = "q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) k = DequantizeLinear(levels, step)"


def matches(body, kind="float", dtype=np.float32):
    text = f"g ({kind}[1,4,8,8] x) => ({kind}[1,4,8,8] y) {{ {body} }}"
    weights = {
        "w": np.ones((4, 4, 1, 1), dtype),
        "bias": np.ones((4, 1, 1), dtype),
        "step": np.float32(1),
        "levels": np.ones((4, 4, 1, 1), np.int8),
    }
    model = ir.from_proto(support.proto(text, **weights))
    ir.passes.common.ShapeInferencePass()(model)
    return [node.outputs[0].name for node in model.graph if joins_convolution_and_recent_tensor(node)]


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w) b = Conv(x, w) y = Add(a, b)",
        "a = Conv(x, w) b = Conv(a, w) y = Add(b, a)",
        "a = Conv(x, w) s = Add(a, bias) g = Sigmoid(s) b = MaxPool<kernel_shape=[1,1]>(x) y = Mul(b, g)",
        "a = ConvTranspose(x, w) y = Sum(x, x, a)",
        "p = MaxPool<kernel_shape=[1,1]>(x) a = Conv(x, w) b = Conv(a, w) s = Add(b, x) r = Relu(s) y = Add(r, p)",
    ],
    ids=["two branches", "its own input", "a gate", "transposed", "after a residual"],
)
def test_a_tensor_that_may_be_written_just_before_matches(body):
    assert matches(body) == ["y"]


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w) r = Relu(a) b = Conv(r, w) s = Add(b, x) c = Conv(s, w) d = Conv(c, w) y = Add(s, d)",
        "a = Conv(x, w) y = Add(a, bias)",
        "a = Conv(x, w) s = Sigmoid(a) y = Mul(a, s)",
        "a = Conv(x, w) p = GlobalAveragePool(a) e = Conv(p, w) g = Sigmoid(e) y = Mul(a, g)",
        f"{QUANTIZED} a = Conv(d, k) b = Conv(d, k) y = Add(a, b)",
    ],
    ids=["residual blocks", "a bias", "SiLU", "squeeze and excitation", "int8"],
)
def test_what_is_right_stays_fused(body):
    assert matches(body) == []


def test_fp16_stays_fused():
    assert matches("a = Conv(x, w) b = Conv(x, w) y = Add(a, b)", "float16", np.float16) == []


@pytest.mark.parametrize(
    ("sizes", "shapes"),
    [("64", ()), ("h,16", ("shapes={x:{min:1x32x4x16,opt:2x32x8x16,max:2x32x16x16}}",)), ("4,8,8", ())],
)
def test_tensorrt_gives_the_safe_form_a_kernel_of_its_own(cli, sizes, shapes):
    text = f"""g (float[n,32,{sizes}] x) => (float[n,32,{sizes}] y) {{
        a = Conv(x, w) r = Relu(a) b = Conv(r, w) c = Conv(x, v) s = Add(b, c) t = Relu(s) y = Conv(t, w) }}"""
    weights = dict.fromkeys("wv", (32, 32, *(1 for _ in sizes.split(","))))
    job = (f"model.onnx={support.save(Path('m.onnx'), text, **weights)}", "stages=[build]", *shapes)

    def has_add_kernel(*overrides):
        plan = Path(cli(*job, *overrides).ok()["build"]["engine"]).read_bytes()
        return bool(re.search(rb"__myl_[A-Za-z]*Add", plan))

    assert has_add_kernel() and not has_add_kernel("lowering.assume_fixed=[early_residual]")
