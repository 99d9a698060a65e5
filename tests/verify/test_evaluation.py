"""Building, verifying and storing verdicts are separate steps, which take typed settings."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.build.build_stage import build_engine
from pipeline.cache import plans
from pipeline.config.resolved import Config, overrides_between
from pipeline.core.process import ChildProcess
from pipeline.job_context import JobContext
from pipeline.verify import verdict_store
from pipeline.verify.evaluation import Attempt, evaluate, parse
from pipeline.verify.repair import precision_fixes
from pipeline.verify.verify_stage import VerifySpec, run_verify
from tests import support

SCALED = "g (float[2,4] x) => (float[2,4] y) { product = MatMul(x, w) y = Tanh(product) }"


@pytest.fixture
def attempt_for():
    """Parses models for one job, so that they share its store and its TensorRT process."""
    with contextlib.closing(ChildProcess("TensorRT")) as child:
        contexts = []

        def attempt_for(**values):
            model = {"onnx": str(support.save(Path("m.onnx"), SCALED, w=(4, 4)))}
            config = Config({"model": model, "precision": "fp16", "engines_dir": "store", **values})
            if not contexts:
                contexts.append(JobContext.start(config.settings, child, lambda *update: None))
            samples = parse(config.settings, contexts[0], lambda name, stage, *arguments: stage(*arguments))
            return Attempt(config.settings, samples, contexts[0], config, Path("run"))

        yield attempt_for


def test_components_of_one_job_are_each_built_for_their_own_inputs(attempt_for):
    kept = []
    for name, size in (("small.npy", 1), ("huge.npy", 1e6)):
        np.save(name, size * np.random.default_rng(0).random((2, 4), np.float32))
        attempt = attempt_for(verify={"data": name})
        built = build_engine(attempt.component, attempt.settings, attempt.context)
        assert built.plan.path.is_file()
        kept.append([node.op for node in built.graph.conversion.kept_fp32])
    assert ["MatMul" in operators for operators in kept] == [False, True]


def test_verifying_stores_no_verdict_until_it_is_asked_to(attempt_for):
    attempt = attempt_for()
    built = build_engine(attempt.component, attempt.settings, attempt.context)
    verified = run_verify(VerifySpec.of(attempt.settings, attempt.samples, built), attempt.context)
    assert plans.verdicts(built.plan.entry) == []
    verdict_store.store_verdicts(built, verified, attempt.context)
    assert [verdict["graph"] for verdict in plans.verdicts(built.plan.entry)] == ["passed"]


def test_evaluation_follows_the_settings_that_it_is_given(attempt_for):
    attempt = attempt_for()
    strict = replace(attempt.settings, verify=replace(attempt.settings.verify, max_error=1e-9))
    assert evaluate(attempt, attempt.settings).problem is None
    assert evaluate(attempt, strict).problem


def test_the_overrides_between_two_settings_lead_from_one_to_the_other():
    config = Config({"casting": {"keep_nodes": ["a"]}})
    changed = replace(precision_fixes.with_fp32_nodes(config.settings, ["b"]), precision="bf16")
    overrides = overrides_between(config.settings, changed)
    assert overrides == {"precision": "bf16", "casting.keep_nodes": ["a", "b"]}
    assert config.changed(overrides).settings == changed
