"""Shapes and interfaces as people think of them, on the models of exported_cases.py."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests import exported_cases, support


@pytest.fixture
def case(cli, tmp_path):
    def run(name, *overrides, **options):
        return cli(f"model.onnx={exported_cases.write(name, tmp_path)}", "precision=fp16", *overrides, **options)

    return run


def names(tensors):
    return [item["name"] for item in tensors]


def passed(run):
    return run.ok()["verify"]["graph"]["status"] == "passed" and run["verify"]["engine"]["status"] != "failed"


def test_a_cache_is_verified_empty_too(case, gpu_host):
    dims = "{dims:{batch:1,tokens:[1,1,8],past:[0,7,24],total:'past + tokens'}}"
    run = case("empty_kv_cache", f"model.profiles=[{dims}]", "stages=[build,verify]", env=gpu_host).ok()
    assert run["verify"]["status"] == "passed"
    assert [1, 0, 16] in [item["shapes"]["cache"] for item in run["verify"]["cases"]]


@pytest.mark.parametrize(("declared", "size"), [(0, 0), (0, 5), (-1, 5)])
def test_a_size_declared_as_0_or_minus_1_is_the_profiles_to_give(cli, declared, size):
    text = f"g (float[2, {declared}, 4] past, float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = Concat<axis=1>(past, x) }}"
    run = cli(f"model.onnx={support.save(Path('m.onnx'), text)}", f"shapes=past:2x{size}x4")
    assert passed(run)
    assert {tuple(item["shapes"]["past"]) for item in run["verify"]["cases"]} == {(2, size, 4)}


def test_a_constant_leaves_the_engine_and_takes_its_branch(case):
    run = case("rate_picks_branch", "model.constants={sr:16000}")
    assert passed(run)
    assert names(run["build"]["inputs"]) == ["x"]
    assert "If" not in {node["op"] for node in support.read_json(run.folder / "costs.json")["nodes"]}
    assert case("rate_picks_branch", "model.constants={sr:8000}").ok()["build"]["engine"] != run["build"]["engine"]


@pytest.mark.parametrize(
    ("constants", "phrase"),
    [
        ("{rate:1}", "no input 'rate'"),
        ("{sr:1.5}", "does not fit input 'sr'"),
        ("{sr:[1,2]}", "does not fit input 'sr'"),
        ("{sr:fast}", "a number"),
        ("{sr:1,x:0}", "every input"),
    ],
)
def test_a_constant_that_does_not_fit_is_refused(case, constants, phrase):
    case("rate_picks_branch", f"model.constants={constants}").refused(phrase)


def test_the_refusal_of_a_batch_offers_to_free_it_and_that_works(case, gpu_host):
    case("static_batch", "batch=8").refused("model.free_batch=true")
    run = case("static_batch", "batch=8", "model.free_batch=true", "stages=[build,verify]", env=gpu_host)
    assert passed(run)
    assert run["build"]["profiles"][0]["x"]["opt"] == [8, 3, 8, 8]


def test_a_batch_saved_as_four_is_freed_too(cli):
    text = "g (float[4, 2, 3] x) => (float[4, 6] y) { r = Reshape(x, s)  y = Tanh(r) }"
    model = support.save(Path("m.onnx"), text, s=np.array([4, 6]))
    assert passed(cli(f"model.onnx={model}", "model.free_batch=true", "batch=[1,3,6]"))


def test_a_freed_batch_whose_samples_mix_fails(cli):
    text = "g (float[1, 8] x) => (float[1, 8] y) { m = ReduceMean(x)  y = Sub(x, m) }"
    run = cli(f"model.onnx={support.save(Path('m.onnx'), text)}", "model.free_batch=true", "batch=4")
    run.refused("does not match", "model.free_batch", code=4)


def test_a_tail_that_cannot_be_built_is_cut_off_as_offered_and_saved(case):
    refusal = case("nms_in_graph").refused("NonMaxSuppression", "classic TensorRT", "model.outputs=[boxes,scores]")
    (paste,) = shlex.split(re.search(r"add (\S+) to build", refusal.err)[1].replace('"', "'"))
    run = case("nms_in_graph", paste)
    assert passed(run)
    assert names(run["build"]["outputs"]) == ["boxes", "scores"]
    feeds = {"images": np.random.default_rng(0).standard_normal((1, 3, 16, 16)).astype(np.float32)}
    head = onnxruntime.InferenceSession(case("nms_in_graph", paste, "precision=fp32").ok()["build"]["onnx"])
    middle = dict(zip(["boxes", "scores"], head.run(None, feeds), strict=True))
    (joined,) = onnxruntime.InferenceSession(run.folder / run["parse"]["remainder"]).run(None, middle)
    np.testing.assert_allclose(joined, onnxruntime.InferenceSession("nms_in_graph.onnx").run(None, feeds)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [("length_from_data", ["Range", "depends on", "takes it"]), ("topk_large", ["TopK", "3840", "model.outputs=[s]"])],
)
def test_what_cannot_be_built_is_refused_with_its_node_and_cause(case, name, phrases):
    case(name).refused(*phrases)


@pytest.mark.parametrize(
    ("body", "phrases"),
    [
        ("p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Resize(p, , s)  y = Concat<axis=1>(x, u)",
         ["Concat", "says: Non concat axis", "8 and 9"]),
        ("p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  u = Resize(p, , s)  y = Add(x, u)",
         ["Add", "says: Attempting to broadcast", "8 by 9"]),
        ("y = Conv(x, k)", ["Conv", "{9,9}"]),
    ],
)  # fmt: skip
def test_shapes_that_do_not_fit_are_blamed_and_not_the_operator(cli, body, phrases):
    weights = {"s": np.float32([1, 1, 2, 2]), "k": np.ones((4, 3, 11, 11), np.float32)}
    model = support.save(Path("m.onnx"), f"g (float[1,3,h,w] x) => (float[1,c,a,b] y) {{ {body} }}", **weights)
    run = cli(f"model.onnx={model}", "shapes=x:1x3x9x9").refused("does not work at these shapes", *phrases)
    assert "classic" not in run.err


def test_a_refused_use_of_a_known_operator_is_not_promised_to_classic_tensorrt(cli):
    text = "g (float[4] x, float n) => (float[k] y) { r = Range(zero, n, one)  s = ReduceSum(x)  y = Mul(r, s) }"
    model = support.save(Path("m.onnx"), text, zero=np.float32(0), one=np.float32(1))
    run = cli(f"model.onnx={model}", "lowering.enabled=false").refused("Range", "may refuse this node too")
    assert not re.search(r"\.cpp|CUDA", run.err)


def test_a_node_that_only_the_build_refuses_is_lowered_and_that_is_remembered(case):
    first = case("attention_plain", "precision=tf32")
    assert passed(first)
    assert [item["op"] for item in first["parse"]["lowered"]] == ["Attention"]
    again = case("attention_plain", "precision=tf32").ok()
    assert again["build"]["reused"]
    assert "[TRT]" not in (again.folder / "run.log").read_text(encoding="utf-8")
    case("attention_plain", "precision=tf32", "lowering.enabled=false").refused("Attention", "lowering.enabled=true")


def test_lowering_can_be_turned_off_and_a_name_that_matches_nothing_is_refused(case):
    assert passed(case("ort_fused_conv"))
    case("ort_fused_conv", "lowering.enabled=false").refused("FusedConv")
    case("ort_fused_conv", "lowering.nodes=[nothing]").refused("'nothing'")


def test_an_unread_input_needs_no_shape(case, gpu_host):
    run = case("unused_input", "stages=[build,verify]", env=gpu_host)
    assert passed(run)
    assert "no node reads input 'spare'" in run.notes


def test_an_input_that_is_also_an_output_has_the_names_that_are_reported(case, gpu_host):
    run = case("input_is_output", "stages=[build,verify]", env=gpu_host).ok()
    assert run["verify"]["engine"]["status"] == "passed"
    assert (names(run["build"]["inputs"]), names(run["build"]["outputs"])) == (["x", "state"], ["y", "state_out"])


def test_stale_declared_shapes_do_not_fix_the_batch(case):
    assert passed(case("stale_value_info", "batch=[1,2,4]"))


def test_a_graph_that_depends_on_its_shapes_is_not_reused_at_others(case):
    assert passed(case("padding_from_shape", "shapes=x:1x4x8x8", "precision=tf32"))
    assert passed(case("padding_from_shape", "shapes=x:1x4x9x9", "precision=tf32"))


def test_a_refusal_inside_a_branch_offers_to_fix_the_input_that_picks_it(cli):
    text = """g (float[2, 2] x, bool full) => (float y) { y = If(full) <
        then_branch = t () => (float u) { u = Det(x) },
        else_branch = e () => (float v) { v = ReduceSum<keepdims=0>(x) }> }"""
    model = f"model.onnx={support.save(Path('m.onnx'), text)}"
    cli(model).refused("Det", "model.constants={full:VALUE}")
    assert passed(cli(model, "model.constants={full:false}"))
