import shlex

import pytest

from pipeline.config.resolved import overrides_between
from pipeline.config.settings import Settings
from pipeline.graph.rewrites.matches import find_matches
from pipeline.runtime.statistics import paired_speedup
from pipeline.tuning.tuning_options import LayerTimeShares, SettingChanges, TuningOption, combined
from tests import support

# Six of these eight nodes are not needed, and on the double each node takes the same time.
WASTEFUL = """
g (float[2, 4, 8] x) => (float[2, 4, 8] y) {
    a = Transpose<perm=[0, 2, 1]>(x)  b = Transpose<perm=[0, 2, 1]>(a)  c = Transpose<perm=[1, 0, 2]>(b)
    d = Transpose<perm=[1, 0, 2]>(c)  e = Transpose<perm=[2, 1, 0]>(d)  f = Transpose<perm=[2, 1, 0]>(e)
    g = Tanh(f)  y = Neg(g)
}"""
QUICK = ("tune=true", "benchmark.duration_s=0", "benchmark.iterations=3", "benchmark.warmup_ms=0")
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
    run = cli(model, *QUICK, *FIXED, env=double(seconds_per_node=0.003)).ok()
    assert run.record["tuning"]["changes"] == {"tuning.rewrites": ["cancel_transposes"]}
    again = cli(*shlex.split(run.record["tuning"]["command"])[3:], "engines_dir=elsewhere").ok()
    assert "tuning" not in again.record
    assert again["build"]["recipe"] == run["build"]["recipe"]


@pytest.mark.slow
def test_what_a_rewrite_saved_is_remembered_for_its_pattern_and_gpu(cli, double, tmp_path):
    def tune(text, **host):
        model = f"model.onnx={support.save(tmp_path / 'm.onnx', text)}"
        tuning = cli(model, *QUICK, *FIXED, env=double(seconds_per_node=0.003, **host)).ok().record["tuning"]
        assert tuning["changes"] == {"tuning.rewrites": ["cancel_transposes"]}

    tune(WASTEFUL)
    remembered = list((tmp_path / "engines" / "trials").iterdir())
    tune(WASTEFUL.replace("Tanh", "Sigmoid"))
    assert list((tmp_path / "engines" / "trials").iterdir()) == remembered
    tune(WASTEFUL, gpu="Another GPU")
    assert len(list((tmp_path / "engines" / "trials").iterdir())) == 2 * len(remembered)


def test_a_footprint_is_what_a_rewrite_changes_and_its_share_is_the_time_of_those_layers():
    model = support.graph(WASTEFUL)
    found, unmatched = find_matches(model, [["cancel_transposes"], ["chain_pools"]], [{"x": (2, 4, 8)}], frozenset())
    assert (found.nodes, len(model.graph)) == ({f"make_{name}" for name in "abcdef"}, 8)
    assert (unmatched.matched, unmatched.nodes) == ((), set())
    nodes = {"moves": ["make_a", "make_b", "make_c", "make_d", "make_e", "make_f"], "rest": ["make_g", "make_y"]}
    profile = LayerTimeShares("cupti", {"moves": 0.3, "rest": 0.6, None: 0.1}, nodes, 1)
    assert (profile.share_of(found), profile.share_of(unmatched)) == (0.3, 0)


def test_winners_are_combined_in_turn_and_rivals_never():
    names = ("conv_before_shuffle", "conv_before_shuffle_offset", "fold_constants")
    changes = [*(SettingChanges(rewrites=(name,)) for name in names), *(SettingChanges(aux_streams=n) for n in (0, 7))]
    together = [option.changes.applied_to(Settings()) for option in combined(list(map(TuningOption, changes)))]
    assert [overrides_between(Settings(), settings) for settings in together] == [
        {"tuning.rewrites": ["conv_before_shuffle"]},
        {"tuning.rewrites": ["fold_constants", "conv_before_shuffle"]},
        {"tuning.rewrites": ["fold_constants", "conv_before_shuffle"], "builder.aux_streams": 0},
    ]


def test_a_faster_candidate_is_dropped_over_the_latency_cap(cli, double, tmp_path):
    model = f"model.onnx={support.save(tmp_path / 'm.onnx', WASTEFUL)}"
    run = cli(model, *QUICK, *FIXED, "tuning.latency_cap_ms=1", env=double(seconds_per_node=0.003))
    tuning = run.refused("latency_cap_ms", code=5).record["tuning"]
    assert (tuning["changes"], [trial["outcome"] for trial in tuning["trials"]]) == ({}, ["over the latency cap"])


def test_a_faster_candidate_that_fails_verification_is_dropped(cli, double, tmp_path):
    text = """g (float[2, 8] x) => (float[2, 8] y) {
        a = Tanh(x)  b = Cast<to=1>(a)  c = Cast<to=1>(b)  d = Cast<to=1>(c)  e = Cast<to=1>(d)  f = Cast<to=1>(e)
        g = Cast<to=1>(f)  h = Cast<to=1>(g)  y = Neg(h) }"""
    model = f"model.onnx={support.save(tmp_path / 'm.onnx', text)}"
    strict = ("tuning.precisions=[fp16]", "verify.max_error=1e-5")
    tuning = cli(model, *QUICK, *FIXED, *strict, env=double(seconds_per_node=0.003)).ok().record["tuning"]
    assert tuning["changes"] == {}
    assert tuning["trials"][0]["outcome"].startswith("failed verification")


def test_a_range_gets_a_fixed_profile_at_its_opt_where_that_is_faster(cli, conv, double):
    run = cli(conv, "batch=[1,4,4]", *QUICK, *FIXED, env=double(seconds_for_a_range=0.03)).ok()
    assert run.record["tuning"]["changes"] == {"builder.opt_profile": True}
    assert run["benchmark"]["profile"] == 1


@pytest.mark.parametrize("shapes", [["batch=4"], ["batch=[1,4,4]", "benchmark.shapes=x:2x3x8x8"]])
def test_no_fixed_profile_is_tried_that_the_timed_shape_would_not_use(cli, conv, double, shapes):
    assert cli(conv, *shapes, *QUICK, *FIXED, env=double()).ok().record["tuning"]["trials"] == []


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
