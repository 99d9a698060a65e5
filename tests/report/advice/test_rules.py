"""Each rule fires on one piece of evidence, and stays silent on a near miss."""

import re

import pytest

from pipeline.core.record.benchmark import Clocks, CurvePoint
from pipeline.core.record.kernels import Kernel
from pipeline.core.signature.info import TensorInfo
from pipeline.core.units import GIB
from pipeline.report.advice import layers
from pipeline.report.advice.evidence import Evidence
from pipeline.report.advice.rules import RULES, advise
from pipeline.trt.roofline import peaks
from pipeline.trt.roofline.engine_layers import EngineLayer, GraphNode
from pipeline.trt.trtexec.observed import LayerInfo, LoggedDevice

A100 = LoggedDevice("A100", "8.0", multiprocessors=108, clock_mhz=1410, memory_clock_mhz=1215, bus_width_bits=5120)
P6000 = LoggedDevice("Quadro P6000", "6.1")


def evidence(said=(), **facts):
    found = Evidence(**facts)
    for line in said:
        found.count_message(line)
    return found


def curve(*rates):
    return [CurvePoint(2**n, 1000 * 2**n / rate, rate, profile=n) for n, rate in enumerate(rates)]


def node(name, op="Conv", reads=("x",), **facts):
    plain = {"precision": "fp16", "flops": 100, "weight_bytes": 0, "channels": (8, 8), "writes": {f"{name}_out": 1000}}
    return GraphNode(name, op, reads=dict.fromkeys(reads, 1000), **plain | facts)


def beside_a_conv(ms, **facts):
    return [EngineLayer("conv", 1.0, precision="fp16", flops=1), EngineLayer("other", ms, **facts)]


def linked(loaded):
    return [f"[W] [TRT] TensorRT was linked against cuDNN 8.2.1 but loaded cuDNN {loaded}"]


