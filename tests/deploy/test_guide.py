"""docs/release.md, executed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from pipeline.cli.main import main
from tests import support

GUIDE = (support.ROOT / "docs" / "release.md").read_text(encoding="utf-8")


def written(folder="dist"):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_guide_runs_and_prints_what_it_shows(capsys):
    for name, text in re.findall(r"`(conf/[\w/]+\.yaml)`:\n\n```yaml\n(.*?)```", GUIDE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    Path("models").mkdir()
    for seed, name in enumerate(["models/detector", "models/classifier", "models/upscaler", "retrained"]):
        support.conv_file(Path(f"{name}.onnx"), seed=seed)
    before = {}
    for block in re.findall(r"```console\n(.*?)```", GUIDE, re.DOTALL):
        for command, shown in re.findall(r"\$ (.*)\n([^$]*)", block):
            words = shlex.split(command)
            if words[0] == "cp":
                before = written()
                shutil.copyfile(*words[1:])
                shutil.rmtree("engines")  # as on a fresh runner
                continue
            assert main(words[3:]) == (6 if "stale" in shown else 0)
            assert capsys.readouterr().out.replace("\\", "/").endswith(shown.removeprefix("...\n"))
    replaced = {path.parent.as_posix() for path, state in written().items() if before[path] != state}
    assert replaced == {"dist/classifier/sm8.6", "dist/classifier/sm8.9"}
    assert len(list(Path("engines/plans").iterdir())) == 2
    gates = [support.read_json(path)["gate"] for path in sorted(Path("outputs/second").glob("*/run.json"))]
    assert [(gate["status"], Path(gate["baseline"]).name[0]) for gate in gates] == [("passed", job) for job in "012345"]

    assert main(["export", "outputs/second", "--to", "copies"]) == 0
    plans = [sorted(path.read_bytes() for path in Path(top).rglob("engine.plan")) for top in ("copies", "dist")]
    assert plans[0] == plans[1]

    steps = yaml.safe_load(re.findall(r"```yaml\n(jobs:.*?)```", GUIDE, re.DOTALL)[0])["jobs"]["engines"]["steps"]
    (line,) = [step["run"] for step in steps if "-m pipeline" in step.get("run", "")]
    assert main(shlex.split(line.partition("||")[0])[3:]) == 0
