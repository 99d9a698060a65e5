"""Which baseline a job is gated against."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from pipeline.core.errors import InputError
from pipeline.core.record.gate import GateFigures, ModelIdentity
from pipeline.deploy import gate
from tests import support

OLD = ModelIdentity("net", False, "sha", "here", ("x",), "layers")
OTHER = ModelIdentity("other", False, "new", "there", ("x",), "other layers")


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        (OLD, replace(OTHER, sha256="sha"), True),
        (OLD, replace(OTHER, structure="layers"), True),  # new weights, in a new file
        (OLD, replace(OTHER, place="here"), True),  # edited in place
        (OLD, replace(OTHER, name="net"), True),
        (OLD, OTHER, False),
        (OLD, replace(OTHER, place="here", inputs=("ids",)), False),
        (replace(OLD, name="model"), replace(OTHER, name="model"), False),
        (replace(OLD, structure=None), replace(OTHER, structure=None), False),
        (replace(OLD, named=True), replace(OTHER, named=True, structure="layers"), False),
    ],
)
def test_a_later_version_is_told_from_another_model(old, new, same):
    baseline = gate.Baseline(Path("base"), GateFigures(old, 1, None, None, None))
    if same:
        assert gate.check_model(baseline, new) is None
    else:
        with pytest.raises(InputError, match="another model"):
            gate.check_model(baseline, new)


def test_another_models_baseline_is_refused_before_the_build_and_new_weights_are_gated(cli, conv):
    base = f"baseline={cli(conv, 'stages=[build]').ok().folder}"
    other = support.save(Path("other.onnx"), "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    assert cli(f"model.onnx={other}", base).refused("another model")["build"]["status"] == "skipped"
    retrained = f"model.onnx={support.conv_file(Path('v2.onnx'), seed=1)}"
    assert cli(retrained, base, "stages=[build]").ok().record["gate"]["status"] == "passed"


@pytest.mark.slow
def test_each_job_is_gated_against_its_match_and_those_with_none_are_named(cli, conv):
    first = cli("-m", conv, "batch=1,2").ok().folder
    second = cli("-m", conv, "batch=2,3", "precision=fp16", f"baseline={first}").refused("job 0: worse", code=5)
    assert "job 1 was not gated" in second.out
    gates = [support.read_json(path)["gate"] for path in sorted(second.folder.glob("*/run.json"))]
    assert [Path(gates[0]["baseline"]).name[0], gates[1]["status"]] == ["1", "skipped"]
    cli(conv, "batch=3", f"baseline={first}").refused("no match")
    cli("export", second.folder, "--to", "out").refused("job 0 was not exported", code=5)
    assert [path.name[0] for path in Path("out").iterdir()] == ["1"]
