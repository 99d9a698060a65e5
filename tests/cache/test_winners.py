import pytest

from pipeline.cache import selection, winners
from pipeline.cache.entries import Store
from pipeline.cache.winners import Measured, TimedOn, WinnerStore
from tests import support

ADA, HOPPER = TimedOn("NVIDIA L4", "8.9", "tensorrt_rtx", "1.7"), TimedOn("NVIDIA H100", "9.0", "tensorrt_rtx", "1.4")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "engines")


def test_results_of_one_subject_and_gpu_are_merged_and_others_are_apart(store):
    WinnerStore(store, ADA).add("conv", Measured({"padded": 0.2, "folded": None}))
    WinnerStore(store, ADA).add("conv", Measured({"product": -0.1}, kept=("padded",)))
    WinnerStore(store, HOPPER).add("conv", Measured({"padded": -3.0}))
    assert WinnerStore(store, ADA).read("conv") == Measured(
        {"padded": 0.2, "folded": None, "product": -0.1}, kept=("padded",)
    )
    assert WinnerStore(store, ADA).read("pool") == Measured()
    assert sorted(host.gpu for host in winners.hosts(store)) == ["NVIDIA H100", "NVIDIA L4"]
    assert [winners.timed_on(entry) for entry in selection.winners_of(store, ["sm90"]).entries] == [HOPPER]


def test_results_in_another_format_count_as_absent(store, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(winners, "FORMAT", winners.FORMAT + 1)
        WinnerStore(store, ADA).add("conv", Measured({"padded": 0.2}))
    assert (WinnerStore(store, ADA).read("conv"), winners.hosts(store)) == (Measured(), [])


def test_with_results_for_two_gpus_a_build_with_none_asks_which(cli, store, tmp_path):
    for host in (ADA, HOPPER):
        WinnerStore(store, host).add("conv", Measured({"padded": 0.2}))
    job = (f"model.onnx={support.conv_file(tmp_path / 'm.onnx')}", "tune=true", "stages=[build]")
    assert "set tuning.gpu" in cli(*job).ok().record["tuning"]["reason"]
    assert "nothing that won on NVIDIA L4 (8.9) fits" in cli(*job, "tuning.gpu=l4").ok().record["tuning"]["reason"]


def test_a_bundle_of_winners_needs_some(cli):
    cli("cache", "export", "winners.zip", "--only-winners").refused("has no tuning results", "tune=true")
