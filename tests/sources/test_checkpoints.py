"""Each source of checkpoints becomes an ONNX graph that gives its library's answers. The models are tiny and random."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from pipeline import runner
from pipeline.cli.compose import loader
from pipeline.config import options
from pipeline.config.preprocess import PreprocessSettings
from pipeline.config.resolved import Config
from pipeline.data.processor import Processor
from pipeline.deploy.staleness import StalenessChecker
from pipeline.graph.vision.images import ImageInput
from pipeline.sources.checkpoints import conversion, worker
from tests import support

pytestmark = pytest.mark.torch

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "old", "ferry", "left", "at", "noon", "calm", "water"]
NET = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(4, 3), torch.nn.Dropout()
    def forward(self, x):
        y = self.dropout(self.linear(x))
        return {}
def make():
    return Net(), (torch.rand(1, 5, 4),)
"""
LENGTHS = "shapes={x:{min:1x1x4,opt:1x5x4,max:1x40x4}}"


class InThisProcess:
    """Stands in for the child process, so that the tests import torch once."""

    def __init__(self, name):
        pass

    def call(self, function, *arguments, timeout_s):
        return function(*arguments)

    def retire(self):
        worker._loaded.clear()
        sys.modules.pop("gains", None)


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.setattr(conversion, "ChildProcess", InThisProcess)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    module = pytest.importorskip("torch")
    module.manual_seed(1)
    return module


def run(*overrides, exit_code=0):
    record = runner.run(loader.resolve(["stages=[parse]", *overrides])[0], Path("run").absolute())
    assert record.exit_code == exit_code, (record.error, Path("run/run.log").read_text(encoding="utf-8")[-3000:])
    return record


def answers(record, **feeds):
    session = onnxruntime.InferenceSession(record.parse.facts.converted)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def save_bert(architecture, **options):
    import transformers

    config = transformers.BertConfig(
        vocab_size=len(WORDS), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    config.update({"max_position_embeddings": 32, "initializer_range": 0.5, **options})
    model = getattr(transformers, architecture)(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    model.save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    return model, tokenizer


def write_net(returned):
    Path("net.py").write_text(NET.format(returned), encoding="utf-8")
    return "model.module=net.py:make"


def test_a_sentence_encoder_keeps_its_pooling_dense_layer_and_normalization(torch):
    from sentence_transformers import SentenceTransformer, models

    save_bert("BertModel")
    modules = [models.Transformer("bert"), models.Pooling(16, "max"), models.Dense(16, 8), models.Normalize()]
    encoder = SentenceTransformer(modules=modules, device="cpu")
    encoder.save("encoder", create_model_card=False)
    Path("texts.txt").write_text("the old ferry\nleft at noon\ncalm water\n", encoding="utf-8")
    record = run("model.checkpoint=encoder", "verify.data=texts.txt", "stages=[build,verify]", "export.to=dist")
    feeds = Processor.load(Path(record.parse.facts.processor.folder)).encode_text("the ferry left")
    np.testing.assert_allclose(answers(record, **feeds)["embedding"], encoder.encode(["the ferry left"]), atol=1e-5)
    compared = [comparison.shapes["input_ids"] for comparison in record.parse.facts.checkpoint.comparisons]
    assert compared == [(1, 2), (8, 16), (64, 32)]
    assert support.read_json("dist/export.json")["checkpoint"]["name"] == "encoder"
    for saved in ("run/config.yaml", "dist/export.json"):
        assert record.parse.facts.converted not in Path(saved).read_text(encoding="utf-8")
    assert record.config["model"]["onnx"] is None


def test_a_classifier_brings_its_task_and_class_names_and_a_head_without_weights_is_refused(torch):
    model, tokenizer = save_bert("BertForSequenceClassification", id2label={0: "no", 1: "yes"})
    record = run("model.checkpoint=bert", "batch=[1,2,3]")
    processor = Processor.load(Path(record.parse.facts.processor.folder))
    expected = model(**tokenizer("old ferry", "calm water", return_tensors="pt")).logits.detach()
    actual = answers(record, **processor.encode_text("old ferry", "calm water"))
    np.testing.assert_allclose(actual["logits"], expected, atol=1e-4)
    weights = onnx.load(record.parse.facts.converted).graph.initializer
    floats = [onnx.numpy_helper.to_array(tensor) for tensor in weights if tensor.data_type == tensor.FLOAT]
    assert max(np.abs(values).max() for values in floats) < np.finfo(np.float16).max  # the mask's value too
    assert (record.config["verify"]["task"], processor.class_names) == ("classes", {0: "no", 1: "yes"})
    config = support.read_json("bert/config.json") | {"architectures": ["BertForQuestionAnswering"]}
    Path("bert/config.json").write_text(json.dumps(config), encoding="utf-8")
    assert "qa_outputs" in run("model.checkpoint=bert", exit_code=2).error.message
    Path("bert/config.json").write_text(json.dumps(config | {"model_type": "novel"}), encoding="utf-8")
    assert "architecture 'novel'" in run("model.checkpoint=bert", exit_code=2).error.message


def test_timm_brings_its_preprocessing_and_typed_defaults_override_it(torch):
    import timm
    from timm.models import save_for_hf

    model = timm.create_model("test_resnet", num_classes=3).eval()
    save_for_hf(model, "net", model_config={"label_names": ["a", "b", "c"]}, safe_serialization=True)
    record, known = run("model.checkpoint=net"), model.pretrained_cfg
    steps, images = record.config["model"]["preprocess"], torch.rand(3, *known["input_size"])
    assert (steps["resize"], steps["crop_fraction"]) == ("center_crop", known["crop_pct"])
    assert (tuple(steps["mean"]), tuple(steps["std"])) == (known["mean"], known["std"])
    np.testing.assert_allclose(
        answers(record, pixel_values=images.numpy())["logits"], model(images).detach(), atol=1e-4
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    reader = ImageInput(
        record.parse.facts.inputs[0], (1, *known["input_size"]), options.read(PreprocessSettings, steps)
    )
    for width in range(300, 306):  # in noise, a shift of one pixel changes every value
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, width, 3), np.uint8))
        noise.save("noise.png")
        assert np.abs(reader.read(Path("noise.png"))[0] - transform(noise).numpy()).mean() < 0.01
    stretched = run("model.checkpoint=net", "model.preprocess.resize=stretch")
    assert stretched.config["model"]["preprocess"] == steps | {
        "resize": "stretch",
        "crop_fraction": 1,
        "rounding": "down",
    }
    assert stretched.parse.facts.checkpoint.reused


