"""An export from before the pipeline's revision was recorded stays current, unless a correction applies to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline.core import files
from pipeline.core.record.export_manifest import write_manifest
from pipeline.deploy import earlier_exports
from tests import support

JOB = ("model.onnx=m.onnx", "stages=[build]", "export.to=dist")
INT8 = ["precision=int8", "calibration.ranges=ranges.json"]
RELU6 = """
g (float[1, 3, 8, 8] x) => (float[1, 8, 6, 6] y) <float low = {0}, float high = {6}> {
    c = Conv(x, w)
    y = Clip(c, low, high)
}"""
HEAD = "g (float[1, 3, 8, 8] x) => (float[1, 6, 32] y) <int64[3] rows = {1, 6, 32}> { y = Reshape(x, rows) }"


def as_made_earlier(made_from=None, folder="dist", **fields):
    manifest = support.read_json(f"{folder}/export.json")
    kept = {
        key: value for key, value in manifest["made_from"].items() if not key.startswith(("the pipe", "the stored"))
    }
    write_manifest(Path(folder), manifest | fields | {"made_from": kept | (made_from or {})})


def why(cli, *more):
    return "; ".join(json.loads(cli("status", *JOB, *more, "--json").out)["targets"][0]["reasons"])


@pytest.mark.parametrize(
    ("text", "more", "reason"),
    [
        (support.CONV, ["precision=fp16"], ""),
        (RELU6, [], "it was made before the pipeline corrected clip_upper_bound"),
        (support.CONV, ["precision=fp32"], "it was made before the pipeline corrected tf32_products"),
        (support.CONV, INT8, "it was made before the pipeline corrected fp16_channel_scales"),
        (HEAD, ["model.postprocess.nms=true"], "it was made before suppression in the engine was corrected"),
    ],
)
def test_only_an_export_that_a_correction_changes_is_stale(cli, text, more, reason):
    support.save(Path("m.onnx"), text, w=(8, 3, 3, 3))
    files.write_json(Path("ranges.json"), {"format": 1, "ranges": {"x": 1.0}})
    cli(*JOB, *more).ok()
    assert why(cli, *more) == ""
    as_made_earlier()
    assert why(cli, *more) == reason


@pytest.mark.parametrize("revision", [{}, {"the pipeline's revision": 1}])
@pytest.mark.parametrize(
    ("more", "is_stale"),
    [([], True), (["precision=fp16"], False), (["precision=fp16", "casting.keep_ops=[Conv]"], True)],
)
def test_a_sum_of_convolutions_is_stale_if_they_may_be_fp32(cli, revision, more, is_stale):
    text = "g (float[1, 3, 8, 8] x) => (float[1, 8, 6, 6] y) { a = Conv(x, w) b = Conv(x, v) y = Add(a, b) }"
    support.save(Path("m.onnx"), text, w=(8, 3, 3, 3), v=(8, 3, 3, 3))
    cli(*JOB, *more, "lowering.assume_fixed=[early_residual]").ok()
    as_made_earlier(revision | {"lowering.assume_fixed": []})
    assert ("corrected early_residual" in why(cli, *more)) == is_stale
    shutil.rmtree("engines")
    assert "corrected early_residual" in why(cli, *more)
    cli(*JOB, *more).ok()
    assert why(cli, *more) == ""


def test_a_triton_export_that_batches_is_stale(cli, double):
    support.conv_file(Path("m.onnx"))
    host = double(classic="10.16.0")
    job = (JOB[0], "batch=[1,2,4]", "export.to=dist", "export.format=triton", "stages=[build,verify]")
    cli(*job, env=host).ok()
    cli("status", *job, env=host).ok()
    as_made_earlier(folder="dist/m")
    assert "it lets Triton batch requests" in cli("status", *job, env=host).out


def test_a_default_that_has_changed_since_leaves_it_current(cli):
    support.conv_file(Path("m.onnx"))
    cli(*JOB).ok()
    defaults = support.read_json(Path(__file__).with_name("earlier_defaults.json"))
    as_made_earlier(defaults | {"model.onnx": "a file", "model.name": "m", "the generator's revision": None})
    assert why(cli) == ""
    assert why(cli, "verify.repair_budget_s=5") == "verify.repair_budget_s 60.0 -> 5.0"


def test_weights_that_it_did_not_record_make_it_stale(cli):
    model = support.proto(support.CONV, w=(8, 3, 3, 3))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    cli(*JOB).ok()
    as_made_earlier()
    assert why(cli) == ""
    as_made_earlier(weights_sha256={})
    assert why(cli) == "it does not record which weights were in w.bin"


def test_data_that_it_knew_by_every_file_still_fits(cli):
    support.conv_file(Path("m.onnx"))
    files.write_text(Path("data/README.txt"), "Four samples.")
    np.save("data/a.npy", np.random.default_rng(0).random((4, 3, 8, 8), np.float32))
    cli(*JOB, *(more := ("verify.data=data",))).ok()
    every_file = files.fingerprint({name: files.sha256_of(Path("data", name)) for name in ("README.txt", "a.npy")})
    as_made_earlier({"verify.data": {"content": every_file}})
    assert earlier_exports.STAMP.keys().isdisjoint(support.read_json("dist/export.json")["made_from"])
    assert why(cli, *more) == ""
    np.save("data/a.npy", np.zeros((4, 3, 8, 8), np.float32))
    assert why(cli, *more) == "verify data changed (verify.data)"
