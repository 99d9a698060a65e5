"""Whole models: the built-in ones, and real ones from elsewhere."""

import numpy as np
import onnx
import pytest
import tensorrt_rtx
from PIL import Image

from pipeline.cli.compose.locations import bundled_conf
from pipeline.sources import builtin_models
from tests import support
from tests.test_gpu_stages import needs_precision

BUILT_IN = sorted(builtin_models.GENERATORS)
REAL = {
    "yolov5n_fp16": [],
    "mediapipe": [],
    "super_resolution": ["batch=[1,2,4]"],
    "ultraface_rfb320": [],
    "ppocr_cls": ["shapes=x:1x3x48x192"],
}
HOSTS = [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
QUICK = "benchmark.duration_s=0.3"


def assert_passes_in_fp16(run, on_gpu):
    assert run.ok().record["status"] == ("passed" if on_gpu else "incomplete")
    assert run["verify"]["graph"]["status"] == "passed"
    assert run["build"]["multiply_adds"]["fp16"] >= 0.95
    assert "so its match proves little" not in run.notes  # no output is constant or ignores the input
    onnx.checker.check_model(run["build"]["onnx"], full_check=True)


def test_every_generator_has_a_config():
    assert {path.stem for path in (bundled_conf() / "model").glob("*.yaml")} == {*BUILT_IN, "minilm"}


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_narrow_built_in_models_take_a_batch_and_pass(cli, name):
    small = ["shapes=input:0:1x32x32x3"] if name.startswith("superres") else []
    run = cli(
        f"model={name}",
        "model.width=0.03",
        "precision=fp16",
        "batch=2" if name != "segmentation" else "batch=1",
        *small,
    )
    assert_passes_in_fp16(run, on_gpu=False)
    assert "(untrained)" in run.out
    assert "repairs" not in run["build"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_models_pass_every_stage(cli, name):
    assert_passes_in_fp16(cli(f"model={name}", "precision=fp16", QUICK), on_gpu=True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["native", "fp32", "tf32", "bf16"])
def test_other_precisions_pass_on_a_gpu(cli, precision):
    assert cli("model=yolov5", f"precision={precision}", QUICK).ok().record["status"] == "passed"


@pytest.mark.slow
def test_yolov5_has_the_real_ones_interface_and_fp16_halves_its_engine(cli):
    full, half = (cli("model=yolov5", f"precision={name}", "stages=[build]").ok() for name in ("tf32", "fp16"))
    assert 7.1e6 < full["parse"]["parameters"] < 7.3e6
    assert [item["shape"][1:] for item in full["parse"]["outputs"]] == [[25200, 85]] + [
        [3, n, n, 85] for n in (80, 40, 20)
    ]
    assert 0.45 < half["build"]["engine_bytes"] / full["build"]["engine_bytes"] < 0.6


@pytest.mark.parametrize(
    ("variant", "inputs", "outputs"), [("single", 1, 1), ("dual", 2, 2), ("shared", 1, 2), ("concat", 1, 1)]
)
def test_dual_input_variants(variant, inputs, outputs):
    model = builtin_models.generate("dual_input", 0.1, variant)
    assert (len(model.graph.input), len(model.graph.output)) == (inputs, outputs)
    assert model.SerializeToString() == builtin_models.generate("dual_input", 0.1, variant).SerializeToString()


@pytest.mark.parametrize("on_gpu", HOSTS)
@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow
def test_real_models_pass_in_fp16_with_only_shapes_given(cli, name, on_gpu):
    path = support.shared(f"models/{name}.onnx")
    assert_passes_in_fp16(cli(f"model.onnx={path}", "precision=fp16", *REAL[name], QUICK), on_gpu)


@pytest.mark.network
def test_minilm_downloads_and_passes_in_fp16(cli):
    assert_passes_in_fp16(cli("model=minilm", "precision=fp16", "batch=2"), on_gpu=False)


@pytest.fixture
def photos(tmp_path):
    data = pytest.importorskip("skimage.data")
    (tmp_path / "photos").mkdir()
    for index, photo in enumerate((data.chelsea(), data.coffee(), data.astronaut(), data.stereo_motorcycle()[0])):
        Image.fromarray(photo).save(tmp_path / "photos" / f"{index}.png")
    return [f"model.onnx={support.shared('models/yolov5n_fp16.onnx')}", "model.preprocess.resize=letterbox"]


@pytest.mark.slow
def test_trained_yolov5n_finds_the_same_objects_in_int8(cli, photos):
    run = cli(*photos, "precision=int8", "calibration.data=photos", "verify.data=photos").ok()
    (output,) = run["verify"]["graph"]["outputs"]
    assert run["build"]["multiply_adds"] == {"int8": 1.0}
    assert output["detections"] >= 3
    assert output["detections_matched"] == 1


@pytest.mark.gpu
def test_the_trained_yolov5n_engine_finds_the_same_objects(cli, photos):
    (output,) = cli(*photos, "verify.data=photos", "stages=[build,verify]").ok()["verify"]["engine"]["outputs"]
    assert output["detections"] >= 3
    assert output["detections_matched"] == 1


@pytest.mark.gpu
@pytest.mark.xfail(tensorrt_rtx.__version__.startswith("1.4."), reason="a known fault: see docs/support.md")
def test_fp8_convolutions_pass(cli):
    needs_precision("fp8")
    np.save("data.npy", np.random.default_rng(0).random((4, 64, 64, 3), np.float32))
    fp8 = ("precision=fp8", "calibration.data=data.npy", "lowering.assume_fixed=[fp8_convolution]")
    run = cli("model=superres", "shapes=input:0:1x64x64x3", *fp8, QUICK)
    assert run.ok()["build"]["multiply_adds"]["fp8"] > 0.8


def export_from_pytorch(name, **bert):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    if name == "bert":
        transformers = pytest.importorskip("transformers")
        model = transformers.BertModel(transformers.BertConfig(return_dict=False, **bert))
        inputs = {
            "input_ids": torch.ones(2, 128, dtype=torch.int64),
            "attention_mask": torch.ones(2, 128, dtype=torch.int64),
        }
    else:
        model = pytest.importorskip("timm").create_model({"vit": "vit_base_patch16_224"}.get(name, name))
        inputs = {"images": torch.rand(2, 3, 224, 224)}
    torch.onnx.export(model.eval(), tuple(inputs.values()), "model.onnx", input_names=list(inputs), dynamo=True)
    return "model.onnx=model.onnx"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "vit", "bert"])
def test_models_exported_from_pytorch_pass_in_fp16(cli, name):
    assert_passes_in_fp16(cli(export_from_pytorch(name), "precision=fp16", QUICK), on_gpu=True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_encoder_passes_quantized(cli, precision):
    needs_precision(precision)
    tokens = np.random.default_rng(0).integers(0, 30000, (8, 128))
    np.savez("data.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    model = export_from_pytorch("bert", num_hidden_layers=4)
    run = cli(model, f"precision={precision}", "calibration.data=data.npz", QUICK)
    assert run.ok().record["status"] == "passed"
    assert run["build"]["multiply_adds"][precision] > 0.95
