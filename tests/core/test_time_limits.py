"""No wait lasts for ever. What is waited for here never ends, so no test depends on the host's speed."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest

from pipeline.build import tensorrt_build
from pipeline.core import time_limits
from pipeline.core.process import ChildProcess, ChildTimeoutError
from pipeline.graph.execution import cpu
from tests import support

ENDLESS = """g (float[1, 4] x) => (float[1, 4] y) { y = Loop("", yes, x) <body = b (int64 i, bool go, float[1, 4] a)
    => (bool again, float[1, 4] c) { again = Identity(go)  c = Tanh(a) }> }"""


@pytest.fixture(autouse=True)
def no_job_limit(monkeypatch):
    monkeypatch.setattr(time_limits, "_job_is_limited", False)


@time_limits.limited("waiting for nothing", lambda: 0.2, "stop waiting.")
def wait_for_ever():
    threading.Event().wait()


def test_an_endless_loop_is_stopped_with_its_cause(cli, monkeypatch):
    monkeypatch.setattr(cpu, "LOOP_LIMIT_S", 0.2)
    model = support.save(Path("m.onnx"), ENDLESS, yes=np.array(True))
    cli(f"model.onnx={model}").refused("still running one inference", "Loop", "job_timeout_s")


def test_so_is_one_that_only_onnxs_evaluator_can_run(monkeypatch):
    monkeypatch.setattr(cpu, "LOOP_LIMIT_S", 0.2)
    text = ENDLESS.replace("float", "int16").replace("Tanh(a)", "Where(go, a, a)").replace('Loop(""', "Loop(turns")
    model = support.graph(text, yes=np.array(True), turns=np.array(2**62))
    with cpu.open_model(model) as run:
        assert run.call.__qualname__.startswith("_in_pieces")
        with pytest.raises(cpu.EndlessRunError):
            run({"x": np.ones((1, 4), np.int16)})


def test_a_call_that_names_no_limit_has_its_functions_and_the_child_is_replaced():
    with contextlib.closing(ChildProcess("TensorRT")) as child:
        with pytest.raises(ChildTimeoutError, match=r"still waiting for nothing after 0\.2 s") as caught:
            child.call(wait_for_ever)
        assert "job_timeout_s" in caught.value.fix
        assert child.call(abs, -2) == 2


def test_a_function_with_no_limit_of_its_own_has_one_too(monkeypatch):
    monkeypatch.setattr(time_limits, "HOUR_S", 0.2)
    with contextlib.closing(ChildProcess("TensorRT")) as child, pytest.raises(ChildTimeoutError, match="still reading"):
        child.call(wait_for_ever_unmarked)


def wait_for_ever_unmarked():
    threading.Event().wait()


def test_a_build_has_a_limit_by_default(cli, conv, monkeypatch):
    monkeypatch.setattr(tensorrt_build, "BUILD_LIMIT_S", 1e-9)
    cli(conv).refused("time limit", "builder.timeout_s", code=3)


def test_a_jobs_own_limit_replaces_the_defaults():
    assert time_limits.in_force(60) == 60
    time_limits.use_job_limit(7200)
    assert time_limits.in_force(60) is None
