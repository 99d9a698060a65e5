"""Pins that pass are applied, unless the user has taken the choice of types into their own hands."""

import shlex

import pytest

from pipeline.build import build_stage
from tests import exported_cases

SHAPES = {"float_range": ["shapes=x:1x4000"], "gru_with_lengths": [], "variance_by_difference": []}


@pytest.fixture
def case(cli, tmp_path):
    def run(name, *overrides, **options):
        model = f"model.onnx={exported_cases.write(name, tmp_path)}"
        return cli(model, "precision=fp16", "stages=[build,verify]", *SHAPES[name], *overrides, **options)

    return run


@pytest.mark.parametrize("name", SHAPES)
def test_passes_with_no_second_command(case, name, gpu_host):
    run = case(name, env=gpu_host).ok()
    assert run["verify"]["status"] == "passed"
    assert not (run.folder / "failing_inputs.npz").exists()


def test_a_repair_is_reported_remembered_and_can_be_run_again(case, cli):
    first = case("variance_by_difference").ok()
    (repair,) = first["build"]["repairs"]
    assert set(repair["nodes"]) <= {item["node"] for item in first["build"]["kept_fp32"]}
    assert "repaired with" in first.notes
    again = case("variance_by_difference", "verify.repair_budget_s=0.000001").ok()
    assert (again["build"]["engine"], again["build"]["reused"]) == (first["build"]["engine"], True)
    saved = cli(*shlex.split(repair["command"].replace("\\", "/"))[3:]).ok()
    assert (saved["build"]["engine"], saved["build"].get("repairs")) == (first["build"]["engine"], None)


@pytest.mark.parametrize("choice", ["verify.repair=suggest", "casting.protect=false"])
def test_pins_are_only_suggested(case, choice):
    run = case("variance_by_difference", choice).refused("it passes with", "casting.keep_nodes", code=4)
    assert run["verify"]["repair"]["nodes"]
    assert (run.folder / "failing_inputs.npz").exists()


def test_notes_about_an_attempt_that_was_repaired_are_dropped(case, monkeypatch):
    def noting(component, settings, context, real=build_stage.build_engine):
        context.note(f"{len(settings.casting.keep_nodes) > 0} pins")
        return real(component, settings, context)

    monkeypatch.setattr(build_stage, "build_engine", noting)
    notes = case("variance_by_difference").ok().notes
    assert ("True pins" in notes, "False pins" in notes, "repaired with" in notes) == (True, False, True)
