"""Triton's config.pbtxt. The rules come from the source of its TensorRT back end; no server runs here."""

import dataclasses
import re
import runpy
import types
from pathlib import Path

import pytest
from google.protobuf import text_format

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.verify import Check, VerifyFacts
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import ShapeRange
from pipeline.deploy import triton
from pipeline.deploy.export_candidate import ExportCandidate
from tests import support

TO_TRITON = ("model.name=net", "export.to=models", "export.format=triton")
VERIFIED = "stages=[build,verify]"


@pytest.fixture
def classic(double):
    return double(classic="10.16.1")


def model(body, output, name="net.onnx"):
    return f"model.onnx={support.save(Path(name), f'g (float[n, 32] x) => ({output}) {{ {body} }}')}"


def exported_config():
    text = Path("models/net/config.pbtxt").read_text(encoding="utf-8")
    assert ("dynamic_batching" in text) == ("max_batch_size: 0" not in text)
    return int(re.search(r"max_batch_size: (\d+)", text)[1]), re.search(r"output \{.* (dims: .*) \}", text)[1]


ROWS = "s = Constant<value_ints=[-1, 8]>() t = Tanh(x) y = Reshape(t, s)"
CASES = {
    "a row for each sample": ("y = Tanh(x)", "float[n, 32] y", (4, "dims: [32]"), None),
    "a number for each sample": (
        "y = ReduceMax<axes=[1], keepdims=0>(x)",
        "float[n] y",
        (4, "dims: [1] reshape { shape: [] }"),
        None,
    ),
    "four rows for each sample": (ROWS, "float[n, 8] y", (0, "dims: [-1, 8]"), "one row for each sample"),
    "the batch last": ("y = Transpose(x)", "float[m, n] y", (0, "dims: [32, -1]"), "one row for each sample"),
    "samples mix": ("y = Softmax<axis=0>(x)", "float[n, 32] y", (0, "dims: [-1, 32]"), "samples of a batch apart"),
}


@pytest.mark.parametrize("case", CASES)
def test_requests_are_batched_only_where_each_output_was_seen_to_follow_the_batch(cli, classic, case):
    body, output, expected, reason = CASES[case]
    arguments = (model(body, output), "batch=[1,2,4]", "verify.batch_check=warn", VERIFIED)
    run = cli(*arguments, *TO_TRITON, env=classic).ok()
    assert exported_config() == expected
    assert reason in run.notes if reason else "Triton" not in run.notes


def test_the_best_classes_are_batched_as_their_scores_are(cli, classic):
    arguments = (model("y = Tanh(x)", "float[n, 32] y"), "batch=[1,2,4]", "model.postprocess.top_k=3", VERIFIED)
    cli(*arguments, *TO_TRITON, env=classic).ok()
    assert exported_config() == (4, "dims: [3]")


def test_requests_are_not_batched_where_no_batch_was_verified(cli, classic):
    run = cli(model("y = Tanh(x)", "float[n, 32] y"), "batch=[1,2,4]", "stages=[build]", *TO_TRITON, env=classic).ok()
    assert exported_config() == (0, "dims: [-1, 32]")
    assert "did not run a batch" in run.notes


def candidate(*ranges):
    """An engine of [n, length] to [n, length], with a profile for each (least batch, most batch, length)."""
    inputs, outputs = ((TensorInfo(name, "float32", ("n", "length")),) for name in "xy")
    profiles = tuple({"x": ShapeRange((low, length), (low, length), (high, length))} for low, high, length in ranges)
    source = ParseFacts("net", False, "net.onnx", "", inputs, outputs, 17, 9, 1, 0, "fp32", profiles)
    return ExportCandidate(source, "tensorrt", inputs, outputs, profiles, (), False, PreprocessSettings(), None)


@pytest.mark.parametrize(
    ("ranges", "most"),
    [
        ([(1, 4, 16), (5, 8, 16)], 8),
        ([(1, 8, 16), (1, 8, 64)], 8),
        ([(1, 4, 16), (6, 8, 16)], 0),
        ([(2, 8, 16)], 0),
        ([(1, 8, 16), (1, 2, 64)], 0),  # eight requests of length 64 would be joined, and fit no profile
    ],
)
def test_every_batch_that_triton_can_form_fits_a_profile(ranges, most):
    verified = VerifyFacts(Check("passed"), Check("passed"), samples_independent=True, batch_first_outputs=("y",))
    assert triton.batching(candidate(*ranges), verified).max_batch_size == most


