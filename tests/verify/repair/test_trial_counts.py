"""Searches converge in few trials, and only a time that the user sets can end one early."""

import itertools
import time

import numpy as np
import pytest

from pipeline.core.trials import TrialLimit
from pipeline.verify.repair import locate, ranking, trial_runner
from tests import support
from tests.support import graph

ERRORS = [2.0**-n for n in range(8)] + [1e-3] * 92
CHAIN = graph("g (float[1] v0) => (float[1] v500) {" + " ".join(f"v{n + 1} = Tanh(v{n})" for n in range(500)) + "}")


def test_a_slow_host_changes_nothing_unless_a_time_is_set(monkeypatch):
    clock = itertools.count(step=1000)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    counted, timed = (TrialLimit(3, seconds, trials_key="trials", seconds_key="seconds") for seconds in (None, 1500))
    assert ([counted.start_trial() for _ in range(4)], counted.reached) == ([True, True, True, False], "trials")
    assert ([timed.start_trial() for _ in range(3)][-1], timed.reached) == (False, "seconds")
    assert [TrialLimit(*limits).enabled for limits in ((3, None), (0, None), (3, 0))] == [True, False, False]


@pytest.mark.parametrize("culprit", [1, 137, 500])
def test_a_sudden_error_is_located_among_500_nodes_in_three_trials(culprit):
    limit = TrialLimit(3)
    onset = locate.first_divergence(
        CHAIN, CHAIN, lambda names: {name: 9 if int(name[1:]) >= culprit else 0.1 for name in names}, limit
    )
    assert (onset.node.name, onset.sudden) == (f"make_v{culprit}", True)


def test_an_error_that_grows_slowly_is_blamed_on_no_node_after_one_trial():
    onset = locate.first_divergence(
        CHAIN, CHAIN, lambda names: {name: int(name[1:]) / 300 for name in names}, TrialLimit(1)
    )
    assert not onset.sudden


def test_a_fault_that_exposing_a_tensor_hides_is_still_located():
    def measure(names):
        fused = "v136" not in names
        return {name: 9 if fused and int(name[1:]) >= 137 else 0 for name in names}

    assert locate.first_divergence(CHAIN, CHAIN, measure, TrialLimit(8), fuses=True).node.name == "make_v137"


def test_the_smallest_set_that_passes_is_found_or_the_search_gives_up():
    suspects = [str(n) for n in range(40)]
    assert locate.fewest_passing(suspects, lambda pins: {"3", "17"} <= set(pins), TrialLimit(48)) == ["3", "17"]
    assert locate.fewest_passing(suspects, lambda pins: False, TrialLimit(48)) is None
    assert locate.fewest_passing(suspects, lambda pins: len(pins) > 9, TrialLimit(2)) is None
    assert locate.fewest_passing(suspects, lambda pins: len(pins) > 9, TrialLimit(3)) == suspects[:16]


@pytest.mark.parametrize("needed", [1, 2, 7, 30, 99])
def test_the_fewest_ranked_nodes_are_found_in_few_trials(needed):
    assert ranking.fewest(ERRORS, lambda count: count >= needed, TrialLimit(12)) == needed


def test_widening_everything_is_no_answer_and_the_last_trial_keeps_what_passed():
    assert ranking.fewest(ERRORS, lambda count: count >= 100, TrialLimit(48)) == 0
    assert ranking.fewest([], lambda count: True, TrialLimit(48)) == 0
    assert 30 < ranking.fewest(ERRORS, lambda count: count >= 30, TrialLimit(6)) < 99


@pytest.fixture
def amplifier(tmp_path):
    """Each of 30 blocks magnifies the rounding errors of those before it, and no node is at fault."""
    blocks = " ".join(f"m{n} = Mul(v{n}, gain) v{n + 1} = Sin(m{n})" for n in range(30))
    text = f"g (float[8,512] v0) => (float[8,512] v30) {{ {blocks} }}"
    model = support.save(tmp_path / "m.onnx", text, gain=np.float32(2.78))
    return f"model.onnx={model}", "precision=fp16", "stages=[build,verify]", "verify.task=tensors"


