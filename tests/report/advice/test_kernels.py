"""Traced kernels: their nodes, their limits, and what their names tell."""

import pytest

from pipeline.core.record.kernels import Kernel, KernelProfile
from pipeline.report.advice import layers, rules
from pipeline.trt.trtexec.observed import LayerInfo, LoggedDevice
from tests.report.advice.test_rules import A100, evidence, node

H100 = LoggedDevice("H100", "9.0", 132, 1980, 2619, 5120)
RTX_5090 = LoggedDevice("GeForce RTX 5090", "12.0", 170, 2407, 14001, 512)
OLD_CONV = "cudnn_generated_fort_native_sm80_convFwd_pointwise_knob_21_128x128x32_4_1_0"
NEW_CONV = OLD_CONV.replace("sm80", "sm90")


def kernel(name, ms, layer=None, share_ms=None, blocks=1000):
    return Kernel(name, 0, ms, share_ms or ms, 0, blocks, layer)


def traced(*kernels, gpu=H100, compute_ms=None, cuda_graph=True, **facts):
    busy_ms = sum(item.share_ms for item in kernels)
    trace = KernelProfile(1, 11, cuda_graph, busy_ms, kernels)
    found = evidence(gpu=gpu, trace=trace, times_ms={"compute": compute_ms or busy_ms}, precision="fp16", **facts)
    layers.join(found)
    return found


@pytest.mark.parametrize(
    ("name", "gpu", "tensor_cores", "fallback"),
    [
        (OLD_CONV, H100, True, "sm80"),
        (NEW_CONV, H100, True, None),
        (OLD_CONV, A100, True, None),
        (OLD_CONV, RTX_5090, True, None),
        ("sm75_xmma_fprop_implicit_gemm_f16f16_f16f16_f16_tensor16x8x8", A100, True, "sm75"),
        ("trt_volta_h884cudnn_256x64_ldg8_relu_exp_small_nhwc_tn_v1", H100, True, "sm70"),
        ("cudnn_generated_convFwd_pointwise_fort_ffma_grouped_sm50_kernel0_0", H100, False, None),
        ("cudnn_generated_resampleFwd_cutlass_sm80_knob_34", H100, False, None),
        ("a_plugins_kernel", H100, None, None),
    ],
)
def test_a_fallback_is_a_product_for_slower_tensor_cores(name, gpu, tensor_cores, fallback):
    (layer,) = traced(kernel(name, 1), gpu=gpu).layers
    assert (layer.tensor_cores, layer.fallback) == (tensor_cores, fallback)


def test_overlapping_kernels_share_the_time_and_are_held_to_their_own():
    flops = int(132 * 1980e6 * 4096 / 1000 / 2)  # half a millisecond's worth
    found = traced(
        *(kernel(NEW_CONV, 2, name, share_ms=1) for name in "ab"),
        nodes=[node(name, flops=flops) for name in "ab"],
        layer_info={name: LayerInfo(nodes=(name,)) for name in "ab"},
        layer_ms={"a": 9, "b": 3},
    )
    assert [(layer.ms, layer.of_compute) for layer in found.layers] == [(1, pytest.approx(0.25))] * 2
    assert layers.overview(found).roofline_share == pytest.approx(0.5)


def test_a_node_counts_once_and_in_its_product_not_in_what_pads_its_input():
    info = {"pad": LayerInfo("kgen", nodes=("conv",)), "product": LayerInfo("correlation", nodes=("conv",))}
    kernels = (
        kernel("__myl_Conc_0x1", 3, "pad"),
        kernel("memset", 2, "product", blocks=0),
        kernel(NEW_CONV, 0.5, "product"),
    )
    found = traced(*kernels, nodes=[node("conv")], layer_info=info)
    assert [(layer.flops, layer.ms, layer.kernels[0].name) for layer in found.layers] == [
        (0, 3, "__myl_Conc_0x1"),
        (100, 2.5, NEW_CONV),
    ]


@pytest.mark.parametrize(
    ("busy_ms", "compute_ms", "cuda_graph", "adds_up"),
    [(1, 1.05, True, True), (0.004, 0.012, True, True), (1, 2, True, False), (1, 2, False, True), (2, 1, False, False)],
)
def test_a_trace_must_add_up_too(busy_ms, compute_ms, cuda_graph, adds_up):
    found = traced(kernel(OLD_CONV, busy_ms), compute_ms=compute_ms, cuda_graph=cuda_graph)
    assert [item.rule for item in rules.advise(found) if item.rule != "gpu_full"] == [
        "fallback_kernels" if adds_up else "profile_off"
    ]


@pytest.mark.parametrize(
    ("op", "channels", "rewrite"),
    [("Conv", (3, 64), "space_to_depth"), ("Conv", (58, 58), "pad_channels"), ("MatMul", (768, 50257), "pad_products")],
)
def test_a_fallback_names_the_rewrite_that_avoids_it_unless_tuning_has_tried(op, channels, rewrite):
    for tuned in (False, True):
        facts = {"nodes": [node("n", op, channels=channels)], "layer_info": {"l": LayerInfo(nodes=("n",))}}
        found = rules.advise(traced(kernel(OLD_CONV, 0.05, "l"), tuned=tuned, **facts))
        assert [(item.rule, rewrite in item.action) for item in found] == [("fallback_kernels", not tuned)]