SLOW = {"precision": "fp16", "build_s": 900, "tensorrt": "8.2.3"}
WORKSPACE = ["Some tactics do not have sufficient workspace memory to run."]
# For each rule: what both share, what makes it fire, and what must not.
CASES = {
    "gpu_full": ({}, {"batch_curve": curve(100, 190, 200)}, {"batch_curve": curve(100, 190, 350)}),
    "batching_helps": ({"batch": 1}, {"batch_curve": curve(100, 190)}, {"batch_curve": curve(100, 105)}),
    "slow_range": (
        {"batch_curve": curve(100, 80, 200)},
        {"ranged_profiles": [1]},
        {"ranged_profiles": [2]},
    ),
    "launch_bound": ({"times_ms": {"compute": 1, "enqueue": 0.9}}, {"cuda_graph": False}, {"cuda_graph": True}),
    "copies": ({}, {"times_ms": {"compute": 1, "copy_out": 2}}, {"times_ms": {"compute": 1, "copy_out": 0.5}}),
    "far_from_opt": ({"opt_shapes": {"x": [2, 8]}}, {"shapes": {"x": [16, 8]}}, {"shapes": {"x": [4, 8]}}),
    "throttled": (
        {},
        {"clocks": Clocks(1200, 1900, throttled_by=["temperature"])},
        {"clocks": Clocks(1200, 1900, throttled_by=[])},
    ),
    "noisy": ({"times_ms": {"compute": 5}}, {"variation": 0.1}, {"variation": 0.02}),
    "wddm": ({"variation": 0.1, "os": "windows"}, {"gpu": LoggedDevice(wddm=True)}, {"gpu": LoggedDevice(wddm=False)}),
    "profile_off": ({}, {"doubt": "They sum to twice the time."}, {}),
    "fallback_kernels": (
        {},
        {"layers": beside_a_conv(1, fallback="sm80")},
        {"layers": beside_a_conv(0.1, fallback="sm80")},
    ),
    "depthwise": ({}, {"layers": beside_a_conv(1, depthwise=True)}, {"layers": beside_a_conv(0.1, depthwise=True)}),
    "few_blocks": (
        {"gpu": A100},
        {"layers": beside_a_conv(1, elapsed_ms=1, kernels=[Kernel("k", 0, 1, 1, 0, 20, None)])},
        {"layers": beside_a_conv(1, elapsed_ms=3, kernels=[Kernel("k", 0, 3, 1, 0, 20, None)])},
    ),
    "no_fast_fp16": ({"precision": "fp16"}, {"gpu": P6000}, {"gpu": A100}),
    "stayed_fp32": (
        {"precision": "fp16"},
        {"layers": beside_a_conv(1, precision="fp32")},
        {"layers": beside_a_conv(0.1, precision="fp32")},
    ),
    "fp16_unused": ({"precision": "tf32", "times_ms": {"compute": 5}}, {"gpu": A100}, {"gpu": P6000}),
    "upsampling": (
        {},
        {"layers": beside_a_conv(1, ops=["Resize"])},
        {"layers": beside_a_conv(1, ops=["Conv", "Resize"], flops=9)},
    ),
    "misaligned": (
        {},
        {"layers": beside_a_conv(1, precision="fp16", channels=(64, 3))},
        {"layers": beside_a_conv(1, precision="fp16", channels=(3, 64))},
    ),
    "unfused_outputs": (
        {},
        {"nodes": [node(name, feeds_output=True) for name in "ab"]},
        {"nodes": [node(name) for name in "ab"]},
    ),
    "reformatting": ({}, {"layers": beside_a_conv(1, reformat=True)}, {"layers": beside_a_conv(0.1, reformat=True)}),
    "skipped_tactics": ({"workspace_bytes": 3 * GIB}, {"said": WORKSPACE}, {}),
    "no_timing_cache": ({"said": ["Local timing cache in use."], "build_s": 100}, {}, {"backend": "tensorrt_rtx"}),
    "slow_fp16_build_on_windows": (SLOW, {"os": "windows"}, {"os": "linux"}),
    "library_mismatch": ({}, {"said": linked("8.0.5")}, {"said": ["Init cuDNN: CPU +241"]}),
    "int64_weights": (
        {},
        {"said": ["Your ONNX model has been generated with INT64 weights"]},
        {"said": ["Make sure x has Int64 binding."]},
    ),
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_each_rule_fires_only_when_it_should(rule):
    both, firing, silent = CASES[rule.__name__]
    finding = rule(evidence(**both | firing))
    assert finding.title and finding.numbers and finding.action
    assert rule(evidence(**both | silent)) is None


def test_no_evidence_gives_no_advice():
    assert advise(evidence()) == []


@pytest.mark.parametrize(
    ("facts", "level"),
    [
        ({"said": WORKSPACE, "workspace_bytes": 3 * GIB}, "harmless"),
        ({"said": WORKSPACE, "workspace_bytes": 16 << 20}, "advice"),
        ({"said": [*WORKSPACE, "Could not find any implementation for node a"]}, "serious"),
        ({"said": linked("8.4.0")}, "harmless"),
        ({"said": linked("8.0.5")}, "advice"),
        ({"said": linked("7.6.5")}, "serious"),
    ],
)
def test_warnings_are_sorted_into_harmless_and_serious(facts, level):
    assert [finding.level for finding in advise(evidence(**facts))] == [level]


@pytest.mark.parametrize(
    ("op", "reads", "said", "unsaid"),
    [
        ("Conv", "a", "[pad_channels]", "sequence"),
        ("MatMul", "a", "[pad_products]", "sequence"),
        ("MatMul", ["a", "tied_out"], "[pad_products]", "sequence"),
        ("MatMul", "ab", "sequence length", "padding"),
    ],
)
@pytest.mark.parametrize("timed", [False, True])
def test_misalignment_gets_the_remedy_that_fits_the_operator(op, reads, said, unsaid, timed):
    odd = node("odd", op, reads, channels=(64, 1500))
    measured = [EngineLayer("odd", 1.0, precision="fp16", nodes=["odd"], channels=(64, 1500))] * timed
    nodes = [node("tied", "Transpose", (), flops=0, channels=None), odd]
    (finding,) = (item for item in advise(evidence(nodes=nodes, layers=measured)) if item.rule == "misaligned")
    assert said in finding.action
    assert unsaid not in finding.action


def test_findings_are_ranked_by_the_time_at_stake():
    found = advise(
        evidence(WORKSPACE, times_ms={"compute": 2, "copy_in": 8, "enqueue": 2}, precision="fp16", gpu=P6000)
    )
    assert [finding.rule for finding in found] == ["no_fast_fp16", "copies", "launch_bound", "skipped_tactics"]


@pytest.mark.parametrize(
    ("gpu", "tflops", "gb_per_s"),
    [
        (A100, {"fp32": 19.5, "tf32": 156, "fp16": 312, "bf16": 312, "int8": 624}, 1555),
        (LoggedDevice("GeForce RTX 3090", "8.6", 82, 1695, 9751, 384), {"tf32": 35.6, "bf16": 71, "fp16": 142}, 936),
        (
            LoggedDevice("GeForce RTX 4090", "8.9", 128, 2520, 10501, 384),
            {"tf32": 82.6, "bf16": 165, "int8": 661},
            1008,
        ),
        (LoggedDevice("A40", "8.6", 84, 1740, 7251, 384), {"tf32": 74.8, "bf16": 149.7}, 696),
        # Both Orins as trtexec reports them: neither the memory's clock nor its width is the real one.
        (LoggedDevice("Orin", "8.7", 16, 1300, 1300, 128), {"int8": 85}, 204.8),
        (LoggedDevice("Orin", "8.7", 8, 1173, 408, 256), {"int8": 38.4}, 102.4),
        (LoggedDevice("NVIDIA Thor", "11.0", 20, 1575), {"fp8": 517}, 273),
    ],
)
def test_peak_rates_match_the_data_sheets(gpu, tflops, gb_per_s):
    rates = peaks.peaks(gpu)
    assert {name: rates.flops[name] / 1e12 for name in tflops} == pytest.approx(tflops, rel=0.01)
    assert rates.bytes_per_s / 1e9 == pytest.approx(gb_per_s, rel=0.01)


def test_layers_are_joined_with_their_nodes_and_classed():
    nodes = [
        node("big", flops=10**11),
        node("relu", "Relu", ["big_out"], flops=0),
        node("shuffle", "DepthToSpace", ["relu_out"], flops=0, writes={"y": 10**9}),
        node("tiny", "Add", "y", flops=0),
    ]
    info = {
        "a": LayerInfo(tactic="__myelin_CASK_STUB", nodes=["big", "relu"]),
        "b": LayerInfo(tactic="__myl_Move_0x1", nodes=["shuffle"]),
        "c": LayerInfo(tactic="sm80_xmma_ffma", nodes=["tiny"]),
    }
    found = evidence(
        gpu=A100, nodes=nodes, layer_info=info, layer_ms={"a": 0.51, "b": 0.81, "c": 0.01}, times_ms={"compute": 1.32}
    )
    layers.join(found)
    assert [(item.bound, item.tensor_cores, item.inferred) for item in found.layers] == [
        ("compute", True, True),
        ("memory", False, False),
        ("launch", False, False),
    ]
    assert [item.ms for item in found.layers] == [0.51, 0.81, 0.01]
    assert (found.layers[0].nodes, found.layers[0].traffic_bytes) == (["big", "relu"], 2000)


@pytest.mark.parametrize(
    ("each_ms", "compute_ms", "adds_up"),
    [(0.1, 0.9, True), (0.1, 0.5, False), (0.1, 2, False), (0.1, None, True), (0.008, None, False)],
)
def test_no_advice_comes_from_a_profile_that_does_not_add_up(each_ms, compute_ms, adds_up):
    times = {f"Reformatting {n}": each_ms for n in range(10)}
    found = evidence(layer_ms=times, times_ms={"compute": compute_ms} if compute_ms else {})
    layers.join(found)
    assert [item.rule for item in advise(found)] == ["reformatting" if adds_up else "profile_off"]
    assert (layers.overview(found) is not None) == adds_up


def test_a_layer_that_beats_the_memory_is_not_measured_against_it():
    info = {"cast": LayerInfo(traffic_bytes=10**9), "copy": LayerInfo(traffic_bytes=10**9)}
    found = evidence(gpu=A100, layer_info=info, layer_ms={"cast": 0.3, "copy": 1.286})
    layers.join(found)
    assert [(item.above_limit, item.bound) for item in found.layers] == [(True, None), (False, "memory")]
    assert layers.overview(found).roofline_share == pytest.approx(0.5, abs=0.01)


IMAGE, FRAME = TensorInfo("x", "float32", (1, 3, 640, 640)), TensorInfo("x", "uint8", (1, 720, 1280, 3))
TOKENS = TensorInfo("x", "int64", (1, 128))


@pytest.mark.parametrize(
    ("taken", "given", "copy", "keys"),
    [
        (IMAGE, (1, 1000), "copy_in", ["model.preprocess.frame", "casting.io"]),
        (IMAGE, (1, 84, 8400), "copy_out", ["model.postprocess.nms", "casting.io"]),
        (FRAME, (1, 25200, 85), "copy_out", ["model.postprocess.nms"]),
        (FRAME, (1, 300, 4), "copy_in", []),
        (TOKENS, (1, 128, 50257), "copy_out", ["casting.io"]),
    ],
)
def test_slow_copies_get_only_the_remedies_that_fit(taken, given, copy, keys):
    outputs = [TensorInfo("y", "float32", given)]
    (found,) = advise(
        evidence(inputs=[taken], outputs=outputs, framed=taken is FRAME, times_ms={"compute": 1, copy: 2})
    )
    assert re.findall(r"([\w.]+)=", found.action) == keys


def test_what_the_pipeline_puts_round_a_model_is_not_blamed_for_its_types():
    around = beside_a_conv(1, precision="fp32", nodes=["preprocess/Resize"], ops=["Resize"])
    found = [{x.rule for x in advise(evidence(precision="fp16", layers=around, framed=on))} for on in (False, True)]
    assert found[0] - found[1] == {"stayed_fp32", "upsampling"}


def test_a_precision_that_the_model_came_with_is_not_said_to_be_asked_for():
    node = GraphNode("n", "MatMul", "fp32", 8, 0, {}, {})
    (asked,), (native,) = (advise(evidence(precision="int8", nodes=[node], native=on)) for on in (False, True))
    assert "asked for" in asked.title
    assert "saved in int8" in native.title
    assert "converts nothing" in native.action


def test_layers_in_fp32_are_explained_by_the_costliest_ones_own_reason():
    nodes = [node("small", precision="fp32", flops=1), node("large", precision="fp32", flops=9)]
    kept = {"small": "works on coordinates", "large": "pinned by casting.keep_ops"}
    (explained,), (unexplained,) = (advise(evidence(precision="fp16", nodes=nodes, kept_fp32=x)) for x in (kept, {}))
    assert explained.action.endswith("For large: pinned by casting.keep_ops.")
    assert "kept none of them" in unexplained.action
