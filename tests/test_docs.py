"""The docs match the product, and their commands run. As a script, this rewrites the table of keys."""

import json
import re
import shlex
from pathlib import Path

import pytest

from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.graph.lowering import lowering_pass, rule
from pipeline.graph.lowering.rules import LOWERING_RULES
from pipeline.graph.rewrites import REWRITES
from pipeline.report.advice.rules import RULES
from pipeline.trt.trtexec.command import FLAGS
from pipeline.verify.metrics.tensor_errors import TOLERANCES
from tests import support
from tests.graph.lowering import backend

PAGES = [*sorted(support.ROOT.glob("*.md")), *sorted((support.ROOT / "docs").glob("*.md"))]
MARK = "from pipeline/config/. -->\n"


def page(name):
    return (support.ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def table_of_keys():
    rows = [
        f"| `{key}` | `{field.metadata['inherit'] or json.dumps(field.default).replace(chr(34), '')}` | "
        f"{field.metadata['doc']} |\n"
        for key, field in options.walk(Settings)
    ]
    return "\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def test_the_config_reference_is_the_schema():
    assert page("config").partition(MARK)[2] == table_of_keys()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_keys_and_links_exist(path):
    text, keys = path.read_text(encoding="utf-8"), {key for key, _ in options.walk(Settings)}
    groups = "model|builder|casting|calibration|cache|verify|benchmark|tuning|gate|lowering|export"
    named = set(re.findall(rf"(?<![\w./])(?:{groups})\.[a-z_0-9.]*[a-z_0-9]", text))
    named = {name for name in named if not name.startswith("model.parts.")}  # users name their parts
    sections = {key.rpartition(".")[0] for key in keys}
    files = {"model.plan", "model.data", "model.onnx.data", "export.json", "tuning.md", "lowering.md"}
    assert {name.removesuffix(".0") for name in named} - keys - sections - files == set()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = path.parent / target if target else path
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_lists_are_whole():
    assert [name for name in REWRITES if f"`{name}`" not in page("tuning")] == []
    assert [kind.name for kind in LOWERING_RULES if kind.becomes and f"`{kind.name}`" not in page("lowering")] == []
    assert [item.__name__ for item in RULES if f"`{item.__name__}`" not in page("advice")] == []
    assert [flag for flag in FLAGS if f"`--{flag}`" not in page("trtexec")] == []
    for name, limits in TOLERANCES.items():
        assert re.search(
            rf"{name}.*\| {limits.max_error:g} \| {limits.rms_error:g} \| {100 * limits.mismatches:g}% \|",
            page("verification"),
        )


@pytest.mark.parametrize(
    "path", [path for path in PAGES if "```sh" in path.read_text(encoding="utf-8")], ids=lambda path: path.stem
)
@pytest.mark.slow
def test_commands_run(path, tmp_path):
    """Those in `sh` blocks. Commands that need a user's own files are in plain blocks."""
    lines = [line for block in blocks(path.read_text(encoding="utf-8"), "sh") for line in block.splitlines()]
    commands = [line[line.index("python -m pipeline") :] for line in lines if "python -m pipeline" in line]
    assert commands
    for command in commands:
        words = [
            str(support.ROOT / word) if word.startswith("tests/") else word
            for word in shlex.split(command, comments=True)
        ]
        support.python(*words[1:], folder=tmp_path).ok()


def test_the_example_lowering_is_right(monkeypatch):
    names = {"LoweringContext": rule.LoweringContext, "Results": rule.Results, "LoweringRule": rule.LoweringRule}
    exec(blocks(page("extending").partition("## A lowering")[2], "python")[0], names)
    monkeypatch.setattr(lowering_pass, "LOWERING_RULES", (names["RULE"],))
    backend.check(backend.one_node("Softsign", [backend.normal(3, 4)]))


def test_the_example_yaml_builds(cli):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/detector.yaml").write_text(blocks(page("config"), "yaml")[0], encoding="utf-8")
    Path("models").mkdir()
    support.save(
        Path("models/detector.onnx"),
        "g (float[n,3,640,640] images) => (float[n,3,1,1] y) { y = GlobalAveragePool(images) }",
    )
    assert len(cli("model=detector", "stages=[build]").ok()["build"]["profiles"]) == 2


@pytest.mark.slow
def test_the_python_example_runs(tmp_path, gpu_host):
    outcome = support.finish(
        support.start(["-c", blocks(page("python"), "python")[0]], tmp_path, gpu_host), tmp_path
    ).ok()
    assert outcome.out.splitlines() == ["(1, 640, 48, 64)"] * 10


if __name__ == "__main__":
    text = page("config").partition(MARK)[0] + MARK + table_of_keys()
    (support.ROOT / "docs" / "config.md").write_text(text, encoding="utf-8", newline="\n")
