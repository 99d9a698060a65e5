from pathlib import Path

from tests import support


def test_an_unverified_engine_is_exported_with_a_warning_and_nothing_is_overwritten(cli, conv):
    run = cli(conv).ok()
    assert "unverified" in cli("export", run.folder, "--to", "out").ok().out
    assert Path("out/engine.plan").read_bytes() == Path(run["build"]["engine"]).read_bytes()
    cli("export", run.folder, "--to", "out").refused("not empty")
    cli("export", run.folder, "--to", "repository", "--format", "triton").refused("backend=tensorrt")
    cli("export", "out", "--to", "other").refused("not a run folder")


def test_an_engine_that_failed_in_any_run_is_refused(cli, conv, double):
    built = cli(conv, "stages=[build]", env=double(gpus=0)).ok()
    cli(conv, "verify.repair_budget_s=0", env=double(gain=2)).refused(code=4)
    cli("export", built.folder, "--to", "out").refused("failed verification", code=4)


def test_a_stricter_trial_does_not_block_the_run_that_passed_nor_does_moving_the_project(cli, conv):
    good = cli(conv, "precision=fp16", "casting.uint8_inputs=[x]", "model.preprocess.mean=[0.5]").ok()
    trial = ("precision=fp16", "casting.uint8_inputs=[x]", "model.preprocess.mean=[0.5]", "verify.max_error=1e-9")
    strict = cli(conv, *trial, "verify.repair_budget_s=0").refused(code=4)
    assert strict["build"]["engine"] == good["build"]["engine"]
    Path("moved").mkdir()
    for name in ("engines", good.folder.name, strict.folder.name):
        Path(name).rename(Path("moved", name))
    cli("export", Path("moved", strict.folder.name), "--to", "out").refused("failed verification", code=4)
    cli("export", Path("moved", good.folder.name), "--to", "out").ok()
    steps = support.read_json("out/export.json")["preprocessing"]["x"]
    assert (steps["declared"], steps["layout"], steps["mean"], steps["in_engine"]) == (
        True,
        "nhwc",
        [0.5],
        ["scale", "mean", "std"],
    )
