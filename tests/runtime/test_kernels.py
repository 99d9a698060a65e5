"""Launches become a profile that adds up, and kernels are given to layers only where the evidence tells."""

import os

import msgspec
import pytest

from pipeline.core.errors import BuildError
from pipeline.core.record.kernels import KernelProfile
from pipeline.runtime import kernels
from pipeline.runtime.inspector import LayerProfile
from pipeline.trt import cupti
from pipeline.trt.cupti import Launch
from tests import support

CONV = "cudnn_generated_fort_native_sm90_convFwd_pointwise_knob_28_128x64x32_12_1_0"


def graph_runs(rows, runs=3):
    """Launches as CUPTI gives them: in no order, on a clock too large for a float. Rows are in microseconds."""
    origin = 1_800_000_000_000_000_000
    return [
        Launch(name, origin + run * 10**6 + start * 1000, origin + run * 10**6 + end * 1000, 7, run, index + 1, blocks)
        for run in range(runs)
        for index, (name, start, end) in enumerate(rows)
        for blocks in [0 if name == "memset" else 132]
    ][::-1]


def layers_of(names, tactics):
    rows = [(name, index, index + 1) for index, name in enumerate(names)]
    return [kernel.layer for kernel in kernels.summarize(graph_runs(rows), 3, tactics).kernels]


def test_overlapping_kernels_share_their_time():
    found = kernels.summarize(graph_runs([("a", 0, 10), ("b", 4, 12), ("c", 4, 6), ("d", 14, 15)]), 3, {})
    assert [(item.name, item.start_ms, item.ms) for item in found.kernels][1] == ("b", 0.004, 0.008)
    shares_us = [4 + 2 / 3 + 2, 2 / 3 + 2 + 2, 2 / 3, 1]
    assert [1000 * item.share_ms for item in found.kernels] == pytest.approx(shares_us, abs=1e-3)
    assert (found.span_ms, found.cuda_graph) == (0.015, True)


def test_one_slow_run_does_not_move_the_times():
    slow = Launch("a", 0, 10**9, 7, 99, 1, 132)
    found = kernels.summarize([*graph_runs([("a", 0, 10)], runs=2), slow], 3, {})
    assert (found.kernels[0].ms, found.span_ms) == (0.01, 0.01)


@pytest.mark.parametrize("kept", [0, 4, 5])
def test_a_trace_that_lost_records_is_refused(kept):
    with pytest.raises(BuildError, match="same kernels"):
        kernels.summarize(graph_runs([("a", 0, 1), ("b", 1, 2)])[:kept], 3, {})


@pytest.mark.parametrize(
    ("names", "tactics", "expected"),
    [
        ([CONV, "__myl_Mean_0x1", "memset", CONV], ["", "__myl_Mean_0x1", "__myelin_CASK_STUB"], "ABCC"),
        (["__myl_Cast", CONV, "split_k", "__myl_Cast"], ["__myl_Cast", "", "__myl_Cast"], "ABBC"),
        ([CONV, CONV, CONV, "__myl_Cast", CONV], ["", "", "__myl_Cast", ""], "???CD"),
        (["sm80_xmma_fprop_execute_kernel_trt", "x", "y"], ["sm80_xmma_fprop", "0x0"], "ABB"),
        ([CONV, "__myl_Cast"], ["__myl_Cast", "", "__myl_Cast"], "??"),
    ],
)
def test_kernels_are_given_to_layers_as_far_as_order_and_names_tell(names, tactics, expected):
    assert "".join(layer or "?" for layer in layers_of(names, dict(zip("ABCD", tactics, strict=False)))) == expected


def test_the_layer_profile_leaves_out_pseudo_layers_and_outliers():
    samples = {"conv": [1.0, 1.0, 1.0, 30.0], "signal": [0.001] * 4, "idle": [0.0] * 4, "in a loop": [0.5] * 24}
    described = [{"Name": "conv", "TacticName": "t"}, {"Name": "signal", "LayerType": "signal"}]
    layers = LayerProfile(samples, 4, {"Layers": described})
    assert layers.tactics == {"conv": "t", "in a loop": ""}
    assert [(row["averageMs"], row["percentage"]) for row in layers.profile()[1:]] == [(1, 25), (3, 75)]


def test_a_cupti_that_does_not_load_costs_only_the_kernels(cli, conv, double, tmp_path):
    (tmp_path / "broken" / "cupti").mkdir(parents=True)
    (tmp_path / "broken" / "cupti" / "__init__.py").write_text("raise OSError('no driver')", encoding="utf-8")
    env = double()
    env["PYTHONPATH"] += os.pathsep + str(tmp_path / "broken")
    run = cli(conv, env=env).ok()
    assert "kernels were not traced" in run.notes
    assert (run.folder / "profile.json").exists()
    assert not (run.folder / "kernels.json").exists()


@pytest.mark.gpu
@pytest.mark.skipif(not cupti.is_installed(), reason="cupti-python is not installed")
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_real_kernels_have_layers_and_add_up(cli, gpu_host, cuda_graph):
    run = cli(
        "model=dual_input",
        "precision=fp16",
        "batch=8",
        f"benchmark.cuda_graph={cuda_graph}",
        "benchmark.duration_s=0.2",
    ).ok()
    found = msgspec.json.decode((run.folder / "kernels.json").read_bytes(), type=KernelProfile)
    assert found.cuda_graph is cuda_graph
    assert {item.layer for item in found.kernels} == {
        row["name"] for row in support.read_json(run.folder / "profile.json")[1:]
    }
    assert sum(item.share_ms for item in found.kernels) == pytest.approx(
        run["benchmark"]["compute_ms"]["median"], rel=0.25
    )
