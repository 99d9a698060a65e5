"""The exported models that need lowering, through the whole pipeline."""

import pytest

from tests import exported_cases, support

KIND_OF = {
    "attention_plain": "function_body",
    "attention_wide_head": "function_body",
    "attention_with_past": "function_body",
    "split_to_sequence": "sequences",
    "ort_fused_conv": "fused_layers",
    "ort_attention": "fused_attention",
    "ort_matmul_4bit": "packed_weights",
    "ort_dynamic_quantized": "quantized_operators",
    "qdq_bias_only": "zero_points",
    "qdq_softmax_offset": "zero_points",
    "mask_assignment": "masked_assignment",
    "scatter_add": "scatters",
    "scatter_nd_max": "scatters",
    "maxpool_indices": "pools",
    "bit_shift": "bits",
    "efficient_nms_plugin": "efficient_nms",
    "deform_conv": "sampling",
    "roi_align": "sampling",
}


@pytest.fixture
def case(cli, tmp_path):
    return lambda name, *overrides: cli(f"model.onnx={exported_cases.write(name, tmp_path)}", *overrides)


@pytest.mark.parametrize("name", KIND_OF)
def test_builds_and_says_what_was_lowered(case, name):
    run = case(name, "precision=tf32" if name == "attention_plain" else "precision=fp16").ok()  # fp16 has a kernel
    assert run["verify"]["graph"]["status"] == "passed"
    assert KIND_OF[name] in {item["kind"] for item in run["parse"]["lowered"]}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", [name for name in KIND_OF if name != "qdq_bias_only"])  # RTX 1.4 has no int8 Conv
def test_the_engine_matches_the_users_file(case, name, precision):
    run = case(name, f"precision={precision}", "stages=[parse,build,verify]").ok()
    assert run["verify"]["engine"]["status"] == "passed"


@pytest.mark.parametrize(
    ("name", "phrases"),
    [("length_from_data", ["/Range_r", "depends on the data"]), ("topk_large", ["/TopK_y", "K is 5000", "3840"])],
)
def test_what_cannot_be_lowered_is_refused_with_the_cause(case, name, phrases):
    case(name).refused(*phrases)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mnv3_detection_opt", []),
        ("silero_vad", ["model.profiles=[{input:1x576,state:2x1x128}]", "model.constants={sr:16000}"]),
    ],
)
@pytest.mark.parametrize("check", ["graph", pytest.param("engine", marks=pytest.mark.gpu)])
def test_real_files_pass(cli, name, overrides, check):
    run = cli(f"model.onnx={support.shared(f'models/{name}.onnx')}", "precision=fp16", *overrides).ok()
    assert run["verify"][check]["status"] == "passed"


def test_a_named_node_may_go_with_its_reader(case):
    """TensorRT-RTX 1.4 parses a NonZero and names it only when the build fails."""
    run = case("mask_assignment", "lowering.nodes=[/NonZero_n]").ok()
    assert [item["op"] for item in run["parse"]["lowered"]] == ["ScatterND"]
