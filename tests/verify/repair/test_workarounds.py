"""Where the graph is right and TensorRT is wrong: its parser's reading of padding, and faulty kernels."""

import itertools
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt

from pipeline.graph.execution import cpu
from pipeline.graph.lowering import explicit_padding
from pipeline.trt import capabilities, library
from tests import support
from tests.support import evaluate, graph

CHECKED = ("precision=fp16", "stages=[build,verify]", "verify.repair_budget_s=900")
# The table of known faults would avoid this one before the search has to find it.
UNKNOWN_CLIP_FAULT = "lowering.assume_fixed=[clip_upper_bound]"


def parsed_by_tensorrt(model):
    """The output's size, and how much is cropped from its start, as the real parser sets up the layer."""
    logger = library.load(library.LibrarySpec(capabilities.RTX)).logger
    builder = trt.Builder(logger)
    network = builder.create_network(1)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(ir.to_proto(model).SerializeToString())
    layer = network.get_layer(0)
    layer.__class__ = trt.IDeconvolutionLayer
    assert layer.padding_mode == trt.PaddingMode.EXPLICIT_ROUND_DOWN
    return tuple(network.get_output(0).shape)[2:], tuple(layer.pre_padding)


@pytest.mark.parametrize("mode", ["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
def test_tensorrt_crops_a_deconvolution_where_onnxruntime_does(mode):
    x, compared = np.random.default_rng(0).random((1, 1, 4, 5), np.float32), 0
    for kernel, size, extra, dilation in itertools.product((2, 3, 4), (None, 7, 8, 9), (0, 1), (1, 2)):
        common = f"strides=[2, 2], dilations=[1, {dilation}]"
        asked = f', auto_pad="{mode}", output_padding=[{extra}, 0]' + (f", output_shape=[{size}, 10]" if size else "")
        model, whole = (
            graph(
                f"g (float[1,1,4,5] x) => (float[?,?,?,?] y) {{ y = ConvTranspose<{common}{more}>(x, w) }}",
                w=(1, 1, kernel, kernel),
            )
            for more in (asked, "")
        )
        try:
            expected = evaluate(model, x=x)["y"]
        except cpu.CannotRunError:
            continue
        explicit_padding.make_explicit(model, [{"x": x.shape}])
        np.testing.assert_array_equal(evaluate(model, x=x)["y"], expected)
        (rows, columns), (top, left) = parsed_by_tensorrt(model)
        uncropped = np.pad(evaluate(whole, x=x)["y"], [(0, 0), (0, 0), (0, 2), (0, 2)])
        np.testing.assert_array_equal(uncropped[:, :, top : top + rows, left : left + columns], expected)
        compared += 1
    assert compared > 40


def test_an_output_shape_stays_where_the_profiles_let_the_input_vary():
    text = "g (float[1,1,h,4] x) => (float[?,?,?,?] y) { y = ConvTranspose<strides=[2,2], output_shape=[8,8]>(x, w) }"
    model = graph(text, w=(1, 1, 3, 3))
    explicit_padding.make_explicit(model, [{"x": (1, 1, 4, 4)}, {"x": (1, 1, 5, 4)}])
    assert "output_shape" in model.graph[0].attributes


@pytest.fixture
def upsampler(tmp_path):
    text = """g (float[1,3,6,6] x) => (float[1,2,12,12] y) {
        a = Conv(x, w)
        b = Tanh(a)
        up = ConvTranspose<strides=[2,2], output_shape=[12,12]>(b, v)
        y = Sin(up)
    }"""
    return f"model.onnx={support.save(tmp_path / 'up.onnx', text, w=(4, 3, 1, 1), v=(4, 2, 2, 2))}"


def test_a_wrong_kernel_is_avoided_by_a_rewrite_that_later_runs_take_too(cli, upsampler, double, tmp_path):
    faulty = double(wrong_ops=["ConvTranspose"])
    plain = cli(upsampler, "precision=fp16", "stages=[build]", env=double(gpus=0)).ok()
    cli(upsampler, "precision=fp16", "stages=[verify]", env=faulty).refused("add build to stages=", code=4)

    first = cli(upsampler, *CHECKED, env=faulty).ok()
    assert (first.record["status"], first["verify"]["engine"]["status"]) == ("passed", "passed")
    assert first["build"]["engine"] != plain["build"]["engine"]
    assert first["build"]["rewrites"] == ["deconv_as_shuffle"]
    assert "wrong at ConvTranspose 'make_up' on Test GPU" in first.out
    cli("export", plain.folder, "--to", "shipped").refused("failed verification", code=4)

    builds = (tmp_path / "double" / "builds.log").read_text(encoding="utf-8")
    for host in (faulty, double(gpus=0)):
        later = cli(upsampler, *CHECKED, env=host).ok()
        assert later["build"]["engine"] == first["build"]["engine"]
        assert later["build"]["workarounds"] == first["build"]["workarounds"]
    assert (tmp_path / "double" / "builds.log").read_text(encoding="utf-8") == builds
    lenient = cli(upsampler, "precision=fp16", "stages=[build]", "verify.max_error=9").ok()
    assert lenient["build"]["engine"] == plain["build"]["engine"]


def test_a_wrong_kernel_that_no_rewrite_avoids_fails(cli, upsampler, double):
    run = cli(upsampler, *CHECKED, env=double(wrong_ops=["ConvTranspose", "DepthToSpace"]))
    run.refused("first diverges at ConvTranspose 'make_up'", code=4)
    assert (run["verify"]["graph"]["status"], run["build"]["rewrites"]) == ("passed", [])


def test_a_node_that_tensorrt_takes_and_gets_wrong_is_lowered(cli, double, tmp_path):
    text = "g (float[4,8] x) => (float[4,8] y) { a = Tanh(x)  y = HardSwish(a) }"
    model, faulty = f"model.onnx={support.save(tmp_path / 'm.onnx', text)}", double(wrong_ops=["HardSwish"])
    for host in (faulty, double(gpus=0)):
        run = cli(model, *CHECKED, env=host).ok()
        assert [item["op"] for item in run["parse"]["lowered"]] == ["HardSwish"]
        assert "lowering.nodes=[make_y]" in run.notes
    cli(model, *CHECKED, "lowering.enabled=false", env=faulty).refused("first diverges at HardSwish", code=4)


@pytest.fixture
def residual(tmp_path):
    """A MobileNet-style block. Its Clip is two steps before the first node whose result is seen to be wrong."""
    text = """g (float[1,16,24,32] x) => (float[1,2,48,64] y) {
        a = Conv(x, w) c = Conv<group=16, pads=[1,1,1,1]>(a, v) r = Clip(c, low, high) s = Add(a, r)
        y = ConvTranspose<strides=[2,2]>(s, u) }"""
    weights = {"w": (16, 16, 1, 1), "v": (16, 1, 3, 3), "u": (16, 2, 2, 2), "low": np.float32(0), "high": np.float32(1)}
    return f"model.onnx={support.save(tmp_path / 'residual.onnx', text, **weights)}"


def test_a_wrong_fusion_is_avoided_by_rewriting_a_node_before_the_one_that_diverges(cli, residual, double):
    run = cli(residual, *CHECKED, UNKNOWN_CLIP_FAULT, env=double(fuses_clips_wrongly=True)).ok()
    (found,) = run["build"]["workarounds"]
    assert (run.record["status"], found["node"], found["rewrite"]) == ("passed", "make_y", "split_clips")


def test_trial_engines_start_from_the_kernels_of_the_one_that_failed(cli, residual, double, tmp_path):
    cli(residual, *CHECKED, UNKNOWN_CLIP_FAULT, env=double(wrong_ops=["Add"])).refused("first diverges at Add", code=4)
    builds, compiles = (
        (tmp_path / "double" / name).read_text(encoding="utf-8").splitlines() for name in ("builds.log", "compiles.log")
    )
    assert len(builds) > 5
    assert len(compiles) == 2  # the plain engine, and the one with split_clips, which has a stored cache of its own


@pytest.mark.gpu
def test_a_clip_in_a_residual_block_keeps_its_bound(cli, residual):
    run = cli(residual, *CHECKED, UNKNOWN_CLIP_FAULT).ok()
    assert run.record["status"] == "passed"
    if trt.__version__.startswith("1.4."):  # the fault that the double imitates
        assert run["build"]["rewrites"] == ["split_clips"]


def test_the_trained_segmenter_can_be_rewritten(cli):
    model = f"model.onnx={support.shared('models/mediapipe.onnx')}"
    run = cli(model, "precision=fp16", "tuning.rewrites=[deconv_as_shuffle,split_clips]").ok()
    assert run["verify"]["graph"]["status"] == "passed"
    assert not {"ConvTranspose", "Clip"} & {node.op_type for node in ir.load(run["build"]["onnx"]).graph}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("read", ["Relu(row)", "Reshape(row, same)"])
def test_a_scan_passes_in_low_precision(cli, gpu_host, precision, read):
    text = f"""g (float[4,16] first, float[5,4,16] x) => (float[4,16] y, float[5,4,16] z) {{
        y, z = Scan<num_scan_inputs=1, body=step (float[4,16] h, float[4,16] row) => (float[4,16] n, float[4,16] s)
            {{ r = {read} m = MatMul(h, w) a = Add(m, r) n = Tanh(a) s = Relu(a) }}>(first, x) }}"""
    model = support.save(Path("m.onnx"), text, w=(16, 16), same=[4, 16])
    run = cli(f"model.onnx={model}", f"precision={precision}", "stages=[build,verify]", env=gpu_host).ok()
    assert (run["verify"]["graph"]["status"], run["verify"]["engine"]["status"]) == ("passed", "passed")
    assert run["build"]["kept_fp32"] == []


def test_operators_that_tensorrt_lacks_in_bf16_stay_in_fp32(cli):
    text = """g (float[1,8,6,6] x) => (float[?,?,?,?] y) {
        c = Conv(x, w) a = HardSwish(c) m = Mish(a) u = ConvTranspose(m, w) n = LpNormalization<axis=1>(u)
        p = LpPool<kernel_shape=[2, 2]>(n) rows = Reshape(p, steps) y = GRU<hidden_size=8>(rows, into, back) }"""
    model = support.save(
        Path("m.onnx"), text, opset=22, w=(8, 8, 1, 1), steps=[25, 1, 8], back=(1, 24, 8), into=(1, 24, 8)
    )
    run = cli(f"model.onnx={model}", "precision=bf16", "stages=[build]").ok()
    kept = [item["op"] for item in run["build"]["kept_fp32"] if item["reason"] == "TensorRT has no bf16 form of it"]
    assert kept == ["HardSwish", "Mish", "ConvTranspose", "LpNormalization", "LpPool", "GRU"]
    assert run["build"]["multiply_adds"]["bf16"] > 0


def test_a_node_that_builds_only_in_fp32_is_found(cli):
    """TensorRT updates a cache in place, so no Cast may come between it and the network's input."""
    text = """g (float[2,1,4,8] cache, float[2,1,1,8] x) => (float[2,1,4,8] y, float[2,1,1,8] z) {
        a = MatMul(x, w) b = Tanh(a) y = TensorScatter(cache, b, at) c = MatMul(b, w) z = Relu(c) }"""
    path = support.save(Path("m.onnx"), text, opset=24, w=(8, 8), at=[1, 2])
    model = (f"model.onnx={path}", "precision=fp16", "stages=[build]")
    failed = cli(*model, "verify.repair=suggest")
    failed.refused("network input", "it builds with 1 node kept in fp32", "keep_nodes=[make_y]", code=3)
    repaired = cli("--config-dir", failed.folder / "conf", "+experiment=repaired", "stages=[build]").ok()
    assert repaired["build"]["multiply_adds"] == {"fp16": 1}
    assert "it builds" not in cli(*model, "verify.repair_budget_s=0").refused(code=3).err
    assert cli(*model).ok()["build"]["engine"] == repaired["build"]["engine"]


def test_a_node_that_builds_in_no_precision_keeps_its_own_fix(cli):
    text = "g (float[1,4,4] b, float[1,1,4] s) => (int64[n,3] y) { t = Tanh(s) y = NonMaxSuppression(b, t, most) }"
    run = cli(f"model.onnx={support.save(Path('m.onnx'), text, most=[3])}", "precision=fp16")
    assert "it builds" not in run.refused("NonMaxSuppression 'make_y'", "Use classic TensorRT").err
