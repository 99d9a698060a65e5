"""The HTML reports, in a real browser, and the regression gate."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import onnx
import pytest

from tests import support

QUICK = ("benchmark.duration_s=0", "benchmark.warmup_ms=0")
NAME = "</title><img src=x onerror=document.title=1>|[bold]\x1b[2J"


def in_browser(page, expression):
    """The value of a JavaScript expression once the page has loaded."""
    browser = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not browser:
        pytest.skip("chromium is not on PATH")
    report = f"document.body.textContent = 'RESULT' + encodeURIComponent(JSON.stringify({expression})) + 'END'"
    probe = f"<script>{report}</script>"
    Path("probed.html").write_text(page.read_text(encoding="utf-8") + probe, encoding="utf-8")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags.split(),
        *as_root,
        "--user-data-dir=profile",
        "--dump-dom",
        Path("probed.html").absolute().as_uri(),
    ]
    variables = {key: value for key, value in os.environ.items() if key != "TMPDIR"}  # its sockets need a short path
    out = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, env=variables).stdout
    return json.loads(unquote(re.search("RESULT(.*)END", out)[1]))


def test_names_stay_text_and_skipped_stages_look_skipped(cli):
    model = support.proto(support.CONV, w=(8, 3, 3, 3))
    model.graph.node[0].name = NAME
    onnx.save(model, "m.onnx")
    run = cli("model.onnx=m.onnx", f"model.name={NAME}", "precision=fp16", "casting.keep_ops=[Conv]").ok()
    assert "[bold]\\x1b[2J" in run.out
    found = in_browser(
        run.folder / "report.html",
        "[document.images.length, document.title, document.querySelector('#latency').innerText, "
        "performance.getEntriesByType('resource').length]",
    )
    assert (found[0], found[1][:20], found[3]) == (0, NAME[:20], 0)
    assert "skipped no GPU" in found[2]


@pytest.mark.slow
def test_five_thousand_layers_sort_by_value(cli, conv, double):
    run = cli(conv, "batch=[1,1,2]", *QUICK, env=double()).ok()
    rows = [{"name": f"layer{n}", "medianMs": (n * 7919 % 5000 + 1) / 100} for n in range(5000)]
    (run.folder / "profile.json").write_text(json.dumps(rows), encoding="utf-8")
    cli("report", run.folder).ok()
    clicks = """[1, 1, 0].map(column => {
        document.querySelectorAll('#layers th button')[column].click();
        const rows = document.querySelector('#layers tbody').rows;
        return [rows.length, rows[0].cells[0].textContent, rows[4999].cells[0].textContent];
    }).concat([[...document.querySelectorAll('section')].map(item => item.id)])"""
    *sorts, sections = in_browser(run.folder / "report.html", clicks)
    assert [item[0] for item in sorts] == [5000] * 3
    assert (sorts[0][1], sorts[2][1:]) == ("layer2321", ["layer0", "layer4999"])
    assert sorts[1][2] == "layer2321"
    assert sections[-6:] == ["verification", "latency", "distance-from-the-limit", "layers", "batch-scaling", "caches"]


@pytest.mark.windows
def test_a_comparison_shows_only_what_differs(cli, conv, double):
    runs = [
        cli(conv, f"precision={name}", "workspace=1G", *QUICK, env=double(gpu=gpu)).ok().folder
        for name, gpu in (("fp32", "A"), ("fp16", "B"))
    ]
    cli("report", *runs, "-o", "both.html").ok()
    headings = re.findall("<button>(.*?)</button>", Path("both.html").read_text(encoding="utf-8"))
    assert headings == ["run", "status", "host", "precision", "latency", "samples/s", "RMS error", "engine", "result"]
    cli("report", "engines").refused("not a run folder")


def test_a_page_of_the_users_is_replaced_only_when_it_is_named(cli):
    runs = [support.ROOT / "tests" / "evidence" / name for name in ("superres", "dual_input")]
    Path("comparison.html").write_text("<!doctype html>mine", encoding="utf-8")
    cli("report", *runs).refused("not one of the pipeline's reports")
    assert Path("comparison.html").read_text(encoding="utf-8").endswith("mine")
    cli("report", *runs, "-o", "comparison.html").ok()
    cli("report", *runs).ok()


def edit(run, change):
    record = run.record
    change(record)
    (run.folder / "run.json").write_text(json.dumps(record), encoding="utf-8")
    return f"baseline={run.folder}"


def test_the_gate_fails_on_error_and_size_with_no_gpu(cli, conv):
    exact = cli(conv, "precision=fp32").ok()
    assert cli(conv, "precision=fp32", f"baseline={exact.folder}").ok().record["gate"]["status"] == "passed"
    worse = cli(conv, "precision=fp16", "model.name=a|<b>", f"baseline={exact.folder}").refused("graph error", code=5)
    suite = ElementTree.parse(worse.folder / "junit.xml").getroot()
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["gate: graph error"]
    assert "<b>" not in (worse.folder / "summary.md").read_text(encoding="utf-8")
    smaller = edit(exact, lambda record: record["stages"]["build"].update(engine_bytes=1000))
    cli(conv, "precision=fp32", smaller).refused("engine size", code=5)


def test_the_gate_allows_for_noise_and_never_compares_times_across_gpus(cli, conv, double):
    def timed(ms, noise):
        def change(record):
            found = record["stages"]["benchmark"]
            for name in ("latency_ms", "compute_ms"):
                found[name]["median"], found["noise"][name] = ms, noise

        return change

    first = cli(conv, *QUICK, env=double()).ok()
    cli(conv, *QUICK, edit(first, timed(1e-7, 0)), env=double()).refused("latency", code=5)
    elsewhere = cli(conv, *QUICK, f"baseline={first.folder}", env=double(gpu="Other")).ok()
    assert "times were not compared with the baseline: the GPUs differ" in elsewhere.notes
    cli(conv, *QUICK, edit(first, timed(1e-7, 1e12)), env=double()).ok()


@pytest.mark.parametrize("spelling", [str, lambda folder: folder.name.upper(), lambda folder: folder / "run.json"])
def test_a_baseline_is_checked_first_and_never_overwritten(cli, conv, tmp_path, spelling):
    assert cli(conv, "baseline=.").refused("not a run folder")["parse"]["status"] == "skipped"
    first = cli(conv, "stages=[build]").ok()
    again = ["-m", "pipeline", conv, f"baseline={spelling(first.folder)}", f"hydra.run.dir={first.folder}"]
    support.finish(support.start(again, tmp_path)).refused("would be overwritten")
    assert first.record["status"] == "passed"
