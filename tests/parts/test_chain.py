"""A chain of the files that `model.parts` names, from the config to the report."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.build import build_stage
from pipeline.cli.compose import loader
from pipeline.cli.compose.arguments import clean_overrides
from pipeline.core.record.stored import as_json, read_run
from tests import support
from tests.tuning.test_tuning import EVEN, FIXED, QUICK, WASTEFUL

ENCODER = """
g (float[n, 3, h, 8] x) => (float[n, 8, h, 8] features) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w)
    features = Relu(c)
}"""
HEAD = """
g (float[n, 8, h, 8] features) => (float[n, 5] logits) {
    c = GlobalAveragePool(features)
    f = Flatten(c)
    logits = MatMul(f, w)
}"""
POST = "g (float[n, 5] logits) => (float[n, 5] p) { c = MatMul(logits, w) p = Softmax(c) }"
CHAIN = (
    "model.parts.post.onnx=post.onnx",
    "model.parts.post.runtime=onnxruntime",
    "model.parts.head.onnx=head.onnx",
    "model.parts.encoder.onnx=my encoder.onnx",
    "model.parts.encoder.precision=fp16",
    "model.parts.encoder.profiles=[{x:{min:1x3x4x8,opt:2x3x8x8,max:4x3x16x8}}]",
)
TWO = ("model.parts.a.onnx=a.onnx", "model.parts.b.onnx=b.onnx")


@pytest.fixture(autouse=True)
def files(isolated):
    support.save("my encoder.onnx", ENCODER, w=(8, 3, 3, 3), opset=13)
    support.save("head.onnx", HEAD, w=(8, 5))
    support.save("post.onnx", POST, w=(5, 5))


def reused(outcome):
    return {name: part["stages"]["build"]["reused"] for name, part in outcome.record["parts"].items()}


def test_each_part_is_a_job_of_its_own_and_only_a_changed_one_is_built_again(cli):
    first = cli(*CHAIN).ok()
    record, parts = first.record, first.record["parts"]
    assert [step["part"] for step in record["layout"]["chain"]["steps"]] == ["encoder", "head", "post"]
    assert (record["status"], first["verify"]["graph"]["status"]) == ("incomplete", "passed")
    assert [part["stages"]["build"]["precision"] for part in parts.values()] == ["fp16", "native", "native"]
    assert parts["head"]["stages"]["parse"]["profiles"] == [
        {"features": {"min": [1, 8, 4, 8], "opt": [2, 8, 8, 8], "max": [4, 8, 16, 8]}}
    ]
    on_gpu, on_cpu = 2 * 8 * 8 * 8 * 27 + 2 * 8 * 5, 2 * 5 * 5
    assert first["build"]["gpu_share"] == pytest.approx(on_gpu / (on_gpu + on_cpu))
    assert first["build"]["engine_bytes"] == sum(
        Path(parts[name]["stages"]["build"]["engine"]).stat().st_size for name in ("encoder", "head")
    )
    assert parts["encoder"] == support.read_json(first.folder / "parts/encoder/run.json")
    assert as_json(read_run(first.folder)) == record
    assert "99.8% of the multiply-adds are on the GPU" in first.out
    links = re.findall(r'href="(.*?)"', (first.folder / "report.html").read_text(encoding="utf-8"))
    assert links == ["parts/encoder/report.html", "parts/head/report.html"]
    assert all((first.folder / link).is_file() for link in links)

    support.save("head.onnx", HEAD, w=(8, 5), seed=1)
    second = cli(*CHAIN, f"baseline={first.folder}", "gate.error_margin=10").ok()
    assert reused(second) == {"encoder": True, "head": False, "post": False}
    assert [check["name"] for check in second.record["gate"]["checks"] if check["status"] == "passed"] == [
        "graph error",
        "engine size",
    ]
    cli(*CHAIN, "model.parts.encoder.precision=bf16", f"baseline={second.folder}").refused("graph error", code=5)

    (first.folder / "parts/head/report.html").unlink()
    cli("report", first.folder).ok()
    assert (first.folder / "parts/head/report.html").is_file()
    assert str(Path("parts/head")) in cli("explain", first.folder).ok().out


def test_a_folder_that_is_used_again_loses_its_parts_and_keeps_the_users_files():
    assert pipeline.run(*CHAIN, "stages=[parse]", folder="run").status == "passed"
    Path("run/parts/head/mine.txt").touch()
    assert (
        pipeline.run("model.onnx=head.onnx", "shapes=features:1x8x4x8", "stages=[parse]", folder="run").exit_code == 0
    )
    assert [path.as_posix() for path in sorted(Path("run/parts").rglob("*"))] == [
        "run/parts/head",
        "run/parts/head/mine.txt",
    ]


def test_a_part_that_is_only_a_file_takes_further_settings():
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("parts: {head: head.onnx}", encoding="utf-8")
    for first in ("model=mine", "model.parts={head:head.onnx}", "model.parts.head=head.onnx"):
        values = loader.resolve(clean_overrides([first, "model.parts.head.precision=fp16"], sweep=False))[0]
        assert values["model"]["parts"] == {"head": {"onnx": "head.onnx", "precision": "fp16"}}


def test_a_named_node_goes_to_the_part_that_has_it(cli):
    parts = cli(*CHAIN, "precision=fp16", "casting.keep_ops=[MatMul]", "stages=[build]").ok().record["parts"]
    kept = {name: [node["op"] for node in part["stages"]["build"].get("kept_fp32", [])] for name, part in parts.items()}
    assert ("MatMul" in kept["head"], kept["encoder"]) == (True, [])
    cli(*CHAIN, "casting.keep_nodes=[nothing]").refused("no node in any engine matches 'nothing'")


@pytest.mark.slow
def test_a_part_is_calibrated_on_what_the_parts_before_it_give(cli):
    np.save("data.npy", np.random.default_rng(0).random((40, 3, 8, 8), np.float32))
    outcome = cli(*CHAIN, "model.parts.head.precision=int8", "calibration.data=data.npy").ok()
    weights = onnx.numpy_helper.to_array(onnx.load("my encoder.onnx").graph.initializer[0])
    ranges = support.read_json(outcome.folder / "parts/head/ranges.json")["ranges"]
    assert 0 < ranges["f"] < np.abs(weights).sum((1, 2, 3)).max()
    assert outcome["verify"]["coverage"]["held_out"]
    assert outcome["verify"]["tolerance"]["budget"]


@pytest.mark.slow
def test_rounding_that_only_a_later_part_magnifies_is_repaired_or_else_named(cli):
    support.save("a.onnx", "g (float[n, 64] x) => (float[n, 64] t) <float k = {500}> { t = Add(x, k) }")
    support.save("b.onnx", "g (float[n, 64] t) => (float[n, 64] y) <float k = {500}> { y = Sub(t, k) }")
    words = (*TWO, "model.parts.b.runtime=onnxruntime", "precision=fp16")
    failed = cli(*words, "verify.repair=suggest").refused("No part fails alone", "model.parts.a.precision=tf32", code=4)
    assert failed.record["parts"]["a"]["stages"]["verify"]["graph"]["status"] == "passed"
    assert list(np.load(failed.folder / failed["verify"]["failing_inputs"])) == ["x"]
    cli(*words, "model.parts.a.precision=tf32", "verify.repair=suggest").ok()
    assert cli(*words).ok().record["parts"]["a"]["stages"]["build"]["repairs"][0]["nodes"] == ["make_t"]
    beyond_repair = cli(*words, "casting.io=fp16").refused("No part fails alone", code=4)
    assert "built again" not in beyond_repair.notes


@pytest.mark.slow
def test_a_size_that_the_data_decides_needs_a_profile_and_the_offered_one_works(cli):
    support.save("a.onnx", "g (bool[16] x) => (int64[1, k] t) { t = NonZero(x) }")
    support.save("b.onnx", "g (int64[1, k] t) => (float[1, k] y) { y = Cast<to=1>(t) }")
    words = (*TWO, "model.parts.a.runtime=onnxruntime")
    refusal = cli(*words).refused("the data decides the size of 't'").err
    cli(*words, re.search(r"model\.parts\.b\.profiles=[^'\"]*", refusal)[0]).ok()
    cli(*words, "model.parts.b.profiles=[{t:1x17}]").refused("which none of its profiles allows")


@pytest.mark.parametrize(
    ("second", "phrase"),
    [
        ("g (float[2] t) => (float[2] x) { x = Relu(t) }", "in a cycle"),
        ("g (int32[2] t) => (int32[2] y) { y = Abs(t) }", "gives 't' as float32 2, but part 'b' takes it as int32 2"),
        ("g (float[3] t) => (float[3] y) { y = Abs(t) }", "takes it as float32 3"),
        ("g (float[2] other) => (float[2] y) { y = Abs(other) }", "(other -> y) shares no tensor with part 'a'"),
        ("g (float[2] x) => (float[2] t) { t = Abs(x) }", "both give 't'"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(cli, second, phrase):
    support.save("a.onnx", "g (float[2] x) => (float[2] t) { t = Relu(x) }")
    support.save("b.onnx", second)
    cli(*TWO).refused(phrase)


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("model.parts.head.precison=fp16", "did you mean 'precision'"),
        ("model.parts.head.onnx=none.onnx", "check model.parts.head.onnx"),
        ("model.parts.haed.precision=fp16", "did you mean 'head'"),
        ("model.parts={aux:{onnx:head.onnx}}", "cannot be the name of a part"),
        ("model.parts.Head.onnx=head.onnx", "differ only in letter case"),
        ("model.parts.head.verify.data=.", "cannot be set for one part"),
        ("model.parts.post.precision=fp16", "onnxruntime runs that part's file as it is"),
        ("model.parts.head.profiles=[{nothing:1}]", "model.parts.head.profiles: the model has no input 'nothing'"),
        ("model.onnx=head.onnx", "each name a model"),
        ("model.outputs=[features]", "none of model.outputs needs part 'post'"),
        ("model.postprocess.top_k=2", "cannot apply to a model in several parts"),
        ("model.free_batch=true", "is for a model in one file"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(cli, word, phrase):
    cli(*CHAIN, word).refused(phrase)


def test_a_part_that_fails_is_named_and_fails_the_same_stage_of_the_whole(cli, double):
    outcome = cli(*CHAIN, "verify.repair_trials=0", env=double(gain=2)).refused("part 'encoder': the engine", code=4)
    assert (outcome["verify"]["status"], list(outcome.record["parts"])) == ("failed", ["encoder"])
    assert "Part 'encoder' failed" in outcome.out


def test_the_whole_chain_is_verified_and_timed(cli, gpu_host):
    outcome = cli(*CHAIN, "require_gpu=true", "benchmark.duration_s=0", env=gpu_host).ok()
    assert (outcome.record["status"], outcome["verify"]["engine"]["status"]) == ("passed", "passed")
    assert list(outcome["benchmark"]["parts_ms"]) == ["encoder", "head", "post"]
    assert outcome.record["objective"] == outcome["benchmark"]["latency_ms"]["median"] > 0


def test_an_interrupt_in_one_part_leaves_both_records(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(build_stage, "build_engine", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(*CHAIN, folder="run")
    record = read_run(Path("run"))
    assert (record.status, record.parts["encoder"].status) == ("interrupted", "interrupted")
    with pytest.raises(pipeline.InputError, match="did not build all of its parts"):
        pipeline.open_engine("run")


@pytest.mark.slow
def test_each_engine_is_tuned_and_one_config_rebuilds_them_all_with_no_gpu(cli, double):
    support.save("a.onnx", WASTEFUL)
    support.save("b.onnx", "g (float[2, 4, 8] y) => (float[2, 4, 8] z) { z = Neg(y) }")
    tuned = cli("model.parts={a:a.onnx,b:b.onnx}", *QUICK, *FIXED, env=double(simulated_ms=EVEN)).ok().record
    assert tuned["tuning"]["changes"] == {"model.parts.a.tuning.rewrites": ["cancel_transposes"]}
    assert tuned["tuning"]["speedup"] > 1
    again = cli(*shlex.split(tuned["tuning"]["command"])[3:], "engines_dir=elsewhere").ok().record
    for name in "ab":
        assert again["parts"][name]["stages"]["build"]["recipe"] == tuned["parts"][name]["stages"]["build"]["recipe"]
