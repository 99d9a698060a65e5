"""Questions that people asked a forum, answered from runs recorded on a GPU. test_trtexec.py has those from logs."""

import re
import shutil

from pipeline.report.advice.from_files import gather
from tests import support
from tests.trt.test_trtexec import EVIDENCE, explained


def test_superres_has_a_full_gpu_and_a_slow_tail(cli):
    (found,) = explained(cli, EVIDENCE / "superres")
    assert list(found) == ["misaligned", "upsampling", "gpu_full"]
    assert "Conv_23" in found["misaligned"]["numbers"]
    assert "in front of the shuffle" in found["upsampling"]["action"]
    assert "full at batch 1" in found["gpu_full"]["title"]


def test_sibling_outputs_ran_as_separate_layers(cli):
    finding = explained(cli, EVIDENCE / "dual_input")[0]["unfused_outputs"]
    assert "because they are network outputs" in finding["title"]
    assert "separate layers" in finding["numbers"]


def test_yolov3_does_not_fill_a_large_gpu_at_batch_1(cli):
    (found,) = explained(cli, EVIDENCE / "yolov3_spp")
    assert "Batch 8 gives 1.90 times" in found["batching_helps"]["numbers"]
    assert "gpu_full" not in found
    assert found["slow_range"]["title"] == "Batch 2 is slower for each sample than batch 1"


def test_a_profile_of_tiny_layers_is_set_aside(cli):
    """Its layers sum to 3.6 times the engine's time, four of the nine launch nothing, and one query stalled."""
    (found,) = explained(cli, EVIDENCE / "dual_input")
    assert set(found) == {"copies", "unfused_outputs", "profile_off"}
    assert " ms" not in found["unfused_outputs"]["numbers"]
    (evidence,) = gather([EVIDENCE / "dual_input"])
    assert len(evidence.layers) == 5
    assert evidence.variation < 0.02


def test_a_damaged_run_folder_is_refused_by_name(cli, tmp_path):
    folder = shutil.copytree(EVIDENCE / "dual_input", tmp_path / "run")
    (folder / "costs.json").write_text('{"format": 1, "nodes": [{"name": 3}]}', encoding="utf-8")
    cli("explain", folder).refused("costs.json' is damaged")


def test_the_examples_in_the_manual_are_what_explain_prints(cli):
    page = (support.ROOT / "docs" / "advice.md").read_text(encoding="utf-8")
    examples = re.findall(r"```sh\npython -m pipeline explain (\S+)\n```\n\n```\n(.*?)```", page, re.DOTALL)
    assert len(examples) == page.count("```sh")
    for path, shown in examples:
        printed = " ".join(cli("explain", support.ROOT / path).ok().out.split())
        assert [line for line in shown.splitlines() if " ".join(line.split()) not in printed] == []
