from pathlib import Path

import pytest

import pipeline
from pipeline.config.builder import BuilderSettings
from pipeline.trt import builder, plan_file
from pipeline.trt.capabilities import RTX
from pipeline.trt.library import LibrarySpec
from tests import support
from tests.doubles.tensorrt import cache_bytes


@pytest.fixture
def plan(tmp_path):
    graph = support.save(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    builder.build(LibrarySpec(RTX), builder.BuildRequest(graph, tmp_path / "m.plan", (), BuilderSettings()))
    return (tmp_path / "m.plan").read_bytes()


def test_a_real_plan_passes_and_so_does_classic_tensorrts_tag(plan):
    for data in (plan, plan + b"appended", b"ftrt" + bytes(100)):
        Path("given").write_bytes(data)
        plan_file.check(Path("given"))


def test_anything_else_is_refused_by_name(plan):
    files = {
        b"": "is empty",
        b"junk": "is not a TensorRT engine",
        b"\xff" * 99: "is not a TensorRT engine",
        Path("m.onnx").read_bytes(): "is not a TensorRT engine",
        cache_bytes({}): "is a timing cache",
        plan[:-1]: "is cut short",
        b"ftrt": "is cut short",
        b"\2\0\0\0{}" + plan: "has metadata before its plan.*\n.*first 6 bytes",
    }
    for data, words in files.items():
        Path("given").write_bytes(data)
        with pytest.raises(pipeline.InputError, match=f"'given' {words}"):
            plan_file.check(Path("given"))


def test_opening_junk_says_what_it_is(driver_double):
    Path("junk.plan").write_bytes(b"junk")
    with pytest.raises(pipeline.InputError, match=r"junk\.plan' is not a TensorRT engine"):
        pipeline.open_engine("junk.plan")
