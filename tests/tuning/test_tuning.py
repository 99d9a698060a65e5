import shlex

import pytest

from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.graph.rewrites.matches import find_matches
from pipeline.runtime.statistics import paired_speedup
from pipeline.tuning.combinations import Combination, Saving, compatible
from pipeline.tuning.layer_times import EngineProfile, LayerTime
from pipeline.tuning.tuning_options import SettingChanges, TuningOption
from tests import support

# Six of these eight nodes are not needed, and on the double each node takes the same time.
WASTEFUL = """
g (float[2, 4, 8] x) => (float[2, 4, 8] y) {
    a = Transpose<perm=[0, 2, 1]>(x)  b = Transpose<perm=[0, 2, 1]>(a)  c = Transpose<perm=[1, 0, 2]>(b)
    d = Transpose<perm=[1, 0, 2]>(c)  e = Transpose<perm=[2, 1, 0]>(d)  f = Transpose<perm=[2, 1, 0]>(e)
    g = Tanh(f)  y = Neg(g)
}"""
EVEN, QUICK_NODES = {"*": 3}, {"*": 0.002}  # milliseconds for each node, on the double's simulated clock
QUICK = ("tune=true", "benchmark.duration_s=0", "benchmark.iterations=1", "benchmark.warmup_ms=0")
FIXED = ("builder.aux_streams=0", "builder.optimization_level=3", "benchmark.cuda_graph=false")


@pytest.mark.parametrize(
    ("new", "wins"),
    [
        ([8.0] * 7, True),
        ([9.95] * 7, False),
        ([6, 12, 7, 13, 9, 8, 14], False),
        ([11.0] * 7, False),
        ([8] * 6 + [30], True),
    ],
)
def test_a_gain_counts_only_beyond_the_noise(new, wins):
    assert paired_speedup([10.0] * 7, new)[1] is wins


def test_the_winner_is_saved_as_a_config_that_rebuilds_it_with_no_gpu(cli, double, tmp_path):
    model = f"model.onnx={support.save(tmp_path / 'm.onnx', WASTEFUL)}"
    run = cli(model, *QUICK, *FIXED, env=double(simulated_ms=EVEN)).ok()
    assert run.record["tuning"]["changes"] == {"tuning.rewrites": ["cancel_transposes"]}
    again = cli(*shlex.split(run.record["tuning"]["command"])[3:], "engines_dir=elsewhere").ok()
    assert "tuning" not in again.record
    assert again["build"]["recipe"] == run["build"]["recipe"]


SMALL_GAIN = {"*": 3, "Transpose": 0.1}


def test_a_race_that_another_program_disturbed_is_run_again(cli, double, tmp_path):
    model = f"model.onnx={support.save(tmp_path / 'm.onnx', WASTEFUL)}"
    tuning = cli(model, *QUICK, *FIXED, env=double(simulated_ms=SMALL_GAIN, disturbed_runs=40)).ok().record["tuning"]
    assert tuning["changes"] == {"tuning.rewrites": ["cancel_transposes"]}
    assert tuning["speedup"] == pytest.approx(1.1, abs=0.01)


def test_a_loss_on_a_gpu_that_stayed_busy_is_not_remembered(cli, double, tmp_path):
    job = (f"model.onnx={support.save(tmp_path / 'm.onnx', WASTEFUL)}", *QUICK, *FIXED)
    assert not cli(*job, env=double(simulated_ms=SMALL_GAIN, disturbed_runs=10**6)).ok().record["tuning"]["changes"]
    assert cli(*job, env=double(simulated_ms=SMALL_GAIN)).ok().record["tuning"]["changes"]


@pytest.mark.slow
def test_what_a_rewrite_saved_is_remembered_for_its_pattern_and_gpu(cli, double, tmp_path):
    def tune(text, **host):
        model = f"model.onnx={support.save(tmp_path / 'm.onnx', text)}"
        tuning = cli(model, *QUICK, *FIXED, env=double(simulated_ms=EVEN, **host)).ok().record["tuning"]
        assert tuning["changes"] == {"tuning.rewrites": ["cancel_transposes"]}
        return tuning["trials"][0].get("at_stake_ms")  # only a rewrite that is timed alone has it

    assert tune(WASTEFUL) == pytest.approx(18)
    assert tune(WASTEFUL.replace("Tanh", "Sigmoid")) is None
    assert tune(WASTEFUL, gpu="Another GPU") == pytest.approx(18)


