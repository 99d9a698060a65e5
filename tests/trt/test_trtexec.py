"""Reading trtexec's logs, exports and command lines."""

import json
import shlex
from pathlib import Path

import pytest

from pipeline.core.signature.shapes import ShapeRange
from pipeline.core.units import GIB
from pipeline.report.advice import build_rules, layers
from pipeline.report.advice.from_files import gather
from pipeline.trt.trtexec.command import split, translate
from tests import support
from tests.cli.compose.test_config import settings

EVIDENCE = support.ROOT / "tests" / "evidence"


def explained(cli, *paths):
    return [
        {item["rule"]: item for item in source["advice"]}
        for source in json.loads(cli("explain", "--json", *paths).ok().out)
    ]


def read(text):
    Path("pasted.txt").write_text(text, encoding="utf-8")
    return gather([Path("pasted.txt")])[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: "".join(f"> \x1b[33m{line}\x1b[0m\n" for line in text.splitlines()).encode("utf-8-sig"),
    ],
)
@pytest.mark.windows
def test_the_sixteen_minute_build_is_explained_however_it_was_saved(cli, save):
    Path("log.txt").write_bytes(save((EVIDENCE / "slow_build_8.2.log").read_text(encoding="utf-8")))
    (found,) = explained(cli, "log.txt")
    assert {rule: item["level"] for rule, item in found.items()} == {
        "no_timing_cache": "serious",
        "slow_fp16_build_on_windows": "advice",
        "library_mismatch": "advice",
        "skipped_tactics": "harmless",
        "int64_weights": "harmless",
    }
    assert "992 s" in found["no_timing_cache"]["numbers"]
    assert "cuBLAS 11.5.1 was loaded, where TensorRT expects 11.6.3" in found["library_mismatch"]["numbers"]


@pytest.mark.parametrize(("level", "advised"), [(-1, True), (3, True), (0, False)])
def test_no_timing_cache_is_promised_at_optimization_level_0(level, advised):
    found = read(f"[I] Builder Optimization Level: {level}\n[I] [TRT] Local timing cache in use.")
    assert bool(build_rules.no_timing_cache(found)) == advised


def test_fp16_on_pascal_is_explained(cli):
    assert list(explained(cli, EVIDENCE / "pascal_fp16_7.2.log")[0]) == ["no_fast_fp16"]
    assert gather([EVIDENCE / "pascal_fp16_7.2.log"])[0].times_ms == {"latency": 402, "enqueue": 1.5, "compute": 400}


def test_a_real_log_of_version_10():
    (found,) = gather([support.shared("trtexec/trt10.16_build_and_time.log")])
    assert found.times_ms == {
        "latency": 0.0440674,
        "enqueue": 0.0267334,
        "copy_in": 0.00378418,
        "compute": 0.0361328,
        "copy_out": 0.00415039,
    }
    assert (found.tensorrt, found.precision, found.build_s, found.cuda_graph) == ("10.16.1", "tf32", 8.09138, False)
    assert (found.gpu.name, found.gpu.multiprocessors, found.gpu.clock_mhz) == ("NVIDIA H100 PCIe", 114, 1755)


def test_a_real_profile_log_and_layer_information():
    (profiled,) = gather([support.shared("trtexec/trt10.16_dump_profile.log")])
    assert (len(profiled.layers), profiled.layer_ms["node_conv2d_1_myl3_1"], profiled.times_ms) == (15, 0.0113, {})
    first = gather([support.shared("trtexec/trt10.16_layer_info.json")])[0].layers[0]
    assert (first.nodes, first.precision, first.flops, first.tensor_cores) == (
        ("node_conv2d", "node_relu"),
        "fp32",
        2 * 800 * 28 * 28,
        False,
    )


def test_real_exports_give_the_tensor_core_share():
    (found,) = gather([support.shared(f"trtexec/resnet_a100_fp16.{kind}.json") for kind in ("profile", "graph")])
    assert all(
        layer.tensor_cores == (layer.kind == "Convolution") for layer in found.layers if layer.tensor_cores is not None
    )
    assert layers.overview(found).tensor_core_share == pytest.approx(0.84, abs=0.01)


@pytest.mark.parametrize(
    "table",
    [
        "[I] === Profile (1000 iterations ) ===\n[I]   Layer   Time (ms)   Avg. Time (ms)   Time %\n[I]  Conv 1 + "
        "Relu   4.00   0.00   100.0\n",
        "[I]   Layer   Time (ms)   Avg. Time (ms)   Median Time (ms)   Time %\n[I]  Conv 1 + Relu   4.10   0.0041 "
        "  0.0040   100.0\n",
        "Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer\n4.10   0.0041   0.0040   100.0   Conv 1 + "
        "Relu\n4.10 0.0041 0.0040 100.0 Total",
    ],
)
def test_profile_tables_of_each_version(table):
    assert read(table).layer_ms == {"Conv 1 + Relu": 0.004}


def test_parts_of_a_log_from_the_python_api():
    found = read("[TRT] [W] Skipping tactic 3 due to insuficient memory on requested size of 449 detected\n" * 3)
    assert found.messages == {"device_memory": 3}


