"""The search for equal forms. Engines are really built, and the double gives each operator a simulated time."""

import shlex
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.core.record.gpu import Gpu
from pipeline.core.record.kernels import Kernel, KernelProfile
from pipeline.graph.forms.catalog import Site
from pipeline.runtime.inspector import LayerProfile
from pipeline.tuning import layer_times
from pipeline.tuning.layer_times import EngineProfile, LayerTime
from pipeline.tuning.sites import FormChoice, SiteGroup, without_overlaps
from pipeline.tuning.tiny_engines import relative_errors
from tests import support
from tests.tuning.test_tuning import FIXED, QUICK

POOL = """
g (float[6, 1, 8, 8] x) => (float[6, 1, 4, 4] y) {
    a = Tanh(x)  b = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(a)  y = Neg(b)
}"""
# The first pool is that of POOL, under another name. The Erf is too far from both to be in their tiny engines.
TWO_POOLS = """
g (float[6, 1, 8, 8] x, float[6, 1, 8, 8] u, float[4] v) => (float[6, 1, 4, 4] y, float[6, 1, 4, 4] z, float[4] w) {
    a = Tanh(x)  mean = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(a)  y = Neg(mean)
    c = Tanh(u)  most = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c)  z = Neg(most)
    w = Erf(v)
}"""
# Milliseconds. A Neg has no forms, and leaves each pool a share of the time that is worth up to three forms.
SLOW_POOLS = {"*": 0.002, "AveragePool": 1.0, "MaxPool": 0.9, "Conv": 2.0, "Slice": 2.0, "Neg": 15, "Neg+Erf": 7}


@pytest.fixture
def tune(cli, double, tmp_path):
    def run(text, *overrides, simulated_ms=SLOW_POOLS, **host):
        model = f"model.onnx={support.save(tmp_path / 'm.onnx', text)}"
        return cli(model, *QUICK, *FIXED, *overrides, env=double(simulated_ms=simulated_ms, **host)).ok()

    return run


def test_a_layers_best_form_is_found_once_and_then_serves_other_models_and_hosts(cli, tune, tmp_path):
    first = tune(POOL, "precision=fp16")
    tuning = first.record["tuning"]
    assert tuning["changes"] == {"tuning.forms": ["make_b:as_reduction"]}
    (site,) = tuning["sites"]
    assert (site["winner"], site["timed_now"]) == ("as_reduction", True)
    assert site["saved_ms"]["as_reduction"] == pytest.approx(0.996)
    assert site["saved_ms"]["as_slices"] < 0
    assert list(site["saved_ms"])[-1] == "as_reduction", "it leaves too little to gain for another form to be timed"
    assert "as_reduction:\n        saves" in (first.folder / "report.html").read_text(encoding="utf-8")
    rebuilt = cli(*shlex.split(tuning["command"])[3:], "engines_dir=elsewhere", "stages=[build]").ok()
    assert rebuilt["build"]["recipe"] == first["build"]["recipe"]

    renamed = POOL.replace(" b = ", " mean = ").replace("(b)", "(mean)")
    second = tune(renamed, "precision=fp16").record["tuning"]
    assert second["changes"] == {"tuning.forms": ["make_mean:as_reduction"]}
    assert [site["timed_now"] for site in second["sites"]] == [False]

    assert "tuning results" in cli("cache", "export", "winners.zip", "--only-winners").ok().out
    cli("cache", "import", "winners.zip", "engines_dir=laptop").ok()
    assert "Test GPU (8.6)" in cli("cache", "list", "engines_dir=laptop").ok().out
    job = (f"model.onnx={support.save(tmp_path / 'two.onnx', TWO_POOLS)}", "tune=true", "engines_dir=laptop")
    untimed = cli(*job, "precision=fp16").ok()
    learned = untimed.record["tuning"]
    assert (learned["status"], learned["speedup"]) == ("skipped", None)
    assert "nothing was timed here" in learned["reason"]
    assert learned["timed_on"].startswith("Test GPU (8.6) with TensorRT-RTX")
    assert untimed["build"]["forms"] == ["make_mean:as_reduction"]
    assert untimed["verify"]["graph"]["status"] == "passed"
    other_precision = cli(*job, "precision=tf32", "stages=[build]").ok().record["tuning"]
    assert "nothing that won on Test GPU (8.6) fits this model" in other_precision["reason"]
    cli(*job, "tuning.gpu=A100", "stages=[build]").refused("no winners for 'A100'", "Test GPU (8.6)")


@pytest.mark.slow
def test_an_architecture_that_was_tuned_before_races_only_its_winner(tune):
    first = tune(POOL).record["tuning"]
    second = tune(POOL).record["tuning"]
    assert second["changes"] == first["changes"] != {}
    assert ([trial["outcome"] for trial in second["trials"]], second.get("sites")) == (["kept"], None)