def test_an_error_that_grows_over_many_nodes_is_repaired_where_it_is_magnified_most(cli, amplifier):
    run = cli(*amplifier, "verify.repair_trials=8").ok()
    (repair,) = run["build"]["repairs"]
    assert "make_v1" in repair["nodes"] and "make_v30" not in repair["nodes"]


def test_a_search_that_runs_out_of_trials_names_the_setting(cli, amplifier):
    run = cli(*amplifier, "verify.repair_trials=1").refused("raise verify.repair_trials", code=4)
    assert "first diverges" not in run.err


def test_where_tf32_fails_too_the_advice_is_fp32_and_it_works(cli, tmp_path):
    text = "g (float[8,64] x) => (float[8,64] y) { a = MatMul(x, w) b = Mul(a, gain) y = Sin(b) }"
    model = support.save(tmp_path / "m.onnx", text, w=(64, 64), gain=np.float32(500))
    settings = (f"model.onnx={model}", "stages=[verify]", "verify.task=tensors", "verify.rms_error=0.01")
    cli(*settings, "precision=fp16").refused("use precision=fp32", "tf32 fails too", code=4)
    cli(*settings, "precision=fp32").ok()


def test_a_fault_in_every_block_is_repaired_in_all_of_them_at_once(cli, tmp_path):
    blocks = " ".join(
        f"b{n} = Mul(v{n}, k) s{n} = Pow(b{n}, two) m{n} = ReduceMean<axes=[1]>(s{n}) r{n} = Sqrt(m{n}) "
        f"d{n} = Div(b{n}, r{n}) v{n + 1} = MatMul(d{n}, w)"
        for n in range(12)
    )
    weights = {"k": np.float32(900), "two": np.float32(2), "w": np.eye(16, dtype=np.float32)}
    model = support.save(tmp_path / "m.onnx", f"g (float[4,16] v0) => (float[4,16] v12) {{ {blocks} }}", **weights)
    settings = (f"model.onnx={model}", "precision=fp16", "casting.protect=false", "stages=[verify]")
    repair = cli(*settings, "verify.repair_trials=16").refused("it passes with", code=4)["verify"]["repair"]
    assert set(repair["nodes"]) == {f"make_{step}{n}" for step in "smr" for n in range(12)}
    cli(*settings, repair["override"]).ok()


def test_the_int8_search_chooses_on_other_samples_than_those_of_the_verdict(cli, tmp_path, monkeypatch):
    """One input channel of the third product is huge and unused, so its scale rounds the other channels to zero."""
    text = """g (float[4,16] x) => (float[4,16] y) {
        a = MatMul(x, w) b = MatMul(a, w) big = Mul(b, gain) c = MatMul(big, deaf) y = MatMul(c, w) }"""
    gain, deaf = np.array([2000] + [1] * 15, np.float32), np.diag([0] + [1] * 15).astype(np.float32)
    model = support.save(tmp_path / "m.onnx", text, w=(16, 16), gain=gain, deaf=deaf)
    np.save(tmp_path / "data.npy", np.random.default_rng(0).uniform(-2, 2, (64, 16)))
    trials = []

    def passes(self, settings, comparator, real=trial_runner.TrialRunner.passes):
        drawn = [case for case in comparator.reference.cases if case.real and not case.picked]
        trials.append({row.tobytes() for case in drawn for row in case.feeds["x"]})
        return real(self, settings, comparator)

    monkeypatch.setattr(trial_runner.TrialRunner, "passes", passes)
    run = cli(f"model.onnx={model}", "precision=int8", "calibration.data=data.npy", "stages=[verify]").ok()
    *searched, verdict = trials
    assert searched and verdict and all(rows and not rows & verdict for rows in searched)
    assert "repaired with 1 node left unquantized (make_c)" in run.notes