def test_logs_at_several_batch_sizes_make_a_curve(cli):
    for size, ms in ((1, 17.5), (5, 86.0)):
        Path(f"{size}.log").write_text(
            f"Input inference shape: x={size}x3x8x8\nGPU Compute Time: min = 1 ms, median = {ms} ms", encoding="utf-8"
        )
    assert "full at batch 1" in explained(cli, "1.log", "5.log")[1]["gpu_full"]["title"]


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"hello", "nothing from TensorRT"),
        (bytes(range(256)), "nothing from"),
        (b'{"a": 1}', "not one of trtexec"),
        (b'[{"count"', "not valid JSON"),
    ],
)
def test_other_files_are_refused(cli, content, phrase):
    Path("x").write_bytes(content)
    cli("explain", "x").refused(phrase)


def test_our_own_exports_read_back(cli, conv, double):
    run = cli(conv, "benchmark.export_times=true", "benchmark.duration_s=0", "benchmark.warmup_ms=0", env=double()).ok()
    (found,) = gather([run.folder / name for name in ("times.json", "profile.json", "layers.json")])
    assert found.times_ms["compute"] == pytest.approx(run["benchmark"]["compute_ms"]["median"])
    assert [layer.nodes for layer in found.layers] == [("make_c",), ("make_y",)]


@pytest.mark.parametrize("name", ["input:0", r"\'input:0\'", "'input:0'", "\"'input:0'\"", r"\"input:0\""])
def test_tensor_names_in_any_quoting(name):
    assert translate(split(f"trtexec --shapes={name}:1x3,b:2")).settings == {"shapes": ["input:0:1x3", "b:2"]}


@pytest.mark.parametrize(
    ("flag", "size"),
    [
        ("--workspace=3000", "3000MiB"),
        ("--memPoolSize=workspace:2G", "2G"),
        ("--memPoolSize=workspace:512", "512MiB"),
        ("--workspace 64", "64MiB"),
    ],
)
def test_sizes_keep_their_units(flag, size):
    assert translate(split(f"trtexec {flag}")).settings == {"workspace": size}


@pytest.mark.parametrize(
    ("given", "span"),
    [
        ("min max", "1 8 8"),
        ("min", "1 1 1"),
        ("max", "8 8 8"),
        ("opt", "4 4 4"),
        ("min opt", "1 4 4"),
        ("opt max", "4 4 8"),
    ],
)
def test_missing_corners_are_filled_as_trtexec_fills_them(given, span):
    sizes = {"min": 1, "opt": 4, "max": 8}
    (profile,) = translate([f"--{end}Shapes=x:{sizes[end]}" for end in given.split()]).settings["model.profiles"]
    assert profile == {"x": dict(zip(sizes, span.split(), strict=True))}


def test_profiles_keep_their_numbers():
    found = translate(split("--profile=1 --optShapes=x:8 --profile=0 --optShapes=x:2")).settings["model.profiles"]
    assert [profile["x"]["opt"] for profile in found] == ["2", "8"]


def test_nothing_in_a_command_is_dropped_in_silence():
    found = translate(split("trtexec --fp16 -v --inputIOFormats=fp16:chw --outputIOFormats=fp32:chw"))
    assert found.settings == {"casting.io": "fp16", "precision": "fp16"}
    assert [line.split(": ")[0] for line in found.not_carried] == ["-v", "--outputIOFormats=fp32:chw"]


def test_a_scalar_input_needs_no_shape():
    assert translate(["--shapes=x:2x3,rate:scalar"]).settings == {"shapes": ["x:2x3"]}
    assert list(translate(["--optShapes=rate:scalar,x:2"]).settings["model.profiles"][0]) == ["x"]


def test_the_printed_config_and_command_both_work_and_name_what_was_left(cli):
    command = r"""trtexec.exe --onnx="my models\a.onnx" --fp16 --memPoolSize=workspace:2G,dlaSRAM:1 --useDLACore=0 ^
        --minShapes=\'in:0\':1x3 --optShapes=\'in:0\':2x3 --maxShapes=\'in:0\':4x3 \
        --shapes=\'in:0\':4x3 --saveEngine=a.plan > log.txt"""
    out = cli("import-trtexec", command).ok().out
    assert [line.split()[4] for line in out.splitlines() if "not carried" in line] == [
        "--memPoolSize=dlaSRAM:1:",
        "--useDLACore=0:",
    ]
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/old.yaml").write_text(out, encoding="utf-8")
    found = settings("experiment=old")
    assert (found.model.onnx, found.precision, found.workspace) == (r"my models\a.onnx", "fp16", 2 * GIB)
    assert found.model.profiles == ({"in:0": ShapeRange((1, 3), (2, 3), (4, 3))},)
    pasted = settings(*shlex.split(out.splitlines()[2][1:])[3:])
    assert (pasted.model, pasted.benchmark, pasted.workspace) == (found.model, found.benchmark, found.workspace)


@pytest.mark.parametrize("command", ["ls", "trtexec --shapes=1x3", "trtexec --device=first", "trtexec --onnx"])
def test_bad_commands_are_refused(cli, command):
    cli("import-trtexec", command).refused("trtexec")