@pytest.mark.slow
def test_a_form_that_tensorrt_computes_wrongly_loses_to_a_slower_one(tune):
    costs = SLOW_POOLS | {"Slice": 0.002, "ReduceMean": 0.3}
    tuning = tune(POOL, simulated_ms=costs, wrong_ops=["Slice"]).record["tuning"]
    assert tuning["sites"][0]["saved_ms"]["as_slices"] is None
    assert tuning["changes"] == {"tuning.forms": ["make_b:as_reduction"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "outcome"),
    [
        ({"simulated_ms": SLOW_POOLS | {"ReduceMean+Erf": 3.0}}, "not faster"),
        ({"wrong_ops": ["ReduceMean"], "wrong_only_beside": ["Erf"]}, "failed verification"),
    ],
)
def test_a_form_that_misleads_in_its_tiny_engine_is_left_out_and_the_others_are_kept(cli, tune, trouble, outcome):
    tuning = tune(TWO_POOLS, **trouble).record["tuning"]
    assert [site["winner"] for site in tuning["sites"]] == ["as_reduction"] * 2
    assert tuning["trials"][0]["outcome"].startswith(outcome)
    assert tuning["changes"] == {"tuning.forms": ["make_most:as_reduction"]}
    with_no_gpu = cli("model.onnx=m.onnx", "tune=true", "stages=[build]").ok()
    assert with_no_gpu["build"]["forms"] == ["make_most:as_reduction"]


def test_a_site_has_the_time_of_its_layers_and_of_the_unnamed_ones_beside_them():
    named = [frozenset({"a/Conv"}), frozenset(), frozenset({"b/Conv/safe", "b/Relu"}), frozenset({"c"}), frozenset()]
    profile = EngineProfile("tensorrt", [LayerTime(nodes, 2**place) for place, nodes in enumerate(named)], 31, 1)
    assert [layer.ms for layer in profile.layers_of(["b/Conv"])] == [2, 4]
    assert LayerTime(frozenset(), 0.5, limit_ms=0.14).excess_ms == pytest.approx(0.3)
    assert LayerTime(frozenset(), 0.002).excess_ms == 0


@pytest.mark.parametrize(("layer", "expected_ms"), [("conv", 0.5), (None, 0.7)])
def test_kernels_times_serve_only_where_their_layers_are_known(layer, expected_ms):
    profiled = LayerProfile({"conv": [0.7]}, 1, {"Layers": [{"Name": "conv", "Metadata": "[ONNX Layer: c]"}]})
    traced = KernelProfile(1, 1, True, 0.5, (Kernel("fprop", 0, 0.5, 0.5, 0, 64, layer),))
    host = SimpleNamespace(gpu=Gpu(0, "Test GPU", "", "8.6", 1, 28, 1700, 7500, 192))
    (joined,) = layer_times.join(profiled, traced, None, host)
    assert (joined.nodes, joined.ms) == (("c",), expected_ms)


@pytest.mark.parametrize(("together_ms", "picked"), [(6, ["both"]), (4, ["first", "second"])])
def test_a_form_of_several_layers_must_beat_their_own_forms_together(together_ms, picked):
    def choice(name, nodes, saved_ms):
        site = Site(name, "layer", nodes, name)
        return FormChoice(site, "form", saved_ms, SiteGroup((site,), "fp16"))

    choices = [choice("first", ("a",), 3), choice("both", ("a", "b"), together_ms), choice("second", ("b",), 2)]
    assert [kept.site.name for kept in without_overlaps(choices)] == picked


def test_one_wrong_or_missing_value_shows_in_a_forms_errors():
    plain = np.array([1, -4, np.nan, 2], np.float16)
    assert relative_errors(plain, plain) == (0, 0)
    assert relative_errors(plain, np.array([1, -4, 0, 4], np.float16))[0] == 0.5
    assert relative_errors(plain, np.array([1, np.nan, 0, 2], np.float16))[0] == np.inf


@pytest.mark.gpu
@pytest.mark.slow
def test_the_forms_of_a_wide_grouped_convolution_are_timed_on_a_real_gpu(cli, tmp_path):
    text = """g (float[1, 768, 499] x) => (float[1, 768, 500] y) {
        c = Conv<group=16, pads=[64, 64]>(x, w)  y = Tanh(c) }"""
    model = support.save(tmp_path / "m.onnx", text, w=(768, 48, 128))
    run = cli(f"model.onnx={model}", "precision=fp16", "tune=true", "benchmark.duration_s=0.1", env={}).ok()
    (site,) = run.record["tuning"]["sites"]
    assert site["ms"] > site["limit_ms"] > 0
    assert any(saved_ms is not None for saved_ms in site["saved_ms"].values())
    assert run["verify"]["engine"]["status"] == "passed"
    assert run["benchmark"]["limit"]["limit_ms"] < run["benchmark"]["compute_ms"]["median"]
