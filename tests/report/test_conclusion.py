"""What a run prints: an error first, few notes, and one last sentence."""

import contextlib
import io
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from pipeline.core.record import stored
from pipeline.core.record.step import Note, Step
from pipeline.core.record.verify import Check, VerifyFacts
from pipeline.report import conclusion, notes, terminal
from tests import support

RECORDED = stored.read_run(support.ROOT / "tests" / "evidence" / "superres")


def last_line(run):
    return run.out.splitlines()[-1]


def test_a_first_run_with_no_gpu_says_what_is_left_to_do(cli, conv):
    run = cli(conv, "precision=fp16").ok()
    assert last_line(run) == (
        "Built the fp16 engine; its graph matches the source model on synthetic inputs, but the engine itself was not "
        "run; next, run the same command on a host with a suitable GPU, with verify.data= set to real inputs."
    )
    assert "incomplete" not in run.out and "stored" not in run.out
    assert last_line(run) in (run.folder / "report.html").read_text(encoding="utf-8")
    assert "it differs from the stored engine: precision" in cli(conv, "precision=fp32", "stages=[build]").ok().out


def test_the_next_step_for_an_unverified_export_verifies_it(cli, conv, double):
    assert "exported it to ship; " in (first := last_line(cli(conv, "export.to=ship", env=double(gpus=0)).ok()))
    assert "next, run the same command with engine=ship on a host" in first
    again = last_line(cli(conv, "export.to=ship", env=double(gpus=0)).ok())
    assert again.startswith("Built nothing, because the export in ship is current; next, run the same command")
    cli(conv, "export.to=ship", "engine=ship", env=double()).ok()
    assert support.read_json("ship/export.json")["verified"]["status"] == "passed"


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ("[parse]", "Parsed the model and built nothing; nothing was verified; next, add build and verify to stages=."),
        ("[build]", "Built the engine; nothing was verified; next, add verify to stages=."),
    ],
)
def test_stages_that_were_left_out_are_named(cli, conv, stages, expected):
    assert last_line(cli(conv, f"stages={stages}").ok()) == expected


def test_a_verified_engine_is_ready_only_after_real_inputs(cli, conv, double):
    checked = (conv, "stages=[build,verify]", "batch=2")
    assert last_line(cli(*checked, env=double()).ok()).endswith("run it again with verify.data= set to real inputs.")
    np.save("inputs.npy", np.random.default_rng(0).random((4, 3, 8, 8), "float32"))
    assert last_line(cli(*checked, "verify.data=inputs.npy", "export.to=ship", env=double()).ok()) == (
        "Reused the stored engine and exported it to ship; it matches the source model on real inputs; it is ready to "
        "deploy."
    )


def test_an_untrained_model_is_never_called_ready():
    parsed = replace(RECORDED.parse, facts=replace(RECORDED.parse.facts, untrained=True))
    verified = Step("passed", VerifyFacts(Check("passed"), Check("passed"), "real"))
    assert "weights are random" in conclusion.sentence(replace(RECORDED, parse=parsed, verify=verified))


def test_an_error_comes_first_and_only_once(cli, conv):
    run = cli(conv, "precision=fp16", "verify.max_error=1e-9", "verify.repair_budget_s=0").refused(code=4)
    record = stored.read_run(run.folder)
    with contextlib.redirect_stdout(both := io.StringIO()), contextlib.redirect_stderr(both):
        terminal.show_run(record, run.folder)
    lines = both.getvalue().splitlines()
    assert lines[0].startswith("error: the graph does not match")
    assert both.getvalue().count(record.verify.facts.graph.reason) == 1
    assert not any(line.startswith(("benchmark", "note:")) for line in lines)
    assert lines[-1] == "Built the fp16 engine, but verification failed; see the error above."


def test_like_notes_are_joined_and_the_rest_is_left_to_the_report(capsys):
    constant = [Note("warning", f"output 'y{index}' is constant, so it's no proof.") for index in range(6)]
    plain = [Note("note", f"step {index} was taken.") for index in range(5)]
    terminal.show_run(replace(RECORDED, notes=(*plain, *constant)), Path("run"))
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith(("warning", "note"))] == [
        "warning: output 'y0' is constant, so it's no proof. The same goes for 'y1', 'y2', 'y3' and 2 more.",
        *(f"note: step {index} was taken." for index in (2, 3, 4)),
    ]
    assert lines[-2].endswith("(with 2 more notes)")
    assert notes.joined(constant)[0].text.endswith("'y4' and 'y5'.")


def test_a_sweep_ends_with_a_count_of_what_was_checked(cli, conv):
    sweep = cli("-m", conv, "precision=fp16", "verify.max_error=0.1,1e-9", "verify.repair_budget_s=0").refused(code=4)
    assert last_line(sweep) == (
        "Of 2 jobs, 1 failed and 1 finished without verifying an engine; see the errors above, and verify on a host "
        "with a suitable GPU."
    )
