"""What the terminal, the page and the summaries say of a record."""

import csv
from pathlib import Path

import pytest
from msgspec.structs import replace

from pipeline.core import files
from pipeline.core.record import stored
from pipeline.core.record.build import Repair
from pipeline.core.record.export import ExportFacts
from pipeline.core.record.parse import LoweredNode
from pipeline.core.record.step import Step
from pipeline.core.record.verify import Check, OutputCheck, Score, VerifyFacts
from pipeline.core.signature.info import TensorInfo
from pipeline.report import ci, comparison_page, run_page, summary, terminal
from pipeline.report.advice import from_run
from tests import support

RECORDED = stored.read_run(support.ROOT / "tests" / "evidence" / "superres")
PASSED = Check("passed", max_error=0.001, rms_error=0.0001)
SKIPPED = Check("skipped", "this host cannot run it")


def verified(graph, engine):
    return replace(RECORDED, verify=Step("passed", VerifyFacts(graph, engine, "real")))


def amended(step, **facts):
    found = getattr(RECORDED, step)
    return replace(RECORDED, **{step: replace(found, facts=replace(found.facts, **facts))})


@pytest.fixture
def shown(capsys):
    """Everything that is written about a record, by where."""

    def show(record):
        folder = Path("run")
        files.write_json(folder / "run.json", stored.as_json(record))
        assert stored.read_run(folder) == record
        run_page.write(folder / "report.html", folder, record, from_run.read(folder, record))
        ci.write(folder, record)
        comparison_page.write(folder / "sweep.html", [folder])
        terminal.show_run(record, folder)
        found = {"terminal": capsys.readouterr().out}
        terminal.show_sweep(summary.write(folder, [(0, folder, [])]), folder)
        found["sweep"] = capsys.readouterr().out
        names = ("report.html", "sweep.html", "summary.md", "summary.csv")
        return found | {name: (folder / name).read_text(encoding="utf-8-sig") for name in names}

    return show


@pytest.mark.parametrize(
    ("record", "status", "outcome"),
    [
        (RECORDED, "passed, but nothing was verified", "unverified"),
        (verified(PASSED, SKIPPED), "passed, but the engine was not verified", "unverified"),
        (verified(PASSED, PASSED), "passed", "passed"),
    ],
)
def test_only_a_verified_engine_is_a_green_pass(shown, record, status, outcome):
    found = shown(record)
    assert ("it matches the source model" in found["terminal"]) == (outcome == "passed")
    assert found["summary.md"].partition("\n")[0].endswith(status)
    assert f'<span class="badge {outcome}">{outcome}</span></h1>' in found["report.html"]
    assert ("badge passed" in found["sweep.html"]) == ("passed" in found["sweep"]) == (outcome == "passed")
    (row,) = csv.DictReader(found["summary.csv"].splitlines())
    assert (row["status"], row["outcome"]) == ("passed", outcome)


def test_everything_speaks_in_the_terms_of_the_task(shown):
    words = "same top-1 on 255 of 256"
    output = OutputCheck("logits", "passed", max_error=0.001, task="classes", summary=words)
    check = replace(PASSED, summary=words, outputs=(output,), scores=(Score("accuracy", 0.7612, 0.7573, 256),))
    found = shown(verified(PASSED, check))
    assert [place for place, text in found.items() if words not in text or "proves little" in text] == []
    assert all(figure in found[place] for figure in ("0.7612", "0.7573") for place in ("report.html", "summary.csv"))


def test_a_pass_on_weak_data_says_so_everywhere(shown):
    found = shown(verified(PASSED, replace(PASSED, summary="0 of 0 objects", caveats=("no object was found",))))
    assert [place for place, text in found.items() if "proves little" not in text] == ["summary.csv"]
    assert "no object was found" in found["summary.csv"]


def test_an_older_record_keeps_its_figures(shown):
    output = OutputCheck("logits", "passed", top1_agreement=0.875, psnr_db=41.25)
    found = shown(verified(replace(PASSED, outputs=(output,)), SKIPPED))
    assert "same top-1 on 87.5%, PSNR 41.2 dB" in found["report.html"]
    assert "max error 0.001, RMS 0.0001, on real inputs" in found["terminal"]


def test_a_gate_that_was_skipped_is_listed_with_its_reason(shown):
    found = shown(replace(RECORDED, gate=Step("skipped", reason="the baseline has no such job")))
    assert "| gate | skipped | the baseline has no such job |" in found["summary.md"]


def test_lowered_nodes_are_grouped_in_the_terminal_and_all_listed_in_the_report(shown):
    nodes = tuple(LoweredNode(f"<pick{n}>", "NonZero", "masks", "a Where") for n in range(30))
    found = shown(amended("parse", lowered=nodes))
    assert "30 nodes that TensorRT refuses or gets wrong" in found["terminal"]
    assert "NonZero '<pick0>' and 29 more: by a Where" in found["terminal"]
    assert "&lt;pick29&gt;" in found["report.html"]


def test_a_repair_is_shown_with_its_cause_and_how_to_keep_it(shown):
    repair = Repair("casting.keep_nodes", ("Mul_3",), "casting.keep_nodes=[Mul_3]", "the command", "it overflows.")
    found = shown(amended("build", repairs=(repair,)))
    assert "repaired: 1 node added to casting.keep_nodes" in found["terminal"]
    assert all(words in found["report.html"] for words in ("Mul_3", "it overflows.", "the command"))
    assert next(csv.DictReader(found["summary.csv"].splitlines()))["repaired_nodes"] == "1"


@pytest.mark.parametrize(
    ("status", "was", "why", "state", "words"),
    [
        ("passed", "missing", (), "written", "dist/m was written"),
        ("passed", "stale", ("weights changed",), "replaced", "dist/m was replaced (weights changed)"),
        ("skipped", "current", (), "current", "dist/m is current"),
    ],
)
def test_an_export_says_what_became_of_it(shown, status, was, why, state, words):
    found = shown(replace(RECORDED, export=Step(status, ExportFacts("dist/m", "plain", was, why))))
    assert all(words in found[place] for place in ("terminal", "report.html", "summary.md"))
    assert all(state in found[place] for place in ("sweep", "sweep.html", "summary.csv"))


def test_a_failed_check_is_summed_up_by_its_reason(shown):
    check = Check("failed", "output 'y' is 2 instead of 3", summary="same top-1 on 8 of 8")
    found = shown(replace(verified(check, SKIPPED), status="failed"))
    assert [place for place, text in found.items() if "is 2 instead of 3" not in text] == []
    assert "8 of 8" not in found["sweep"]


def test_the_engines_inputs_are_shown_where_they_are_not_the_models(shown):
    assert shown(RECORDED)["terminal"].count(" -> output:0 ") == 1
    frames = (TensorInfo("input:0", "uint8", (1, 720, 1280, 3)),)
    assert "input:0 1x720x1280x3 uint8 -> output:0" in shown(amended("build", inputs=frames))["terminal"]
