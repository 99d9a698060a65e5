"""Classic TensorRT: our use of its real bindings, and its timing caches on a strict double."""

import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from pipeline.cache.cache_header import read_header
from pipeline.core import system
from tests import support
from tests.doubles.tensorrt import cache_bytes, cache_entries

VERSION = "10.16.1"
BUILD = "stages=[build]"
_ENTRY_POINTS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion
getPluginRegistry initLibNvInferPlugins"""


def real_api(folder, requirement):
    """The version, and a description, of real bindings. They import once empty libraries stand in for TensorRT's."""
    if system.WINDOWS or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    version = support.unpack_package(requirement, folder)
    (folder / "empty.c").write_text(
        "".join(f"void {name}(void) {{}}" for name in _ENTRY_POINTS.split()), encoding="utf-8"
    )
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        subprocess.run(
            ["cc", "-shared", "-fPIC", "empty.c", "-o", f"lib{name}.so.{version.split('.')[0]}"], cwd=folder, check=True
        )
    variables = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}
    described = support.finish(
        support.start([support.ROOT / "tests/doubles/strict.py", "tensorrt_bindings"], folder, variables), folder
    )
    (folder / "api.json").write_text(described.ok().out, encoding="utf-8")
    return version, str(folder / "api.json")


@pytest.mark.network
@pytest.mark.parametrize(
    "requirement", ["tensorrt-cu12-bindings==10.0.*", "tensorrt-cu13-bindings==10.16.*", "tensorrt-cu13-bindings==11.*"]
)
def test_every_name_enum_and_signature_that_we_use_is_in_the_real_bindings(
    cli, conv, case_folder, double, tmp_path, requirement
):
    (tmp_path / "bindings").mkdir()
    version, api = real_api(tmp_path / "bindings", requirement)
    host = double(classic=version, api=api)
    options = (
        "workspace=1G",
        "builder.optimization_level=1",
        "builder.aux_streams=0",
        "builder.sparsity=true",
        "timing_cache=t.cache",
    )
    profiles = "model.profiles=[{x:1x3x8x8},{x:{min:2x3x8x8,opt:2x3x8x8,max:4x3x8x8}}]"
    quick = ("benchmark.duration_s=0", "benchmark.warmup_ms=0")
    run = cli(
        conv, "precision=fp16", profiles, *options, "builder.hardware_compatibility=ampere_plus", *quick, env=host
    ).ok()
    assert (run.record["status"], run.record["environment"]["backend"]) == ("passed", "tensorrt")
    shaped = cli(
        f"model.onnx={case_folder / 'shape_tensor_input.onnx'}", "shapes=size:1x1x8x8", *options, *quick, env=host
    ).ok()
    assert shaped["build"]["timing_cache"]["offered"][0]["taken"]
    cli(f"model.onnx={case_folder / 'unsupported_op.onnx'}", env=host).refused("Det 'Det_0'")
    cross = cli(conv, "builder.platform=windows", env=host)
    cross.refused("does not support builder.platform") if version.startswith("10.0.") else cross.ok()
    # What the double cannot reach, since TensorRT-RTX has no such operators or plugins.
    classes = support.read_json(api)["classes"]
    assert "set_output_allocator" in classes["IExecutionContext"]
    assert "load_library" in classes["IPluginRegistry"]
    assert "get_used_vc_plugin_libraries" in classes["OnnxParser"]
    assert "plugins_to_serialize" in classes["IBuilderConfig"]
    assert "VERSION_COMPATIBLE" in support.read_json(api)["enums"]["BuilderFlag"]


@pytest.fixture
def build(cli, conv, double):
    """Builds on a host with classic TensorRT, each time into a new store."""
    stores = iter(range(100))

    def run(*overrides, **host):
        return cli(
            conv, BUILD, f"engines_dir=store{next(stores)}", *overrides, env=double(**{"classic": VERSION, **host})
        )

    return run


def offered(run):
    return [(item["taken"], item["borrowed"]) for item in run.ok()["build"]["timing_cache"]["offered"]]


@pytest.mark.windows
def test_a_file_is_loaded_extended_and_stays_tensorrts_own_bytes(build):
    Path("t.cache").write_bytes(cache_bytes({"from trtexec": "sm86"}, uuid=bytes([1, 0]) * 8))
    first, second = build("timing_cache=t.cache"), build("timing_cache=t.cache", "cache.strict=true")
    assert offered(first) == offered(second) == [(True, False)]
    assert len(cache_entries(Path("t.cache").read_bytes())) == 3
    assert second["build"]["timing_cache"]["offered"][0]["entries"] == 3
    assert "s cold" in second.out
    build("timing_cache=t.cache", "cache.strict=true", "batch=2").refused("cache.strict", code=3)


def test_an_unreadable_file_is_set_aside_and_a_foreign_one_is_left_alone(build):
    Path("bad.cache").write_bytes(b"not a cache")
    assert offered(build("timing_cache=bad.cache")) == [(False, True)]
    assert [path.read_bytes() for path in Path().glob("bad.cache.unreadable-*")] == [b"not a cache"]
    assert len(cache_entries(Path("bad.cache").read_bytes())) == 2
    foreign = cache_bytes({"old": "sm86"}, version="10.8.0")
    Path("old.cache").write_bytes(foreign)
    assert "left as it is" in build("timing_cache=old.cache").ok().notes
    assert offered(build("timing_cache=old.cache")) == [(True, False), (False, True)]
    assert Path("old.cache").read_bytes() == foreign