def test_a_rewrite_has_at_stake_the_time_of_the_layers_that_it_changes():
    model = support.graph(WASTEFUL)
    match, unmatched = find_matches(model, [["cancel_transposes"], ["chain_pools"]], [{"x": (2, 4, 8)}], frozenset())
    moves = frozenset(f"make_{name}" for name in "abcdef")
    assert (match.nodes, len(model.graph)) == (moves, 8)
    assert (unmatched.matched, unmatched.nodes) == ((), set())
    layers = [LayerTime(moves, 0.3), LayerTime(frozenset({"make_g", "make_y"}), 0.6), LayerTime(frozenset(), 0.1)]
    profile = EngineProfile("cupti", layers, 1.0, 1)
    assert [profile.time_changed_by(each.nodes, each.constants) for each in (match, unmatched)] == [0.3, 0]


def test_winners_are_combined_and_rivals_never():
    names = ("conv_before_shuffle", "conv_before_shuffle_offset", "fold_constants")
    changes = [*(SettingChanges(rewrites=(name,)) for name in names), *(SettingChanges(aux_streams=n) for n in (0, 7))]
    savings = [Saving(TuningOption(change), 10 - place) for place, change in enumerate(changes)]
    together = Combination(compatible(reversed(savings)), ()).changes.applied_to(Settings())
    assert overrides_between(Settings(), together) == {
        "tuning.rewrites": ["fold_constants", "conv_before_shuffle"],
        "builder.aux_streams": 0,
    }


def test_a_faster_candidate_is_dropped_over_the_latency_cap(cli, double, tmp_path):
    model = f"model.onnx={support.save(tmp_path / 'm.onnx', WASTEFUL)}"
    run = cli(model, *QUICK, *FIXED, "tuning.latency_cap_ms=1", env=double(simulated_ms=EVEN))
    tuning = run.refused("latency_cap_ms", code=5).record["tuning"]
    assert (tuning["changes"], [trial["outcome"] for trial in tuning["trials"]]) == ({}, ["over the latency cap"])


def test_a_faster_candidate_that_fails_verification_is_dropped(cli, double, tmp_path):
    text = """g (float[2, 8] x) => (float[2, 8] y) {
        a = Tanh(x)  b = Cast<to=1>(a)  c = Cast<to=1>(b)  d = Cast<to=1>(c)  e = Cast<to=1>(d)  f = Cast<to=1>(e)
        g = Cast<to=1>(f)  h = Cast<to=1>(g)  y = Neg(h) }"""
    model = f"model.onnx={support.save(tmp_path / 'm.onnx', text)}"
    strict = ("tuning.precisions=[fp16]", "verify.max_error=1e-5")
    tuning = cli(model, *QUICK, *FIXED, *strict, env=double(simulated_ms=EVEN)).ok().record["tuning"]
    assert tuning["changes"] == {}
    assert tuning["trials"][0]["outcome"].startswith("failed verification")


def test_a_range_gets_a_fixed_profile_at_its_opt_where_that_is_faster(cli, conv, double):
    run = cli(
        conv, "batch=[1,4,4]", *QUICK, *FIXED, env=double(simulated_ms=QUICK_NODES, simulated_ms_for_a_range=1)
    ).ok()
    assert run.record["tuning"]["changes"] == {"builder.opt_profile": True}
    assert run["benchmark"]["profile"] == 1


@pytest.mark.parametrize("shapes", [["batch=4"], ["batch=[1,4,4]", "benchmark.shapes=x:2x3x8x8"]])
def test_no_fixed_profile_is_tried_that_the_timed_shape_would_not_use(cli, conv, double, shapes):
    assert (
        cli(conv, *shapes, *QUICK, *FIXED, env=double(simulated_ms=QUICK_NODES)).ok().record["tuning"]["trials"] == []
    )


def test_no_candidate_starts_after_the_budget(cli, conv, double):
    run = cli(conv, *QUICK, "tuning.budget_s=0", env=double()).ok()
    assert (run.record["tuning"]["trials"], run.record["tuning"]["finished"]) == ([], False)


def test_with_no_gpu_tuning_is_skipped_and_the_plain_engine_is_built(cli, conv):
    run = cli(conv, "tune=true", "stages=[build]").ok()
    assert (run.record["status"], run.record["tuning"]["status"], run["build"]["status"]) == (
        "incomplete",
        "skipped",
        "passed",
    )