def test_what_triton_cannot_serve_is_refused_before_the_build(cli, conv, classic):
    scalar = support.save(Path("s.onnx"), "g (float[2] x, float gain) => (float[2] y) { y = Mul(x, gain) }")
    refused = cli(f"model.onnx={scalar}", *TO_TRITON, env=classic).refused("'gain'", "no dimensions")
    assert refused["build"]["status"] == "skipped"
    assert cli(conv, *TO_TRITON).refused("backend=tensorrt")["build"]["status"] == "skipped"


def test_a_cache_that_is_updated_in_place_is_refused_with_a_fix_that_works(cli, classic):
    text = """g (float[1, 2, 8, 4] cache, float[1, 2, 1, 4] update, int64[1] at) => (float[1, 2, 8, 4] present) {
        present = TensorScatter(cache, update, at) }"""
    arguments = (f"model.onnx={support.save(Path('kv.onnx'), text, opset=24)}", "stages=[build]", *TO_TRITON)
    refused = cli(*arguments, env=classic).refused("'present'", "over its input 'cache'")
    assert not Path("models/net").exists()
    cli(*arguments, re.search(r'add "(.*)"', refused.err)[1], env=classic).ok()
    assert exported_config() == (0, "dims: [1, 2, 8, 4]")


def test_a_plugin_library_must_register_its_own_creators():
    library = Path("libplugin.so")
    with_library = dataclasses.replace(candidate((1, 1, 16)), plugins=(library,))
    library.write_bytes(b"\x7fELF\0getCreators\0setLoggerFinder\0getPluginRegistry\0")
    triton.check(with_library)
    library.write_bytes(b"\x7fELF\0getCreators\0setLoggerFinder\0")
    with pytest.raises(InputError, match="only exports getCreators"):
        triton.check(with_library)


def test_the_server_is_told_of_plugins_and_version_compatibility():
    assert triton.arguments("net", ["a.so", "b.so"], version_compatible=True) == (
        "--backend-config=tensorrt,version-compatible=true",
        "--backend-config=tensorrt,plugins=REPOSITORY/net/a.so;REPOSITORY/net/b.so",
    )


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    support.unpack_package("tritonclient", folder := tmp_path_factory.mktemp("triton"))
    return types.SimpleNamespace(**runpy.run_path(str(folder / "tritonclient/grpc/model_config_pb2.py")))


@pytest.mark.network
@pytest.mark.parametrize(("batch", "most", "dims"), [("[1,2,4]", 4, [4]), ("2", 0, [-1, 4])])
def test_the_config_fits_tritons_own_schema(cli, case_folder, classic, schema, batch, most, dims):
    awkward = f"model.onnx={case_folder / 'awkward_names.onnx'}"
    run = cli(awkward, 'model.name=a "b"/../c', f"batch={batch}", VERIFIED, env=classic).ok()
    cli("export", run.folder, "--to", "repository", "--format", "triton").ok()
    config = text_format.Parse(Path("repository/a-b-c/config.pbtxt").read_text(encoding="utf-8"), schema.ModelConfig())
    assert (config.name, config.platform, config.max_batch_size) == ("a-b-c", "tensorrt_plan", most)
    assert [tensor.name for tensor in config.input] == ["input:0", "onnx::Add_1", "input.1"]
    output = config.output[0]
    assert (output.name, list(output.dims), output.data_type) == ("head/out:0", dims, schema.TYPE_FP32)
    assert Path("repository/a-b-c/1/model.plan").read_bytes() == Path(run["build"]["engine"]).read_bytes()


@pytest.mark.network
def test_tritons_own_schema_reads_the_empty_reshape(schema):
    one_each = dataclasses.replace(candidate((1, 4, 16)), outputs=(TensorInfo("y", "int64", ("n",)),))
    (output,) = text_format.Parse(
        triton.config("net", one_each, max_batch_size=4, instances=1), schema.ModelConfig()
    ).output
    assert (list(output.dims), output.HasField("reshape"), list(output.reshape.shape)) == ([1], True, [])
