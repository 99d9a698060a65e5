"""The main job with no GPU: real parsing and building, and what happens when things go wrong."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import psutil
import pytest
import tensorrt_rtx

import pipeline
from pipeline.core import system
from pipeline.graph.files import load
from pipeline.sources import parse_stage
from tests import support


def stored(kind):
    return sorted(path.name for path in Path("engines", kind).glob("*"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.windows
def test_a_run_builds_a_real_plan_records_what_was_skipped_and_is_reused(cli, conv):
    first, second = cli(conv, "precision=fp16").ok(), cli(conv, "precision=fp16").ok()
    record = first.record
    assert (record["format"], record["status"], record["environment"]["tensorrt"]) == (
        1,
        "incomplete",
        tensorrt_rtx.__version__,
    )
    assert [first[name]["status"] for name in ("parse", "build", "verify", "benchmark")] == [
        "passed",
        "passed",
        "skipped",
        "skipped",
    ]
    assert (first["verify"]["graph"]["status"], first["verify"]["engine"]["status"]) == ("passed", "skipped")
    assert "no GPU" in first["benchmark"]["reason"]
    assert Path(first["build"]["engine"]).read_bytes()[1:4] == b"trt"
    assert {item.data_type for item in onnx.load(first["build"]["onnx"]).graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }
    assert [item["dtype"] for item in first["build"]["inputs"] + first["build"]["outputs"]] == ["float32", "float32"]
    assert "[TRT]" in (first.folder / "run.log").read_text(encoding="utf-8")
    assert "precision: fp16" in (first.folder / "config.yaml").read_text(encoding="utf-8")
    assert (first["build"]["reused"], second["build"]["reused"]) == (False, True)
    assert second["build"]["engine"] == first["build"]["engine"]
    assert "reused" in second.out


def test_help_and_a_store_hit_load_neither_tensorrt_nor_onnx(cli, conv, tmp_path):
    cli(conv, "precision=fp16", "stages=[parse,build]").ok()
    script = (
        "import sys; from pipeline.core import process; from pipeline.cli.main import main;"
        "process.ChildProcess.start = None; code = main(sys.argv[1:]);"
        "print(code, {'tensorrt_rtx', 'onnx', 'onnxruntime', 'numpy'} & set(sys.modules))"
    )
    for arguments in (["--help"], [conv, "precision=fp16", "stages=[parse,build]"]):
        assert support.finish(support.start(["-c", script, *arguments], tmp_path)).out.endswith("0 set()\n")


@pytest.mark.parametrize("postprocess", [[], ["model.postprocess.top_k=2"]])
def test_a_repeated_verification_loads_neither_tensorrt_nor_onnx(cli, tmp_path, postprocess):
    model = support.save(tmp_path / "m.onnx", "g (float[n, 8] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=(8, 5))
    arguments = [f"model.onnx={model}", "precision=fp16", *postprocess]
    assert cli(*arguments).ok()["verify"]["graph"]["status"] == "passed"
    script = (
        "import sys; from pipeline.cli.main import main; code = main(sys.argv[1:]);"
        "print(code, {'tensorrt_rtx', 'onnx', 'onnx_ir', 'onnxruntime'} & set(sys.modules))"
    )
    assert support.finish(support.start(["-c", script, *arguments], tmp_path)).out.endswith("0 set()\n")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("workspace=3GiB", "workspace 1 GiB -> 3 GiB"),
        ("precision=fp32", "precision native -> fp32"),
        ("batch=2", "profiles x:1x3x8x8 -> x:2x3x8x8"),
        ("builder.optimization_level=1", "optimization_level default -> 1"),
        ("builder.aux_streams=0", "aux_streams default -> 0"),
        ("builder.sparsity=true", "sparsity default -> True"),
        ("builder.compute_capabilities=[8.9]", "compute_capabilities default -> ['8.9']"),
        ("model.onnx=other.onnx", "weights changed"),
    ],
)
def test_whatever_affects_the_plan_misses_the_store_and_says_why(cli, conv, change, why):
    support.conv_file(Path("other.onnx"), seed=1)
    base = (conv, "workspace=1GiB", "stages=[build]")
    cli(*base).ok()
    assert cli(*base, change).ok()["build"]["miss"] == why


def test_a_miss_is_not_explained_by_another_model_with_the_same_inputs_and_outputs(cli, conv):
    cli(conv, "stages=[build]").ok()
    text = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
    other = cli(f"model.onnx={support.save(Path('other.onnx'), text)}", "stages=[build]").ok()
    assert other["build"]["miss"] == "no engine of this model is stored"
    support.save(Path("conv.onnx"), "g (float[2] x) => (float[2] y) { a = Neg(x) b = Exp(a) y = Relu(b) }")
    assert cli(conv, "stages=[build]").ok()["build"]["miss"].startswith("graph changed")


def test_the_key_holds_no_path_and_nothing_that_rtx_ignores(cli, conv):
    cli(conv, "stages=[build]").ok()
    Path("engines").rename("moved")
    Path("conv.onnx").rename("renamed.onnx")
    ignored = (
        "builder.hardware_compatibility=ampere_plus",
        "builder.platform=windows",
        "cache.strict=true",
        "timing_cache=a.cache",
    )
    run = cli("model.onnx=renamed.onnx", "engines_dir=moved", "stages=[build]", *ignored).ok()
    assert run["build"]["reused"]
    assert run.notes.count("no effect") == 4
    assert not Path("a.cache").exists()


@pytest.mark.windows
def test_a_damaged_engine_is_set_aside_and_built_again(cli, conv):
    plan = Path(cli(conv, "stages=[build]").ok()["build"]["engine"])
    plan.write_bytes(plan.read_bytes()[:-1] + b"?")
    cli("cache", "check").refused("engine.plan does not match")
    run = cli(conv, "stages=[build]").ok()
    assert (run["build"]["reused"], len(stored("plans"))) == (False, 2)
    assert "damaged" in run.notes
    cli("cache", "check").ok()


def test_a_damaged_graph_is_never_built_from(cli, conv):
    graph = Path(cli(conv, "stages=[build]").ok()["build"]["onnx"])
    whole = graph.read_bytes()
    graph.write_bytes(whole[:-1] + b"?")
    assert "damaged" in cli(conv, "stages=[build]", "workspace=1G").ok().notes
    assert graph.read_bytes() == whole


@pytest.mark.slow
def test_identical_concurrent_builds_build_once(conv, tmp_path, double):
    host = double(gpus=0, build_seconds=1)
    runs = [support.start(["-m", "pipeline", conv, "stages=[build]"], tmp_path, host) for _ in range(3)]
    outcomes = [support.finish(run) for run in runs]
    assert sorted("reused" in outcome.out for outcome in outcomes) == [False, True, True]
    assert len((tmp_path / "double" / "builds.log").read_text(encoding="utf-8").splitlines()) == 1


def test_require_gpu_turns_a_skip_into_exit_2(cli, conv):
    assert cli(conv, "require_gpu=true").refused("require_gpu", "no GPU").record["status"] == "failed"
    assert cli(conv, "require_gpu=true", "stages=[parse,build]").ok().record["status"] == "passed"


def test_a_back_end_that_is_missing_or_too_old_is_named(cli, conv, double):
    cli(conv, "backend=tensorrt", env=double(classic="8.6.1")).refused(
        "8.6.1 is too old", "pip install --upgrade tensorrt"
    )


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"hello there", "not an ONNX model"),
        (b"PK\x03\x04", "zip archive"),
        ("half", "truncated"),
    ],
)
def test_files_that_are_no_model_are_refused(cli, content, phrase):
    whole = support.conv_file(Path("whole.onnx")).read_bytes()
    if content is not None:
        Path("m.onnx").write_bytes(whole[: len(whole) // 2] if content == "half" else content)
    run = cli("model.onnx=m.onnx").refused(phrase)
    assert (run.record["status"], run["parse"]["status"], run["build"]["status"]) == ("failed", "failed", "skipped")
    assert phrase in run.record["error"]["message"]
    assert stored("models") == []


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("model.profiles=[{x:{min:4x3x8x8,opt:2x3x8x8,max:1x3x8x8}}]", "out of order"),
        ("shapes=x:1x3x9x9", "does not fit input 'x'"),
        ("shapes=x:1x3x8", "does not fit input 'x'"),
        ("batch=100000000000", "of memory"),
        ("builder.compute_capabilities=[5.0]", "compute capability 5.0"),
        ("builder.version_compatible=true", "lean runtime"),
        ("model.outputs=[z]", "no output 'z'"),
        ("tuning.rewrites=[magic]", "no rewrite 'magic'"),
        ("benchmark.shapes=x:2x3x8x8", "no profile allows"),
        ("builder.plugins=[conv.onnx]", "does not load"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(cli, conv, override, phrase):
    cli(conv, override).refused(phrase)


def test_a_static_batch_and_unequal_shared_dimensions_are_refused(cli, case_folder):
    cli(f"model.onnx={case_folder / 'cast_to_float.onnx'}", "batch=8").refused("static")
    cli(f"model.onnx={case_folder / 'awkward_names.onnx'}", "shapes=[input:0:1x4,onnx::Add_1:2x4,input.1:1x4]").refused(
        "dimension 'n'"
    )


def test_activations_that_cannot_fit_are_refused_before_they_are_allocated(cli):
    text = "g (float[1] x) => (float y) { big = Expand(x, size) t = Tanh(big) y = ReduceSum<keepdims=0>(t) }"
    support.save(Path("m.onnx"), text, size=[100_000, 100_000, 100])
    cli("model.onnx=m.onnx", "precision=fp16").refused("would take", "of memory")


def test_every_refused_node_is_listed(cli):
    many = " ".join(f"n{index} = NonZero({f'n{index - 1}' if index else 'x'})" for index in range(40))
    text = f"g (float[2, 3, 3] x) => (float[2] a, int64[2, n] n39) {{ a = Det(x) {many} }}"
    run = cli(f"model.onnx={support.save(Path('m.onnx'), text)}")
    run.refused("Det 'make_a'", "NonZero " + ", ".join(f"'make_n{index}'" for index in range(40)))
    assert "may be more" not in run.err


def test_a_list_of_refused_nodes_says_when_it_may_be_short(cli):
    text = "g (float[2, 3] x) => (float[2, 3] y) { unknown = local.Mystery(x) y = Relu(unknown) }"
    cli(f"model.onnx={support.save(Path('m.onnx'), text)}").refused("Mystery 'make_unknown'", "may be more")


@pytest.mark.windows
def test_weights_past_the_protobuf_limit_go_beside_the_graph(cli, monkeypatch):
    monkeypatch.setattr(load.save, "__defaults__", (1000,))
    support.save(Path("m.onnx"), "g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    graph = Path(cli("model.onnx=m.onnx", "precision=fp16").ok()["build"]["onnx"])
    assert graph.stat().st_size < 1000 < graph.with_name("model.onnx.data").stat().st_size


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.windows
def test_a_full_or_read_only_disk_leaves_nothing_half_written(cli, conv, monkeypatch, code):
    def save(model, path, real=load.save, **options):
        real(model, path, **options)
        if "conversions" in path.parts:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(load, "save", save)
    cli(conv).refused("disk is full" if code == errno.ENOSPC else "must be writable", "engines")
    assert stored("graphs") == stored("plans") == []


def test_a_store_or_run_folder_that_cannot_be_made_is_refused(cli, conv, tmp_path):
    cli(conv, "engines_dir=conv.onnx/store").refused("conv.onnx")
    support.finish(support.start(["-m", "pipeline", conv, "hydra.run.dir=conv.onnx/run"], tmp_path)).refused(
        "conv.onnx"
    )


def test_a_bug_of_ours_exits_1_with_the_traceback_in_the_log(cli, conv, monkeypatch):
    monkeypatch.setattr(parse_stage, "run_parse", lambda spec, context: 1 / 0)
    run = cli(conv).refused("a bug in the pipeline", code=1)
    assert "ZeroDivisionError" in (run.folder / "run.log").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("fault", "phrase"), [({"crash": True}, "process died"), ({"build_seconds": 600}, "time limit of 3 s")]
)
@pytest.mark.windows
def test_a_build_that_dies_or_hangs_exits_3_and_stores_nothing(cli, conv, double, fault, phrase):
    limit = "builder.timeout_s=3" if "build_seconds" in fault else "builder.timeout_s=600"
    assert cli(conv, limit, env=double(gpus=0, **fault)).refused(phrase, code=3)["build"]["status"] == "failed"
    assert stored("plans") == []


@pytest.mark.skipif(system.WINDOWS, reason="a test cannot send Ctrl-C to one process here")
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_stopping_a_run_ends_its_build(conv, tmp_path, double, how):
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    run = support.start(
        ["-m", "pipeline", conv, "hydra.run.dir=out"], tmp_path, double(gpus=0, build_seconds=600), **restore
    )
    wait_for((tmp_path / "double" / "builds.log").exists)
    (child,) = psutil.Process(run.pid).children()
    run.send_signal(getattr(signal, how))
    outcome = support.finish(run, tmp_path / "out")
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    if how != "SIGKILL":
        assert (outcome.code, outcome.record["status"], stored("plans")) == (130, "interrupted", [])


def test_the_pipeline_is_callable_from_python(conv):
    run = pipeline.run(conv, "precision=fp16", folder="here")
    assert (run.status, run.exit_code, run.engine.is_file()) == ("incomplete", 0, True)
    assert support.read_json("here/run.json") == run.record
    with pytest.raises(pipeline.InputError, match="unknown key"):
        pipeline.run("nonsense=1")


def test_doctor_reports_the_missing_gpu_with_its_fix(cli):
    out = cli("doctor").ok().out
    assert "fix: install an NVIDIA driver" in out
    assert tensorrt_rtx.__version__ in out


@pytest.mark.slow
def test_a_terminal_shows_the_builds_progress(conv, tmp_path):
    pty = pytest.importorskip("pty")
    leader, follower = pty.openpty()
    variables = os.environ | {"PYTHONPATH": str(support.ROOT), "TERM": "xterm"}
    run = subprocess.Popen(
        [sys.executable, "-m", "pipeline", conv], stderr=follower, stdout=subprocess.DEVNULL, env=variables
    )
    os.close(follower)
    shown = b""
    with pytest.raises(OSError), open(leader, "rb", buffering=0) as terminal:
        while True:
            shown += terminal.read(4096)
    assert run.wait() == 0
    assert b"reading the model" in shown or b"building" in shown


@pytest.mark.windows
def test_a_single_run_is_held_to_its_time_limit(cli, conv):
    run = cli(conv, "job_timeout_s=0.05").refused("time limit of 0.05 s", "job_timeout_s", code=3)
    assert run.record["status"] == "failed"
    assert cli(conv, "job_timeout_s=600", "stages=[build]").ok()["build"]["status"] == "passed"


@pytest.mark.windows
def test_a_model_replaced_in_mid_run_stops_it_and_poisons_nothing(cli, conv, monkeypatch):
    from pipeline.build import build_stage

    def replacing(component, settings, context, real=build_stage.build_engine):
        built = real(component, settings, context)
        support.conv_file(Path("conv.onnx"), seed=1)
        return built

    with monkeypatch.context() as patch:
        patch.setattr(build_stage, "build_engine", replacing)
        cli(conv).refused("conv.onnx' changed during the run")
    support.conv_file(Path("conv.onnx"), seed=0)
    assert cli(conv).ok()["verify"]["graph"]["status"] == "passed"


def test_an_interrupt_that_an_import_turns_into_another_error_is_still_one(cli, conv, monkeypatch):
    def importing(spec, context):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr(parse_stage, "run_parse", importing)
    run = cli(conv)
    assert (run.code, run.record["status"]) == (130, "interrupted")


@pytest.mark.parametrize("more", [[], ["hydra.job.chdir=true"]])
def test_the_query_of_a_signed_url_is_written_nowhere(cli, more):
    run = cli("model.onnx=https://localhost/m.onnx?signature=s3cret", *more).refused("needs a checksum")
    assert run.record["config"]["model"]["onnx"] == "https://localhost/m.onnx"
    assert [path for path in run.folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()] == []


def test_a_file_that_is_no_engine_is_refused_by_name(cli, conv):
    Path("junk.plan").write_bytes(b"junk" * 100)
    cli(conv, "engine=junk.plan").refused("junk.plan")
