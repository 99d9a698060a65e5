"""Which of a user's samples are checked."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.cache.entries import Store
from pipeline.config.preprocess import PreprocessSettings
from pipeline.core import files
from pipeline.core.signature.info import Interface, TensorInfo
from pipeline.core.signature.shapes import ShapeRange
from pipeline.data import batching, json_lines
from pipeline.data.extremes import Extremes
from pipeline.graph.files import load
from pipeline.graph.vision import images
from pipeline.job_context import JobContext
from pipeline.sources.samples import Samples
from pipeline.sources.source_model import OnnxFile, SourceModel
from tests import support

VERIFY = ("model.onnx=m.onnx", "stages=[verify]")
LINEAR = "g (float[n,4] x) => (float[n,2] logits) { logits = MatMul(x, w) }"


def samples_of(path, shape, labels=None, **options):
    """The samples of m.onnx, whose input is x."""
    model, span = Path("m.onnx"), ShapeRange(shape, shape, shape)
    file = OnnxFile.at(model, files.sha256_of(model), {})
    source = SourceModel(
        "m", file, load.describe(load.load(model)), ({"x": span},), Interface(), PreprocessSettings(), ()
    )
    context = JobContext(Store(Path("store")), None, None, lambda *update: None, None, None)
    options = {"batches": 8, "seed": 0, "peak_bytes": 0, "more_if_fast": True} | options
    labels = labels and context.data_at(Path(labels), None)
    return Samples(source, context.data_at(Path(path), None), context=context, labels=labels, **options)


def rows_of(samples):
    return {origin.row for case in samples.cases for origin in case.origins}


def rare_events(count=4000, events=40):
    """A classifier whose second class wins only where two ordinary values are both rather high."""
    rows = np.random.default_rng(0).uniform(0, 1, (count, 4)).astype(np.float32)
    rows[:, 3] = 1
    total = rows[:, 0] + rows[:, 1]
    weights = np.float32([[0, 1], [0, 1], [0, 0], [np.sort(total)[-events - 1] + 1e-6, 0]])
    support.save(Path("m.onnx"), LINEAR, w=weights)
    np.save("x.npy", rows)
    return set(np.argsort(total)[-events:].tolist())


def test_rows_that_overflow_fp16_are_found_among_thousands(cli):
    text = "g (float[n,4] x) => (float[n,4] y) { a = Mul(x, gain) b = Add(a, one) y = Div(a, b) }"
    support.save(Path("m.onnx"), text, gain=np.float32([1, 1, 1, 1000]), one=np.float32(1))
    rows = np.random.default_rng(0).uniform(0, 1, (3000, 4)).astype(np.float32) * np.float32([500, 500, 500, 1])
    rows[1234, 3] = 90  # not the largest number in the data, but far the largest of its column
    np.save("x.npy", rows)
    asked = (*VERIFY, "verify.data=x.npy", "precision=fp16", "verify.batches=8", "verify.repair_budget_s=0")
    cli(*asked, "casting.protect=false").refused("NaN", "sample 1234 of 'x.npy'", code=4)
    assert cli(*asked).ok()["verify"]["graph"]["status"] == "passed"


def test_the_extremes_of_a_stream_are_those_of_the_whole():
    values = np.random.default_rng(0).uniform(1, 2, (100, 3))
    values[[10, 40, 70, 99], [0, 1, 2, 0]] = [50, -7, 1e-6, np.nan]
    extremes = Extremes()
    for rows in np.split(np.arange(100), 5):
        extremes.add(TensorInfo("x", "float32", ("n", 3)), values[rows], "file", rows)
    ranked = [row for _, row in extremes.ranked()]
    assert ranked[:2] == [10, 40]
    assert {70, 99} <= set(ranked[:8])


def test_a_class_that_the_source_model_rarely_answers_is_checked_and_found_only_once(monkeypatch):
    events = rare_events()
    first = samples_of("x.npy", (1, 4))
    assert len(rows_of(first) & events) >= 32
    coverage = first.coverage
    assert (coverage.total, coverage.scanned, coverage.surveyed) == (4000, 4000, 4000)
    assert (coverage.checked, coverage.checked - coverage.picked) == (len(rows_of(first)), 256)
    assert f"{4000 - coverage.checked:,} were only scanned" in coverage.describe()
    monkeypatch.delattr(Extremes, "add")
    assert rows_of(samples_of("x.npy", (1, 4))) == rows_of(first)


def test_a_class_that_is_rare_in_the_labels_is_checked():
    rare_events()
    np.save("y.npy", np.isin(np.arange(4000), [5, 2000, 3999]).astype(int))
    assert rows_of(samples_of("x.npy", (1, 4), labels="y.npy", more_if_fast=False)) >= {5, 2000, 3999}


def test_a_slow_model_is_checked_on_fewer_samples():
    text = "g (float[n,4] x) => (float[n,1,1500,1500] y) { s = ReduceSum(x) e = Expand(s, size) y = MatMul(e, e) }"
    support.save(Path("m.onnx"), text, size=[1, 1, 1500, 1500])
    np.save("x.npy", np.random.default_rng(0).random((100, 4)))
    coverage = samples_of("x.npy", (1, 4)).coverage
    assert (coverage.checked - coverage.picked, coverage.surveyed) == (8, 0)


def test_a_repeated_run_parses_only_the_lines_that_it_checks(monkeypatch):
    rare_events()
    Path("x.jsonl").write_text("\n".join(json.dumps({"x": [0, 0, row, 1]}) for row in range(2000)), encoding="utf-8")
    assert {0, 1999} <= rows_of(samples_of("x.jsonl", (1, 4), more_if_fast=False))
    parsed, parse = [], json_lines.JsonLines._parse
    monkeypatch.setattr(json_lines.JsonLines, "_parse", lambda *call: parsed.append(call[2]) or parse(*call))
    assert sorted(rows_of(samples_of("x.jsonl", (1, 4), more_if_fast=False))) == sorted(parsed)


def test_images_are_not_decoded_to_scan_them(monkeypatch):
    support.conv_file(Path("m.onnx"))
    Path("d").mkdir()
    for index in range(60):
        noise = np.random.default_rng(index).integers(0, 1 if index == 33 else 256, (8, 8, 3), np.uint8)
        Image.fromarray(noise).save(f"d/{index}.png")
    decoded, decode = [], images.open_image
    monkeypatch.setattr(images, "open_image", lambda path, mode: decoded.append(path.name) or decode(path, mode))
    coverage = samples_of("d", (1, 3, 8, 8), more_if_fast=False).coverage
    assert len(decoded) == coverage.checked <= 10
    assert "33.png" in decoded
    assert f"{60 - len(decoded)} were left unread" in coverage.describe()


@pytest.mark.parametrize("half", [None, "held_out"])
def test_a_search_draws_other_samples_than_the_verdict(half):
    rare_events()
    samples = samples_of("x.npy", (4, 4), half=half, more_if_fast=False)
    verdict, search = (
        {origin for case in side.cases for origin in case.origins} for side in (samples, samples.for_search())
    )
    assert min(len(verdict), len(search)) >= 32
    assert not verdict & search
    assert all(case.origins for case in samples.for_search().cases)  # it holds no uncounted sample either


def test_there_is_nothing_to_search_on_where_the_verdict_reads_all_the_data():
    rare_events(count=50, events=5)
    assert samples_of("x.npy", (1, 4)).for_search() is None


def test_a_damaged_array_is_named_even_if_it_is_not_drawn():
    rare_events()
    Path("d").mkdir()
    for index in range(40):
        np.save(f"d/{index}.npy", np.full(4, index))
    Path("d/17.npy").write_bytes(b"cut")
    samples = samples_of("d", (1, 4), batches=1, more_if_fast=False)
    assert batching.SampleOrigin(Path("d/39.npy"), 0) in [origin for case in samples.cases for origin in case.origins]
    assert ["17.npy" in warning for warning in samples.warnings] == [True]


@pytest.mark.parametrize(("white", "passes"), [(40, False), (255, True)])
def test_an_int8_image_model_that_is_calibrated_on_dark_images_fails_on_bright_ones(cli, white, passes):
    text = """g (float[1,3,16,16] x) => (float[1,3,16,16] y) {
        a = Conv(x, spread) b = Relu(a) c = Conv(b, same) d = Relu(c) y = Conv(d, gather) }"""
    spread = np.eye(32, 3, dtype=np.float32)[..., None, None]
    same = np.eye(32, dtype=np.float32)[..., None, None]
    support.save(Path("m.onnx"), text, spread=spread, same=same, gather=spread.swapaxes(0, 1))
    Path("d").mkdir()
    for index in range(16):
        Image.fromarray(np.random.default_rng(index).integers(0, white + 1, (16, 16, 3), np.uint8)).save(
            f"d/{index}.png"
        )
    asked = (*VERIFY, "precision=int8", "calibration.data=d", "verify.repair_budget_s=0")
    run = cli(*asked)
    assert any("stretched" in case["label"] for case in run["verify"]["cases"]) != passes
    if passes:
        run.ok()
    else:
        run.refused("does not match", code=4)
        cli(*asked[:-1]).refused("calibrate on images that span the pixel range", code=4)  # after a failed repair too
        cli(*asked, "verify.data=d").ok()  # dark images are what this engine will see


def test_samples_that_mix_are_noticed_with_one_sample_of_data(cli):
    text = "g (float[n,4] x) => (float[n,4] y) { m = ReduceMean<axes=[0]>(x) y = Add(x, m) }"
    support.save(Path("m.onnx"), text)
    np.save("x.npy", np.float32([1, 2, 3, 4]))
    cli(*VERIFY, "verify.data=x.npy", "batch=4").refused("samples mix", code=4)