def test_a_folder_lends_to_the_same_gpu_model_only(build):
    assert offered(build("timing_cache=shared")) == []
    assert offered(build("timing_cache=shared", card=2)) == [(True, True)]
    assert offered(build("timing_cache=shared", "batch=2", card=2)) == [(True, False), (True, True)]
    assert offered(build("timing_cache=shared", card=3, gpu="Other GPU", capability=(8, 9))) == []
    assert offered(build("timing_cache=shared", classic="10.9.0")) == []
    assert len(list(Path("shared").rglob("*.cache"))) == 4


def test_a_build_that_fails_with_a_borrowed_cache_is_tried_again_without(build, cli):
    build("timing_cache=ada.cache", gpu="Ada", capability=(8, 9), card=2).ok()
    cli("cache", "import", "ada.cache", "--gpu", "Test GPU", "timing_cache=shared").ok()
    run = build("timing_cache=shared")
    assert (offered(run), "tried again without" in run.notes) == ([], True)


def test_timings_are_kept_when_verification_fails(cli, conv, double):
    cli(conv, "verify.repair_budget_s=0", env=double(classic=VERSION, gain=2)).refused("engine does not match", code=4)
    assert "2 entries" in cli("cache", "list").out


def test_merge_folds_files_and_the_folder_into_one(build, cli, double):
    build("timing_cache=shared").ok()
    Path("extra.cache").write_bytes(cache_bytes({"extra": "sm86"}))
    cli("cache", "merge", "extra.cache", "timing_cache=shared").refused("only classic TensorRT")
    cli("cache", "merge", "extra.cache", "timing_cache=shared", env=double(classic=VERSION)).ok()
    assert [len(cache_entries(path.read_bytes())) for path in Path("shared").rglob("*.cache")] == [3]


def test_an_engine_is_not_offered_to_a_host_that_cannot_load_it(cli, conv, double):
    def miss(*overrides, **host):
        return cli(conv, BUILD, *overrides, env=double(**{"classic": "10.8.0", **host})).ok()["build"].get("miss")

    miss()
    assert miss(card=2) is None
    assert miss(classic="10.9.0") == "TensorRT 10.8.0 -> 10.9.0"
    assert miss(gpu="Other") == "GPU Test GPU (8.6) -> Other (8.6)"


@pytest.mark.skipif(system.WINDOWS, reason="on Windows that is no cross-build")
def test_cross_building_for_windows_skips_what_would_run_the_engine(cli, conv, double, tmp_path):
    run = cli(conv, "builder.platform=windows", env=double(classic=VERSION)).ok()
    assert (run.record["status"], run["build"]["recipe"]["os"]) == ("incomplete", "windows")
    assert "built for Windows" in run["benchmark"]["reason"]
    assert (
        json.loads((tmp_path / "double/builds.log").read_text(encoding="utf-8"))["runtime_platform"] == "WINDOWS_AMD64"
    )


def test_with_no_gpu_auto_takes_rtx_and_classic_is_skipped(cli, conv, double):
    host = double(classic=VERSION, gpus=0)
    assert cli(conv, BUILD, env=host).ok().record["environment"]["backend"] == "tensorrt_rtx"
    run = cli(conv, "backend=tensorrt", env=host).ok()
    assert (run.record["status"], run["build"]["status"], run["verify"]["graph"]["status"]) == (
        "incomplete",
        "skipped",
        "passed",
    )


def test_a_real_tensorrt_11_cache_is_recognised_imported_whole_and_never_overwritten(cli, build):
    data = support.shared("timing-caches/tensorrt11.cache").read_bytes()
    assert (read_header(data).build, read_header(data[:-1])) == ("aa910022ee18ab9e", None)
    Path("real.cache").write_bytes(data)
    for _ in range(2):
        cli("cache", "import", "real.cache").ok()
    assert [path.read_bytes() for path in Path("engines").rglob("*.cache")] == [data]
    assert "aa910022ee18ab9e" in cli("cache", "show", "real.cache").out
    build("timing_cache=real.cache").ok()
    assert Path("real.cache").read_bytes() == data


@pytest.mark.gpu
@pytest.mark.parametrize("location", ["one.cache", "folder"])
def test_real_classic_tensorrt_takes_its_cache_and_then_times_nothing(cli, location):
    if not importlib.util.find_spec("tensorrt"):
        pytest.skip("classic TensorRT is not installed")
    model = (
        "model=superres",
        "model.width=0.25",
        "precision=fp16",
        "backend=tensorrt",
        BUILD,
        f"timing_cache={location}",
    )
    assert offered(cli(*model, "engines_dir=cold")) == []
    assert offered(cli(*model, "engines_dir=warm", "cache.strict=true")) == [(True, False)]


def test_a_driver_too_old_for_the_cuda_bindings_ends_the_benchmark_with_the_fix(cli, conv, double):
    run = cli(conv, env=double(classic=VERSION, cuda=12060))
    if importlib.metadata.version("cuda-bindings").startswith("12."):
        run.ok()
    else:
        assert run.refused("driver is too old", "cuda-bindings<13")["verify"]["status"] == "passed"


def test_jetson_modules_of_one_name_share_neither_engines_nor_timings(cli, conv, double):
    def build_on(multiprocessors):
        orin = double(classic=VERSION, gpu="Orin", capability=(8, 7), sms=multiprocessors, card=multiprocessors)
        return cli(conv, BUILD, env=orin).ok()

    build_on(16)
    nano = build_on(8)
    assert (nano["build"]["miss"], offered(nano)) == ("GPU Orin with 16 SMs (8.7) -> Orin with 8 SMs (8.7)", [])
    assert build_on(16)["build"]["reused"]