def test_a_module_takes_its_weights_and_status_sees_retraining_and_edits(torch):
    Path("gains.py").write_text("GAIN = 2\n", encoding="utf-8")
    overrides = [write_net("y * __import__('gains').GAIN"), "model.weights=w.pt", "batch=[1,2,4]", "export.to=dist"]
    overrides.append("stages=[build]")
    x = np.ones((3, 5, 4), np.float32)

    def train(bias):
        torch.save({"module.linear.weight": torch.zeros(3, 4), "module.linear.bias": torch.full((3,), bias)}, "w.pt")

    def state():
        return StalenessChecker().target(Config(loader.resolve(overrides)[0]).settings).state

    train(1.0)
    assert (answers(run(*overrides), x=x)["output"] == 2).all()
    assert state() == "current"
    again = (
        "import sys, pipeline; from pipeline.cli.main import main\n"
        "from pipeline.core.process import ChildProcess\n"
        "start = ChildProcess.start\n"
        "ChildProcess.start = lambda child: sys.exit(9) if child._name == 'PyTorch' else start(child)\n"
        f"sys.exit(main({[*overrides, 'export.to=null']}) or 'torch' in sys.modules)"
    )
    assert support.finish(support.start(["-c", again], Path.cwd())).code == 0
    Path("gains.py").write_text("GAIN = 3\n", encoding="utf-8")
    assert state() == "stale"
    assert (answers(run(*overrides), x=x)["output"] == 3).all()
    train(2.0)
    assert state() == "stale"
    assert (answers(run(*overrides), x=x)["output"] == 6).all()
    torch.save({"linear.weight": torch.zeros(3, 4)}, "w.pt")
    assert "it lacks linear.bias" in run(*overrides, exit_code=2).error.message
    torch.save(torch.nn.Linear(4, 3), "w.pt")
    assert "without running code" in run(*overrides, exit_code=2).error.message


@pytest.mark.parametrize(
    ("returned", "exit_code", "message"),
    [
        ("y if x.shape[1] < 20 else -y", 4, "at x:1x40x4, output 'output'"),
        ("y if x.shape[1] != 7 else -y", 4, "at x:1x7x4, output 'output'"),
        ("y / int(x.shape[1])", 4, "froze axis 1 ('x_1') of input 'x' at 5"),
        ("y if y.sum() > 0 else -y", 2, "at net.py:9"),
        ("torch.special.zeta(y, y)", 2, "zeta has no ONNX form"),
    ],
)
def test_what_tracing_would_get_wrong_fails_by_name(torch, returned, exit_code, message):
    assert message in run(write_net(returned), LENGTHS, exit_code=exit_code).error.message


def test_an_exported_program_keeps_its_range_of_sizes(torch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).eval()
    sizes = ({0: torch.export.Dim("n", min=1, max=12)},)
    torch.export.save(torch.export.export(model, (torch.rand(3, 4),), dynamic_shapes=sizes), "net.pt2")
    record, x = run("model.checkpoint=net.pt2"), torch.rand(7, 4)
    span = record.parse.facts.profiles[0]["input"]
    assert (span.min, span.opt, span.max) == ((1, 4), (3, 4), (12, 4))
    np.testing.assert_allclose(answers(record, input=x.numpy())["output"], model(x).detach(), atol=1e-6)


def test_an_ultralytics_model_gives_its_own_head_and_class_names(torch, monkeypatch, tmp_path):
    for name, value in {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    model = pytest.importorskip("ultralytics.nn.tasks").DetectionModel("yolov8n.yaml", nc=2, verbose=False).eval()
    model.names = {0: "cat", 1: "dog"}
    torch.save({"model": model, "train_args": {"imgsz": 64}}, "best.pt")
    record, images = run("model.checkpoint=best.pt", "model.postprocess.nms=true"), torch.rand(3, 3, 64, 64)
    np.testing.assert_allclose(answers(record, images=images.numpy())["output0"], model(images)[0].detach(), atol=1e-3)
    assert Processor.load(Path(record.parse.facts.processor.folder)).class_names == model.names
    assert record.config["model"]["preprocess"]["resize"] == "letterbox"
